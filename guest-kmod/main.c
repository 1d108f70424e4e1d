// SPDX-License-Identifier: GPL-2.0
/* The guest's driver for tallyvm's paravirtual PMU. */

#include <linux/module.h>

#include "vpmu.h"

static int __init vpmu_init(void)
{
	int err;

	err = vpmu_cpus_init();
	if (err)
		return err;
	err = vpmu_unexported_init();
	if (err)
		goto exit_cpus;
	err = vpmu_pmu_init();
	if (err)
		goto exit_cpus;
	err = vpmu_sessions_init();
	if (err)
		goto exit_pmu;
	return 0;

exit_pmu:
	vpmu_pmu_exit();
exit_cpus:
	vpmu_cpus_exit();
	return err;
}
module_init(vpmu_init);

static void __exit vpmu_exit(void)
{
	vpmu_sessions_exit();
	vpmu_pmu_exit();
	vpmu_cpus_exit();
}
module_exit(vpmu_exit);

MODULE_DESCRIPTION("tallyvm's paravirtual PMU, for perf and /dev/vpmu");
MODULE_LICENSE("GPL");

// SPDX-License-Identifier: GPL-2.0
/* Reserves counters for vCPUs, and saves and restores them as their threads come and go. */

#include <linux/miscdevice.h>
#include <linux/module.h>

#include "vpmu_host.h"

static struct miscdevice vh_device = {
	.minor = MISC_DYNAMIC_MINOR,
	.name = "vpmu-host",
	.fops = &vh_session_fops,
};

static int __init vh_init(void)
{
	int err;

	vh_counters_init();
	err = vh_pool_init();
	if (err)
		return err;
	err = misc_register(&vh_device);
	if (err)
		vh_pool_exit();
	return err;
}
module_init(vh_init);

static void __exit vh_exit(void)
{
	misc_deregister(&vh_device);
	vh_redirect_exit();
	vh_pool_exit();
	vh_counters_exit();
}
module_exit(vh_exit);

MODULE_DESCRIPTION("Reserved performance counters and switch records for tallyvm's vCPUs");
MODULE_LICENSE("GPL");

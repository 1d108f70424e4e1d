// SPDX-License-Identifier: GPL-2.0
/*
 * The two functions that we need and Linux does not export. A copy of either would lack something:
 * perf's throttling and frequency control, or the say of Yama and other security modules.
 *
 * A kprobe finds them. The calls are static ones, since with IBT they have no landing pad.
 */

#define pr_fmt(fmt) KBUILD_MODNAME ": " fmt

#include <linux/kprobes.h>
#include <linux/ptrace.h>
#include <linux/static_call.h>

#include "vpmu.h"

DEFINE_STATIC_CALL_RET0(vpmu_overflow, perf_event_overflow);
DEFINE_STATIC_CALL_RET0(vpmu_may_access, ptrace_may_access);

static void *__init find(const char *name)
{
	struct kprobe probe = { .symbol_name = name, .flags = KPROBE_FLAG_DISABLED };
	void *address;
	int err;

	err = register_kprobe(&probe);
	if (err) {
		pr_err("cannot find %s (%d); the kernel needs CONFIG_KPROBES\n", name, err);
		return NULL;
	}
	address = probe.addr;
	unregister_kprobe(&probe);
	return address;
}

int __init vpmu_unexported_init(void)
{
	typeof(&perf_event_overflow) overflow = find("perf_event_overflow");
	typeof(&ptrace_may_access) may_access = find("ptrace_may_access");

	if (!overflow || !may_access)
		return -EOPNOTSUPP;
	static_call_update(vpmu_overflow, overflow);
	static_call_update(vpmu_may_access, may_access);
	return 0;
}

int vpmu_perf_event_overflow(struct perf_event *event, struct perf_sample_data *data,
			     struct pt_regs *regs)
{
	return static_call(vpmu_overflow)(event, data, regs);
}

/* Yama has a say only in attaching. */
bool vpmu_may_ptrace(struct task_struct *task)
{
	return static_call(vpmu_may_access)(task, PTRACE_MODE_ATTACH_REALCREDS);
}

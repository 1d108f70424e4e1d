// SPDX-License-Identifier: GPL-2.0
/*
 * Hooks four of KVM's functions with ftrace, while any session has a plan.
 *
 * An access that a plan serves or declines skips its function: the hook points the call at a stub
 * that returns the result. KVM then sets the registers and skips the instruction as usual.
 */

#include <linux/ftrace.h>
#include <linux/kprobes.h>
#include <linux/kvm_host.h>
#include <linux/module.h>
#include <linux/version.h>

#include "vpmu_host.h"

/* KVM_MSR_RET_FILTERED, which is in a private header. The VMM tests that it still means this. */
#define EXIT_TO_USER_SPACE	3
/* An ENDBR may come before a function's call to ftrace. */
#define is_in(ip, function)	((ip) - addresses[function] < 8)

enum { SET_MSR, GET_MSR, RDPMC, HANDLE_EVENT, NR_FUNCTIONS };

static const char *const names[NR_FUNCTIONS] = {
	[SET_MSR] = "kvm_set_msr_common",
	[GET_MSR] = "kvm_get_msr_common",
	[RDPMC] = "kvm_pmu_rdpmc",
	[HANDLE_EVENT] = "kvm_pmu_handle_event",
};

static unsigned long addresses[NR_FUNCTIONS] __read_mostly;

static DEFINE_MUTEX(redirect_lock);
static unsigned int users;
static bool is_hooked;

static noinline notrace int return_done(void)
{
	return 0;
}

static noinline notrace int return_fault(void)
{
	return 1;
}

static noinline notrace int return_to_user_space(void)
{
	return EXIT_TO_USER_SPACE;
}

/* KVM exports no function that tells a vCPU's ring, but does export one of these static calls. */
#if LINUX_VERSION_CODE < KERNEL_VERSION(7, 0, 0)
#define RING_CALL	STATIC_CALL_KEY(kvm_x86_cache_reg)

static unsigned int ask_ring(void *call, struct kvm_vcpu *vcpu, bool is_linux)
{
	void (*cache_reg)(struct kvm_vcpu *vcpu, enum kvm_reg reg) = call;

	if (!is_linux)
		return VP_KERNEL | VP_USER;
	if (!(vcpu->arch.regs_avail & BIT(VCPU_REGS_RIP)))
		cache_reg(vcpu, VCPU_REGS_RIP);
	return (long)vcpu->arch.regs[VCPU_REGS_RIP] < 0 ? VP_KERNEL : VP_USER;
}
#else
#define RING_CALL	STATIC_CALL_KEY(kvm_x86_get_cpl)

static unsigned int ask_ring(void *call, struct kvm_vcpu *vcpu, bool is_linux)
{
	int (*get_cpl)(struct kvm_vcpu *vcpu) = call;

	return get_cpl(vcpu) ? VP_USER : VP_KERNEL;
}
#endif

#define get_optional(symbol)	symbol_get(symbol)
#define put_optional(symbol)	symbol_put(symbol)

static struct static_call_key *ring_call;

static __always_inline void serve_msr(struct vh_session *session, struct pt_regs *regs, u64 kind)
{
	struct msr_data *msr = (void *)regs->si;
	/* KVM leaves it uninitialised for a read. */
	u64 value = kind == VPMU_PLAN_WRMSR ? msr->data : 0;
	unsigned int result;

	if (msr->host_initiated)
		return;
	result = vh_serve_access(session, (void *)regs->di, kind | msr->index, &value, VP_KERNEL);
	if (result & VP_SERVED)
		msr->data = value;
	if (result)
		regs->ip = (unsigned long)(result & VP_SERVED ? return_done : return_to_user_space);
}

/* KVM cannot pass an RDPMC to user space, but the VMM catches its fault in the guest. */
static void serve_rdpmc(struct vh_session *session, struct pt_regs *regs)
{
	unsigned int result, rings = VP_KERNEL | VP_USER;
	struct kvm_vcpu *vcpu = (void *)regs->di;
	u64 *value = (void *)regs->dx;

	*value = 0;
	if (ring_call)
		rings = ask_ring(READ_ONCE(ring_call->func), vcpu, session->run.plan->is_linux);
	result = vh_serve_access(session, vcpu, VPMU_PLAN_RDPMC | (u32)regs->si, value, rings);
	if (result)
		regs->ip = (unsigned long)(result & VP_SERVED ? return_done : return_fault);
}

static noinline void serve(unsigned long ip, struct pt_regs *regs)
{
	struct vh_session *session;
	unsigned long flags;

	local_irq_save(flags);
	/* Another thread may have closed it. */
	session = __this_cpu_read(vh_serving);
	if (likely(session)) {
		if (is_in(ip, SET_MSR))
			serve_msr(session, regs, VPMU_PLAN_WRMSR);
		else if (is_in(ip, GET_MSR))
			serve_msr(session, regs, VPMU_PLAN_RDMSR);
		else if (is_in(ip, RDPMC))
			serve_rdpmc(session, regs);
		else
			vh_serve_overflow(session, (void *)regs->di);
	}
	local_irq_restore(flags);
}

/* On x86 the registers start as a struct pt_regs, with the arguments and the IP filled in. */
static void notrace on_call(unsigned long ip, unsigned long caller, struct ftrace_ops *ops,
			    struct ftrace_regs *regs)
{
	if (this_cpu_read(vh_serving))
		serve(ip, (struct pt_regs *)regs);
}

static struct ftrace_ops ops;

/* Matching a name in ftrace takes a hundred times as long. */
static int filter(unsigned int function)
{
	struct kprobe probe = { .symbol_name = names[function], .flags = KPROBE_FLAG_DISABLED };
	int err;

	err = register_kprobe(&probe);
	if (err)
		return err;
	addresses[function] = (unsigned long)probe.addr;
	unregister_kprobe(&probe);
	return ftrace_set_filter_ip(&ops, addresses[function], 0, 0);
}

static void forget_kvm(void)
{
	ftrace_free_filter(&ops);
	if (ring_call)
		put_optional(RING_CALL);
	vh_hooks_put();
}

static int hook(void)
{
	unsigned int function;
	int err;

	/* This holds kvm.ko. If that were reloaded under a filter, ftrace would shut itself down. */
	err = vh_hooks_get();
	if (err)
		return err;
	ring_call = get_optional(RING_CALL);
	ops = (struct ftrace_ops){
		.func = on_call,
		.flags = FTRACE_OPS_FL_IPMODIFY | FTRACE_OPS_FL_PERMANENT,
	};
	for (function = 0; !err && function < NR_FUNCTIONS; function++)
		err = filter(function);
	if (!err)
		err = register_ftrace_function(&ops);
	if (err)
		forget_kvm();
	/* EBUSY is another user of IPMODIFY, or ftrace that is switched off. */
	return err == -EBUSY || !err ? err : -EOPNOTSUPP;
}

/* This waits for every task to leave the hook, which a VMM's exit should not. */
static void unhook(struct work_struct *work)
{
	mutex_lock(&redirect_lock);
	if (is_hooked && !users) {
		unregister_ftrace_function(&ops);
		forget_kvm();
		is_hooked = false;
	}
	mutex_unlock(&redirect_lock);
}

static DECLARE_WORK(unhook_work, unhook);

int vh_redirect_get(void)
{
	int err;

	mutex_lock(&redirect_lock);
	err = is_hooked ? 0 : hook();
	if (!err) {
		is_hooked = true;
		users++;
	}
	mutex_unlock(&redirect_lock);
	return err;
}

void vh_redirect_put(void)
{
	mutex_lock(&redirect_lock);
	if (!--users)
		queue_work(system_long_wq, &unhook_work);
	mutex_unlock(&redirect_lock);
}

void vh_redirect_exit(void)
{
	flush_work(&unhook_work);
}

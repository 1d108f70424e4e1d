// SPDX-License-Identifier: GPL-2.0
/*
 * Follows the attached threads onto and off CPUs, and into and out of their guests.
 *
 * It uses the scheduler's tracepoint, not preempt notifiers: only a thread itself can remove its
 * notifier, but any thread can close the session, and the module must then be free to go.
 */

#include <linux/hashtable.h>
#include <linux/kvm_host.h>
#include <linux/sched/clock.h>
#include <linux/version.h>

#include "vpmu_host.h"

static DEFINE_HASHTABLE(by_thread, 10);
static DEFINE_MUTEX(by_thread_lock);
/* The sessions of the CPU's current thread. */
static DEFINE_PER_CPU(struct hlist_head, on_cpu);

#define for_each_session_here(session) hlist_for_each_entry(session, this_cpu_ptr(&on_cpu), on_cpu)

void vh_record(struct vh_session *session, u16 kind, u64 time_ns, u64 value)
{
	struct vpmu_host_page *page = session->page;
	struct vpmu_host_record *ring = (void *)page + VPMU_HOST_RING_OFFSET;

	if (likely(!session->records))
		return;
	/* The reader is done with a record before it moves the tail. */
	if (session->head - smp_load_acquire(&page->tail) >= session->records) {
		WRITE_ONCE(page->lost, page->lost + 1);
		session->has_lost = true;
		return;
	}
	ring[session->head++ & (session->records - 1)] = (struct vpmu_host_record){
		.time_ns = time_ns,
		.value = value,
		.kind = kind,
		.after_loss = session->has_lost,
		.cpu = smp_processor_id(),
	};
	session->has_lost = false;
	/* The reader acquires the head before it reads a record. */
	smp_store_release(&page->head, session->head);
}

static void change_state(struct vh_session *session, u16 state, u64 now)
{
	u64 *total = &session->page->state_ns[session->state];

	/* The NMI-safe clock can step back a little. */
	if (now > session->state_since) {
		WRITE_ONCE(*total, *total + now - session->state_since);
		session->state_since = now;
	}
	session->state = state;
}

/* All that the thread has spent on run queues, with the wait that is just ending. */
static u64 time_waited(struct task_struct *thread)
{
	u64 queued = thread->sched_info.last_queued;

	return thread->sched_info.run_delay + (queued ? max_t(s64, local_clock() - queued, 0) : 0);
}

static void arrive(struct vh_session *session)
{
	u64 now = vh_now();

	hlist_add_head(&session->on_cpu, this_cpu_ptr(&on_cpu));
	WRITE_ONCE(session->cpu, smp_processor_id());
	if (session->run.plan)
		__this_cpu_write(vh_serving, session);
	session->state_since = now;
	WRITE_ONCE(session->page->arrivals, session->page->arrivals + 1);
	if (session->records) {
		u64 waited = max(time_waited(session->thread), session->waited_ns);

		vh_record(session, VPMU_HOST_ARRIVES, now, waited - session->waited_ns);
		session->waited_ns = waited;
	}
	vh_counters_restore(session);
}

static void depart(struct vh_session *session, bool is_runnable)
{
	u64 now;

	vh_counters_save(session);
	now = vh_now();
	change_state(session, VPMU_HOST_HYPERVISOR, now);
	vh_record(session, VPMU_HOST_DEPARTS, now, is_runnable);
	hlist_del(&session->on_cpu);
	if (session->run.plan)
		__this_cpu_write(vh_serving, NULL);
	/* vh_unwatch() may free the session as soon as it sees this. */
	smp_store_release(&session->cpu, -1);
}

void vh_on_switch(void *unused, bool preempt, struct task_struct *prev, struct task_struct *next,
		  unsigned int prev_state)
{
	struct vh_session *session;
	struct hlist_node *later;

	hlist_for_each_entry_safe(session, later, this_cpu_ptr(&on_cpu), on_cpu)
		depart(session, preempt || prev_state == TASK_RUNNING);
	hash_for_each_possible_rcu_notrace(by_thread, session, by_thread, (unsigned long)next)
		if (session->thread == next)
			arrive(session);
}

/* On AMD, older KVMs go on answering RDPMC for a VM whose PMU is off, and it must fault. */
static void silence_kvms_pmu(struct kvm_vcpu *vcpu)
{
	if (LINUX_VERSION_CODE < KERNEL_VERSION(6, 9, 0) && !vcpu->kvm->arch.enable_pmu)
		vcpu->arch.pmu.version = 0;
}

static noinline void enter_guest(struct kvm_vcpu *vcpu)
{
	struct vh_session *session;

	for_each_session_here(session) {
		u64 now;

		WRITE_ONCE(session->vcpu, vcpu);
		silence_kvms_pmu(vcpu);
		if (READ_ONCE(session->stale) || READ_ONCE(session->page->rearm))
			vh_counters_rearm(session);
		now = vh_now();
		change_state(session, VPMU_HOST_GUEST, now);
		if (session->records)
			vh_record(session, VPMU_HOST_ENTRY, now, 0);
	}
}

/* Every VM's exits come by this probe and the next, so other VMs leave them at once. */
void vh_on_entry(void *unused, struct kvm_vcpu *vcpu)
{
	if (this_cpu_read(on_cpu.first))
		enter_guest(vcpu);
}

/* Interrupts are off for the other hooks, but on some kernels not for these two. */
static noinline void exit_guest(void)
{
	struct vh_session *session;
	unsigned long flags;

	local_irq_save(flags);
	for_each_session_here(session) {
		change_state(session, VPMU_HOST_HYPERVISOR, vh_now());
		WRITE_ONCE(session->page->exits, session->page->exits + 1);
	}
	local_irq_restore(flags);
}

void vh_on_exit(void *unused)
{
	if (this_cpu_read(on_cpu.first))
		exit_guest();
}

void vh_on_return(void *unused)
{
	struct vh_session *session;
	unsigned long flags;

	local_irq_save(flags);
	for_each_session_here(session) {
		if (session->run.plan && session->vcpu)
			vh_serve_return(session, session->vcpu);
		WRITE_ONCE(session->vcpu, NULL);
		vh_counters_read(session);
	}
	local_irq_restore(flags);
}

/* Starts to follow the calling thread. */
int vh_watch(struct vh_session *session)
{
	struct vh_session *other;
	unsigned int others = 0;
	int err = -EBUSY;

	mutex_lock(&by_thread_lock);
	hash_for_each_possible(by_thread, other, by_thread, (unsigned long)current)
		others += other->thread == current;
	if (others < VPMU_HOST_MAX_PER_THREAD)
		err = vh_hooks_get();
	if (!err) {
		/* mmap() takes this to mean that the page is there to stay. */
		smp_store_release(&session->thread, get_task_struct(current));
		session->state = VPMU_HOST_HYPERVISOR;
		local_irq_disable();
		session->waited_ns = time_waited(current);
		hash_add_rcu(by_thread, &session->by_thread, (unsigned long)current);
		arrive(session);
		local_irq_enable();
	}
	mutex_unlock(&by_thread_lock);
	return err;
}

static void evict(void *data)
{
	struct vh_session *session = data;

	if (session->cpu == smp_processor_id())
		depart(session, true);
}

/* Any thread may call this. The reference to the session's thread is the caller's to drop. */
void vh_unwatch(struct vh_session *session)
{
	int cpu;

	mutex_lock(&by_thread_lock);
	hash_del_rcu(&session->by_thread);
	mutex_unlock(&by_thread_lock);
	/* After this it cannot arrive again. */
	synchronize_rcu();
	/* Pairs with depart(). */
	cpu = smp_load_acquire(&session->cpu);
	if (cpu >= 0)
		smp_call_function_single(cpu, evict, session, true);
	vh_hooks_put();
}

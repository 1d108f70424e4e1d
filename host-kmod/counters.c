// SPDX-License-Identifier: GPL-2.0
/*
 * Saves and restores a vCPU's counters. Its counter N uses slot N of whichever CPU it is on.
 *
 * A counter adds up the growth of its slot's count while it is loaded, so a slot is left running
 * when the vCPU departs, and a vCPU that finds it as it was writes no MSR. The hardware gates the
 * count at guest entry and exit. Registers are touched only through the PMU's driver, since only
 * that knows where an event is.
 */

#include <linux/irq_work.h>
#include <linux/kvm_host.h>
#include <linux/sched/signal.h>

#include "vpmu_host.h"

/* The hardware takes no shorter period. */
#define SHORTEST_PERIOD	2

static struct vh_slot *slot_of(unsigned int index)
{
	return &(*this_cpu_ptr(&vh_slots))[index];
}

static bool is_active(struct perf_event *event)
{
	return event && event->state == PERF_EVENT_STATE_ACTIVE;
}

static u64 read_event(struct perf_event *event)
{
	event->pmu->read(event);
	return local64_read(&event->count);
}

static void set_encoding(struct perf_event *event, struct vh_encoding encoding)
{
	event->hw.config = encoding.config;
	/* Intel's driver gates by these, and AMD's by bits of the config. */
	event->attr.exclude_host = encoding.state == VPMU_HOST_GUEST;
	event->attr.exclude_guest = encoding.state == VPMU_HOST_HYPERVISOR;
}

static struct vh_encoding encoding_of(struct perf_event *event)
{
	return (struct vh_encoding){
		event->hw.config,
		event->attr.exclude_host ? VPMU_HOST_GUEST : VPMU_HOST_HYPERVISOR,
	};
}

/*
 * Takes the event off its counter and lets the driver place it anew, since not every counter can
 * count every event. Returns false if the host's own events are in the way.
 */
static bool retarget(struct perf_event *event, struct vh_encoding encoding)
{
	struct vh_encoding old = encoding_of(event);
	struct pmu *pmu = event->pmu;
	bool fits;

	if (old.config == encoding.config && old.state == encoding.state)
		return true;
	pmu->pmu_disable(pmu);
	pmu->del(event, 0);
	set_encoding(event, encoding);
	fits = !pmu->add(event, PERF_EF_START);
	if (!fits) {
		set_encoding(event, old);
		WARN_ON_ONCE(pmu->add(event, PERF_EF_START));
	}
	pmu->pmu_enable(pmu);
	return fits;
}

/* Makes the slot overflow at the counter's alarm, and restarts it if perf has throttled it. */
static void arm(struct vh_slot *slot, struct vh_counter *counter)
{
	/* Intel's driver starts a fixed counter only when the PMU is next enabled. */
	bool may_be_fixed = cpu_feature_enabled(X86_FEATURE_ARCH_PERFMON);
	struct perf_event *event = slot->event;
	u64 fires_at = 0;
	s64 period = VH_NEVER;

	if (counter->alarm && !counter->has_fired)
		fires_at = counter->origin + clamp_t(s64, counter->alarm - counter->count, 1, VH_NEVER);
	if (fires_at == slot->fires_at && !(event->hw.state & PERF_HES_STOPPED))
		return;

	if (may_be_fixed)
		event->pmu->pmu_disable(event->pmu);
	event->pmu->stop(event, PERF_EF_UPDATE);
	if (fires_at)
		period = max_t(s64, fires_at - local64_read(&event->count), SHORTEST_PERIOD);
	local64_set(&event->hw.period_left, period);
	WRITE_ONCE(slot->fires_at, fires_at);
	event->pmu->start(event, PERF_EF_RELOAD);
	if (may_be_fixed)
		event->pmu->pmu_enable(event->pmu);
}

static void miss(struct vh_session *session, unsigned int index)
{
	WRITE_ONCE(session->page->counters[index].missed, 1);
}

static bool load(struct vh_session *session, unsigned int index)
{
	struct vh_counter *counter = &session->counters[index];
	struct vh_slot *slot = slot_of(index);
	/* Pairs with the pool's store. */
	struct perf_event *event = smp_load_acquire(&slot->event);

	/* Another session of the same thread may have the slot. */
	if (slot->user || !is_active(event) || !retarget(event, counter->encoding))
		return false;
	counter->revivals = READ_ONCE(slot->revivals);
	counter->origin = read_event(event);
	WRITE_ONCE(slot->user, counter);
	__set_bit(index, &session->loaded);
	arm(slot, counter);
	return true;
}

static void unload(struct vh_session *session, unsigned int index)
{
	if (__test_and_clear_bit(index, &session->loaded))
		WRITE_ONCE(slot_of(index)->user, NULL);
}

static noinline void fire(struct vh_session *session, unsigned int index)
{
	struct vpmu_host_counter *shown = &session->page->counters[index];
	struct vh_counter *counter = &session->counters[index];

	counter->has_fired = true;
	WRITE_ONCE(shown->overflow_ns, xchg(&counter->nmi_ns, 0) ?: vh_now());
	/* A counter runs in one state only, so this is right however late the NMI came. */
	WRITE_ONCE(shown->overflow_state, counter->encoding.state);
	WRITE_ONCE(session->page->overflows, session->page->overflows + 1);
}

/* Returns whether the counter has just reached its alarm. */
static __always_inline bool update(struct vh_session *session, unsigned int index)
{
	struct vh_counter *counter = &session->counters[index];
	struct vh_slot *slot = slot_of(index);
	struct perf_event *event = slot->event;
	u64 now;

	if (likely(is_active(event)))
		event->pmu->read(event);
	/* An event of the host's that is older than the reservation can still oust it. */
	if (unlikely(!is_active(event) || counter->revivals != READ_ONCE(slot->revivals)))
		miss(session, index);
	now = local64_read(&event->count);
	counter->count += now - counter->origin;
	counter->origin = now;
	WRITE_ONCE(session->page->counters[index].count, counter->count);
	if (!counter->alarm || counter->count < counter->alarm || counter->has_fired)
		return false;
	fire(session, index);
	return true;
}

static void do_nothing(struct irq_work *work)
{
}

/* Its interrupt makes the guest exit. */
static DEFINE_PER_CPU(struct irq_work, kick);

/* KVM takes this for a signal and returns EINTR, but no handler has to run. */
void vh_bring_out(struct vh_session *session)
{
	struct kvm_vcpu *vcpu = READ_ONCE(session->vcpu);

	set_tsk_thread_flag(session->thread, TIF_NOTIFY_SIGNAL);
	/* KVM may have had its last look for signals before it enters the guest. */
	if (vcpu && READ_ONCE(vcpu->mode) == IN_GUEST_MODE &&
	    !READ_ONCE(vcpu->arch.handling_intr_from_guest))
		irq_work_queue(this_cpu_ptr(&kick));
}

/* Older kernels do not relocate a module's per-CPU data, so an initialiser would leave no function. */
void vh_counters_init(void)
{
	int cpu;

	for_each_possible_cpu(cpu)
		per_cpu(kick, cpu) = IRQ_WORK_INIT_HARD(do_nothing);
}

void vh_counters_exit(void)
{
	int cpu;

	for_each_possible_cpu(cpu)
		irq_work_sync(per_cpu_ptr(&kick, cpu));
}

void vh_counters_restore(struct vh_session *session)
{
	unsigned int index;

	for_each_set_bit(index, &session->running, VPMU_HOST_MAX_COUNTERS) {
		if (load(session, index))
			continue;
		/* A thread may pass through a CPU that is going offline, and miss nothing. */
		if (session->counters[index].encoding.state == VPMU_HOST_GUEST)
			set_bit(index, &session->stale);
		else
			miss(session, index);
	}
}

void vh_counters_read(struct vh_session *session)
{
	unsigned int index;

	for_each_set_bit(index, &session->loaded, VPMU_HOST_MAX_COUNTERS)
		update(session, index);
}

void vh_counters_read_fired(struct vh_session *session)
{
	unsigned long fired = xchg(&session->fired, 0) & session->loaded;
	unsigned int index;

	/* The plan reads those that it has active. */
	for (fired &= ~(unsigned long)READ_ONCE(session->run.plan->active); fired; fired &= fired - 1) {
		index = __ffs(fired);
		update(session, index);
	}
}

/* Returns false if the counter is stopped, or has missed events. */
bool vh_counter_read(struct vh_session *session, unsigned int index, u64 *count)
{
	if (likely(session->loaded & BIT(index)))
		update(session, index);
	*count = session->counters[index].count;
	return session->running & BIT(index) && !READ_ONCE(session->page->counters[index].missed);
}

void vh_counters_save(struct vh_session *session)
{
	unsigned int index;

	for_each_set_bit(index, &session->loaded, VPMU_HOST_MAX_COUNTERS) {
		/* Its NMI may be on its way, and will find the slot unused. */
		if (update(session, index))
			vh_bring_out(session);
		unload(session, index);
	}
}

void vh_counters_rearm(struct vh_session *session)
{
	unsigned long stale = xchg(&session->stale, 0);
	unsigned int index;

	if (READ_ONCE(session->page->rearm)) {
		WRITE_ONCE(session->page->rearm, 0);
		stale = ~0UL;
	}
	/* KVM has not called the function that was to serve the overflow. */
	if (unlikely(READ_ONCE(session->wants_poll)))
		vh_bring_out(session);

	stale &= session->running;
	for_each_set_bit(index, &stale, VPMU_HOST_MAX_COUNTERS) {
		u64 alarm = READ_ONCE(session->page->counters[index].alarm);
		struct vh_counter *counter = &session->counters[index];

		if (alarm != counter->alarm) {
			counter->alarm = alarm;
			counter->has_fired = false;
		}
		if (!test_bit(index, &session->loaded)) {
			if (!load(session, index))
				miss(session, index);
		} else if (is_active(slot_of(index)->event)) {
			arm(slot_of(index), counter);
		}
	}
}

/* Starts the counter from zero or, with no @encoding, stops it. */
int vh_counter_program(struct vh_session *session, u32 index, const struct vh_encoding *encoding)
{
	unload(session, index);
	__clear_bit(index, &session->running);
	if (!encoding)
		return 0;

	session->counters[index] = (struct vh_counter){ .session = session, .encoding = *encoding };
	session->page->counters[index] = (struct vpmu_host_counter){};
	if (!load(session, index))
		return -EBUSY;
	__set_bit(index, &session->running);
	return 0;
}

/* In NMI context. Perf has already given the event its endless period again. */
void vh_overflow(struct perf_event *event, struct perf_sample_data *data, struct pt_regs *regs)
{
	struct vh_slot *slot = event->overflow_handler_context;
	struct vh_counter *counter = READ_ONCE(slot->user);
	u64 fires_at = xchg(&slot->fires_at, 0);
	unsigned int index;

	/*
	 * An alarm fires once, and the next is set only at a VM entry, so there can be no storm for
	 * perf to throttle. If it stops the event even so, arm() restarts it.
	 */
	event->hw.interrupts = 0;
	if (!counter)
		return;
	index = counter - counter->session->counters;
	set_bit(index, &counter->session->stale);
	if (fires_at) {
		WRITE_ONCE(counter->nmi_ns, vh_now());
		set_bit(index, &counter->session->fired);
		if (!vh_serve_request_poll(counter->session))
			vh_bring_out(counter->session);
	}
}

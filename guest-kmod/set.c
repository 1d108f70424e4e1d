// SPDX-License-Identifier: GPL-2.0
/*
 * A session's counters, and how they follow its thread.
 *
 * One pinned perf event carries them all. So they start and stop together, and perf takes care of
 * migration, exit, setuid exec and CPU hotplug.
 */

#include <linux/smp.h>

#include "vpmu.h"

struct access {
	struct vpmu_set *set;
	vpmu_access_t *function;
	void *data;
	bool changes;
	/* Where the set was found instead, or -1 once the access is done. */
	int elsewhere;
};

/* It marks a carrier, which never overflows. */
static void carrier_mark(struct perf_event *event, struct perf_sample_data *data,
			 struct pt_regs *regs)
{
}

struct vpmu_set *vpmu_set_of(const struct perf_event *event)
{
	return event->overflow_handler == carrier_mark ? event->overflow_handler_context : NULL;
}

void vpmu_set_init(struct vpmu_set *set)
{
	raw_spin_lock_init(&set->lock);
	set->cpu = -1;
}

static void add_members(struct vpmu_set *set)
{
	bool follows_task = set->carrier->attach_state & PERF_ATTACH_TASK;
	unsigned int index;

	if (set->trace) {
		set->trace->follows_task = follows_task;
		vpmu_trace_start(set->trace);
	}
	for_each_set_bit(index, &set->allocated, VPMU_PV_COUNTERS) {
		struct vpmu_counter *counter = &set->members[index].counter;

		counter->follows_task = follows_task;
		vpmu_counter_add(counter);
		if (counter->event.rings)
			vpmu_counter_start(counter);
	}
}

static void del_members(struct vpmu_set *set)
{
	unsigned int index;

	for_each_set_bit(index, &set->allocated, VPMU_PV_COUNTERS)
		vpmu_counter_del(&set->members[index].counter);
	if (set->trace)
		vpmu_trace_stop();
}

int vpmu_set_arrive(struct vpmu_set *set)
{
	int err = -EAGAIN;

	raw_spin_lock(&set->lock);
	if (hweight_long(set->allocated) <= vpmu_free_slots() &&
	    !(set->trace && vpmu_is_tracing())) {
		if (set->trace)
			vpmu_trace_mark(set->trace, VPMU_MARK_ARRIVES);
		add_members(set);
		set->cpu = smp_processor_id();
		err = 0;
	}
	raw_spin_unlock(&set->lock);
	return err;
}

void vpmu_set_depart(struct vpmu_set *set)
{
	raw_spin_lock(&set->lock);
	del_members(set);
	if (set->trace)
		vpmu_trace_mark(set->trace, VPMU_MARK_DEPARTS);
	set->cpu = -1;
	raw_spin_unlock(&set->lock);
}

/* With interrupts off. If the set is on this CPU, its thread is the one that was interrupted. */
static void try_access(void *info)
{
	struct access *access = info;
	struct vpmu_set *set = access->set;

	vpmu_batch_begin();
	raw_spin_lock(&set->lock);
	access->elsewhere = -1;
	if (set->cpu < 0) {
		access->function(set, access->data);
	} else if (set->cpu != smp_processor_id()) {
		access->elsewhere = set->cpu;
	} else if (access->changes) {
		del_members(set);
		access->function(set, access->data);
		add_members(set);
	} else {
		vpmu_counters_update();
		access->function(set, access->data);
	}
	raw_spin_unlock(&set->lock);
	vpmu_batch_end();
}

static void chase(struct access *access)
{
	do {
		if (access->elsewhere < 0 ||
		    smp_call_function_single(access->elsewhere, try_access, access, true)) {
			local_irq_disable();
			try_access(access);
			local_irq_enable();
		}
	} while (access->elsewhere >= 0);
}

/* Calls @function, which must not sleep, with the counts of one moment. */
void vpmu_set_inspect(struct vpmu_set *set, vpmu_access_t *function, void *data)
{
	chase(&(struct access){ set, function, data, false, -1 });
}

/* The same with the set off its CPU. It may gain members only while its carrier is disabled. */
void vpmu_set_change(struct vpmu_set *set, vpmu_access_t *function, void *data)
{
	chase(&(struct access){ set, function, data, true, -1 });
}

/* To @task, or else to @cpu. */
int vpmu_set_attach(struct vpmu_set *set, struct task_struct *task, int cpu)
{
	struct perf_event_attr attr = {
		.type = PERF_TYPE_RAW,
		.size = sizeof(attr),
		.pinned = 1,
		.disabled = 1,
	};
	struct perf_event *carrier;

	carrier = perf_event_create_kernel_counter(&attr, cpu, task, carrier_mark, set);
	if (IS_ERR(carrier))
		return PTR_ERR(carrier);
	set->carrier = carrier;
	return 0;
}

void vpmu_set_detach(struct vpmu_set *set)
{
	perf_event_release_kernel(set->carrier);
	set->carrier = NULL;
}

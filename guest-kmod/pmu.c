// SPDX-License-Identifier: GPL-2.0
/* The perf PMU, and the supply of counters that it shares with sessions. */

#include <linux/module.h>
#include <linux/mutex.h>
#include <linux/slab.h>
#include <asm/tsc.h>

#include "vpmu.h"

/* How many cycles are taken to pass between two events of another kind, until perf knows. */
#define CYCLES_PER_RARER_EVENT 64

/**
 * struct vpmu_event - our part of a perf event
 * @counter: its counter
 * @event: the perf event
 * @settled_ns: how much of its running time has had the missed time taken off
 * @is_pinned: whether it was, when it was added
 */
struct vpmu_event {
	struct vpmu_counter counter;
	struct perf_event *event;
	u64 settled_ns;
	bool is_pinned;
};

static struct pmu *vpmu_pmu;

/* Counters that sessions have allocated, on every CPU. Perf takes turns on the rest. */
static unsigned int nr_reserved;
static DEFINE_MUTEX(reserve_lock);
/* Perf's events that are on a CPU, and those of them that will not make way. */
static DEFINE_PER_CPU(unsigned int, nr_added);
static DEFINE_PER_CPU(unsigned int, nr_pinned);

unsigned int vpmu_supply_available(void)
{
	unsigned int cpu, held = 0;

	for_each_online_cpu(cpu)
		held = max(held, READ_ONCE(per_cpu(nr_pinned, cpu)));
	held += READ_ONCE(nr_reserved);
	return vpmu_nr_counters - min(held, vpmu_nr_counters);
}

int vpmu_supply_take(unsigned int count)
{
	int err = -EBUSY;

	mutex_lock(&reserve_lock);
	if (count <= vpmu_supply_available()) {
		WRITE_ONCE(nr_reserved, nr_reserved + count);
		err = 0;
	}
	mutex_unlock(&reserve_lock);
	return err;
}

void vpmu_supply_give(unsigned int count)
{
	mutex_lock(&reserve_lock);
	WRITE_ONCE(nr_reserved, nr_reserved - count);
	mutex_unlock(&reserve_lock);
}

/* The clock by which perf times the event. Later kernels wrap it in a struct that it starts. */
static u64 event_time(const struct perf_event *event)
{
#ifdef CONFIG_CGROUP_PERF
	if (event->cgrp)
		return *(u64 *)&per_cpu_ptr(event->cgrp->info, event->cpu)->time;
#endif
	return *(u64 *)&event->ctx->time;
}

/*
 * Perf takes an added event to be running, but only the host knows whether it has a counter.
 * Taking the time that it had none off the running time lets perf show the loss, and scale.
 */
static void settle_time(struct vpmu_event *own)
{
	struct vpmu_counter *counter = &own->counter;
	struct perf_event *event = own->event;
	u64 unbooked = event_time(event) - event->tstamp;
	u64 running = event->total_time_running + unbooked;

	if (counter->missed_ns) {
		u64 missed = running - own->settled_ns;

		/* The host's clock is not perf's, and "never counted" must come out as exactly 0. */
		if (counter->counted_ns)
			missed = min(missed, counter->missed_ns);
		counter->missed_ns -= min(missed, counter->missed_ns);
		running -= missed;
		event->total_time_enabled += unbooked;
		event->total_time_running = running;
		event->tstamp += unbooked;
	}
	counter->counted_ns = 0;
	own->settled_ns = running;
}

/* The page names no counter for RDPMC, so its readers call read() while the event runs. */
static void update_user_page(struct perf_event *event)
{
	if (READ_ONCE(event->rb))
		perf_event_update_userpage(event);
}

static void vpmu_start(struct perf_event *event, int flags)
{
	struct vpmu_event *own = event->pmu_private;
	struct hw_perf_event *hw = &event->hw;

	if (!own)
		return;
	/* This is how perf asks for a new period. */
	if (!local64_read(&hw->period_left)) {
		local64_set(&hw->period_left, hw->sample_period);
		hw->last_period = hw->sample_period;
	}
	hw->state = 0;
	vpmu_batch_begin();
	vpmu_counter_start(&own->counter);
	vpmu_batch_end();
	update_user_page(event);
}

static void vpmu_stop(struct perf_event *event, int flags)
{
	struct vpmu_event *own = event->pmu_private;

	if (!own)
		return;
	vpmu_batch_begin();
	vpmu_counter_stop(&own->counter);
	vpmu_batch_end();
	event->hw.state = PERF_HES_STOPPED | PERF_HES_UPTODATE;
}

static void vpmu_read(struct perf_event *event)
{
	struct vpmu_event *own = event->pmu_private;

	if (!own)
		return;
	vpmu_batch_begin();
	vpmu_counters_update();
	/* An NMI may have come in the middle of perf's own bookkeeping. */
	if (!in_nmi())
		settle_time(own);
	vpmu_batch_end();
}

/* Perf calls this and vpmu_del() with the PMU disabled, and so within a batch. */
static int vpmu_add(struct perf_event *event, int flags)
{
	struct vpmu_event *own = event->pmu_private;

	if (!own)
		return vpmu_set_arrive(vpmu_set_of(event));
	if (!vpmu_free_slots() ||
	    __this_cpu_read(nr_added) + READ_ONCE(nr_reserved) >= vpmu_nr_counters)
		return -EAGAIN;
	if (has_branch_stack(event) && vpmu_stack_add(event))
		return -EAGAIN;

	own->is_pinned = event->group_leader->attr.pinned;
	__this_cpu_inc(nr_added);
	if (own->is_pinned)
		__this_cpu_inc(nr_pinned);
	own->settled_ns = event->total_time_running;
	own->counter.group = event->group_leader->nr_siblings ? event->group_leader : NULL;
	own->counter.counted_ns = 0;
	own->counter.missed_ns = 0;
	vpmu_counter_add(&own->counter);
	event->hw.state = PERF_HES_STOPPED | PERF_HES_UPTODATE;
	if (flags & PERF_EF_START)
		vpmu_start(event, PERF_EF_RELOAD);
	return 0;
}

static void vpmu_del(struct perf_event *event, int flags)
{
	struct vpmu_event *own = event->pmu_private;

	if (!own) {
		vpmu_set_depart(vpmu_set_of(event));
		return;
	}
	vpmu_counter_del(&own->counter);
	if (has_branch_stack(event))
		vpmu_stack_del();
	event->hw.state = PERF_HES_STOPPED | PERF_HES_UPTODATE;
	settle_time(own);
	__this_cpu_dec(nr_added);
	if (own->is_pinned)
		__this_cpu_dec(nr_pinned);
	update_user_page(event);
}

static void vpmu_disable(struct pmu *pmu)
{
	vpmu_batch_begin();
}

static void vpmu_enable(struct pmu *pmu)
{
	vpmu_batch_end();
}

static void take_sample(struct vpmu_counter *counter, struct pt_regs *regs)
{
	struct perf_event *event = container_of(counter, struct vpmu_event, counter)->event;
	struct hw_perf_event *hw = &event->hw;
	s64 left = local64_read(&hw->period_left) + hw->sample_period;
	struct perf_sample_data data;

	perf_sample_data_init(&data, 0, hw->last_period);
	if (has_branch_stack(event))
		vpmu_stack_save(event, &data);
	local64_set(&hw->period_left, left > 0 ? left : hw->sample_period);
	hw->last_period = hw->sample_period;
	if (vpmu_perf_event_overflow(event, &data, regs))
		vpmu_stop(event, 0);
}

/* A group that can never run must be refused, or perf would leave it uncounted without a word. */
static bool group_fits(struct perf_event *event)
{
	struct perf_event *leader = event->group_leader, *sibling;
	unsigned int members = 1;

	if (leader == event)
		return true;
	if (leader->pmu != event->pmu && !is_software_event(leader))
		return false;
	members += leader->pmu == event->pmu;
	for_each_sibling_event(sibling, leader)
		members += sibling->pmu == event->pmu;
	return members <= vpmu_nr_counters;
}

/* Perf starts a frequency from a period of 1, which is a storm of exits. */
static void guess_period(struct perf_event *event)
{
	u64 period = div64_u64(tsc_khz * 1000ULL, event->attr.sample_freq);

	if (event->attr.type != PERF_TYPE_HARDWARE ||
	    event->attr.config > PERF_COUNT_HW_INSTRUCTIONS)
		period /= CYCLES_PER_RARER_EVENT;
	event->hw.sample_period = max(period, 1ULL);
	event->hw.last_period = event->hw.sample_period;
	local64_set(&event->hw.period_left, event->hw.sample_period);
}

static void destroy_event(struct perf_event *event)
{
	vpmu_hold_for_siblings(event);
	kfree(event->pmu_private);
}

static int vpmu_event_init(struct perf_event *event)
{
	const struct perf_event_attr *attr = &event->attr;
	struct vpmu_pv_event wanted = {
		.type = attr->type,
		.config = attr->config,
		.rings = (attr->exclude_kernel ? 0 : VPMU_PV_KERNEL) |
			 (attr->exclude_user ? 0 : VPMU_PV_USER),
	};
	struct vpmu_event *own;

	if (event->pmu != smp_load_acquire(&vpmu_pmu)) /* Pairs with vpmu_pmu_init(). */
		return -ENOENT;
	if (vpmu_set_of(event))
		return 0;
	if (attr->type != PERF_TYPE_HARDWARE && attr->type != PERF_TYPE_HW_CACHE &&
	    attr->type != PERF_TYPE_RAW)
		return -ENOENT;
	if (attr->precise_ip || attr->exclude_host || attr->config1)
		return -EOPNOTSUPP;
	if (has_branch_stack(event) && !vpmu_stack_is_supported(event))
		return -EOPNOTSUPP;
	if (!group_fits(event))
		return -EINVAL;
	/* It is ENOENT on which perf falls back to a software clock. */
	if (!event->parent && vpmu_probe(&wanted))
		return -ENOENT;

	own = kzalloc(sizeof(*own), GFP_KERNEL_ACCOUNT);
	if (!own)
		return -ENOMEM;
	own->event = event;
	own->counter = (struct vpmu_counter){
		.event = wanted,
		.count = &event->count,
		.left = is_sampling_event(event) ? &event->hw.period_left : NULL,
		.period = &event->hw.sample_period,
		.overflow = take_sample,
		.follows_task = event->attach_state & PERF_ATTACH_TASK,
	};
	if (attr->freq && attr->sample_freq)
		guess_period(event);
	event->pmu_private = own;
	event->destroy = destroy_event;
	return 0;
}

static const struct pmu template = {
	.module = THIS_MODULE,
	.attr_groups = vpmu_attr_groups,
	.task_ctx_nr = perf_hw_context,
	.pmu_enable = vpmu_enable,
	.pmu_disable = vpmu_disable,
	.event_init = vpmu_event_init,
	.add = vpmu_add,
	.del = vpmu_del,
	.start = vpmu_start,
	.stop = vpmu_stop,
	.read = vpmu_read,
};

int __init vpmu_pmu_init(void)
{
	struct pmu *pmu = vpmu_lingering_register(&template);

	if (IS_ERR(pmu))
		return PTR_ERR(pmu);
	/* Events are refused until contexts from an earlier load have been taken over. */
	smp_store_release(&vpmu_pmu, pmu);
	return 0;
}

void vpmu_pmu_exit(void)
{
	vpmu_siblings_exit();
	vpmu_lingering_unregister(vpmu_pmu);
}

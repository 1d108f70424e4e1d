// SPDX-License-Identifier: GPL-2.0
/*
 * Holds the module while another PMU's events depend on ours.
 *
 * A software event in a group with one of ours moves to our PMU's context, and stays there when
 * ours is closed. Perf then calls our PMU at each switch, but holds no reference on its module.
 * Nothing tells us when such an event goes, so we look from time to time.
 */

#include <linux/module.h>
#include <linux/sched/signal.h>
#include <linux/version.h>
#include <linux/workqueue.h>

#include "vpmu.h"

#define BETWEEN_LOOKS (HZ / 10)

#if LINUX_VERSION_CODE < KERNEL_VERSION(6, 2, 0)
#define context_pmu(event)	((event)->ctx->pmu)
#define task_context(task)	((task)->perf_event_ctxp[perf_hw_context])
#else
#define context_pmu(event)	((event)->pmu_ctx->pmu)
#define task_context(task)	((task)->perf_event_ctxp)
#endif

static void look(struct work_struct *work);

/* It has a reference on the module for as long as it is pending or running. */
static DECLARE_DELAYED_WORK(next_look, look);
/* Each CPU's own context, once it has had an event of ours. */
static DEFINE_PER_CPU(struct perf_event_context *, cpu_context);

static bool is_ours(const struct pmu *pmu)
{
	return pmu->module == THIS_MODULE;
}

static bool has_dependants(struct perf_event_context *ctx)
{
	struct perf_event *event;
	unsigned long flags;
	bool found = false;

	if (!ctx)
		return false;
	raw_spin_lock_irqsave(&ctx->lock, flags);
	list_for_each_entry(event, &ctx->event_list, event_entry)
		found |= is_ours(context_pmu(event)) && !is_ours(event->pmu);
	raw_spin_unlock_irqrestore(&ctx->lock, flags);
	return found;
}

/* Passes a reference on to the next look, unless that has one. */
static void look_after(unsigned long delay)
{
	if (!schedule_delayed_work(&next_look, delay))
		module_put(THIS_MODULE);
}

static void look(struct work_struct *work)
{
	struct task_struct *process, *thread;
	bool found = false;
	unsigned int cpu;

	for_each_possible_cpu(cpu)
		found |= has_dependants(READ_ONCE(per_cpu(cpu_context, cpu)));
	rcu_read_lock();
	for_each_process_thread(process, thread)
		found |= has_dependants(READ_ONCE(task_context(thread)));
	rcu_read_unlock();

	if (found)
		look_after(BETWEEN_LOOKS);
	else
		module_put(THIS_MODULE);
}

/* Call as one of our events is destroyed, and so while it still holds the module. */
void vpmu_hold_for_siblings(struct perf_event *event)
{
	if (!has_dependants(event->ctx))
		return;
	if (!READ_ONCE(event->ctx->task))
		WRITE_ONCE(per_cpu(cpu_context, event->cpu), event->ctx);
	__module_get(THIS_MODULE);
	/* They are usually closed next. */
	look_after(1);
}

/* The last look may still be on its way out of the module. */
void vpmu_siblings_exit(void)
{
	cancel_delayed_work_sync(&next_look);
}

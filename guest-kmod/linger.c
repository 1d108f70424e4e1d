// SPDX-License-Identifier: GPL-2.0
/*
 * Registers a core PMU that can be unloaded, which perf does not expect.
 *
 * Before Linux 6.2 a task that has ever had a hardware event points to its PMU until it exits. So
 * there the struct is never freed, and the next load points those tasks to its own.
 */

#include <linux/delay.h>
#include <linux/sched/signal.h>
#include <linux/slab.h>
#include <linux/stop_machine.h>
#include <linux/version.h>

#include "vpmu.h"

#if LINUX_VERSION_CODE < KERNEL_VERSION(6, 2, 0)

/* Without this, perf lets a core PMU register once for each boot. */
#define CAPABILITIES PERF_PMU_CAP_HETEROGENEOUS_CPUS

static int __init adopt_contexts(void *pmu)
{
	struct task_struct *process, *thread;

	rcu_read_lock();
	for_each_process_thread(process, thread) {
		struct perf_event_context *ctx = READ_ONCE(thread->perf_event_ctxp[perf_hw_context]);

		if (ctx)
			ctx->pmu = pmu;
	}
	rcu_read_unlock();
	return 0;
}

/* A context switch rewrites the pointer, so none may be under way. */
static void __init take_over(struct pmu *pmu)
{
	stop_machine(adopt_contexts, pmu, NULL);
}

static void retire(struct pmu *pmu)
{
}

#else

#define CAPABILITIES 0

static void __init take_over(struct pmu *pmu)
{
}

static void retire(struct pmu *pmu)
{
	kfree(pmu);
}

#endif

struct pmu *__init vpmu_lingering_register(const struct pmu *template)
{
	struct pmu *pmu = kmemdup(template, sizeof(*pmu), GFP_KERNEL);
	int err;

	if (!pmu)
		return ERR_PTR(-ENOMEM);
	pmu->capabilities |= CAPABILITIES;
	err = perf_pmu_register(pmu, "cpu", PERF_TYPE_RAW);
	if (err) {
		kfree(pmu);
		return ERR_PTR(err);
	}
	take_over(pmu);
	return pmu;
}

void vpmu_lingering_unregister(struct pmu *pmu)
{
	/* Perf does not cancel its multiplexing timers. With no events, they fire once more. */
	msleep(2 * pmu->hrtimer_interval_ms);
	perf_pmu_unregister(pmu);
	retire(pmu);
}

// SPDX-License-Identifier: GPL-2.0
/*
 * The reserved counters: on each CPU, as many pinned perf events as the greediest session has.
 * Perf schedules a CPU's pinned events first, and the oldest first, so later ones cannot oust them.
 */

#include <linux/cpu.h>
#include <linux/module.h>

#include "vpmu_host.h"

static unsigned int limit = UINT_MAX;
module_param_named(counters, limit, uint, 0644);
MODULE_PARM_DESC(counters, "The most counters to reserve on each CPU (default 4, or 7 on Intel)");

DEFINE_PER_CPU(struct vh_slot[VPMU_HOST_MAX_COUNTERS], vh_slots);

/* Taken inside cpus_read_lock(), so the hotplug callbacks do without it. */
static DEFINE_MUTEX(pool_lock);
static LIST_HEAD(holders);
static unsigned int pool_size;
static enum cpuhp_state hotplug_state;

/* Returns whether the slot has a physical counter. */
static bool fill(int cpu, unsigned int index)
{
	struct vh_slot *slot = &per_cpu(vh_slots, cpu)[index];
	struct perf_event *event = slot->event;

	if (!event) {
		event = vh_event_create_placeholder(cpu, slot);
		if (IS_ERR(event))
			return false;
		slot->fires_at = 0;
		/* The hooks may use it at once. */
		smp_store_release(&slot->event, event);
	} else if (READ_ONCE(event->state) == PERF_EVENT_STATE_ERROR) {
		WRITE_ONCE(slot->revivals, slot->revivals + 1);
		perf_event_enable(event);
	}
	return READ_ONCE(event->state) == PERF_EVENT_STATE_ACTIVE;
}

/* No counter may be loaded in the slot. */
static void empty(int cpu, unsigned int index)
{
	struct perf_event *event = xchg(&per_cpu(vh_slots, cpu)[index].event, NULL);

	if (event)
		perf_event_release_kernel(event);
}

static bool fill_everywhere(unsigned int index)
{
	int cpu;

	for_each_online_cpu(cpu)
		if (!fill(cpu, index))
			return false;
	return true;
}

static void empty_everywhere(unsigned int index)
{
	int cpu;

	for_each_online_cpu(cpu)
		empty(cpu, index);
}

/* Gets the session as near to @wanted counters as the host allows, and revives any that it lost. */
int vh_pool_reserve(struct vh_session *session, unsigned int wanted)
{
	unsigned int index;
	int cpu;

	/* An event would need an encoding for each kind of core. */
	if (boot_cpu_has(X86_FEATURE_HYBRID_CPU))
		return -EOPNOTSUPP;
	wanted = min3(wanted, READ_ONCE(limit), (unsigned int)VPMU_HOST_MAX_COUNTERS);

	cpus_read_lock();
	mutex_lock(&pool_lock);
	if (list_empty(&session->holding))
		list_add(&session->holding, &holders);

	for (index = 0; index < pool_size; index++)
		for_each_online_cpu(cpu)
			fill(cpu, index);
	for (; pool_size < wanted; pool_size++) {
		if (!fill_everywhere(pool_size)) {
			empty_everywhere(pool_size);
			break;
		}
	}
	session->reserved = max(session->reserved, min(wanted, pool_size));
	mutex_unlock(&pool_lock);
	cpus_read_unlock();
	return 0;
}

/* The session must be watched no longer. */
void vh_pool_release(struct vh_session *session)
{
	struct vh_session *other;
	unsigned int needed = 0;

	cpus_read_lock();
	mutex_lock(&pool_lock);
	list_del_init(&session->holding);
	list_for_each_entry(other, &holders, holding)
		needed = max(needed, other->reserved);
	while (pool_size > needed)
		empty_everywhere(--pool_size);
	mutex_unlock(&pool_lock);
	cpus_read_unlock();
}

/* These two run in the CPU's own hotplug thread, so no vCPU is on it. */
static int cpu_came(unsigned int cpu)
{
	unsigned int index;

	for (index = 0; index < pool_size; index++)
		fill(cpu, index);
	return 0;
}

static int cpu_goes(unsigned int cpu)
{
	unsigned int index;

	for (index = 0; index < pool_size; index++)
		empty(cpu, index);
	return 0;
}

int __init vh_pool_init(void)
{
	int state = cpuhp_setup_state_nocalls(CPUHP_AP_ONLINE_DYN, "vpmu_host:online", cpu_came,
					      cpu_goes);

	if (state < 0)
		return state;
	/* A guest's three fixed counters take a slot each. */
	if (limit == UINT_MAX)
		limit = boot_cpu_data.x86_vendor == X86_VENDOR_INTEL ? 7 : 4;
	hotplug_state = state;
	return 0;
}

void vh_pool_exit(void)
{
	cpuhp_remove_state_nocalls(hotplug_state);
}

// SPDX-License-Identifier: GPL-2.0
/* Has the host's PMU driver check and encode events, so that this module knows no CPU's. */

#include <linux/cpu.h>
#include <linux/cred.h>
#include <linux/sched/task.h>

#include "vpmu_host.h"

/* The event, unit mask, edge, invert and counter mask. Not AnyThread, which shows a sibling. */
#define RAW_BITS	(boot_cpu_data.x86_vendor == X86_VENDOR_INTEL ? X86_RAW_EVENT_MASK : \
									 AMD64_RAW_EVENT_MASK)

static const struct vpmu_host_event placeholder = {
	/* No fixed counter can count this. */
	.type = PERF_TYPE_HARDWARE,
	.config = PERF_COUNT_HW_BRANCH_INSTRUCTIONS,
	.rings = VPMU_HOST_KERNEL | VPMU_HOST_USER,
	.state = VPMU_HOST_GUEST,
};

/*
 * An event on @cpu or, if that is -1, on the calling thread. Perf would judge it by the caller's
 * rights, but the caller is shown only what concerns its own guest.
 */
struct perf_event *vh_event_create(struct perf_event_attr *attr, int cpu,
				   perf_overflow_handler_t handler, void *context)
{
	struct cred *kernels = prepare_kernel_cred(&init_task);
	const struct cred *callers;
	struct perf_event *event;

	if (!kernels)
		return ERR_PTR(-ENOMEM);
	callers = override_creds(kernels);
	event = perf_event_create_kernel_counter(attr, cpu, cpu < 0 ? current : NULL, handler,
						 context);
	revert_creds(callers);
	put_cred(kernels);
	return event;
}

/* With no slot, the event never runs. */
static struct perf_event *create(const struct vpmu_host_event *event, int cpu, struct vh_slot *slot)
{
	struct perf_event_attr attr = {
		.size = sizeof(attr),
		.type = event->type,
		.config = event->config,
		.sample_period = VH_NEVER,
		.pinned = 1,
		.disabled = !slot,
		.exclude_kernel = !(event->rings & VPMU_HOST_KERNEL),
		.exclude_user = !(event->rings & VPMU_HOST_USER),
		.exclude_host = event->state == VPMU_HOST_GUEST,
		.exclude_guest = event->state == VPMU_HOST_HYPERVISOR,
	};

	return vh_event_create(&attr, cpu, vh_overflow, slot);
}

struct perf_event *vh_event_create_placeholder(int cpu, struct vh_slot *slot)
{
	return create(&placeholder, cpu, slot);
}

static int check(const struct vpmu_host_event *event)
{
	if (!event->rings || event->rings & ~(VPMU_HOST_KERNEL | VPMU_HOST_USER))
		return -EINVAL;
	if (event->state > VPMU_HOST_HYPERVISOR)
		return -EINVAL;
	if (event->state == VPMU_HOST_HYPERVISOR && !perfmon_capable())
		return -EACCES;
	if (event->type == PERF_TYPE_RAW)
		return event->config & ~RAW_BITS ? -EINVAL : 0;
	if (event->type != PERF_TYPE_HARDWARE && event->type != PERF_TYPE_HW_CACHE)
		return -EINVAL;
	/* The upper half could name another PMU. */
	return upper_32_bits(event->config) ? -EINVAL : 0;
}

/*
 * Perf would move a slot with one of these events to a fixed counter, and the host could then take
 * its general one. INV keeps it off, and the CPU ignores that bit while CMASK is zero (SDM volume
 * 3B, "IA32_PERFEVTSELx MSRs").
 */
static u64 for_a_general_counter(u64 config)
{
	if (boot_cpu_data.x86_vendor != X86_VENDOR_INTEL)
		return config;
	switch (config & X86_RAW_EVENT_MASK) {
	case 0x003c:	/* cycles */
	case 0x00c0:	/* instructions */
	case 0x013c:	/* reference cycles */
		return config | ARCH_PERFMON_EVENTSEL_INV;
	default:
		return config;
	}
}

static int ask_driver(const struct vpmu_host_event *event, struct vh_encoding *encoding)
{
	struct perf_event *model, *plain;
	int err = 0, cpu;

	cpus_read_lock();
	cpu = raw_smp_processor_id();
	plain = create(&placeholder, cpu, NULL);
	if (IS_ERR(plain)) {
		err = -ENODEV;
		goto unlock;
	}
	model = create(event, cpu, NULL);
	if (IS_ERR(model)) {
		err = PTR_ERR(model) == -ENOMEM ? -ENOMEM : -ENOENT;
		goto release;
	}
	/* A slot is one counter and its select. Some events need a pair, or another register. */
	if (model->pmu != plain->pmu || model->hw.flags != plain->hw.flags ||
	    model->hw.extra_reg.idx != plain->hw.extra_reg.idx)
		err = -EOPNOTSUPP;
	*encoding = (struct vh_encoding){ for_a_general_counter(model->hw.config), event->state };
	perf_event_release_kernel(model);
release:
	perf_event_release_kernel(plain);
unlock:
	cpus_read_unlock();
	return err;
}

/* A guest that multiplexes asks for the same few events at every tick, so they are remembered. */
const struct vh_encoding *vh_event_find(const struct vh_session *session,
					const struct vpmu_host_event *event)
{
	unsigned int i;

	for (i = 0; i < min_t(unsigned int, session->next_known, VH_KNOWN_EVENTS); i++)
		if (!memcmp(&session->known[i].event, event, sizeof(*event)))
			return &session->known[i].encoding;
	return NULL;
}

int vh_event_encode(struct vh_session *session, const struct vpmu_host_event *event,
		    struct vh_encoding *encoding)
{
	const struct vh_encoding *known;
	unsigned int i;
	int err;

	err = check(event);
	if (err)
		return err;
	known = vh_event_find(session, event);
	if (known) {
		*encoding = *known;
		return 0;
	}
	err = ask_driver(event, encoding);
	if (err || session->thread != current)
		return err;
	i = session->next_known++ % VH_KNOWN_EVENTS;
	session->known[i].event = *event;
	session->known[i].encoding = *encoding;
	return 0;
}

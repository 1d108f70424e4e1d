// SPDX-License-Identifier: GPL-2.0 OR Apache-2.0
/*
 * Serves a guest's PMU accesses by its VMM's plan. It knows no vendor and no policy: whatever the
 * plan does not cover is declined, with no effect on the guest.
 *
 * Both the guest and the VMM are hostile, and another thread may change the plan at any time. So
 * each index is masked where it is used, and each loop has a constant bound.
 */

#include "plan.h"

#define AT(array, index)	((array)[(index) & (sizeof(array) / sizeof(*(array)) - 1)])
#define ONCE(field)		(*(const volatile __typeof__(field) *)&(field))
#define EVENT_OF(program)	((program) & (VPMU_PLAN_EVENTS - 1U))
#define NO_SLOT			VPMU_PLAN_SLOTS

/* For masks of counters and of slots. */
#define for_each_bit(index, mask) \
	for (index = 0, rest = (__u16)(mask); rest && (index = __builtin_ctz(rest), 1); \
	     rest &= rest - 1)

/* Whatever the plan says. */
#define SHORTEST_PMI_GAP_NS	10000

/* The paravirt model's page and commands, as in guest-kmod/paravirt.h. */
#define PV_PAGE_SIZE		4096
#define PV_INTERRUPTED		0
#define PV_READINGS		8
#define PV_RELOADS		408
#define PV_DUES			536
#define PV_COMMANDS		1024
#define PV_RELOADED		2
/* A head, with its size, kind and no status. */
#define PV_START		(40 | 2 << 16)
#define PV_STOP			(16 | 3 << 16)
#define PV_START_RELOADING	(40 | 5 << 16)
/* A stop, and a start for each counter. */
#define PV_MOST_WORDS		(2 + 5 * VPMU_PLAN_COUNTERS)

struct programs {
	__u8 of[VPMU_PLAN_COUNTERS];
};

static struct programs *programs_of(struct vpmu_plan *plan)
{
	return (struct programs *)plan->programs;
}

static unsigned int nr_counters(const struct vpmu_plan *plan)
{
	return ((ONCE(plan->nr_counters) - 1) & (VPMU_PLAN_COUNTERS - 1)) + 1;
}

static __u64 since(__u64 then, __u64 now)
{
	return now > then ? now - then : 0;
}

static void add(struct vpmu_plan *plan, unsigned int index, __u64 events)
{
	const struct vpmu_plan_counter *counter = &plan->counters[index];
	__u64 *value = &plan->readings[index].value;

	*value += events;
	if (*value < counter->due)
		return;
	*value &= plan->value_mask;
	plan->cells[VPMU_PLAN_STATUS] |= counter->bit;
	if (plan->programs[index] & VPMU_PLAN_INTERRUPTS)
		plan->unsignalled |= counter->bit;
}

/* Brings the running counters up to date. If a slot has missed events, it changes nothing. */
static bool advance(struct vp_run *run)
{
	struct vpmu_plan *plan = run->plan;
	unsigned int active = ONCE(plan->active), index, rest;
	__u64 counts[VPMU_PLAN_SLOTS], elapsed;

	for_each_bit(index, active)
		if (!vp_host_read(run, index, &counts[index]))
			return false;

	elapsed = since(plan->advanced_ns, run->now);
	plan->advanced_ns += elapsed;
	for_each_bit(index, ONCE(plan->running)) {
		unsigned int slot = plan->counters[index].slot & (VPMU_PLAN_SLOTS - 1);

		if (active >> slot & 1)
			add(plan, index, counts[slot] - plan->slots[slot].count);
		plan->readings[index].counted_ns += elapsed;
	}
	for_each_bit(index, active)
		plan->slots[index].count = counts[index];
	return true;
}

static unsigned int slot_of(const struct vpmu_plan *plan, unsigned int event)
{
	unsigned int slot = plan->events[event].slot & (VPMU_PLAN_SLOTS - 1);

	return plan->lent >> slot & 1 && plan->slots[slot].event == event ? slot : NO_SLOT;
}

/* Gives the event a lent slot that is not @busy. */
static unsigned int take_slot(struct vp_run *run, unsigned int index, unsigned int busy)
{
	struct vpmu_plan *plan = run->plan;
	struct vpmu_plan_event *event = &plan->events[index];
	__u16 idle = ONCE(plan->lent) & ~busy;
	unsigned int slot;

	if (!idle)
		return NO_SLOT;
	slot = __builtin_ctz(idle);
	if (!vp_host_retarget(run, slot, event->kind, event->rings, event->config))
		return NO_SLOT;
	plan->slots[slot] = (struct vpmu_plan_slot){ .alarm = VPMU_PLAN_NEVER, .event = index };
	event->slot = slot;
	return slot;
}

/* Runs exactly the @enabled counters that have @programs, or else changes no counter. */
static bool reprogram(struct vp_run *run, struct programs programs, __u64 enabled)
{
	unsigned int running = 0, nr_running = 0, homeless = 0, active = 0, index, rest, slot;
	struct vpmu_plan *plan = run->plan;
	unsigned int counters = enabled ? nr_counters(plan) : 0;
	__u8 slots[VPMU_PLAN_COUNTERS];

	for (index = 0; index < counters; index++) {
		if (!programs.of[index] || !(enabled & plan->counters[index].bit))
			continue;
		if (programs.of[index] & VPMU_PLAN_UNKNOWN || ++nr_running > plan->max_running)
			return false;
		running |= 1 << index;
		slots[index] = slot = slot_of(plan, EVENT_OF(programs.of[index]));
		if (slot == NO_SLOT)
			homeless |= 1 << index;
		else
			active |= 1 << slot;
	}
	for_each_bit(index, homeless) {
		slot = slot_of(plan, EVENT_OF(programs.of[index]));
		if (slot == NO_SLOT)
			slot = take_slot(run, EVENT_OF(programs.of[index]), active | plan->active);
		if (slot == NO_SLOT)
			return false;
		slots[index] = slot;
		active |= 1 << slot;
	}
	/* An idle slot goes on counting. */
	for_each_bit(slot, active & ~ONCE(plan->active))
		if (!vp_host_read(run, slot, &plan->slots[slot].count))
			return false;

	for_each_bit(index, running)
		plan->counters[index].slot = slots[index];
	plan->counter_ns += plan->nr_running * since(plan->charged_ns, run->now);
	plan->charged_ns = run->now;
	plan->nr_running = nr_running;
	plan->running = running;
	plan->active = active;
	plan->used |= active;
	*programs_of(plan) = programs;
	plan->cells[VPMU_PLAN_ENABLED] = enabled;
	return true;
}

/* An alarm that is too early stays: moving it costs more than the one exit that it can cause. */
static inline void set_alarms(struct vp_run *run)
{
	struct vpmu_plan *plan = run->plan;
	unsigned int index, rest;

	for_each_bit(index, ONCE(plan->running)) {
		__u64 distance = plan->counters[index].due - plan->readings[index].value;
		unsigned int place = plan->counters[index].slot & (VPMU_PLAN_SLOTS - 1);
		struct vpmu_plan_slot *slot = &plan->slots[place];

		if (distance >= VPMU_PLAN_NEVER || !(plan->programs[index] & VPMU_PLAN_INTERRUPTS))
			continue;
		if (slot->alarm <= slot->count || slot->count + distance < slot->alarm) {
			slot->alarm = slot->count + distance;
			vp_host_set_alarm(run, place, slot->alarm);
		}
	}
}

static bool is_choice(const struct vpmu_plan *plan, unsigned int index, __u32 group, __u64 value)
{
	return index < plan->nr_choices && AT(plan->choices, index).value == value &&
	       AT(plan->choices, index).group == group;
}

/* A counter mostly gets what it had last time, so the search starts there. */
static inline const struct vpmu_plan_choice *
find_choice(struct vpmu_plan *plan, unsigned int counter, __u32 group, __u64 value)
{
	__u16 *last = &AT(plan->counters, counter).choice;
	unsigned int index = ONCE(*last), next = 0;

	while (!is_choice(plan, index, group, value)) {
		if (next == VPMU_PLAN_CHOICES)
			return (void *)0;
		index = next++;
	}
	*last = index;
	return &AT(plan->choices, index);
}

static bool write_select(struct vp_run *run, const struct vpmu_plan_rule *rule, __u64 value)
{
	struct vpmu_plan *plan = run->plan;
	const struct vpmu_plan_choice *choice = find_choice(plan, rule->target, rule->group, value);
	struct programs programs = *programs_of(plan);
	unsigned int index;

	if (!choice)
		return false;
	for (index = 0; index < sizeof(choice->programs) && index < rule->width; index++)
		AT(programs.of, rule->target + index) = choice->programs[index];
	if (!reprogram(run, programs, plan->cells[VPMU_PLAN_ENABLED]))
		return false;
	AT(plan->cells, VPMU_PLAN_SELECTS + rule->target) = value;
	return true;
}

static bool publish(struct vp_run *run)
{
	struct vpmu_plan *plan = run->plan;

	return vp_host_copy_out(run, plan->page_address + PV_READINGS, plan->readings,
				nr_counters(plan) * sizeof(*plan->readings));
}

/* Serves a batch of starts and stops, in which no counter is started twice. */
static bool run_commands(struct vp_run *run, unsigned int nr_words)
{
	unsigned int started = 0, changed = 0, at = 0, index, rest;
	struct vpmu_plan *plan = run->plan;
	struct programs programs = *programs_of(plan);
	__u32 absent = ~0U << nr_counters(plan);
	__u8 starts[VPMU_PLAN_COUNTERS];
	__u64 words[PV_MOST_WORDS];

	if (nr_words > PV_MOST_WORDS ||
	    !vp_host_copy_in(run, words, plan->page_address + PV_COMMANDS, 8 * nr_words))
		return false;
	if (nr_words >= 2 && words[0] == PV_STOP) {
		if (words[1] >> 32 || words[1] & absent)
			return false;
		changed = words[1];
		for_each_bit(index, changed)
			programs.of[index] = 0;
		at = 2;
	}
	for (; at + 5 <= nr_words; at += 5) {
		__u32 type = words[at + 1], rings = words[at + 1] >> 32, counter = words[at + 4];
		const struct vpmu_plan_choice *choice;

		if ((words[at] != PV_START && words[at] != PV_START_RELOADING) ||
		    (type | rings) > 0xff || counter >= VPMU_PLAN_COUNTERS)
			return false;
		index = counter & (VPMU_PLAN_COUNTERS - 1);
		choice = find_choice(plan, index, type << 8 | rings, words[at + 2]);
		if (!choice || (words[at + 4] >> 32 | 1 << index) & absent || started >> index & 1)
			return false;
		programs.of[index] = choice->programs[0] | (words[at + 3] ? VPMU_PLAN_INTERRUPTS : 0);
		started |= 1 << index;
		starts[index] = at;
	}
	if (at != nr_words || !reprogram(run, programs, ~0ULL))
		return false;

	plan->unsignalled &= ~(__u64)(changed | started);
	for_each_bit(index, started) {
		const __u64 *start = &words[starts[index]];

		plan->readings[index] = (struct vpmu_plan_reading){};
		plan->counters[index].due = start[3] ?: ~0ULL;
		plan->counters[index].peers = start[4] >> 32;
		plan->counters[index].reloads = start[0] == PV_START_RELOADING;
	}
	return true;
}

static bool ring_doorbell(struct vp_run *run, __u64 value)
{
	struct vpmu_plan *plan = run->plan;
	__u64 length = value - plan->page;

	if (length >= PV_PAGE_SIZE || length % 8 || (length && !run_commands(run, length / 8)))
		return false;
	plan->is_unpublished = !publish(run);
	return true;
}

static bool has_programs(const struct vpmu_plan *plan)
{
	unsigned int index;

	for (index = 0; index < VPMU_PLAN_COUNTERS; index++)
		if (plan->programs[index])
			return true;
	return false;
}

static bool serve_write(struct vp_run *run, const struct vpmu_plan_rule *rule, __u64 value)
{
	struct vpmu_plan *plan = run->plan;

	if (value & ~rule->valid)
		return false;
	switch (rule->operation) {
	case VPMU_PLAN_DOORBELL:
		return ring_doorbell(run, value);
	case VPMU_PLAN_WRITE_ENABLED:
		return reprogram(run, *programs_of(plan), value);
	case VPMU_PLAN_WRITE_SELECT:
		return write_select(run, rule, value);
	case VPMU_PLAN_WRITE_COUNTER:
		AT(plan->readings, rule->target).value = value & plan->value_mask;
		return true;
	case VPMU_PLAN_WRITE_NARROW:
		AT(plan->readings, rule->target).value = (__s32)value & plan->value_mask;
		return true;
	case VPMU_PLAN_CLEAR_STATUS:
		/* Otherwise it may be a driver's reset. */
		if (!has_programs(plan))
			return false;
		plan->cells[VPMU_PLAN_STATUS] &= ~value;
		plan->unsignalled &= ~value;
		return true;
	default:
		return false;
	}
}

/* A write that leaves the PMU enabled is taken to end the PMI's handler. */
static void end_service(struct vp_run *run)
{
	struct vpmu_plan_pmi *pmi = &run->plan->pmi;
	__u64 earlier = pmi->handler_ns[1], took = since(pmi->raised_ns, run->now);

	pmi->is_in_service = false;
	pmi->serviced_ns = run->now;
	pmi->handler_ns[0] = earlier;
	pmi->handler_ns[1] = took;
	/* A PMI that comes sooner after a handler than that took may be part of a storm. */
	if (pmi->not_before_ns != ~0ULL)
		pmi->not_before_ns = run->now + (took < earlier ? took : earlier);
}

static bool serve(struct vp_run *run, const struct vpmu_plan_rule *rule, __u64 *value)
{
	struct vpmu_plan *plan = run->plan;

	switch (rule->operation) {
	case VPMU_PLAN_READ_CELL:
		*value = AT(plan->cells, rule->target);
		return true;
	case VPMU_PLAN_READ_COUNTER:
		*value = AT(plan->readings, rule->target).value;
		return true;
	default:
		if (!serve_write(run, rule, *value))
			return false;
		if (plan->pmi.is_in_service && plan->cells[VPMU_PLAN_ENABLED])
			end_service(run);
		return true;
	}
}

/* Moves each counter that has overflowed on by the period in the guest's page, and says so there. */
static bool reload(struct vp_run *run)
{
	struct vpmu_plan *plan = run->plan;
	__u64 page = plan->page_address, dues[VPMU_PLAN_COUNTERS], word;
	unsigned int overflowed = ONCE(plan->unsignalled), index, rest;

	if (!vp_host_copy_in(run, &word, page + PV_INTERRUPTED, 8) || word)
		return false;
	for_each_bit(index, overflowed) {
		__u64 value = plan->readings[index].value;

		if (!plan->counters[index].reloads ||
		    !vp_host_copy_in(run, &word, page + PV_RELOADS + 8 * index, 8))
			return false;
		dues[index] = plan->counters[index].due + word;
		if (dues[index] <= value)
			dues[index] = value + word;
		if (dues[index] <= value)
			return false;
	}
	for_each_bit(index, overflowed)
		if (!vp_host_copy_out(run, page + PV_DUES + 8 * index, &dues[index], 8))
			return false;
	word = PV_RELOADED;
	if (!publish(run) || !vp_host_copy_out(run, page + PV_INTERRUPTED, &word, 8))
		return false;
	for_each_bit(index, overflowed)
		plan->counters[index].due = dues[index];
	return true;
}

static __attribute__((__noinline__)) bool raise_pmi(struct vp_run *run)
{
	struct vpmu_plan *plan = run->plan;
	struct vpmu_plan_pmi *pmi = &plan->pmi;
	__u64 now = run->now;

	if (plan->is_masked || pmi->is_in_service || now < pmi->not_before_ns ||
	    now < run->earliest_pmi || pmi->paid_up_ns > now + pmi->burst_ns ||
	    (plan->is_paravirt && !reload(run)))
		return false;
	run->earliest_pmi = now + SHORTEST_PMI_GAP_NS;
	pmi->paid_up_ns = (pmi->paid_up_ns > now ? pmi->paid_up_ns : now) + pmi->interval_ns;
	pmi->not_before_ns = now + pmi->gap_ns;
	pmi->is_in_service = !plan->is_paravirt;
	pmi->raised_ns = now;
	pmi->serviced_ns = 0;
	pmi->raised++;
	pmi->signalled = plan->unsignalled;
	plan->unsignalled = 0;
	return true;
}

static unsigned int give_up(struct vpmu_plan *plan)
{
	plan->is_on = false;
	return VP_RETURN;
}

/* The last step before the guest runs again. */
static inline unsigned int settle(struct vp_run *run)
{
	struct vpmu_plan *plan = run->plan;
	bool wants_pmi = plan->unsignalled;

	if (wants_pmi && !raise_pmi(run))
		return give_up(plan);
	set_alarms(run);
	return wants_pmi ? VP_RAISE : 0;
}

static unsigned int credited_rings(const struct vpmu_plan *plan, unsigned int index)
{
	return plan->events[EVENT_OF(plan->programs[index])].credited;
}

/* Whether a running counter counts the instruction in one ring, and not in the other. */
static bool ring_matters(const struct vpmu_plan *plan)
{
	unsigned int index, rest;

	for_each_bit(index, ONCE(plan->running))
		if (credited_rings(plan, index) % (VP_KERNEL | VP_USER))
			return true;
	return false;
}

static const struct vpmu_plan_rule *find_rule(const struct vpmu_plan *plan, __u64 key)
{
	unsigned int first = VPMU_PLAN_HASH(key), place;

	for (place = first; place < first + VPMU_PLAN_RULES && AT(plan->rules, place).key; place++)
		if (AT(plan->rules, place).key == key)
			return &AT(plan->rules, place);
	return (void *)0;
}

unsigned int vp_access(struct vp_run *run, __u64 key, __u64 *value, unsigned int rings)
{
	struct vpmu_plan *plan = run->plan;
	const struct vpmu_plan_rule *rule = find_rule(plan, key);
	unsigned int index, rest;

	if (!rule)
		return 0;
	if (rule->operation == VPMU_PLAN_WATCH_MASK) {
		plan->is_masked = *value & ~rule->valid;
		return 0;
	}
	if (!plan->is_on)
		return VP_DECLINED;
	plan->accesses++;
	if ((rings == (VP_KERNEL | VP_USER) && ring_matters(plan)) || !advance(run) ||
	    !serve(run, rule, value))
		return VP_DECLINED | give_up(plan);
	if (plan->is_unpublished)
		return VP_SERVED | give_up(plan);
	/* The CPU never saw the instruction retire. */
	for_each_bit(index, ONCE(plan->running))
		if (credited_rings(plan, index) & rings)
			add(plan, index, 1);
	return VP_SERVED | settle(run);
}

unsigned int vp_poll(struct vp_run *run)
{
	return run->plan->is_on && advance(run) ? settle(run) : give_up(run->plan);
}

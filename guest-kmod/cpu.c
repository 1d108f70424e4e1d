// SPDX-License-Identifier: GPL-2.0
/*
 * Each CPU's counters, and its page and doorbell.
 *
 * Starts wait for the end of their batch, and share one exit. A stop cannot wait, since its caller
 * wants the count; so the first one also stops the counters that are likely to follow, and the
 * end of the batch restarts any that did not.
 *
 * At an overflow the VMM either pauses the counters, or reloads the period that we have left in the
 * page. After a reload the handler needs no doorbell, unless perf has changed its mind.
 *
 * Each doorbell names its page, so there is nothing to set up when a CPU comes online. Its first
 * batch stops and resumes whatever an earlier kernel has left behind, as one that crashed does.
 */

#include <linux/gfp.h>
#include <linux/percpu.h>
#include <linux/reboot.h>
#include <linux/version.h>
#include <asm/msr.h>
#include <asm/nmi.h>
#include <asm/processor.h>

#include "vpmu.h"

#if LINUX_VERSION_CODE < KERNEL_VERSION(6, 16, 0)
#define cpuid_base_hypervisor	hypervisor_cpuid_base
#define wrmsrq			wrmsrl
#else
#include <asm/cpuid/api.h>
#endif

/* In masks of slots, this stands for the trace. */
#define TRACE	BIT(VPMU_PV_COUNTERS)
#define SPANS	64

/* It takes a third of the instructions of for_each_set_bit(), and reads @slots only once. */
#define for_each_slot(slot, slots) \
	for (unsigned long rest = (slots) & ~TRACE; rest && (slot = __ffs(rest), 1); rest &= rest - 1)

/**
 * struct vpmu_cpu - one CPU's side of the interface
 * @page: shared with the VMM
 * @counters: by slot
 * @seen: how much of each slot's reading has been passed on to its counter
 * @trace: the one that is on this CPU, or NULL
 * @trace_seen: as @seen
 * @taken: slots that have a counter
 * @wanted: those that should be running
 * @running: those that are
 * @stale: slots that only the VMM still takes to be running
 * @length: bytes of commands in the page
 * @depth: nesting of batches
 * @resume: VPMU_PV_RESUME while the VMM has the counters paused for its interrupt
 * @missed_reload: whether the VMM has reloaded a period during a batch
 * @is_shut_down: whether another kernel may get @page, so that nothing may start
 */
struct vpmu_cpu {
	struct vpmu_pv_page *page;
	struct vpmu_counter *counters[VPMU_PV_COUNTERS];
	struct vpmu_pv_reading seen[VPMU_PV_COUNTERS];
	struct vpmu_trace *trace;
	struct vpmu_pv_trace_reading trace_seen;
	unsigned long taken;
	unsigned long wanted;
	unsigned long running;
	unsigned long stale;
	unsigned int length;
	unsigned int depth;
	unsigned int resume;
	bool missed_reload;
	bool is_shut_down;
};

static_assert(sizeof(struct vpmu_pv_page) == PAGE_SIZE);
static_assert(sizeof(struct vpmu_pv_stop) + VPMU_PV_COUNTERS * sizeof(struct vpmu_pv_start) +
	      sizeof(struct vpmu_pv_trace) + SPANS * sizeof(struct vpmu_pv_span) <=
	      sizeof_field(struct vpmu_pv_page, commands));

static DEFINE_PER_CPU(struct vpmu_cpu, vpmu_cpu);
static u32 doorbell_msr __read_mostly;
static bool can_reload __read_mostly;
unsigned int vpmu_nr_counters __read_mostly;
bool vpmu_can_trace __read_mostly;
bool vpmu_can_stack __read_mostly;

static __always_inline void *add_command(struct vpmu_cpu *cpu, u16 kind, u16 size)
{
	struct vpmu_pv_head *head = (void *)&cpu->page->commands[cpu->length];

	memset(head, 0, size);
	head->size = size;
	head->kind = kind;
	cpu->length += size;
	return head;
}

static void add_stop(struct vpmu_cpu *cpu, unsigned long slots)
{
	struct vpmu_pv_stop *stop = add_command(cpu, VPMU_PV_STOP, sizeof(*stop));

	stop->counters = slots & ~TRACE;
	if (slots & TRACE)
		add_command(cpu, VPMU_PV_TRACE, sizeof(struct vpmu_pv_trace));
}

static void add_trace(struct vpmu_cpu *cpu)
{
	struct vpmu_pv_trace *start = add_command(cpu, VPMU_PV_TRACE, sizeof(*start));
	size_t size = vpmu_trace_lend(cpu->trace, start->spans, SPANS) * sizeof(*start->spans);

	start->rings = cpu->trace->rings;
	start->head.size += size;
	cpu->length += size;
	cpu->trace_seen = (struct vpmu_pv_trace_reading){};
}

static void add_start(struct vpmu_cpu *cpu, unsigned int slot)
{
	struct vpmu_pv_start *start = add_command(cpu, VPMU_PV_START, sizeof(*start));
	const struct vpmu_counter *counter = cpu->counters[slot];
	unsigned int peer;

	start->event = counter->event;
	start->counter = slot;
	/* An overflow that its last stop came before is due at once. */
	if (counter->left)
		start->period = max_t(s64, local64_read(counter->left), 1);
	/* That one comes during this batch, where only a pause keeps it for later. */
	if (can_reload && counter->period && start->period > 1) {
		start->head.kind = VPMU_PV_START_RELOADING;
		cpu->page->reloads[slot] = *counter->period;
	}
	cpu->page->dues[slot] = start->period;
	for_each_slot(peer, counter->group ? cpu->wanted : 0) {
		if (cpu->counters[peer]->group == counter->group)
			start->peers |= BIT(peer);
	}
	cpu->seen[slot] = (struct vpmu_pv_reading){};
}

static inline void ring(struct vpmu_cpu *cpu, unsigned int flags)
{
	wrmsrq(doorbell_msr, __pa(cpu->page) | cpu->length | flags);
	cpu->length = 0;
}

/* Passes on what the VMM last wrote to the page. */
static void collect(struct vpmu_cpu *cpu)
{
	unsigned int slot;

	for_each_slot(slot, cpu->running) {
		const struct vpmu_pv_reading *shared = &cpu->page->readings[slot];
		struct vpmu_counter *counter = cpu->counters[slot];
		struct vpmu_pv_reading *seen = &cpu->seen[slot];
		struct vpmu_pv_reading now = {
			.count = READ_ONCE(shared->count),
			.counted_ns = READ_ONCE(shared->counted_ns),
			.missed_ns = READ_ONCE(shared->missed_ns),
		};

		local64_add(now.count - seen->count, counter->count);
		if (counter->left)
			local64_sub(now.count - seen->count, counter->left);
		counter->counted_ns += now.counted_ns - seen->counted_ns;
		counter->missed_ns += now.missed_ns - seen->missed_ns;
		*seen = now;
	}
	if (cpu->running & TRACE) {
		struct vpmu_pv_trace_reading now = {
			.recorded = READ_ONCE(cpu->page->trace.recorded),
			.dropped = READ_ONCE(cpu->page->trace.dropped),
		};

		vpmu_trace_advance(cpu->trace, now.recorded - cpu->trace_seen.recorded,
				   now.dropped - cpu->trace_seen.dropped);
		cpu->trace_seen = now;
	}
}

static bool has_changed(const struct vpmu_cpu *cpu)
{
	return cpu->wanted != cpu->running || cpu->stale;
}

/* Makes the VMM run exactly the counters that are wanted. */
static void commit(struct vpmu_cpu *cpu, unsigned int flags)
{
	unsigned long running = cpu->is_shut_down ? 0 : cpu->wanted;
	unsigned long starting = running & ~cpu->running;
	unsigned int slot;

	if (cpu->stale & ~starting)
		add_stop(cpu, cpu->stale & ~starting);
	for_each_slot(slot, starting)
		add_start(cpu, slot);
	if (starting & TRACE)
		add_trace(cpu);
	cpu->running = running;
	cpu->stale = 0;
	if (cpu->length || flags)
		ring(cpu, flags);
}

/* The next commit() restarts those that are still wanted. */
static void stop_now(struct vpmu_cpu *cpu, unsigned long slots)
{
	add_stop(cpu, slots);
	ring(cpu, 0);
	collect(cpu);
	cpu->running &= ~slots;
}

void vpmu_batch_begin(void)
{
	__this_cpu_inc(vpmu_cpu.depth);
	barrier();
}

void vpmu_batch_end(void)
{
	struct vpmu_cpu *cpu = this_cpu_ptr(&vpmu_cpu);

	if (cpu->depth == 1 && has_changed(cpu))
		commit(cpu, 0);
	barrier();
	cpu->depth--;
	barrier();
	/* The VMM now repeats the interrupt that came during the batch, if its cause remains. */
	if (!cpu->depth && cpu->resume) {
		cpu->resume = 0;
		ring(cpu, VPMU_PV_RESUME);
	}
	/* A restart makes it repeat one for which it reloaded. */
	if (unlikely(cpu->missed_reload) && !cpu->depth) {
		vpmu_batch_begin();
		cpu->missed_reload = false;
		stop_now(cpu, cpu->running & ~TRACE);
		vpmu_batch_end();
	}
}

struct vpmu_pv_page *vpmu_this_page(void)
{
	return __this_cpu_read(vpmu_cpu.page);
}

unsigned int vpmu_free_slots(void)
{
	return vpmu_nr_counters - hweight_long(__this_cpu_read(vpmu_cpu.taken));
}

void vpmu_counter_add(struct vpmu_counter *counter)
{
	struct vpmu_cpu *cpu = this_cpu_ptr(&vpmu_cpu);

	counter->slot = ffz(cpu->taken);
	cpu->counters[counter->slot] = counter;
	__set_bit(counter->slot, &cpu->taken);
}

void vpmu_counter_del(struct vpmu_counter *counter)
{
	vpmu_counter_stop(counter);
	__clear_bit(counter->slot, &this_cpu_ptr(&vpmu_cpu)->taken);
}

void vpmu_counter_start(struct vpmu_counter *counter)
{
	__set_bit(counter->slot, &this_cpu_ptr(&vpmu_cpu)->wanted);
}

static void stop(struct vpmu_cpu *cpu, unsigned long unwanted, bool follows_task)
{
	unsigned long stopping = cpu->running;
	unsigned int slot;

	cpu->wanted &= ~unwanted;
	if (!(cpu->running & unwanted))
		return;

	/* The task's always go: perf takes them off before it takes off the CPU's. */
	for_each_slot(slot, cpu->running) {
		if (follows_task && !cpu->counters[slot]->follows_task)
			stopping &= ~BIT(slot);
	}
	if (follows_task && cpu->trace && !cpu->trace->follows_task)
		stopping &= ~TRACE;
	stop_now(cpu, stopping);
}

void vpmu_counter_stop(struct vpmu_counter *counter)
{
	stop(this_cpu_ptr(&vpmu_cpu), BIT(counter->slot), counter->follows_task);
}

bool vpmu_is_tracing(void)
{
	return __this_cpu_read(vpmu_cpu.trace);
}

void vpmu_trace_start(struct vpmu_trace *trace)
{
	struct vpmu_cpu *cpu = this_cpu_ptr(&vpmu_cpu);

	cpu->trace = trace;
	cpu->wanted |= TRACE;
}

void vpmu_trace_stop(void)
{
	struct vpmu_cpu *cpu = this_cpu_ptr(&vpmu_cpu);

	stop(cpu, TRACE, cpu->trace->follows_task);
	cpu->trace = NULL;
}

void vpmu_counters_update(void)
{
	struct vpmu_cpu *cpu = this_cpu_ptr(&vpmu_cpu);

	if (cpu->running) {
		ring(cpu, 0);
		collect(cpu);
	}
}

int vpmu_probe(const struct vpmu_pv_event *event)
{
	struct vpmu_pv_probe *probe;
	struct vpmu_cpu *cpu;
	unsigned long flags;
	u32 status;

	local_irq_save(flags);
	vpmu_batch_begin();
	cpu = this_cpu_ptr(&vpmu_cpu);
	probe = add_command(cpu, VPMU_PV_PROBE, sizeof(*probe));
	probe->event = *event;
	ring(cpu, 0);
	status = READ_ONCE(probe->head.status);
	vpmu_batch_end();
	local_irq_restore(flags);

	if (status == VPMU_PV_DONE)
		return 0;
	return status == VPMU_PV_INVALID ? -EINVAL : -EOPNOTSUPP;
}

static void handle_overflows(struct vpmu_cpu *cpu, struct pt_regs *regs)
{
	unsigned int slot;

	for_each_slot(slot, cpu->wanted) {
		struct vpmu_counter *counter = cpu->counters[slot];

		/* One counter's overflow may have stopped another. */
		if (cpu->wanted & BIT(slot) && counter->left && local64_read(counter->left) <= 0)
			counter->overflow(counter, regs);
	}
}

/* Leaves the next periods in the page, and stops the counters whose next overflow the VMM has wrong. */
static void follow_reload(struct vpmu_cpu *cpu)
{
	unsigned long astray = 0;
	unsigned int slot;

	for_each_slot(slot, cpu->running) {
		const struct vpmu_counter *counter = cpu->counters[slot];

		if (!counter->left || !counter->period)
			continue;
		WRITE_ONCE(cpu->page->reloads[slot], *counter->period);
		if (READ_ONCE(cpu->page->dues[slot]) - cpu->seen[slot].count !=
		    local64_read(counter->left))
			astray |= BIT(slot);
	}
	if (unlikely(astray))
		stop_now(cpu, astray);
}

static int handle_nmi(unsigned int type, struct pt_regs *regs)
{
	struct vpmu_cpu *cpu = this_cpu_ptr(&vpmu_cpu);
	u64 cause = xchg(&cpu->page->interrupted, 0);

	if (!cause)
		return NMI_DONE;
	if (cpu->depth) {
		if (cause == VPMU_PV_RELOADED)
			cpu->missed_reload = true;
		else
			cpu->resume = VPMU_PV_RESUME;
		return NMI_HANDLED;
	}

	/* The readings are fresh. */
	cpu->depth++;
	collect(cpu);
	if (cause == VPMU_PV_RELOADED) {
		handle_overflows(cpu, regs);
		follow_reload(cpu);
		if (has_changed(cpu))
			commit(cpu, 0);
	} else {
		/* Paused is as good as stopped. */
		cpu->stale = cpu->running;
		cpu->running = 0;
		handle_overflows(cpu, regs);
		commit(cpu, VPMU_PV_RESUME);
	}
	cpu->depth--;
	return NMI_HANDLED;
}

static void run_empty_batch(void *unused)
{
	vpmu_batch_begin();
	vpmu_batch_end();
}

static void shut_down(void *unused)
{
	struct vpmu_cpu *cpu = this_cpu_ptr(&vpmu_cpu);

	vpmu_batch_begin();
	vpmu_counters_update();
	cpu->stale |= cpu->running;
	cpu->is_shut_down = true;
	vpmu_batch_end();
}

/* After a kexec, the VMM's next interrupt would write into the new kernel's memory. */
static int handle_reboot(struct notifier_block *block, unsigned long action, void *data)
{
	on_each_cpu(shut_down, NULL, true);
	return NOTIFY_DONE;
}

static struct notifier_block reboot_notifier = { .notifier_call = handle_reboot };

static void free_pages_of_cpus(void)
{
	unsigned int cpu;

	for_each_possible_cpu(cpu)
		free_page((unsigned long)per_cpu(vpmu_cpu, cpu).page);
}

int __init vpmu_cpus_init(void)
{
	unsigned int cpu;
	u32 base;
	int err;

	if (!boot_cpu_has(X86_FEATURE_HYPERVISOR))
		return -ENODEV;
	base = cpuid_base_hypervisor(VPMU_PV_SIGNATURE, 1);
	if (!base)
		return -ENODEV;
	doorbell_msr = cpuid_eax(base + 1);
	vpmu_can_trace = cpuid_ecx(base + 1) & VPMU_PV_CAN_TRACE;
	vpmu_can_stack = cpuid_ecx(base + 1) & VPMU_PV_CAN_STACK;
	can_reload = cpuid_ecx(base + 1) & VPMU_PV_CAN_RELOAD;
	vpmu_nr_counters = min_t(u32, cpuid_ebx(base + 1), VPMU_PV_COUNTERS);

	for_each_possible_cpu(cpu) {
		struct vpmu_cpu *own = per_cpu_ptr(&vpmu_cpu, cpu);

		own->page = (void *)get_zeroed_page(GFP_KERNEL);
		if (!own->page) {
			free_pages_of_cpus();
			return -ENOMEM;
		}
		own->stale = (BIT(vpmu_nr_counters) - 1) | (vpmu_can_trace ? TRACE : 0);
		own->resume = VPMU_PV_RESUME;
	}
	err = register_nmi_handler(NMI_LOCAL, handle_nmi, 0, KBUILD_MODNAME);
	if (err) {
		free_pages_of_cpus();
		return err;
	}
	register_reboot_notifier(&reboot_notifier);
	on_each_cpu(run_empty_batch, NULL, true);
	return 0;
}

/* No counter is running, so the VMM will not write to the pages again. */
void vpmu_cpus_exit(void)
{
	unregister_reboot_notifier(&reboot_notifier);
	unregister_nmi_handler(NMI_LOCAL, KBUILD_MODNAME);
	free_pages_of_cpus();
}

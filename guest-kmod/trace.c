// SPDX-License-Identifier: GPL-2.0
/*
 * A session's branch trace: a ring that the VMM writes to directly.
 *
 * Records have indices that only grow. Each is at its index modulo the ring's capacity.
 */

#include <linux/cred.h>
#include <linux/sched/signal.h>
#include <linux/sched/user.h>
#include <linux/vmalloc.h>

#include "vpmu.h"

#define RECORDS_PER_PAGE (PAGE_SIZE / sizeof(struct vpmu_record))

static struct vpmu_record *record_at(const struct vpmu_trace *trace, u64 index)
{
	return &trace->records[index & (trace->capacity - 1)];
}

static u64 room(const struct vpmu_trace *trace)
{
	return trace->capacity - (trace->threshold ? trace->end - trace->first : 0);
}

/* Says where the next records are to go, up to the one that should wake the reader. */
unsigned int vpmu_trace_lend(const struct vpmu_trace *trace, struct vpmu_pv_span *spans,
			     unsigned int most)
{
	u64 index = trace->end, unread = trace->end - trace->first;
	u64 limit = index + (unread < trace->threshold ? trace->threshold - unread : room(trace));
	unsigned int count;

	for (count = 0; count < most && index < limit; count++) {
		void *place = record_at(trace, index);

		spans[count].address = PFN_PHYS(vmalloc_to_pfn(place)) + offset_in_page(place);
		spans[count].records = min_t(u64, limit - index,
					     RECORDS_PER_PAGE - index % RECORDS_PER_PAGE);
		index += spans[count].records;
	}
	return count;
}

static void wake_if_due(struct vpmu_trace *trace)
{
	struct vpmu_overflow message = { .kind = VPMU_MESSAGE_THRESHOLD, .value = trace->end };

	if (trace->threshold && trace->end - trace->first >= trace->threshold)
		vpmu_mailbox_send(trace->mailbox, &message);
}

/* A reader that leaves a threshold's worth behind would otherwise never be woken again. */
static void consume(struct vpmu_trace *trace, u64 end)
{
	trace->first = clamp(end, trace->first, trace->end);
	if (kfifo_is_empty(&trace->mailbox->messages))
		wake_if_due(trace);
}

void vpmu_trace_advance(struct vpmu_trace *trace, u64 recorded, u64 dropped)
{
	bool was_below = trace->end - trace->first < trace->threshold;

	trace->end += recorded;
	trace->dropped += dropped;
	if (trace->end - trace->first > trace->capacity)
		trace->first = trace->end - trace->capacity;
	if (was_below)
		wake_if_due(trace);
}

/* Only while the VMM has not been lent the ring. */
void vpmu_trace_mark(struct vpmu_trace *trace, u64 mark)
{
	bool fits = room(trace);

	if (fits) {
		*record_at(trace, trace->end) = (struct vpmu_record){
			.from = mark | smp_processor_id(),
			.to = ktime_get_mono_fast_ns(),
		};
	}
	vpmu_trace_advance(trace, fits, !fits);
}

static unsigned long pages_of(const struct vpmu_trace *trace)
{
	return trace->capacity / RECORDS_PER_PAGE;
}

static void uncharge(struct vpmu_trace *trace)
{
	atomic_long_sub(pages_of(trace), &trace->payer->user->locked_vm);
	put_cred(trace->payer);
}

static void give_trace(struct vpmu_set *set, void *trace)
{
	/* Pairs with vpmu_trace_mmap(). */
	smp_store_release(&set->trace, trace);
}

/* The set must be stopped. It keeps the ring for good, since that may be mapped. */
int vpmu_trace_create(struct vpmu_set *set, struct vpmu_trace *trace,
		      const struct vpmu_trace_configure *config)
{
	long limit = min_t(unsigned long, rlimit(RLIMIT_MEMLOCK) >> PAGE_SHIFT, LONG_MAX);

	if (config->reserved || !config->rings || config->rings & ~(VPMU_KERNEL | VPMU_USER) ||
	    !is_power_of_2(config->capacity) || config->capacity < RECORDS_PER_PAGE ||
	    config->capacity > VPMU_MAX_RECORDS || config->threshold > config->capacity)
		return -EINVAL;
	if (!vpmu_can_trace)
		return -EOPNOTSUPP;
	if (config->rings & VPMU_KERNEL && !perfmon_capable())
		return -EACCES;
	if (set->trace)
		return -EEXIST;

	trace->capacity = config->capacity;
	trace->threshold = config->threshold;
	trace->rings = config->rings;
	trace->payer = get_current_cred();
	if (atomic_long_add_return(pages_of(trace), &trace->payer->user->locked_vm) <= limit ||
	    capable(CAP_IPC_LOCK))
		trace->records = vmalloc_user(pages_of(trace) << PAGE_SHIFT);
	if (!trace->records) {
		uncharge(trace);
		return -ENOMEM;
	}
	vpmu_set_change(set, give_trace, trace);
	return 0;
}

void vpmu_trace_destroy(struct vpmu_trace *trace)
{
	vfree(trace->records);
	uncharge(trace);
}

int vpmu_trace_mmap(struct vpmu_set *set, struct vm_area_struct *area)
{
	/* The session's lock is held around faults, and so cannot be taken here. */
	struct vpmu_trace *trace = smp_load_acquire(&set->trace);

	return trace ? remap_vmalloc_range(area, trace->records, area->vm_pgoff) : -ENODATA;
}

/* These are accesses to a set that has a trace. */

void vpmu_trace_status(struct vpmu_set *set, void *data)
{
	struct vpmu_trace_status *status = data;

	status->first = set->trace->first;
	status->end = set->trace->end;
	status->dropped = set->trace->dropped;
}

/* Leaves the index at U64_MAX if it is not in the ring. */
void vpmu_trace_read(struct vpmu_set *set, void *data)
{
	const struct vpmu_trace *trace = set->trace;
	struct vpmu_trace_read *read = data;
	unsigned int i;

	if (read->index < trace->first || read->index > trace->end) {
		read->index = U64_MAX;
		return;
	}
	read->count = min_t(u64, trace->end - read->index, VPMU_RECORDS_PER_READ);
	for (i = 0; i < read->count; i++)
		read->records[i] = *record_at(trace, read->index + i);
}

void vpmu_trace_drain(struct vpmu_set *set, void *data)
{
	struct vpmu_trace_read *read = data;

	read->index = set->trace->first;
	vpmu_trace_read(set, read);
	consume(set->trace, read->index + read->count);
}

void vpmu_trace_clear(struct vpmu_set *set, void *data)
{
	const struct vpmu_trace_clear *clear = data;

	consume(set->trace, clear->end);
}

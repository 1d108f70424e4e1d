// SPDX-License-Identifier: GPL-2.0
/* Branch stacks for perf's samples. Before each interrupt the VMM leaves one in the page. */

#include <linux/version.h>

#include "vpmu.h"

#define KINDS	(PERF_SAMPLE_BRANCH_ANY | PERF_SAMPLE_BRANCH_ANY_CALL | \
		 PERF_SAMPLE_BRANCH_ANY_RETURN | PERF_SAMPLE_BRANCH_COND)
/* These say only how a stack is written out. */
#define FORMATS	(PERF_SAMPLE_BRANCH_NO_FLAGS | PERF_SAMPLE_BRANCH_NO_CYCLES | \
		 PERF_SAMPLE_BRANCH_HW_INDEX)

#define STACK_SIZE	(sizeof(struct perf_branch_stack) + \
			 VPMU_PV_STACK_DEPTH * sizeof(struct perf_branch_entry))

/* The events on a CPU that want stacks. They all have the same filter. */
static DEFINE_PER_CPU(unsigned int, nr_users);
static DEFINE_PER_CPU(u64 [STACK_SIZE / sizeof(u64)], last_stack);

bool vpmu_stack_is_supported(const struct perf_event *event)
{
	return vpmu_can_stack &&
	       !(event->attr.branch_sample_type & ~(KINDS | FORMATS | PERF_SAMPLE_BRANCH_PLM_ALL));
}

static u64 filter_of(const struct perf_event *event)
{
	u64 type = event->attr.branch_sample_type, filter = 0;

	if (type & PERF_SAMPLE_BRANCH_KERNEL)
		filter |= VPMU_PV_KERNEL;
	if (type & PERF_SAMPLE_BRANCH_USER)
		filter |= VPMU_PV_USER;
	if (type & PERF_SAMPLE_BRANCH_ANY)
		filter |= VPMU_PV_CONDITIONAL | VPMU_PV_JUMP | VPMU_PV_CALL | VPMU_PV_RETURN;
	if (type & PERF_SAMPLE_BRANCH_COND)
		filter |= VPMU_PV_CONDITIONAL;
	if (type & PERF_SAMPLE_BRANCH_ANY_CALL)
		filter |= VPMU_PV_CALL;
	if (type & PERF_SAMPLE_BRANCH_ANY_RETURN)
		filter |= VPMU_PV_RETURN;
	return filter;
}

/* Events with different filters take turns, as they do on hardware. */
int vpmu_stack_add(const struct perf_event *event)
{
	struct vpmu_pv_page *page = vpmu_this_page();

	if (__this_cpu_read(nr_users) && page->stack_filter != filter_of(event))
		return -EAGAIN;
	WRITE_ONCE(page->stack_filter, filter_of(event));
	__this_cpu_inc(nr_users);
	return 0;
}

void vpmu_stack_del(void)
{
	struct vpmu_pv_page *page = vpmu_this_page();

	if (!__this_cpu_dec_return(nr_users)) {
		WRITE_ONCE(page->stack_filter, 0);
		/* The next user may be another task. */
		WRITE_ONCE(page->stack_length, 0);
	}
}

/* In NMI context. */
void vpmu_stack_save(struct perf_event *event, struct perf_sample_data *data)
{
	struct perf_branch_stack *stack = (void *)this_cpu_ptr(last_stack);
	const struct vpmu_pv_page *page = vpmu_this_page();
	unsigned int i;

	stack->nr = min_t(u64, READ_ONCE(page->stack_length), VPMU_PV_STACK_DEPTH);
	stack->hw_idx = -1ULL;
	for (i = 0; i < stack->nr; i++) {
		stack->entries[i] = (struct perf_branch_entry){
			.from = page->stack[i].from,
			.to = page->stack[i].to,
		};
	}
#if LINUX_VERSION_CODE >= KERNEL_VERSION(6, 8, 0)
	perf_sample_save_brstack(data, event, stack, NULL);
#elif LINUX_VERSION_CODE >= KERNEL_VERSION(6, 3, 0)
	perf_sample_save_brstack(data, event, stack);
#else
	data->br_stack = stack;
	data->sample_flags |= PERF_SAMPLE_BRANCH_STACK;
#endif
}

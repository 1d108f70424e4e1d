/* SPDX-License-Identifier: GPL-2.0 */
#ifndef VPMU_H
#define VPMU_H

#include <linux/kfifo.h>
#include <linux/perf_event.h>
#include <linux/poll.h>
#include <uapi/linux/vpmu.h>

#include "paravirt.h"

struct vpmu_trace;

/* cpu.c */

/**
 * struct vpmu_counter - what perf or a session wants counted
 * @event: what to count
 * @count: the total, to which its progress is added
 * @left: events until it overflows, or NULL if it only counts
 * @period: what @overflow will add to @left, or NULL if the counters must be paused for it
 * @counted_ns: time for which the host counted it
 * @missed_ns: time for which the host could not
 * @overflow: called in NMI context once @left is used up, which it must top up
 * @group: counters with the same one count only while they all can; may be NULL
 * @follows_task: whether it leaves the CPU when the current task does
 * @slot: its place on the CPU that it is on
 */
struct vpmu_counter {
	struct vpmu_pv_event event;
	local64_t *count;
	local64_t *left;
	const u64 *period;
	u64 counted_ns;
	u64 missed_ns;
	void (*overflow)(struct vpmu_counter *counter, struct pt_regs *regs);
	const void *group;
	bool follows_task;
	unsigned int slot;
};

extern unsigned int vpmu_nr_counters;
extern bool vpmu_can_trace;
extern bool vpmu_can_stack;

int vpmu_cpus_init(void);
void vpmu_cpus_exit(void);
int vpmu_probe(const struct vpmu_pv_event *event);

/* With interrupts off. Batches nest, and the rest of these need one. */
void vpmu_batch_begin(void);
void vpmu_batch_end(void);
struct vpmu_pv_page *vpmu_this_page(void);
unsigned int vpmu_free_slots(void);
void vpmu_counter_add(struct vpmu_counter *counter);
void vpmu_counter_del(struct vpmu_counter *counter);
void vpmu_counter_start(struct vpmu_counter *counter);
void vpmu_counter_stop(struct vpmu_counter *counter);
void vpmu_counters_update(void);
bool vpmu_is_tracing(void);
void vpmu_trace_start(struct vpmu_trace *trace);
void vpmu_trace_stop(void);

/* pmu.c */

int vpmu_pmu_init(void);
void vpmu_pmu_exit(void);
unsigned int vpmu_supply_available(void);
int vpmu_supply_take(unsigned int count);
void vpmu_supply_give(unsigned int count);

/* set.c */

struct vpmu_member {
	struct vpmu_counter counter;
	struct vpmu_set *set;
	local64_t count;
	local64_t left;
	u64 period;
};

/**
 * struct vpmu_set - a session's counters, which come onto a CPU and leave it together
 * @lock: guards @cpu, and the rest while the set is on none
 * @cpu: the CPU that it is on, which alone may touch it, or -1
 * @carrier: the perf event that brings it there, while it is attached
 * @trace: its branch trace, or NULL
 * @allocated: the members in use
 * @members: those without rings are not configured
 */
struct vpmu_set {
	raw_spinlock_t lock;
	int cpu;
	struct perf_event *carrier;
	struct vpmu_trace *trace;
	unsigned long allocated;
	struct vpmu_member members[VPMU_PV_COUNTERS];
};

typedef void vpmu_access_t(struct vpmu_set *set, void *data);

void vpmu_set_init(struct vpmu_set *set);
int vpmu_set_attach(struct vpmu_set *set, struct task_struct *task, int cpu);
void vpmu_set_detach(struct vpmu_set *set);
void vpmu_set_inspect(struct vpmu_set *set, vpmu_access_t *access, void *data);
void vpmu_set_change(struct vpmu_set *set, vpmu_access_t *access, void *data);

/* For the PMU. */
struct vpmu_set *vpmu_set_of(const struct perf_event *event);
int vpmu_set_arrive(struct vpmu_set *set);
void vpmu_set_depart(struct vpmu_set *set);

/* mailbox.c */

/**
 * struct vpmu_mailbox - a session's messages
 * @pid_ns: in which they name threads
 * @dropped: messages since the last one that there was room for
 * @wake: wakes @readers, which an NMI cannot
 * @readers: waiting for a message
 * @read_lock: makes readers take turns
 * @messages: the queue
 */
struct vpmu_mailbox {
	struct pid_namespace *pid_ns;
	u32 dropped;
	struct irq_work wake;
	wait_queue_head_t readers;
	struct mutex read_lock;
	DECLARE_KFIFO(messages, struct vpmu_overflow, 256);
};

void vpmu_mailbox_init(struct vpmu_mailbox *mailbox);
void vpmu_mailbox_destroy(struct vpmu_mailbox *mailbox);
void vpmu_mailbox_send(struct vpmu_mailbox *mailbox, struct vpmu_overflow *message);
ssize_t vpmu_mailbox_read(struct vpmu_mailbox *mailbox, char __user *to, size_t size, bool waits);
__poll_t vpmu_mailbox_poll(struct vpmu_mailbox *mailbox, struct file *file, poll_table *table);

/* session.c */

int vpmu_sessions_init(void);
void vpmu_sessions_exit(void);

/* siblings.c */

void vpmu_hold_for_siblings(struct perf_event *event);
void vpmu_siblings_exit(void);

/* stack.c */

bool vpmu_stack_is_supported(const struct perf_event *event);
int vpmu_stack_add(const struct perf_event *event);
void vpmu_stack_del(void);
void vpmu_stack_save(struct perf_event *event, struct perf_sample_data *data);

/* sysfs.c */

extern const struct attribute_group *vpmu_attr_groups[];

/* trace.c */

/**
 * struct vpmu_trace - a ring of branches
 * @records: the ring
 * @capacity: its size
 * @threshold: unread records at which @mailbox gets a message, or 0 if it is circular
 * @rings: where it traces
 * @first: the index of the oldest record
 * @end: that of the next
 * @dropped: records for which there was no room
 * @follows_task: as for a counter
 * @mailbox: its session's
 * @payer: whose user is charged for it
 */
struct vpmu_trace {
	struct vpmu_record *records;
	u32 capacity;
	u32 threshold;
	u32 rings;
	u64 first;
	u64 end;
	u64 dropped;
	bool follows_task;
	struct vpmu_mailbox *mailbox;
	const struct cred *payer;
};

int vpmu_trace_create(struct vpmu_set *set, struct vpmu_trace *trace,
		      const struct vpmu_trace_configure *config);
void vpmu_trace_destroy(struct vpmu_trace *trace);
int vpmu_trace_mmap(struct vpmu_set *set, struct vm_area_struct *area);
vpmu_access_t vpmu_trace_status, vpmu_trace_read, vpmu_trace_drain, vpmu_trace_clear;

/* For the CPU that it is on. */
unsigned int vpmu_trace_lend(const struct vpmu_trace *trace, struct vpmu_pv_span *spans,
			     unsigned int most);
void vpmu_trace_advance(struct vpmu_trace *trace, u64 recorded, u64 dropped);
void vpmu_trace_mark(struct vpmu_trace *trace, u64 mark);

/* unexported.c */

int vpmu_unexported_init(void);
int vpmu_perf_event_overflow(struct perf_event *event, struct perf_sample_data *data,
			     struct pt_regs *regs);
bool vpmu_may_ptrace(struct task_struct *task);

/* linger.c */

struct pmu *vpmu_lingering_register(const struct pmu *template);
void vpmu_lingering_unregister(struct pmu *pmu);

#endif

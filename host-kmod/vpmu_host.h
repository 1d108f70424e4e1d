/* SPDX-License-Identifier: GPL-2.0 */
/*
 * Locking: a session's thread is on one CPU at most, and whatever the hooks use is touched only on
 * that CPU, with interrupts off. The overflow NMI only sets flags. The process can write to the page
 * and to the plan, so nothing read from them is trusted.
 */
#ifndef VPMU_HOST_H
#define VPMU_HOST_H

#include <linux/kvm_types.h>
#include <linux/mutex.h>
#include <linux/percpu.h>
#include <linux/perf_event.h>
#include <linux/timekeeping.h>
#include <uapi/linux/vpmu_host.h>

#include "plan.h"

/* The period of a counter that is not to overflow. */
#define VH_NEVER	(1ULL << 46)
#define VH_KNOWN_EVENTS	32

/* An event as the host's PMU driver has encoded it. */
struct vh_encoding {
	u64 config;
	u16 state;
};

/* A physical counter that is reserved on one CPU. Perf decides which, and may change its mind. */
struct vh_slot {
	struct perf_event *event;
	struct vh_counter *user;
	/* The event's count at which it will overflow, or 0. */
	u64 fires_at;
	unsigned int revivals;
};

DECLARE_PER_CPU(struct vh_slot[VPMU_HOST_MAX_COUNTERS], vh_slots);

struct vh_counter {
	struct vh_session *session;
	struct vh_encoding encoding;
	u64 count;
	u64 alarm;
	bool has_fired;
	u64 nmi_ns;
	/* Its slot's event's count, and the slot's revivals, when it was last read. */
	u64 origin;
	unsigned int revivals;
};

struct vh_session {
	/* Serialises the calls on the file. */
	struct mutex lock;
	struct mm_struct *mm;
	struct task_struct *thread;
	struct hlist_node by_thread;
	struct hlist_node on_cpu;
	/* Where the thread is, or -1. */
	int cpu;
	u16 state;
	u64 state_since;
	u64 waited_ns;

	struct vpmu_host_page *page;
	const struct cred *payer;
	u32 records;
	u64 head;
	bool has_lost;
	struct perf_event *exit_trace;

	struct list_head holding;
	unsigned int reserved;
	/* The counters that are programmed, and those of them that have a slot. */
	unsigned long running, loaded;
	/* The counters that must be loaded or armed before the next entry. */
	unsigned long stale;
	/* The counters whose NMI has come since they were read. */
	unsigned long fired;
	struct vh_counter counters[VPMU_HOST_MAX_COUNTERS];

	struct {
		struct vpmu_host_event event;
		struct vh_encoding encoding;
	} known[VH_KNOWN_EVENTS];
	unsigned int next_known;

	/* From the first entry of a KVM_RUN until it returns. */
	struct kvm_vcpu *vcpu;
	struct vp_run run;
	bool wants_poll;
	bool holds_injection;
};

static inline u64 vh_now(void)
{
	return ktime_get_mono_fast_ns();
}

/* counters.c: all with interrupts off, on the thread's CPU. */
void vh_counters_restore(struct vh_session *session);
void vh_counters_read(struct vh_session *session);
void vh_counters_read_fired(struct vh_session *session);
bool vh_counter_read(struct vh_session *session, unsigned int index, u64 *count);
void vh_bring_out(struct vh_session *session);
void vh_counters_save(struct vh_session *session);
void vh_counters_rearm(struct vh_session *session);
int vh_counter_program(struct vh_session *session, u32 index, const struct vh_encoding *encoding);
void vh_counters_init(void);
void vh_counters_exit(void);
void vh_overflow(struct perf_event *event, struct perf_sample_data *data, struct pt_regs *regs);

/* events.c */
struct perf_event *vh_event_create(struct perf_event_attr *attr, int cpu,
				   perf_overflow_handler_t handler, void *context);
struct perf_event *vh_event_create_placeholder(int cpu, struct vh_slot *slot);
const struct vh_encoding *vh_event_find(const struct vh_session *session,
					const struct vpmu_host_event *event);
int vh_event_encode(struct vh_session *session, const struct vpmu_host_event *event,
		    struct vh_encoding *encoding);

/* exits.c */
int vh_exit_trace_start(struct vh_session *session);
void vh_exit_trace_stop(struct vh_session *session);
const char *vh_exit_name(u32 reason);

/* hooks.c */
int vh_hooks_get(void);
void vh_hooks_put(void);

/* pool.c */
int vh_pool_init(void);
void vh_pool_exit(void);
int vh_pool_reserve(struct vh_session *session, unsigned int wanted);
void vh_pool_release(struct vh_session *session);

/* redirect.c */
#ifdef CONFIG_DYNAMIC_FTRACE_WITH_ARGS
int vh_redirect_get(void);
void vh_redirect_put(void);
void vh_redirect_exit(void);
#else
static inline int vh_redirect_get(void) { return -EOPNOTSUPP; }
static inline void vh_redirect_put(void) {}
static inline void vh_redirect_exit(void) {}
#endif

/* serve.c */
/* The current thread's session that has a plan. */
DECLARE_PER_CPU(struct vh_session *, vh_serving);
int vh_serve_start(struct vh_session *session);
void vh_serve_stop(struct vh_session *session);
unsigned int vh_serve_access(struct vh_session *session, struct kvm_vcpu *vcpu, u64 key,
			     u64 *value, unsigned int rings);
bool vh_serve_request_poll(struct vh_session *session);
void vh_serve_overflow(struct vh_session *session, struct kvm_vcpu *vcpu);
void vh_serve_return(struct vh_session *session, struct kvm_vcpu *vcpu);

/* session.c */
void *vh_pages_allocate(struct vh_session *session, size_t size);
void vh_pages_free(struct vh_session *session, void *pages, size_t size);
extern const struct file_operations vh_session_fops;

/* switch.c */
int vh_watch(struct vh_session *session);
void vh_unwatch(struct vh_session *session);
void vh_record(struct vh_session *session, u16 kind, u64 time_ns, u64 value);
void vh_on_switch(void *unused, bool preempt, struct task_struct *prev, struct task_struct *next,
		  unsigned int prev_state);
/* These are given further arguments, which vary with the kernel. */
void vh_on_entry(void *unused, struct kvm_vcpu *vcpu);
void vh_on_exit(void *unused);
void vh_on_return(void *unused);

#endif

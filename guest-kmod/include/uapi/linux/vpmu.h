/* SPDX-License-Identifier: (GPL-2.0 WITH Linux-syscall-note) OR Apache-2.0 */
/*
 * Counter sessions on /dev/vpmu. Each open is a session. See docs/sessions.md.
 *
 * An argument starts with its own size and with flags, which must be 0. A set of counters is a
 * mask, and indexes the argument's array. A call that fails changes nothing.
 */
#ifndef _UAPI_LINUX_VPMU_H
#define _UAPI_LINUX_VPMU_H

#include <linux/ioctl.h>
#include <linux/types.h>

#define VPMU_MAX_COUNTERS	16

/* The state of a session. */
#define VPMU_ATTACHED		(1 << 0)
#define VPMU_STARTED		(1 << 1)
/* Its thread has exited or gained privileges, or its CPU has gone offline. */
#define VPMU_ENDED		(1 << 2)
/* It has stopped, since a pinned perf event had its counters or another session the trace. */
#define VPMU_DISPLACED		(1 << 3)

struct vpmu_info {
	__u32 size;
	__u32 flags;
	__u32 supply;		/* out: how many counters there are */
	__u32 available;	/* out: how many could be allocated now */
	__u32 counters;		/* out: this session's */
	__u32 state;		/* out */
};

struct vpmu_allocate {
	__u32 size;
	__u32 flags;
	__u32 count;
	__u32 counters;		/* out: the new ones */
};

struct vpmu_free {
	__u32 size;
	__u32 flags;
	__u32 counters;
	__u32 reserved;
};

/* Where a counter counts. The kernel needs CAP_PERFMON. */
#define VPMU_KERNEL		(1 << 0)
#define VPMU_USER		(1 << 1)

struct vpmu_config {
	__u32 type;		/* PERF_TYPE_HARDWARE, PERF_TYPE_HW_CACHE or PERF_TYPE_RAW */
	__u32 rings;
	__u64 config;		/* as in struct perf_event_attr */
	__u64 period;		/* events between overflow messages, below 2^63; 0 for none */
};

struct vpmu_configure {
	__u32 size;
	__u32 flags;
	__u32 counters;
	__u32 reserved;
	struct vpmu_config configs[VPMU_MAX_COUNTERS];
};

struct vpmu_write {
	__u32 size;
	__u32 flags;
	__u32 counters;
	__u32 reserved;
	__u64 values[VPMU_MAX_COUNTERS];
};

/* The value is whole only if missed_ns is 0. It is never scaled. */
struct vpmu_count {
	__u64 value;
	__u64 counted_ns;
	__u64 missed_ns;	/* for so long the host had no counter for it */
};

struct vpmu_read {
	__u32 size;
	__u32 flags;
	__u32 counters;		/* out: this session's */
	__u32 state;		/* out */
	struct vpmu_count counts[VPMU_MAX_COUNTERS];
};

#define VPMU_TARGET_THREAD	0	/* id is a thread's, or 0 for the caller */
#define VPMU_TARGET_CPU		1

struct vpmu_attach {
	__u32 size;
	__u32 flags;
	__u32 target;
	__s32 id;
};

#define VPMU_MAX_RECORDS	(1 << 24)

struct vpmu_trace_configure {
	__u32 size;
	__u32 flags;
	__u32 rings;
	__u32 capacity;		/* in records: a power of two, from 256 */
	__u32 threshold;	/* unread records at which a message is sent; 0 for a circular trace */
	__u32 reserved;
};

/* With one of these in its upper half, `from` is a CPU and `to` a time of CLOCK_MONOTONIC. */
#define VPMU_MARK_ARRIVES	0x8000000100000000ULL
#define VPMU_MARK_DEPARTS	0x8000000200000000ULL

/* In the mapped trace, a record is at its index modulo the capacity. */
struct vpmu_record {
	__u64 from;
	__u64 to;
};

struct vpmu_trace_status {
	__u32 size;
	__u32 flags;
	__u64 first;		/* out: the index of the oldest record */
	__u64 end;		/* out: that of the next */
	__u64 dropped;		/* out: records for which there was no room */
};

#define VPMU_RECORDS_PER_READ	64

struct vpmu_trace_read {
	__u32 size;
	__u32 flags;
	__u64 index;		/* of the first; out, if it drains */
	__u32 count;		/* out */
	__u32 reserved;
	struct vpmu_record records[VPMU_RECORDS_PER_READ];
};

struct vpmu_trace_clear {
	__u32 size;
	__u32 flags;
	__u64 end;		/* records before this index go; all of them, with ~0 */
};

#define VPMU_MESSAGE_OVERFLOW	1
/* The same struct. Its value is the trace's end, and it has no counter, periods or ip. */
#define VPMU_MESSAGE_THRESHOLD	2

/* read() gives whole messages. Step over kinds that you do not know by their size. */
struct vpmu_overflow {
	__u32 size;
	__u32 kind;
	__u32 counter;		/* its index */
	__u32 cpu;
	__s32 tid;		/* in the opener's PID namespace */
	__u32 dropped;		/* messages just before this one, for which there was no room */
	__u64 periods;		/* that have ended since its last message */
	__u64 value;
	__u64 ip;		/* 0 if it is the kernel's and the counter lacks VPMU_KERNEL */
	__u64 time_ns;		/* CLOCK_MONOTONIC */
};

/* The numbers hold no size, so that arguments can grow. */
#define VPMU_INFO		_IO(0xbd, 0)
#define VPMU_ALLOCATE		_IO(0xbd, 1)
#define VPMU_FREE		_IO(0xbd, 2)
#define VPMU_CONFIGURE		_IO(0xbd, 3)
#define VPMU_WRITE		_IO(0xbd, 4)
#define VPMU_READ		_IO(0xbd, 5)
#define VPMU_ATTACH		_IO(0xbd, 6)
/* These three take 0. */
#define VPMU_DETACH		_IO(0xbd, 7)
#define VPMU_START		_IO(0xbd, 8)
#define VPMU_STOP		_IO(0xbd, 9)

#define VPMU_TRACE_CONFIGURE	_IO(0xbd, 10)
#define VPMU_TRACE_STATUS	_IO(0xbd, 11)
#define VPMU_TRACE_READ		_IO(0xbd, 12)
#define VPMU_TRACE_DRAIN	_IO(0xbd, 13)	/* takes a struct vpmu_trace_read */
#define VPMU_TRACE_CLEAR	_IO(0xbd, 14)

#endif

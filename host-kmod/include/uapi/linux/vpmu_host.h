/* SPDX-License-Identifier: (GPL-2.0 WITH Linux-syscall-note) OR Apache-2.0 */
/*
 * /dev/vpmu-host. Each open is a session, for one vCPU thread. See docs/host-module.md.
 *
 * An argument starts with its own size and with flags, which must be 0. Only the process that
 * opened a session can use it.
 */
#ifndef _UAPI_LINUX_VPMU_HOST_H
#define _UAPI_LINUX_VPMU_HOST_H

#include <linux/ioctl.h>
#include <linux/types.h>

#define VPMU_HOST_MAX_COUNTERS		16
#define VPMU_HOST_MAX_RECORDS		65536
#define VPMU_HOST_MAX_PER_THREAD	8

/* States. The hypervisor's is all of the thread's time on a CPU outside the guest. */
#define VPMU_HOST_GUEST		0
#define VPMU_HOST_HYPERVISOR	1

#define VPMU_HOST_KERNEL	(1 << 0)
#define VPMU_HOST_USER		(1 << 1)

struct vpmu_host_attach {
	__u32 size;
	__u32 flags;
	__u32 records;		/* the ring's length: a power of two, or 0 for no ring */
	__u32 map_size;		/* out: the one length that mmap() takes */
};

struct vpmu_host_reserve {
	__u32 size;
	__u32 flags;
	__u32 wanted;
	__u32 counters;		/* out: how many the session has, which never goes down */
};

struct vpmu_host_event {
	__u32 type;		/* PERF_TYPE_HARDWARE, PERF_TYPE_HW_CACHE or PERF_TYPE_RAW */
	__u16 rings;
	__u16 state;		/* the hypervisor's needs CAP_PERFMON */
	__u64 config;		/* as in struct perf_event_attr */
};

struct vpmu_host_probe {
	__u32 size;
	__u32 flags;
	struct vpmu_host_event event;
};

struct vpmu_host_program {
	__u32 size;
	__u32 flags;
	__u32 counter;
	__u32 reserved;
	struct vpmu_host_event event;	/* with no rings, it stops the counter */
};

struct vpmu_host_exit_name {
	__u32 size;
	__u32 flags;
	__u32 reason;
	char name[36];		/* out: as KVM's tracepoint has it */
};

struct vpmu_host_serve {
	__u32 size;
	__u32 flags;
	__u32 version;		/* VPMU_PLAN_VERSION */
	__u32 map_size;		/* out: the length to map at VPMU_HOST_PLAN_OFFSET */
	__u64 now_ns;		/* out: the plan's clock */
};

#define VPMU_HOST_PLAN_OFFSET	0x10000000

#define VPMU_HOST_ATTACH	_IO(0xbd, 0x40)
#define VPMU_HOST_RESERVE	_IO(0xbd, 0x41)
#define VPMU_HOST_PROBE		_IO(0xbd, 0x42)
#define VPMU_HOST_PROGRAM	_IO(0xbd, 0x43)
#define VPMU_HOST_EXIT_NAME	_IO(0xbd, 0x44)
#define VPMU_HOST_SERVE		_IO(0xbd, 0x45)

/* As of the last return from KVM_RUN, or switch. Programming the counter clears it all. */
struct vpmu_host_counter {
	__u64 count;
	__u64 alarm;		/* in: KVM_RUN returns once the count is this, if it is not 0 */
	__u64 missed;		/* not 0 once it has had to do without a physical counter */
	__u64 overflow_ns;	/* when it last reached its alarm, */
	__u64 overflow_state;	/* and in which state */
};

/* The start of the mapping. Times are CLOCK_MONOTONIC's, and totals run from the attachment. */
struct vpmu_host_page {
	__u64 state_ns[2];	/* by state, as of the last change of state */
	__u64 exits;
	__u64 arrivals;
	__u64 overflows;
	__u64 rearm;		/* in: set it after changing an alarm */
	__u64 head;		/* how many records have been written */
	__u64 tail;		/* in: how many have been read */
	__u64 lost;		/* how many found the ring full */
	struct vpmu_host_counter counters[VPMU_HOST_MAX_COUNTERS];
};

#define VPMU_HOST_RING_OFFSET	4096

#define VPMU_HOST_ARRIVES	1	/* the value is the nanoseconds that it waited for the CPU */
#define VPMU_HOST_DEPARTS	2	/* 1 if it could have run on */
#define VPMU_HOST_ENTRY		3
#define VPMU_HOST_EXIT		4	/* the reason */

struct vpmu_host_record {
	__u64 time_ns;
	__u64 value;
	__u16 kind;		/* skip those that you do not know */
	__u16 after_loss;	/* 1 if the record before it was lost */
	__u32 cpu;
};

#endif

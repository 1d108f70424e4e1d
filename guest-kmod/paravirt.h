/* SPDX-License-Identifier: GPL-2.0 OR Apache-2.0 */
/* The interface between a guest and tallyvm's paravirt model. See docs/paravirt.md. */
#ifndef VPMU_PARAVIRT_H
#define VPMU_PARAVIRT_H

#include <linux/types.h>

#define VPMU_PV_SIGNATURE	"tallyvm vPMU"
#define VPMU_PV_COUNTERS	16
#define VPMU_PV_STACK_DEPTH	16
/* In ECX of the second leaf. */
#define VPMU_PV_CAN_TRACE	1
#define VPMU_PV_CAN_RELOAD	2
#define VPMU_PV_CAN_STACK	4

/* The doorbell's value is the page's address, the length of its commands, and this. */
#define VPMU_PV_RESUME		1

/* Kinds of command. */
#define VPMU_PV_PROBE		1
#define VPMU_PV_START		2
#define VPMU_PV_STOP		3
#define VPMU_PV_TRACE		4
#define VPMU_PV_START_RELOADING	5

/* In the page, before an NMI: what the VMM has done with the counters. */
#define VPMU_PV_PAUSED		1
#define VPMU_PV_RELOADED	2

/* Their statuses. */
#define VPMU_PV_DONE		0
#define VPMU_PV_UNKNOWN		1
#define VPMU_PV_INVALID		2
#define VPMU_PV_UNSUPPORTED	3

/* Rings. */
#define VPMU_PV_KERNEL		1
#define VPMU_PV_USER		2

/* Kinds of branch. A stack's filter has these and rings. */
#define VPMU_PV_CONDITIONAL	0x100
#define VPMU_PV_JUMP		0x200
#define VPMU_PV_CALL		0x400
#define VPMU_PV_RETURN		0x800

struct vpmu_pv_head {
	__u16 size;
	__u16 kind;
	__u32 status;
};

/* The type and config are those of a perf_event_attr: hardware, cache or raw. */
struct vpmu_pv_event {
	__u32 type;
	__u32 rings;
	__u64 config;
};

struct vpmu_pv_probe {
	struct vpmu_pv_head head;
	struct vpmu_pv_event event;
};

struct vpmu_pv_start {
	struct vpmu_pv_head head;
	struct vpmu_pv_event event;
	__u64 period;
	__u32 counter;
	__u32 peers;
};

struct vpmu_pv_stop {
	struct vpmu_pv_head head;
	__u32 counters;
	__u32 reserved;
};

/* Room for so many records, each a branch's source and target, at a physical address. */
struct vpmu_pv_span {
	__u64 address;
	__u64 records;
};

struct vpmu_pv_trace {
	struct vpmu_pv_head head;
	__u32 rings;
	__u32 reserved;
	struct vpmu_pv_span spans[];
};

struct vpmu_pv_trace_reading {
	__u64 recorded;
	__u64 dropped;
};

struct vpmu_pv_reading {
	__u64 count;
	__u64 counted_ns;
	__u64 missed_ns;
};

struct vpmu_pv_branch {
	__u64 from;
	__u64 to;
};

struct vpmu_pv_page {
	__u64 interrupted;
	struct vpmu_pv_reading readings[VPMU_PV_COUNTERS];
	struct vpmu_pv_trace_reading trace;
	__u64 reloads[VPMU_PV_COUNTERS];
	__u64 dues[VPMU_PV_COUNTERS];
	__u64 stack_filter;
	__u64 stack_length;
	struct vpmu_pv_branch stack[VPMU_PV_STACK_DEPTH];
	__u8 reserved[88];
	__u8 commands[3072];
};

#endif

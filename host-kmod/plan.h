/* SPDX-License-Identifier: GPL-2.0 OR Apache-2.0 */
/* What runs a plan, and what that needs of its host. The fuzzer is a host too. */
#ifndef VPMU_PLAN_H
#define VPMU_PLAN_H

#ifndef __KERNEL__
#include <stdbool.h>
#endif

#include "include/uapi/linux/vpmu_plan.h"

/* Rings. An access whose ring is not known has both. */
#define VP_KERNEL	1
#define VP_USER		2

/* What the host must do, as a mask. With none of these, the access is not the PMU's. */
#define VP_SERVED	1
#define VP_DECLINED	2	/* pass the access to the VMM */
#define VP_RAISE	4	/* send a PMI */
#define VP_RETURN	8	/* return to the VMM before the guest runs again */

/* Unlike the plan, this is out of the VMM's reach. */
struct vp_run {
	struct vpmu_plan *plan;
	__u64 now;
	__u64 earliest_pmi;
};

unsigned int vp_access(struct vp_run *run, __u64 key, __u64 *value, unsigned int rings);
/* For when an alarm has fired. */
unsigned int vp_poll(struct vp_run *run);

/* The host's. Slots are below VPMU_PLAN_SLOTS, but are otherwise unchecked. */
bool vp_host_read(struct vp_run *run, unsigned int slot, __u64 *count);
void vp_host_set_alarm(struct vp_run *run, unsigned int slot, __u64 count);
/* The slot then counts from zero, with no alarm. */
bool vp_host_retarget(struct vp_run *run, unsigned int slot, __u32 type, __u16 rings, __u64 config);
bool vp_host_copy_in(struct vp_run *run, void *to, __u64 from, unsigned int size);
bool vp_host_copy_out(struct vp_run *run, __u64 to, const void *from, unsigned int size);

#endif

// SPDX-License-Identifier: Apache-2.0
/*
 * Counts its own cycles and instructions.
 *
 *   cc -I guest-kmod/include/uapi -o self-monitor guest-kmod/examples/self-monitor.c
 *   tallyvm run --vpmu=model=paravirt -- ./self-monitor
 */
#include <err.h>
#include <fcntl.h>
#include <stdio.h>
#include <sys/ioctl.h>
#include <linux/perf_event.h>
#include <linux/vpmu.h>

int main(void)
{
	static const char *const names[] = { "cycles", "instructions" };
	struct vpmu_allocate allocate = { .size = sizeof(allocate), .count = 2 };
	struct vpmu_attach attach = { .size = sizeof(attach), .target = VPMU_TARGET_THREAD };
	struct vpmu_read result = { .size = sizeof(result) };
	/* A new session's counters are numbered from 0. */
	struct vpmu_configure configure = {
		.size = sizeof(configure),
		.counters = 1 << 0 | 1 << 1,
		.configs = {
			{ PERF_TYPE_HARDWARE, VPMU_USER, PERF_COUNT_HW_CPU_CYCLES, 0 },
			{ PERF_TYPE_HARDWARE, VPMU_USER, PERF_COUNT_HW_INSTRUCTIONS, 0 },
		},
	};
	int session = open("/dev/vpmu", O_RDONLY | O_CLOEXEC);

	if (session < 0)
		err(1, "cannot open /dev/vpmu");
	if (ioctl(session, VPMU_ALLOCATE, &allocate) || ioctl(session, VPMU_CONFIGURE, &configure))
		err(1, "cannot have counters for cycles and instructions");
	if (ioctl(session, VPMU_ATTACH, &attach) || ioctl(session, VPMU_START, NULL))
		err(1, "cannot start");

	for (volatile int turn = 0; turn < 1000000; turn++)
		;

	if (ioctl(session, VPMU_STOP, NULL) || ioctl(session, VPMU_READ, &result))
		err(1, "cannot read");
	for (int i = 0; i < 2; i++) {
		if (result.counts[i].missed_ns)
			printf("the host missed some %s\n", names[i]);
		else
			printf("%llu %s\n", result.counts[i].value, names[i]);
	}
	return 0;
}

/* Unloads the module, and loads it again. */
#include "session.h"

#include <sys/mman.h>

#include "../../../guest-kmod/paravirt.h"

#define DOORBELL 0x54564d00

static int unload(void)
{
	return syscall(SYS_delete_module, "vpmu", O_NONBLOCK);
}

static void load(const char *module)
{
	int file = open(module, O_RDONLY);

	CHECK(!syscall(SYS_finit_module, file, "", 0) && !close(file));
}

/* This process has had hardware events, and perf looks at it on each switch, throughout. */
void survives_reloads(const char *module)
{
	CHECK(open_perf(PERF_TYPE_SOFTWARE, PERF_COUNT_SW_TASK_CLOCK, 0) >= 0);
	for (int round = 0; round < 50; round++) {
		int session = open_session(), event;

		FAILS(unload(), EWOULDBLOCK);
		event = open_perf(PERF_TYPE_HARDWARE, PERF_COUNT_HW_INSTRUCTIONS, 0);
		CHECK(event >= 0 && !close(session));
		FAILS(unload(), EWOULDBLOCK);
		CHECK(!close(event) && !unload());
		FAILS(open_perf(PERF_TYPE_HARDWARE, PERF_COUNT_HW_INSTRUCTIONS, 0), ENOENT);
		CHECK(!usleep(1000));
		load(module);
		check_all_are_free();
	}
}

/* A software event stays in the hardware's context when its leader has gone. */
void stays_for_a_sibling(const char *module)
{
	for (int cpu = -1; cpu <= 0; cpu++) {
		struct perf_event_attr cycles = { .type = PERF_TYPE_HARDWARE };
		struct perf_event_attr faults = { .type = PERF_TYPE_SOFTWARE,
						  .config = PERF_COUNT_SW_PAGE_FAULTS };
		pid_t thread = cpu < 0 ? 0 : -1;
		int leader = syscall(SYS_perf_event_open, &cycles, thread, cpu, -1, 0);
		int sibling = syscall(SYS_perf_event_open, &faults, thread, cpu, leader, 0);

		CHECK(sibling >= 0 && !close(leader));
		for (int look = 0; look < 5; look++) {
			FAILS(unload(), EWOULDBLOCK);
			usleep(100000);
		}
		CHECK(!close(sibling));
		while (unload())
			CHECK(errno == EWOULDBLOCK && !usleep(10000));
		load(module);
		check_all_are_free();
	}
}

/* As a kernel does that crashes while it samples: nothing handles the next interrupt. */
void clears_what_was_left(const char *module)
{
	volatile struct vpmu_pv_page *page = mmap(NULL, sizeof(*page), PROT_READ | PROT_WRITE,
						  MAP_PRIVATE | MAP_ANONYMOUS | MAP_LOCKED, -1, 0);
	struct vpmu_pv_start start = {
		.head = { .size = sizeof(start), .kind = VPMU_PV_START },
		.event = { .rings = VPMU_PV_USER, .config = PERF_COUNT_HW_INSTRUCTIONS },
		.period = 1000,
	};
	int pages = open("/proc/self/pagemap", O_RDONLY), msrs = open("/dev/cpu/0/msr", O_WRONLY);
	cpu_set_t first = {};
	__u64 frame, doorbell;

	CPU_SET(0, &first);
	CHECK(!sched_setaffinity(0, sizeof(first), &first) && !unload());
	memcpy((void *)page->commands, &start, sizeof(start));
	CHECK(pread(pages, &frame, sizeof(frame), (size_t)page / sizeof(*page) * sizeof(frame)) > 0);
	doorbell = (frame & ((1ULL << 40) - 1)) * sizeof(*page) + sizeof(start);
	CHECK(pwrite(msrs, &doorbell, sizeof(doorbell), DOORBELL) > 0);
	while (!page->interrupted)
		;
	load(module);
	check_all_are_free();
}

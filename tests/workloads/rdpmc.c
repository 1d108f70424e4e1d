/* Reads its own instruction counter with RDPMC, as its argument says. */
#include <linux/perf_event.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

#define PAGE 4096

static volatile struct perf_event_mmap_page *open_counter(uint64_t event)
{
	struct perf_event_attr attr = {
		.size = sizeof(attr),
		.config = event,
		.exclude_kernel = 1,
	};
	int fd = syscall(SYS_perf_event_open, &attr, 0, -1, -1, 0);
	void *page = mmap(NULL, PAGE, PROT_READ, MAP_SHARED, fd, 0);

	if (page == MAP_FAILED) {
		perror("perf event");
		exit(1);
	}
	return page;
}

/*
 * Counts from one RDPMC to the next, which takes in the first, the MOV after it and
 * `body`. Tries again if the kernel touched the counter meanwhile.
 */
#define MEASURE(page, argument, body) ({					\
	uint32_t sequence, before, after;					\
	do {									\
		uint64_t scratch = (uint64_t)(argument);			\
		sequence = (page)->lock;					\
		__asm__ volatile("rdpmc; mov %%eax, %1;" body "; rdpmc"		\
				 : "=&a"(after), "=&r"(before), "+r"(scratch)	\
				 : "c"((page)->index - 1) : "rdx", "memory");	\
	} while ((page)->lock != sequence);					\
	after - before;								\
})

static void print_range(const char *name, const uint32_t *counts, int n)
{
	uint32_t least = UINT32_MAX, most = 0;

	for (int i = 0; i < n; i++) {
		least = counts[i] < least ? counts[i] : least;
		most = counts[i] > most ? counts[i] : most;
	}
	printf("%s %u %u\n", name, least, most);
}

/* Two sequences of five instructions, each with an exit from the guest inside. */
static void forced_exits(void)
{
	volatile struct perf_event_mmap_page *page = open_counter(PERF_COUNT_HW_INSTRUCTIONS);
	static uint32_t counts[1000];
	static char untouched[1000][PAGE];

	for (int i = 0; i < 1000; i++)
		counts[i] = MEASURE(page, 0, "nop; rdpmc; nop");
	print_range("emulated", counts, 1000);
	for (int i = 0; i < 1000; i++)
		counts[i] = MEASURE(page, untouched[i], "nop; movb $1, (%2); nop");
	print_range("faulting", counts, 1000);
}

int main(int argc, char **argv)
{
	const char *mode = argc > 1 ? argv[1] : "";

	if (!strcmp(mode, "loop")) {
		volatile struct perf_event_mmap_page *page = open_counter(PERF_COUNT_HW_INSTRUCTIONS);

		printf("%u\n", MEASURE(page, 1000000, "1: dec %2; jnz 1b"));
	} else if (!strcmp(mode, "cycles")) {
		volatile struct perf_event_mmap_page *page = open_counter(PERF_COUNT_HW_CPU_CYCLES);

		if (page->cap_user_rdpmc)
			printf("%u\n", MEASURE(page, 1000000, "1: dec %2; jnz 1b"));
	} else if (!strcmp(mode, "exits")) {
		forced_exits();
	} else if (!strcmp(mode, "bad-index")) {
		open_counter(PERF_COUNT_HW_CPU_CYCLES);
		__builtin_ia32_rdpmc(99);
	} else if (!strcmp(mode, "unasked")) {
		printf("%llu\n", __builtin_ia32_rdpmc(0));
	} else {
		return 2;
	}
	return 0;
}

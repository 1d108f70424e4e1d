/*
 * Samples its own instructions, with ten exits of one kind in each period. Prints the samples that
 * it got, and the count divided by the period.
 *
 *   sampled port|cpuid|hlt|hook|rdpmc
 *   sampled mmio BAR                       a device's `resource0` in sysfs
 */
#include <cpuid.h>
#include <err.h>
#include <fcntl.h>
#include <linux/perf_event.h>
#include <setjmp.h>
#include <signal.h>
#include <stdint.h>
#include <stdio.h>
#include <string.h>
#include <sys/io.h>
#include <sys/ioctl.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

#define PAGE 4096
#define PERIOD 1000003
#define PERIODS 100
#define SERIAL_SCRATCH 0x3ff

static sigjmp_buf after_the_fault;
static volatile uint32_t *bar;

static void recover(int signal)
{
	siglongjmp(after_the_fault, signal);
}

static void leave_the_guest(const char *how, const struct perf_event_mmap_page *page)
{
	unsigned int eax, ebx, ecx, edx;

	if (!strcmp(how, "port"))
		outb(0, SERIAL_SCRATCH);
	else if (!strcmp(how, "mmio"))
		*bar;
	else if (!strcmp(how, "cpuid"))
		__cpuid(0, eax, ebx, ecx, edx);
	else if (!strcmp(how, "hlt"))
		nanosleep(&(struct timespec){ .tv_nsec = 200000 }, NULL);
	else if (!strcmp(how, "rdpmc"))
		__asm__ volatile("rdpmc" : "=a"(eax), "=d"(edx) : "c"(page->index - 1));
	else if (strcmp(how, "hook"))
		errx(2, "no such exit");
	else if (!sigsetjmp(after_the_fault, 0))
		__asm__ volatile("cli"); /* A real #GP, which passes the hook for RDPMC. */
}

int main(int argc, char **argv)
{
	struct sigaction action = { .sa_handler = recover, .sa_flags = SA_NODEFER };
	struct perf_event_attr attr = {
		.size = sizeof(attr),
		.config = PERF_COUNT_HW_INSTRUCTIONS,
		.sample_period = PERIOD,
	};
	/* The CPU's own event runs on while it halts. */
	int event = syscall(SYS_perf_event_open, &attr, -1, 0, -1, 0);
	struct perf_event_mmap_page *page =
		mmap(NULL, 3 * PAGE, PROT_READ | PROT_WRITE, MAP_SHARED, event, 0);
	uint64_t count, samples = 0;

	if (argc > 2)
		bar = mmap(NULL, PAGE, PROT_READ, MAP_SHARED, open(argv[2], O_RDWR), 0);
	if (argc < 2 || page == MAP_FAILED || bar == MAP_FAILED || ioperm(SERIAL_SCRATCH, 1, 1))
		err(2, "set-up");
	sigaction(SIGSEGV, &action, NULL);
	for (int round = 0; round < 10 * PERIODS; round++) {
		__asm__ volatile("mov %0, %%ecx; 1: dec %%ecx; jnz 1b" : : "i"(PERIOD / 20) : "ecx");
		leave_the_guest(argv[1], page);
	}
	if (ioctl(event, PERF_EVENT_IOC_DISABLE) || read(event, &count, sizeof(count)) < 0)
		err(2, "read");
	for (uint64_t at = 0; at < page->data_head;) {
		const struct perf_event_header *record = (void *)page + PAGE + at;

		samples += record->type == PERF_RECORD_SAMPLE;
		at += record->size;
	}
	printf("%lu %lu\n", samples, count / PERIOD);
	return 0;
}

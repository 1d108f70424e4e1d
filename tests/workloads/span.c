/*
 * Counts rounds of the known loop until the file /tmp/go is there, and prints by how much the count
 * differs from theirs. It makes /tmp/counting once it has begun.
 */
#include <err.h>
#include <fcntl.h>
#include <stdio.h>
#include <unistd.h>
#include <sys/syscall.h>
#include <linux/perf_event.h>

#define PER_ROUND 2000012

static int event;

/* Each round makes one file, and looks for another. */
static __attribute__((noinline, noclone)) long miscount(const char *make, const char *await)
{
	long before, after, rounds = 0;

	if (read(event, &before, sizeof(before)) < 0)
		err(1, "read");
	__asm__ volatile("1: mov $1000000, %%ecx; 2: dec %%ecx; jnz 2b; inc %0;"
			 "mov %1, %%rdi; mov $0700, %%esi; mov $83, %%eax; syscall;"
			 "mov %2, %%rdi; xor %%esi, %%esi; mov $21, %%eax; syscall; test %%eax, %%eax; jnz 1b"
			 : "+&r"(rounds) : "r"(make), "r"(await) : "rax", "rcx", "rsi", "rdi", "r11", "memory");
	if (read(event, &after, sizeof(after)) < 0)
		err(1, "read");
	return after - before - rounds * PER_ROUND;
}

int main(void)
{
	struct perf_event_attr attr = { .config = PERF_COUNT_HW_INSTRUCTIONS, .exclude_kernel = 1 };
	long own;

	event = syscall(SYS_perf_event_open, &attr, 0, -1, -1, 0);
	own = miscount("/", "/");
	printf("own %ld\nmiscounted %ld\n", own, miscount("/tmp/counting", "/tmp/go") - own);
	return 0;
}

/*
 * The benchmark's work. For each line "WORK N" it does N units, and answers with the number of
 * NMIs so far. It stays alive between lines, so that perf's start and end are never measured.
 */
#define _GNU_SOURCE
#include <err.h>
#include <pthread.h>
#include <sched.h>
#include <stdint.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>
#include <sys/syscall.h>
#include <linux/perf_event.h>

static int there[2], back[2];

/* A unit is one switch: half a round trip of `perf bench sched pipe`. */
static void switch_tasks(long units)
{
	for (char token = 0; units > 0; units -= 2)
		if (write(there[1], &token, 1) != 1 || read(back[0], &token, 1) != 1)
			err(1, "pipe");
}

/* A unit is a million instructions. */
static __attribute__((noinline)) void spin(long units)
{
	long turns = units * 500000;

	__asm__ volatile("1: dec %0; jnz 1b" : "+r"(turns));
}

static pthread_barrier_t gate;
static long reads_each;
static int event_type;

static void *read_counter(void *cpu)
{
	/* Instructions, or the software's task clock. */
	struct perf_event_attr attr = { .type = event_type, .config = 1, .exclude_kernel = 1 };
	uint64_t count, last = 0;
	cpu_set_t own;
	int event;

	CPU_ZERO(&own);
	CPU_SET((long)cpu, &own);
	sched_setaffinity(0, sizeof(own), &own);
	event = syscall(SYS_perf_event_open, &attr, 0, -1, -1, 0);
	for (;;) {
		pthread_barrier_wait(&gate);
		for (long i = 0; i < reads_each; i++, last = count)
			if (read(event, &count, sizeof(count)) != sizeof(count) || (i && count <= last))
				errx(1, "a running counter is missing or stale");
		pthread_barrier_wait(&gate);
	}
	return NULL;
}

/*
 * A unit is one read. All CPUs share them, at once. The readers stay, with the first type that is
 * asked for: opening an event makes each vCPU wait for the others, which would drown the reads.
 */
static void read_counters(int type, long units)
{
	static long cpus;
	pthread_t reader;

	if (!cpus) {
		cpus = sysconf(_SC_NPROCESSORS_ONLN);
		event_type = type;
		pthread_barrier_init(&gate, NULL, cpus + 1);
		for (long cpu = 0; cpu < cpus; cpu++)
			pthread_create(&reader, NULL, read_counter, (void *)cpu);
	}
	reads_each = units / cpus;
	pthread_barrier_wait(&gate);
	pthread_barrier_wait(&gate);
}

static long nmis(void)
{
	FILE *interrupts = fopen("/proc/interrupts", "r");
	char line[1024];
	long count = 0;

	while (fgets(line, sizeof(line), interrupts) && sscanf(line, " NMI: %ld", &count) != 1)
		;
	fclose(interrupts);
	return count;
}

int main(void)
{
	char work[16], token;
	long units;

	if (pipe(there) || pipe(back))
		err(1, "pipe");
	if (!fork()) {
		close(there[1]);
		while (read(there[0], &token, 1) == 1 && write(back[1], &token, 1) == 1)
			;
		return 0;
	}
	do {
		printf("done %ld\n", nmis());
		fflush(stdout);
		if (scanf("%15s %ld", work, &units) != 2)
			errx(1, "not a command");
		if (!strcmp(work, "switch"))
			switch_tasks(units);
		else if (!strcmp(work, "spin"))
			spin(units);
		else if (!strcmp(work, "read"))
			read_counters(PERF_TYPE_HARDWARE, units);
		else if (!strcmp(work, "read-clock"))
			read_counters(PERF_TYPE_SOFTWARE, units);
	} while (strcmp(work, "end"));
	return 0;
}

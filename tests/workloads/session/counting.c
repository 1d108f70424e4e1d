/* What a session counts. */
#include "session.h"

#include <poll.h>

void counts_itself(void)
{
	int session = user_session(2, 0);

	count_own_loop(session);
	CHECK(counts(session).counts[0].value == OWN_LOOP && counts(session).counts[1].value == 1000000);
	CHECK(counts(session).counts[0].counted_ns && !counts(session).counts[0].missed_ns);

	CHECK(!ioctl(session, VPMU_WRITE, ARGUMENT(write, .counters = 3, .values = { 1ULL << 60, 7 })));
	CHECK(!ioctl(session, VPMU_DETACH, 0L) && !attach(session, VPMU_TARGET_THREAD, gettid()));
	count_own_loop(session);
	CHECK(counts(session).counts[0].value == (1ULL << 60) + OWN_LOOP);
	CHECK(counts(session).counts[1].value == 1000007);
}

static void wait_until_reading(pid_t child)
{
	char path[32], call[2] = "";

	sprintf(path, "/proc/%d/syscall", child);
	while (memcmp(call, "0 ", 2)) {
		int file = open(path, O_RDONLY);

		CHECK(read(file, call, 2) == 2 && !close(file));
	}
}

/* After its read: 4 instructions, 10 rounds of 2,000,006 on alternate CPUs, and 3 to exit. */
static void migrate(int gate)
{
	unsigned long cpus = 1;
	char byte;

	__asm__ volatile("mov $10, %%r8d; syscall;"
			 "mov %%eax, %%r9d; xor %%edi, %%edi; mov $8, %%esi; mov %%rbx, %%rdx;"
			 "2: xorq $3, (%%rdx); mov %[move], %%eax; syscall;"
			 "mov $1000000, %%ecx; 1: dec %%ecx; jnz 1b; dec %%r8d; jnz 2b;"
			 "lea -1(%%r9, %%rax), %%edi; mov %[exit], %%eax; syscall"
			 :
			 : "a"(SYS_read), "D"(gate), "S"(&byte), "d"(1L), "b"(&cpus),
			   [move] "i"(SYS_sched_setaffinity), [exit] "i"(SYS_exit)
			 : "memory");
}

/* Meanwhile its counters are read and reconfigured, which must cost it no count and no stop. */
void counts_a_migrating_thread(void)
{
	struct vpmu_read last = {}, now;
	int gate[2], session;
	pid_t child;

	CHECK(!pipe(gate));
	child = fork();
	if (!child)
		migrate(gate[0]);
	wait_until_reading(child);
	session = user_session(3, child);
	CHECK(!ioctl(session, VPMU_START, 0L) && write(gate[1], "", 1) == 1);
	do {
		CHECK(!configure(session, 7, VPMU_USER, 0));
		now = counts(session);
		CHECK(now.counts[0].value >= last.counts[0].value);
		CHECK(now.counts[0].value == now.counts[2].value);
		last = now;
	} while (!(now.state & VPMU_ENDED));

	check_exit(child);
	CHECK(counts(session).counts[0].value == 10 * 2000006 + 7);
	CHECK(counts(session).counts[1].value == 10 * 1000001);
	FAILS(ioctl(session, VPMU_START, 0L), ESRCH);
}

void counts_a_cpu(void)
{
	int session = open_session();

	CHECK(!allocate(session, 3) && !configure(session, 1, VPMU_USER, 0));
	CHECK(!configure(session, 4, VPMU_KERNEL, 0) && !attach(session, VPMU_TARGET_CPU, 1));
	CHECK(!ioctl(session, VPMU_START, 0L) && !system("taskset 2 loop"));
	CHECK(counts(session).counts[0].value > OWN_LOOP && counts(session).counts[2].value);
	CHECK(!counts(session).counts[1].value);

	CHECK(!system("cd /sys/devices/system/cpu/cpu1; echo 0 > online && echo 1 > online"));
	CHECK(counts(session).state & VPMU_ENDED);
}

void sends_overflows(void)
{
	int session = user_session(2, 0);
	struct pollfd ready = { session, POLLIN, 0 };
	struct vpmu_overflow message;
	__u64 periods = 0;

	CHECK(!configure(session, 1, VPMU_USER, 300000) && !poll(&ready, 1, 0));
	FAILS(read(session, &message, sizeof(message)), EAGAIN);
	count_own_loop(session);
	CHECK(poll(&ready, 1, -1) == 1);
	FAILS(read(session, &message, sizeof(message) - 1), EINVAL);
	while (read(session, &message, sizeof(message)) == sizeof(message)) {
		periods += message.periods;
		CHECK(message.size == sizeof(message) && message.kind == VPMU_MESSAGE_OVERFLOW);
		CHECK(!message.counter && !message.dropped && message.tid == gettid());
		CHECK(message.value / 300000 == periods && message.ip && message.ip < 1ULL << 47);
	}
	CHECK(periods == 6 && counts(session).counts[0].value == OWN_LOOP);
}

static __u64 count_through_exec(const char *program)
{
	int gate[2], session;
	__u64 count;
	pid_t child;
	char byte;

	CHECK(!pipe(gate));
	child = fork();
	if (!child) {
		become(NOBODY);
		CHECK(read(gate[0], &byte, 1) == 1 && !execl(program, program, NULL));
	}
	wait_until_reading(child);
	session = user_session(1, child);
	CHECK(!ioctl(session, VPMU_START, 0L) && write(gate[1], "", 1) == 1);
	check_exit(child);
	count = counts(session).counts[0].value;
	close(session);
	return count;
}

void survives_exec_but_not_setuid(void)
{
	CHECK(!system("install $(command -v loop) /dev/shm/plain"));
	CHECK(!system("install -m 4755 $(command -v loop) /dev/shm/setuid"));
	CHECK(count_through_exec("/dev/shm/plain") > 2000004);
	CHECK(count_through_exec("/dev/shm/setuid") < 10000);
}

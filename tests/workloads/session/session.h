/* Short forms of the calls on /dev/vpmu. Each returns what its ioctl does. */
#define _GNU_SOURCE
#include <err.h>
#include <errno.h>
#include <fcntl.h>
#include <sched.h>
#include <signal.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/ioctl.h>
#include <sys/prctl.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <unistd.h>
#include <linux/perf_event.h>
#include <linux/vpmu.h>

#define CHECK(condition) do { \
	if (!(condition)) \
		err(1, "%s:%d: not %s; errno", __FILE__, __LINE__, #condition); \
} while (0)
#define FAILS(call, error) CHECK((call) == -1 && errno == (error))
#define ARGUMENT(type, ...) (&(struct vpmu_##type){ .size = sizeof(struct vpmu_##type), __VA_ARGS__ })

#define NOBODY 65534
/* The loop's 2,000,001 instructions, and the three that make the call to stop. */
#define OWN_LOOP 2000004

static inline int open_session(void)
{
	int session = open("/dev/vpmu", O_RDONLY | O_NONBLOCK);

	CHECK(session >= 0);
	return session;
}

static inline struct vpmu_info info(int session)
{
	struct vpmu_info *info = ARGUMENT(info);

	CHECK(!ioctl(session, VPMU_INFO, info));
	return *info;
}

static inline struct vpmu_read counts(int session)
{
	struct vpmu_read *result = ARGUMENT(read);

	CHECK(!ioctl(session, VPMU_READ, result));
	return *result;
}

static inline int allocate(int session, __u32 count)
{
	return ioctl(session, VPMU_ALLOCATE, ARGUMENT(allocate, .count = count));
}

static inline int attach(int session, __u32 target, int id)
{
	return ioctl(session, VPMU_ATTACH, ARGUMENT(attach, .target = target, .id = id));
}

/* The even counters count instructions, and the odd ones branches. */
static inline int configure(int session, __u32 counters, __u32 rings, __u64 period)
{
	struct vpmu_configure *configure = ARGUMENT(configure, .counters = counters);

	for (int i = 0; i < VPMU_MAX_COUNTERS; i++) {
		__u64 event = i % 2 ? PERF_COUNT_HW_BRANCH_INSTRUCTIONS : PERF_COUNT_HW_INSTRUCTIONS;

		configure->configs[i] = (struct vpmu_config){ PERF_TYPE_HARDWARE, rings, event, period };
	}
	return ioctl(session, VPMU_CONFIGURE, configure);
}

static inline int user_session(__u32 count, pid_t thread)
{
	int session = open_session();

	CHECK(!allocate(session, count) && !configure(session, (1 << count) - 1, VPMU_USER, 0));
	CHECK(!attach(session, VPMU_TARGET_THREAD, thread));
	return session;
}

static inline int open_perf(__u32 type, __u64 config, __u64 period)
{
	struct perf_event_attr attr = { .type = type, .config = config, .sample_period = period };

	return syscall(SYS_perf_event_open, &attr, 0, -1, -1, 0);
}

/* Starts the session, runs the known loop, and stops it. */
static inline void count_own_loop(int session)
{
	long result = SYS_ioctl, call = VPMU_START;

	__asm__ volatile("syscall; mov $1000000, %%ecx; 1: dec %%ecx; jnz 1b;"
			 "mov %[ioctl], %%eax; mov %[stop], %%esi; syscall"
			 : "+a"(result), "+S"(call)
			 : "D"(session), "d"(0L), [ioctl] "i"(SYS_ioctl), [stop] "i"(VPMU_STOP)
			 : "rcx", "r11", "memory");
	CHECK(!result);
}

/* Every counter is free, and counts exactly. */
static inline void check_all_are_free(void)
{
	int asker = open_session(), supply = info(asker).supply, session = user_session(supply, 0);

	count_own_loop(session);
	for (int i = 0; i < supply; i++)
		CHECK(counts(session).counts[i].value == (i % 2 ? 1000000 : OWN_LOOP));
	close(session);
	close(asker);
}

static inline void become(uid_t user)
{
	CHECK(!setresgid(user, user, user) && !setresuid(user, user, user));
	CHECK(!prctl(PR_SET_DUMPABLE, 1));
}

static inline void check_exit(pid_t child)
{
	int status;

	CHECK(waitpid(child, &status, WUNTRACED) == child && !status);
}

void counts_itself(void), counts_a_migrating_thread(void), counts_a_cpu(void);
void sends_overflows(void), survives_exec_but_not_setuid(void);
void keeps_to_the_supply(void), refuses_bad_arguments(void), refuses_to_spy(void);
void keeps_a_trace_in_bounds(void), overflows_precisely(void);
void trace_command(const char *path, char **command);
void survives_a_race(void), survives_reloads(const char *module);
void stays_for_a_sibling(const char *module), clears_what_was_left(const char *module);

/* What a session refuses. */
#include "session.h"

#include <sys/mman.h>

void keeps_to_the_supply(void)
{
	struct perf_event_attr pinned = { .config = PERF_COUNT_HW_INSTRUCTIONS, .pinned = 1 };
	int first = open_session(), second = open_session(), supply = info(first).supply, event;

	CHECK(!allocate(first, supply - 1));
	FAILS(allocate(second, 2), EBUSY);
	FAILS(allocate(second, -1), EBUSY);
	CHECK(info(second).available == 1 && !info(second).counters);

	event = syscall(SYS_perf_event_open, &pinned, -1, 0, -1, 0);
	FAILS(allocate(second, 1), EBUSY);
	CHECK(!close(event) && !allocate(second, 1));

	CHECK(!ioctl(first, VPMU_FREE, ARGUMENT(free, .counters = 2)) && info(first).available == 1);
	CHECK(!close(first) && !close(second));
	check_all_are_free();
}

void refuses_bad_arguments(void)
{
	static const __u32 sizes[] = {
		sizeof(struct vpmu_info), sizeof(struct vpmu_allocate), sizeof(struct vpmu_free),
		sizeof(struct vpmu_configure), sizeof(struct vpmu_write), sizeof(struct vpmu_read),
		sizeof(struct vpmu_attach),
	};
	struct vpmu_allocate *read_only = mmap(NULL, 4096, PROT_READ | PROT_WRITE,
					       MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
	struct vpmu_configure *half_bad = ARGUMENT(configure, .counters = 3, .configs = {
		{ PERF_TYPE_HARDWARE, VPMU_USER, PERF_COUNT_HW_CPU_CYCLES, 0 },
		{ PERF_TYPE_HARDWARE, VPMU_USER, 999, 0 },
	});
	int session = user_session(2, 0), detached = open_session();

	for (int call = VPMU_INFO; call <= (int)VPMU_ATTACH; call++) {
		__u32 size = sizes[call - VPMU_INFO];
		__u32 heads[][2] = { { 0, 0 }, { size - 4, 0 }, { size + 8, 0 }, { -1, 0 }, { size, 1 } };

		for (int i = 0; i < 5; i++)
			FAILS(ioctl(detached, call, ((__u32[128]){ heads[i][0], heads[i][1] })), EINVAL);
		FAILS(ioctl(detached, call, NULL), EFAULT);
	}
	FAILS(ioctl(session, VPMU_START, 1L), EINVAL);
	FAILS(ioctl(session, VPMU_TRACE_CLEAR + 1, 0L), ENOTTY);
	FAILS(allocate(session, 0), EINVAL);
	for (int index = 2; index < 32; index++) {
		__u32 counters = 1 | 1U << index;

		FAILS(configure(session, counters, VPMU_USER, 0), EINVAL);
		FAILS(ioctl(session, VPMU_FREE, ARGUMENT(free, .counters = counters)), EINVAL);
		FAILS(ioctl(session, VPMU_WRITE, ARGUMENT(write, .counters = counters, .values = { 9 })),
		      EINVAL);
	}
	FAILS(configure(session, 1, 0, 0), EINVAL);
	FAILS(configure(session, 1, 4, 0), EINVAL);
	FAILS(configure(session, 1, VPMU_USER, 1ULL << 63), EINVAL);
	FAILS(ioctl(session, VPMU_CONFIGURE, half_bad), EOPNOTSUPP);
	half_bad->configs[1].type = PERF_TYPE_SOFTWARE;
	FAILS(ioctl(session, VPMU_CONFIGURE, half_bad), EINVAL);

	FAILS(attach(detached, 2, 0), EINVAL);
	FAILS(attach(detached, VPMU_TARGET_THREAD, -1), EINVAL);
	FAILS(attach(detached, VPMU_TARGET_CPU, 9999), EINVAL);
	FAILS(attach(detached, VPMU_TARGET_THREAD, 1 << 30), ESRCH);
	FAILS(attach(session, VPMU_TARGET_THREAD, 0), EISCONN);
	FAILS(ioctl(detached, VPMU_START, 0L), ENOTCONN);
	*read_only = *ARGUMENT(allocate, .count = 1);
	CHECK(!mprotect(read_only, 4096, PROT_READ));
	FAILS(ioctl(session, VPMU_ALLOCATE, read_only), EFAULT);

	/* None of that changed anything. */
	count_own_loop(session);
	CHECK(counts(session).counters == 3 && counts(session).counts[0].value == OWN_LOOP);
	CHECK(!ioctl(session, VPMU_START, 0L));
	FAILS(allocate(session, 1), EINPROGRESS);
}

static pid_t bystander(uid_t user, bool is_dumpable)
{
	int ready[2];
	pid_t child;
	char byte;

	CHECK(!pipe(ready));
	child = fork();
	if (!child) {
		become(user);
		CHECK(!prctl(PR_SET_DUMPABLE, is_dumpable) && !prctl(PR_SET_PDEATHSIG, SIGKILL));
		CHECK(write(ready[1], "", 1) == 1);
		pause();
	}
	CHECK(read(ready[0], &byte, 1) == 1);
	return child;
}

/* What comes of it when nobody attaches. */
static int attach_as_nobody(__u32 target, int id, __u32 rings)
{
	pid_t child = fork();
	int status;

	if (!child) {
		int session;

		become(NOBODY);
		session = open_session();
		CHECK(!allocate(session, 1));
		_exit(configure(session, 1, rings, 0) || attach(session, target, id) ? errno : 0);
	}
	CHECK(waitpid(child, &status, 0) == child && WIFEXITED(status));
	return WEXITSTATUS(status);
}

void refuses_to_spy(void)
{
	const pid_t forbidden[] = { 1, 2, bystander(NOBODY - 1, true), bystander(NOBODY, false) };
	const pid_t sibling = bystander(NOBODY, true);

	CHECK(!system("echo 0 > /proc/sys/kernel/yama/ptrace_scope"));
	CHECK(!attach_as_nobody(VPMU_TARGET_THREAD, sibling, VPMU_USER));
	for (int i = 0; i < 4; i++)
		CHECK(attach_as_nobody(VPMU_TARGET_THREAD, forbidden[i], VPMU_USER) == EACCES);
	CHECK(attach_as_nobody(VPMU_TARGET_THREAD, 0, VPMU_USER | VPMU_KERNEL) == EACCES);
	CHECK(attach_as_nobody(VPMU_TARGET_CPU, 0, VPMU_USER) == EACCES);

	CHECK(!system("echo 1 > /proc/sys/kernel/yama/ptrace_scope"));
	CHECK(attach_as_nobody(VPMU_TARGET_THREAD, sibling, VPMU_USER) == EACCES);
	CHECK(!attach_as_nobody(VPMU_TARGET_THREAD, 0, VPMU_USER));
	CHECK(!system("echo 0 > /proc/sys/kernel/yama/ptrace_scope"));
}

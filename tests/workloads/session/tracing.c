/* What a session traces. */
#include "session.h"

#include <poll.h>
#include <sys/mman.h>
#include <sys/ptrace.h>
#include <sys/resource.h>

static int configure_trace(int session, __u32 rings, __u32 capacity, __u32 threshold)
{
	return ioctl(session, VPMU_TRACE_CONFIGURE, ARGUMENT(trace_configure, .rings = rings,
		     .capacity = capacity, .threshold = threshold));
}

static struct vpmu_trace_status status(int session)
{
	struct vpmu_trace_status *status = ARGUMENT(trace_status);

	CHECK(!ioctl(session, VPMU_TRACE_STATUS, status));
	return *status;
}

static void drain(int session, FILE *out)
{
	struct vpmu_trace_read *some = ARGUMENT(trace_read);

	do {
		CHECK(!ioctl(session, VPMU_TRACE_DRAIN, some));
		CHECK(fwrite(some->records, sizeof(*some->records), some->count, out) == some->count);
	} while (some->count == VPMU_RECORDS_PER_READ);
}

/* Writes the records of a command, from its first instruction, and says how often it was woken. */
void trace_command(const char *path, char **command)
{
	int session = open_session(), wakes = 0, stop;
	struct pollfd ready = { session, POLLIN, 0 };
	FILE *out = fopen(path, "w");
	struct vpmu_overflow message;
	pid_t child = fork();

	if (!child)
		CHECK(!ptrace(PTRACE_TRACEME, 0, 0, 0) && !execvp(command[0], command));
	CHECK(out && waitpid(child, &stop, 0) == child && WIFSTOPPED(stop));
	CHECK(!configure_trace(session, VPMU_USER, 1 << 18, 500));
	CHECK(!attach(session, VPMU_TARGET_THREAD, child) && !ioctl(session, VPMU_START, 0L));
	CHECK(!ptrace(PTRACE_DETACH, child, 0, 0));
	while (!(info(session).state & VPMU_ENDED)) {
		if (poll(&ready, 1, 200) == 1 && read(session, &message, sizeof(message)) > 0) {
			CHECK(message.kind == VPMU_MESSAGE_THRESHOLD);
			wakes++;
			drain(session, out);
		}
	}
	check_exit(child);
	drain(session, out);
	CHECK(!status(session).dropped && !fclose(out));
	fprintf(stderr, "woken %d times\n", wakes);
}

void keeps_a_trace_in_bounds(void)
{
	int circular = open_session(), dropping = open_session(), refused = open_session();
	struct vpmu_trace_read *some = ARGUMENT(trace_read);
	struct rlimit one_page = { 4096, 4096 };
	const struct vpmu_record *mapped;
	struct vpmu_overflow message;
	__u64 end;

	FAILS(ioctl(circular, VPMU_TRACE_READ, some), ENODATA);
	CHECK(!configure_trace(circular, VPMU_USER, 1 << 16, 0) && !attach(circular, 0, 0));
	FAILS(configure_trace(circular, VPMU_USER, 256, 0), EEXIST);
	count_own_loop(circular);
	end = status(circular).end;
	CHECK(end >= 999999 + 2 && status(circular).first == end - (1 << 16));
	FAILS(ioctl(circular, VPMU_TRACE_READ, some), EINVAL);
	some->index = end - 2;
	CHECK(!ioctl(circular, VPMU_TRACE_READ, some) && some->count == 2);
	CHECK(some->records[1].from >> 32 == VPMU_MARK_DEPARTS >> 32);
	mapped = mmap(NULL, 16 << 16, PROT_READ, MAP_SHARED, circular, 0);
	CHECK(mapped != MAP_FAILED && mapped[(end - 1) % (1 << 16)].to == some->records[1].to);
	CHECK(mmap(NULL, 4096, PROT_READ, MAP_SHARED, circular, 16 << 16) == MAP_FAILED);
	CHECK(!ioctl(circular, VPMU_TRACE_CLEAR, ARGUMENT(trace_clear, .end = -1)));
	CHECK(status(circular).first == end && !status(circular).dropped);

	CHECK(!configure_trace(dropping, VPMU_USER, 256, 100) && !attach(dropping, 0, 0));
	count_own_loop(dropping);
	CHECK(status(dropping).end == 256 && status(dropping).dropped >= 999999 + 2 - 256);

	/* A reader that leaves a threshold's worth is woken again. */
	FAILS(ioctl(dropping, VPMU_TRACE_CLEAR, ARGUMENT(trace_clear, .end = 257)), EINVAL);
	for (end = 100; end <= 200; end += 100) {
		CHECK(read(dropping, &message, sizeof(message)) > 0 && message.value >= 100);
		CHECK(!ioctl(dropping, VPMU_TRACE_CLEAR, ARGUMENT(trace_clear, .end = end)));
	}
	FAILS(read(dropping, &message, sizeof(message)), EAGAIN);

	FAILS(configure_trace(refused, VPMU_USER, 300, 0), EINVAL);
	FAILS(configure_trace(refused, VPMU_USER, 256, 257), EINVAL);
	CHECK(!setrlimit(RLIMIT_MEMLOCK, &one_page));
	become(NOBODY);
	FAILS(configure_trace(refused, VPMU_KERNEL, 256, 0), EACCES);
	FAILS(configure_trace(refused, VPMU_USER, 512, 0), ENOMEM);
	CHECK(!configure_trace(refused, VPMU_USER, 256, 0));
	FAILS(configure_trace(open_session(), VPMU_USER, 256, 0), ENOMEM);
}

/* On the exact source. */
void overflows_precisely(void)
{
	int session = user_session(2, 0);
	struct vpmu_overflow message;
	int messages[2] = {};

	CHECK(!configure(session, 3, VPMU_USER, 300001));
	count_own_loop(session);
	while (read(session, &message, sizeof(message)) > 0)
		CHECK(message.value == 300001ULL * ++messages[message.counter]);
	CHECK(messages[0] == 6 && messages[1] == 3 && counts(session).counts[0].value == OWN_LOOP);
}

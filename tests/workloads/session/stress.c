/* Races and kills. */
#include "session.h"

#include <pthread.h>
#include <stdatomic.h>
#include <sys/mman.h>

enum { PROCESSES = 4, THREADS_EACH = 4, SHARED = 2, KILLS = 60, SUCCESSES = 30 };
enum call { ALLOCATE, FREE, CONFIGURE, WRITE, READ, ATTACH, DETACH, START, STOP, MESSAGE, PERF,
	    REOPEN, CALLS };

static struct {
	atomic_int successes[CALLS];
	atomic_int threads[PROCESSES * THREADS_EACH];
	atomic_uint next_seed;
} *board;
static int shared[SHARED];

static bool try(enum call call, int session, int *own, unsigned int dice)
{
	__u32 some = info(session).counters & (dice | dice >> 8);
	struct vpmu_overflow messages[4];
	int event;

	switch (call) {
	case ALLOCATE:
		return !allocate(session, 1 + dice % 2);
	case FREE:
		/* A shared session outlives its users, and so can hold on to its counters. */
		some &= session == *own ? ~0U : dice >> 4;
		return !ioctl(session, VPMU_FREE, ARGUMENT(free, .counters = some)) && some;
	case CONFIGURE:
		return !configure(session, some, 1 + dice % 3, dice % 4 * 20011) && some;
	case WRITE:
		return !ioctl(session, VPMU_WRITE, ARGUMENT(write, .counters = some)) && some;
	case READ:
		return counts(session).counters;
	case ATTACH:
		if (dice % 3 == 0)
			return !attach(session, VPMU_TARGET_CPU, dice % 2);
		return !attach(session, VPMU_TARGET_THREAD, board->threads[dice % 16]);
	case DETACH:
		return !ioctl(session, VPMU_DETACH, 0L);
	case START:
		return !ioctl(session, VPMU_START, 0L);
	case STOP:
		return !ioctl(session, VPMU_STOP, 0L);
	case MESSAGE:
		return read(session, messages, sizeof(messages)) > 0;
	case PERF:
		event = open_perf(PERF_TYPE_HARDWARE, PERF_COUNT_HW_INSTRUCTIONS, dice % 2 * 20011);
		sched_yield();
		return !close(event);
	default:
		close(*own);
		*own = open_session();
		return true;
	}
}

static void *race(void *place)
{
	unsigned int seed = board->next_seed++;
	int own = open_session();

	board->threads[(long)place] = gettid();
	for (;;) {
		int session = rand_r(&seed) % 2 ? own : shared[rand_r(&seed) % SHARED];
		enum call call = rand_r(&seed) % CALLS;

		board->successes[call] += try(call, session, &own, rand_r(&seed));
	}
	return NULL;
}

static pid_t start_racers(long process)
{
	pid_t child = fork();
	pthread_t thread;

	if (child)
		return child;
	for (long i = 1; i < THREADS_EACH; i++)
		CHECK(!pthread_create(&thread, NULL, race, (void *)(process * THREADS_EACH + i)));
	race((void *)(process * THREADS_EACH));
	abort();
}

static void kill_racers(pid_t child)
{
	int status;

	CHECK(!kill(child, SIGKILL) && waitpid(child, &status, 0) == child && status == SIGKILL);
}

static bool each_call_has_worked(void)
{
	for (int call = 0; call < CALLS; call++)
		if (board->successes[call] < SUCCESSES)
			return false;
	return true;
}

void survives_a_race(void)
{
	pid_t racers[PROCESSES];

	board = mmap(NULL, sizeof(*board), PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
	for (int i = 0; i < SHARED; i++)
		shared[i] = open_session();
	for (int i = 0; i < PROCESSES; i++)
		racers[i] = start_racers(i);
	for (int kills = 0; kills < KILLS || !each_call_has_worked(); kills++) {
		int victim = rand() % PROCESSES;

		usleep(rand() % 200000);
		kill_racers(racers[victim]);
		racers[victim] = start_racers(victim);
	}
	for (int i = 0; i < PROCESSES; i++)
		kill_racers(racers[i]);
	for (int i = 0; i < SHARED; i++)
		close(shared[i]);
	check_all_are_free();
}

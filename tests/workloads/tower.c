/*
 * Does all its work in main() -> a() -> b().
 *
 *   tower WORK [ROUNDS [NAME]]     0 rounds, the default, is for ever
 *
 * WORK has a letter for each thing that a round does: see b().
 */
#include <cpuid.h>
#include <signal.h>
#include <stdlib.h>
#include <sys/prctl.h>
#include <sys/stat.h>
#include <time.h>

#define FRAME __attribute__((noinline, noclone))
/* After a call, this keeps it from becoming a jump. */
#define STAY() __asm__ volatile("")
#define SPIN(turns) __asm__ volatile("mov %0, %%ecx; 1: dec %%ecx; jnz 1b" : : "i"(turns) : "ecx")

FRAME void handler(int signal)
{
	(void)signal;
	SPIN(1000003);
}

FRAME void dive(int depth, int bytes)
{
	char room[bytes];

	if (depth)
		dive(depth - 1, bytes);
	else
		SPIN(1000003);
	__asm__ volatile("" : : "r"(room));
}

FRAME void b(char work)
{
	struct timespec time = { .tv_nsec = 500000 };
	unsigned int eax, ebx, ecx, edx;
	struct stat status;

	switch (work) {
	case 'U': /* a long stay in user mode */
		SPIN(1000003);
		break;
	case 's': /* a short one */
		SPIN(101);
		break;
	case 'k': /* the kernel, and its overlay module */
		stat("/usr/bin", &status);
		break;
	case 'x': /* an exit */
		__cpuid(0, eax, ebx, ecx, edx);
		break;
	case 'H': /* a halt so short that KVM polls through it */
		prctl(PR_SET_TIMERSLACK, 1);
		nanosleep(&time, NULL);
		break;
	case 'S': /* a signal's handler */
		signal(SIGUSR1, handler);
		raise(SIGUSR1);
		break;
	case 'D': /* more frames than a sample has, then more bytes */
		dive(300, 1);
		dive(0, 65536);
		break;
	case 'v': /* the vDSO */
		for (int i = 0; i < 1000; i++)
			clock_gettime(CLOCK_MONOTONIC_COARSE, &time);
		break;
	}
	STAY();
}

FRAME void a(const char *work)
{
	while (*work)
		b(*work++);
	STAY();
}

int main(int argc, char **argv)
{
	long rounds = argc > 2 ? atol(argv[2]) : 0;

	if (argc > 3)
		prctl(PR_SET_NAME, argv[3]);
	for (long round = 0; argc > 1 && (!rounds || round < rounds); round++)
		a(argv[1]);
	return 0;
}

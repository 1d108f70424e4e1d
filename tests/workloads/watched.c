/* Two threads and a signal, after which `culprit` is the last to have written to `watched`. */
#include <pthread.h>
#include <signal.h>
#include <stdio.h>

volatile int watched, signals;

static void note(int signal)
{
	signals += signal;
}

static void *culprit(void *unused)
{
	raise(SIGUSR1);
	watched = 42;
	return unused;
}

__attribute__((noinline)) void finish(void)
{
	printf("watched %d, signals %d\n", watched, signals);
}

int main(void)
{
	pthread_t thread;

	signal(SIGUSR1, note);
	watched = 1;
	pthread_create(&thread, NULL, culprit, NULL);
	pthread_join(thread, NULL);
	raise(SIGUSR1);
	finish();
	return 0;
}

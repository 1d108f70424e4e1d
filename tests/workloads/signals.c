/* Prints how far it had got at each of a timer's signals, which no two runs agree on. */
#include <signal.h>
#include <stdio.h>
#include <sys/time.h>

#define SIGNALS 3

static volatile long turns, seen[SIGNALS];
volatile int taken;

static void note(int signal)
{
	(void)signal;
	if (taken < SIGNALS)
		seen[taken++] = turns;
}

int main(void)
{
	struct itimerval often = { { 0, 50000 }, { 0, 50000 } }, never = { 0 };

	signal(SIGVTALRM, note);
	setitimer(ITIMER_VIRTUAL, &often, NULL);
	/* To find a signal's place, rr stops there for each of the last 10,000 branches that pass it. */
	for (; taken < SIGNALS; turns++)
		__asm__ volatile(".rept 5000; jo .+2; .endr");
	setitimer(ITIMER_VIRTUAL, &never, NULL);
	printf("signals at %ld %ld %ld\n", seen[0], seen[1], seen[2]);
	return 0;
}

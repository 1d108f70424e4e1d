/* Three quarters of its calls go to often(). An argument makes seldom() do that much more work. */
#include <stdio.h>
#include <stdlib.h>

static volatile unsigned sink;

__attribute__((noinline)) void often(void)
{
	sink += 1;
}

__attribute__((noinline)) void seldom(int work)
{
	for (int i = 0; i <= work; i++)
		sink += 2;
}

int main(int count, char **words)
{
	int work = count > 1 ? atoi(words[1]) : 0;
	unsigned state = 1;

	for (int i = 0; i < 400000; i++) {
		state = state * 69069 + 1;
		if (state >> 30)
			often();
		else
			seldom(i % 4 ? 0 : work);
	}
	printf("%u\n", sink);
	return 0;
}

/* bursts COUNT TURNS MICROSECONDS: so many times, spins and then sleeps. */

#include <stdlib.h>
#include <unistd.h>

int main(int argc, char **argv)
{
	if (argc != 4)
		return 2;
	for (long count = atol(argv[1]); count; count--) {
		for (long turn = atol(argv[2]); turn; turn--)
			__asm__ volatile("");
		usleep(atol(argv[3]));
	}
	return 0;
}

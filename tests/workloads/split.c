/* Spends three quarters of its work in heavy() and one in light(). */
#include <stdlib.h>

#define SPIN(turns) \
	__asm__ volatile("mov %0, %%ecx; 1: dec %%ecx; jnz 1b" : : "r"(turns) : "ecx")

__attribute__((noinline)) void heavy(unsigned turns) { SPIN(3 * turns); }
__attribute__((noinline)) void light(unsigned turns) { SPIN(turns); }

int main(int argc, char **argv)
{
	int rounds = argc > 1 ? atoi(argv[1]) : 10;

	for (int round = 0; round < rounds; round++) {
		heavy(5000011);
		light(5000011);
	}
	return 0;
}

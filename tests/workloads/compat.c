/* A 32-bit program. With an argument it makes a SYSCALL, which Intel CPUs refuse. */
#include <stdio.h>

int main(int argc, char **argv)
{
	(void)argv;
	if (argc > 1)
		__asm__ volatile("mov $20, %%eax; syscall" : : : "eax", "ecx", "memory");
	puts("32 bits");
	return 0;
}

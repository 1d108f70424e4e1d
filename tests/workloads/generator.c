/* Runs code that it has made, and gives that a new name in its perf map on SIGUSR1. */

#include <signal.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

extern const char pattern[], pattern_end[];
__asm__(".section .rodata; pattern: push %rbp; mov %rsp, %rbp; mov $200000, %ecx\n"
	"1: sub $1, %ecx; jne 1b; leave; ret; pattern_end:; .text");

static volatile sig_atomic_t is_renamed;

static void rename_it(int number)
{
	is_renamed = number;
}

int main(void)
{
	void *code = mmap(NULL, 4096, PROT_READ | PROT_WRITE | PROT_EXEC, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
	size_t size = pattern_end - pattern;
	char path[32];
	FILE *map;

	signal(SIGUSR1, rename_it);
	snprintf(path, sizeof(path), "/tmp/perf-%d.map", getpid());
	map = fopen(path, "w");
	setlinebuf(map);
	memcpy(code, pattern, size);
	fprintf(map, "%lx %zx first version\n", (unsigned long)code, size);
	for (;;) {
		((void (*)(void))code)();
		if (is_renamed)
			fprintf(map, "%p %#zx second version\n", code, size);
		is_renamed = 0;
	}
}

/* For 32 bits. Sorts the bytes of a file, and four more from code that rewrites itself. */
#include <fcntl.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

static int compare(const void *first, const void *second)
{
	return *(const char *)first - *(const char *)second;
}

int main(int argc, char **argv)
{
	/* Changes the operand of the instruction after it: movb $1, 1f + 1; 1: mov $0, %eax; ret */
	static const char rewrites_itself[] = "\xc6\x05\0\0\0\0\x01\xb8\0\0\0\0\xc3";
	char *code = mmap(NULL, 4096, PROT_READ | PROT_WRITE | PROT_EXEC,
			  MAP_PRIVATE | MAP_ANONYMOUS, -1, 0), *operand = code + 8;
	static char bytes[4096];
	ssize_t length = read(open(argv[argc - 1], O_RDONLY), bytes, sizeof(bytes) - 4);

	memcpy(code, rewrites_itself, sizeof(rewrites_itself));
	memcpy(code + 2, &operand, 4);
	for (code[6] = 'a'; code[6] < 'e'; code[6]++)
		bytes[length++] = ((int (*)(void))code)();
	qsort(bytes, length, 1, compare);
	return write(1, bytes, length) != length;
}

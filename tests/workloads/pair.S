/* Runs the known loop 30 times over in each of two processes, one on CPU 0 and one on CPU 1. */
#include <sys/syscall.h>

	.globl _start
_start:
	mov $SYS_fork, %eax
	syscall
	cmp $1, %eax
	mov $1, %eax
	adc $0, %eax		/* the child's mask is 2 */
	push %rax
	mov $SYS_sched_setaffinity, %eax
	xor %edi, %edi
	mov $8, %esi
	mov %rsp, %rdx
	syscall

	mov $30, %ebx
2:	mov $1000000, %ecx
1:	dec %ecx
	jnz 1b
	dec %ebx
	jnz 2b

	mov $SYS_wait4, %eax
	mov $-1, %rdi
	xor %esi, %esi
	xor %edx, %edx
	xor %r10d, %r10d
	syscall
	mov $SYS_exit, %eax
	xor %edi, %edi
	syscall

	.section .note.GNU-stack, "", @progbits

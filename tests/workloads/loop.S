/* The known loop: 2,000,004 instructions and 1,000,000 branches in user mode. */
	.globl _start
_start:
	mov $1000000, %ecx
1:	dec %ecx
	jnz 1b
	mov $60, %eax
	xor %edi, %edi
	syscall

	.section .note.GNU-stack, "", @progbits

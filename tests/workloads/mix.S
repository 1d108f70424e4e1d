/*
 * A steady mix whose events all have different totals. Each round has
 * 20 instructions, 7 branches (6 taken, 2 conditional), 4 multiplies and 1 locked add.
 */
#define ROUNDS 60000000

	.globl _start
_start:
	mov $ROUNDS, %ecx
1:	call 3f
	call 3f
	imul %eax, %eax
	imul %eax, %eax
	imul %eax, %eax
	imul %eax, %eax
	lock incl (%rsp)
	test %ecx, %ecx
	jz 3f
	jmp 2f
2:	.rept 6
	nop
	.endr
	dec %ecx
	jnz 1b
	mov $60, %eax
	xor %edi, %edi
	syscall
3:	ret

	.section .note.GNU-stack, "", @progbits

/*
 * A steady mix whose events all have different totals. Each round has
 * 19 instructions, 7 branches (6 taken, 2 conditional), 2 returns and 3 multiplies.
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
	test %ecx, %ecx
	jz 3f
	jmp 2f
2:	.rept 7
	nop
	.endr
	dec %ecx
	jnz 1b
	mov $60, %eax
	xor %edi, %edi
	syscall
3:	ret

	.section .note.GNU-stack, "", @progbits

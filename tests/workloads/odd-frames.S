# As in hand-written ciphers, each function moves the stack pointer and keeps the old one elsewhere.

	.text
	.globl main
	.type main, @function
main:
	.cfi_startproc
	push %rax
	.cfi_adjust_cfa_offset 8
1:	call by_rbx
	jmp 1b
	.cfi_endproc
	.size main, . - main

	.type by_rbx, @function
by_rbx:
	.cfi_startproc
	push %rbx
	.cfi_adjust_cfa_offset 8
	.cfi_offset %rbx, -16
	mov %rsp, %rbx
	.cfi_def_cfa_register %rbx
	and $-512, %rsp
	call by_r9
	mov %rbx, %rsp
	.cfi_def_cfa_register %rsp
	pop %rbx
	.cfi_adjust_cfa_offset -8
	ret
	.cfi_endproc
	.size by_rbx, . - by_rbx

# Half of its time is in the kernel, which has then saved the registers.
	.type by_r9, @function
by_r9:
	.cfi_startproc
	mov %rsp, %r9
	.cfi_def_cfa_register %r9
	sub $200, %rsp
	mov $200, %edx
1:	sub $1, %edx
	jne 1b
	mov $39, %eax
	syscall
	mov %r9, %rsp
	.cfi_def_cfa_register %rsp
	ret
	.cfi_endproc
	.size by_r9, . - by_r9

	.section .note.GNU-stack, "", @progbits

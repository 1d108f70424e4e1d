/* The entry, tables and handlers of the multiboot test kernel. */
#define MAGIC 0x1badb002
#define X2APIC_EOI 0x80b

	.text
	.balign 4
	.long MAGIC, 0, -MAGIC

	.globl _start, usual_fault_handler, odd_fault_handler, interrupt_handler
_start:
	lgdt gdt_pointer
	lidt idt_pointer
	ljmp $8, $1f
1:	mov $16, %ecx
	mov %ecx, %ds
	mov %ecx, %es
	mov %ecx, %ss
	mov $stack_top, %esp
	push %ebx
	push %eax
	call kernel_main

usual_fault_handler:
	push $13
	cmpl $13, (%esp)
	jne 2f
	add $4, %esp
	jmp 1f
odd_fault_handler:
	push %ebp
	pop %ebp
1:	incl faults
	add $4, %esp
	addl $2, (%esp)
	iret
2:	ud2

interrupt_handler:
	pusha
	incl interrupts
	mov $X2APIC_EOI, %ecx
	xor %eax, %eax
	xor %edx, %edx
	wrmsr
	popa
	iret

	.data
gdt:	.quad 0, 0x00cf9b000000ffff, 0x00cf93000000ffff
gdt_pointer:
	.word 3 * 8 - 1
	.long gdt
idt_pointer:
	.word 256 * 8 - 1
	.long idt

	.bss
	.globl idt, faults, interrupts
idt:	.space 256 * 8
faults:	.space 4
interrupts:
	.space 4
	.space 16384
stack_top:

	.section .note.GNU-stack, "", @progbits

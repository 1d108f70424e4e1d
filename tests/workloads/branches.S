/*
 * Takes known branches, between labels that the tests look up: ten rounds of 400 turns, each round
 * ended by a signal and a sleep. It first waits for a byte or the end of its input.
 */
#include <asm/unistd.h>
#define SIGUSR1 10
#define SA_RESTORER 0x04000000
#define SYSCALL(name) mov $__NR_##name, %eax; syscall

	.globl _start
	.type _start, @function
	.type leaf, @function
_start:
	mov $SIGUSR1, %edi
	mov $action, %esi
	xor %edx, %edx
	mov $8, %r10d
	SYSCALL(rt_sigaction)
	xor %edi, %edi
	mov %rsp, %rsi
	mov $1, %edx
	SYSCALL(read)
	mov $landing, %ebx
	mov $10, %r13d
round:	mov $400, %r12d
turn:	call leaf
back:	jmp *%rbx
	ud2
landing:
	test $1, %r12b
if_even:
	jz even
	nop
even:	dec %r12d
next_turn:
	jnz turn
	SYSCALL(getpid)
	mov %eax, %edi
	mov $SIGUSR1, %esi
	SYSCALL(kill)
	mov $nap, %edi
	xor %esi, %esi
	SYSCALL(nanosleep)
	dec %r13d
next_round:
	jnz round
last:	jmp done
	ud2
done:	xor %edi, %edi
	SYSCALL(exit)
handler:
	ret
restorer:
	SYSCALL(rt_sigreturn)
	.size _start, . - _start

leaf:	ret
	.size leaf, . - leaf

	.data
action:	.quad handler, SA_RESTORER, restorer, 0
nap:	.quad 0, 2000000

	.section .note.GNU-stack, "", @progbits

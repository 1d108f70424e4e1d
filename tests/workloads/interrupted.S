/*
 * A loop with each kind of edge, under a timer's signals unless it has an argument. It writes three
 * words: a checksum of its registers, flags and red zone; whether a signal found it outside its own
 * code; and how many came. Each signal adds the handler's 16 instructions, and nothing else varies.
 */
	.intel_syntax noprefix
	.globl _start
_start:
	mov eax, 13		/* rt_sigaction(SIGALRM) */
	mov edi, 14
	lea rsi, [rip + action]
	xor edx, edx
	mov r10d, 8
	syscall
	xor eax, eax
	cmp qword ptr [rsp], 1
	cmovne rax, [rip + no_mask]
	not rax
	and [rip + timer + 24], rax
	mov eax, 38		/* setitimer(ITIMER_REAL) */
	xor edi, edi
	lea rsi, [rip + timer]
	syscall

	mov r12d, 400000
	mov ebx, 1
	mov [rsp - 64], rbx
	lea r13, [rip + second]
turn:
	mov ecx, 2
	add rbx, rbx
1:	loop 1b
	/* Each of these must see the carry and the registers from before its branch. */
	call first
	adc rbx, rcx
	call r13
	adc rbx, rax
	jmp [rip + onward]
	ud2
landing:
	adc rbx, rcx
	adc [rip + sum], rbx
	adc rsi, [rip + sum]
	adc rbx, [rsp - 64]
	jc 2f
	jmp 2f
2:	adc rbx, rsi
	dec r12
	jnz turn

	mov [rip + results], rbx
	mov eax, 14		/* rt_sigprocmask(SIG_BLOCK) */
	xor edi, edi
	lea rsi, [rip + no_mask]
	xor edx, edx
	syscall
	mov eax, 1		/* write */
	mov edi, 1
	lea rsi, [rip + results]
	mov edx, 24
	syscall
	mov eax, 60		/* exit */
	xor edi, edi
	syscall

first:
	lea rcx, [rbx + 3]
	ret
second:
	lea rax, [rbx + 2 * rcx]
	mov rcx, r12
	ret

handler:
	mov rax, [rdx + 168]	/* the interrupted RIP */
	sub rax, offset _start
	cmp rax, offset size
	setae al
	movzx eax, al
	or [rip + results + 8], rax
	inc qword ptr [rip + results + 16]
	/* Each wait is longer, so that the slowest host gets on in the end. */
	add qword ptr [rip + timer + 24], 500
	mov eax, 38
	xor edi, edi
	lea rsi, [rip + timer]
	xor edx, edx
	syscall
	ret
restorer:
	mov eax, 15		/* rt_sigreturn */
	syscall
	.set size, . - _start

	.data
action:	.quad handler, 0x04000004, restorer, 0
timer:	.quad 0, 0, 0, 200
no_mask: .quad -1
onward:	.quad landing
sum:	.quad 0
results: .quad 0, 0, 0
	.section .note.GNU-stack, "", @progbits

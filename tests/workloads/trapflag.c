/* Looks for a trap flag that it has not set, and counts the traps of one that it has. */
#define _GNU_SOURCE
#include <signal.h>
#include <stdio.h>
#include <sys/ptrace.h>
#include <sys/syscall.h>
#include <sys/time.h>
#include <sys/user.h>
#include <sys/wait.h>
#include <ucontext.h>
#include <unistd.h>

#define TRAP_FLAG 0x100

static volatile unsigned long seen, signals, alarms, traps, is_stepping;

static unsigned long flags(void)
{
	return __builtin_ia32_readeflags_u64();
}

static void on_signal(int number, siginfo_t *info, void *context)
{
	greg_t *registers = ((ucontext_t *)context)->uc_mcontext.gregs;

	(void)info;
	if (is_stepping) {
		traps += number == SIGTRAP;
		return;
	}
	seen |= registers[REG_EFL] | flags();
	alarms += number == SIGALRM;
	signals += number != SIGALRM;
	/* Each instruction that faults has two bytes. */
	if (number != SIGALRM && number != SIGTRAP)
		registers[REG_RIP] += 2;
}

static void fault(void)
{
	__asm__ volatile("ud2; int3; xor %%eax, %%eax; mov (%%rax), %%eax; div %%eax; hlt; nop"
			 : : : "rax", "rdx", "memory");
}

static void watch_a_child(void)
{
	struct user_regs_struct registers;
	pid_t child = fork();
	int status;

	if (!child) {
		ptrace(PTRACE_TRACEME, 0, 0, 0);
		fault();
		_exit(!!((seen | flags()) & TRAP_FLAG));
	}
	while (waitpid(child, &status, 0) == child && WIFSTOPPED(status)) {
		ptrace(PTRACE_GETREGS, child, 0, &registers);
		seen |= registers.eflags;
		ptrace(PTRACE_CONT, child, 0, WSTOPSIG(status));
	}
	seen |= status ? TRAP_FLAG : 0;
}

int main(void)
{
	const int numbers[] = { SIGILL, SIGTRAP, SIGSEGV, SIGFPE, SIGALRM };
	struct sigaction action = { .sa_sigaction = on_signal, .sa_flags = SA_SIGINFO };
	struct itimerval once = { .it_value.tv_usec = 20000 };
	long call = SYS_getpid, saved;

	for (int i = 0; i < 5; i++)
		sigaction(numbers[i], &action, NULL);
	seen |= flags();
	__asm__ volatile("syscall; mov %%r11, %1" : "+a"(call), "=r"(saved) : : "rcx", "r11");
	seen |= saved;
	fault();
	setitimer(ITIMER_REAL, &once, NULL);
	while (!alarms)
		__asm__ volatile("pxor %%xmm0, %%xmm0" : : : "xmm0");
	watch_a_child();

	/* After the POPF that sets it: a jump, a NOP, and the three instructions that clear it. */
	is_stepping = 1;
	__asm__ volatile("sub $128, %%rsp; pushf; orl $0x100, (%%rsp); popf; jmp 1f; 1: nop;"
			 "pushf; andl $~0x100, (%%rsp); popf; add $128, %%rsp" : : : "memory", "cc");
	printf("flag %lu, signals %lu, traps %lu\n", (seen | flags()) & TRAP_FLAG, signals, traps);
	return 0;
}

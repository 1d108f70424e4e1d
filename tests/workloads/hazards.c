/* What could go wrong in translated code. It prints a line for each of the checks that it is given. */
#define _GNU_SOURCE
#include <immintrin.h>
#include <linux/hw_breakpoint.h>
#include <linux/perf_event.h>
#include <pthread.h>
#include <signal.h>
#include <stdint.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <ucontext.h>
#include <unistd.h>

#define PAGE 4096
#define RX (PROT_READ | PROT_EXEC)
#define RW (PROT_READ | PROT_WRITE)

static float floats[64] __attribute__((aligned(64))) = { 1.5f, -2.25f, 3, 1e9f, 5, 6, 7, 8, 9, 10 };

#define SUM(name, isa) \
	__attribute__((target(isa), optimize("O3"), noinline)) static unsigned name(void) \
	{ \
		unsigned bits, sum = 0; \
		for (int round = 0; round < 3; round++) \
			for (int i = 0; i < 64; i++) \
				floats[i] = floats[i] * 0.75f + (float)i; \
		for (int i = 0; i < 64; i++) \
			memcpy(&bits, &floats[i], 4), sum += bits ^ i; \
		return sum; \
	}
SUM(with_sse, "sse4.2")
SUM(with_avx2, "avx2")
SUM(with_avx512, "avx512f,prefer-vector-width=512")

static void vectors(void)
{
	printf("sse %x", with_sse());
	if (__builtin_cpu_supports("avx2"))
		printf(" avx2 %x", with_avx2());
	if (__builtin_cpu_supports("avx512f"))
		printf(" avx512 %x", with_avx512());
}

static long shared;

static void *add(void *unused)
{
	for (int i = 0; i < 200000; i++) {
		long seen = __atomic_add_fetch(&shared, 1, __ATOMIC_SEQ_CST);

		while (!__atomic_compare_exchange_n(&shared, &seen, seen + 2, 0, __ATOMIC_SEQ_CST,
						    __ATOMIC_SEQ_CST))
			;
	}
	return unused;
}

static void atomics(void)
{
	pthread_t thread;

	pthread_create(&thread, NULL, add, NULL);
	add(NULL);
	pthread_join(thread, NULL);
	printf("atomics %ld", shared);
}

/* mov $value, %eax; ret */
static void write_function(volatile uint8_t *code, uint8_t value)
{
	const uint8_t bytes[] = { 0xb8, value, 0, 0, 0, 0xc3 };

	for (unsigned i = 0; i < sizeof(bytes); i++)
		code[i] = bytes[i];
}

/* Twice, since the first call may not have been translated. */
static int call(void *code)
{
	int (*volatile function)(void) = code;

	return function() * 10 + function();
}

static int new_file(void)
{
	int file = memfd_create("code", 0);

	return pwrite(file, "\xb8\x01\0\0\0\xc3", 6, 0) == 6 ? file : -1;
}

static void *map(int rights, int file)
{
	return mmap(NULL, PAGE, rights, file < 0 ? MAP_PRIVATE | MAP_ANONYMOUS : MAP_SHARED, file, 0);
}

static volatile int turn;

static void *rewrite_in_turn(void *code)
{
	while (turn != 1)
		;
	write_function(code, 3);
	turn = 2;
	return NULL;
}

/* Each must give 11, then 22, and so on. No system call comes between a write and the next call. */
static void rewrites(void)
{
	/* movb $2, 1(%rip); mov $1, %eax; ret */
	static const uint8_t ahead[] = { 0xc6, 0x05, 1, 0, 0, 0, 2, 0xb8, 1, 0, 0, 0, 0xc3 };
	int file = new_file(), first, second;
	uint8_t *code = map(RX, file), *alias = map(RW, file);

	write_function(alias, 1);
	first = call(code);
	write_function(alias, 2);
	printf("alias %d %d", first, call(code));

	code = map(RX, file = new_file());
	first = call(code);
	alias = map(RW, file);
	write_function(alias, 2);
	second = call(code);
	write_function(alias, 3);
	printf(", later alias %d %d %d", first, second, call(code));

	code = map(RX, file = new_file());
	first = call(code);
	printf(", kernel %d %d", first, pwrite(file, "\x02", 1, 1) == 1 ? call(code) : 0);

	code = map(RX, new_file());
	first = call(code);
	mmap(code, PAGE, RW, MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED, -1, 0);
	write_function(code, 2);
	mprotect(code, PAGE, RX);
	printf(", new page %d %d", first, call(code));

	code = memcpy(map(RW | RX, -1), ahead, sizeof(ahead));
	printf(", ahead %d", call(code));
}

static void rewrite_by_thread(void)
{
	int file = new_file(), first;
	uint8_t *code = map(RX, file), *alias = map(RW, file);
	pthread_t thread;

	write_function(alias, 1);
	pthread_create(&thread, NULL, rewrite_in_turn, alias);
	first = call(code);
	for (turn = 1; turn != 2;)
		;
	printf("thread %d %d", first, call(code));
}

static mcontext_t faulted;
static uint64_t last_x87;

/* Goes on at the address in R9, with the stack pointer in R10. */
static void note_fault(int signal, siginfo_t *info, void *context)
{
	mcontext_t *own = &((ucontext_t *)context)->uc_mcontext;

	(void)signal, (void)info;
	faulted = *own;
	last_x87 = own->fpregs->rip;
	own->gregs[REG_RIP] = own->gregs[REG_R9];
	own->gregs[REG_RSP] = own->gregs[REG_R10];
}

/* Whether `culprit` faults at its own address, with RCX, RSI and the stack pointer as they were. */
#define FAULTS_IN_PLACE(before, culprit) ({ \
	asm volatile("mov %%rsp, %%r10; sub $256, %%rsp; lea 1f(%%rip), %%r8; lea 2f(%%rip), %%r9;" \
		     "mov $7, %%ecx; mov $9, %%esi; movabs $1 << 63, %%rax;" before "; mov %%rsp, %%r11;" \
		     "1:" culprit "; 2:" \
		     ::: "rax", "rcx", "rsi", "r8", "r9", "r10", "r11", "memory"); \
	faulted.gregs[REG_RIP] == faulted.gregs[REG_R8] && faulted.gregs[REG_RCX] == 7 && \
		faulted.gregs[REG_RSI] == 9 && faulted.gregs[REG_RSP] == faulted.gregs[REG_R11]; \
})

static void catch_on_own_stack(int signal)
{
	static char stack[64 << 10];
	struct sigaction action = { .sa_sigaction = note_fault, .sa_flags = SA_SIGINFO | SA_ONSTACK };

	sigaltstack(&(stack_t){ .ss_sp = stack, .ss_size = sizeof(stack) }, NULL);
	sigaction(signal, &action, NULL);
}

static void faults(void)
{
	catch_on_own_stack(SIGSEGV);
	catch_on_own_stack(SIGFPE);
	printf("faults %d", FAULTS_IN_PLACE("", "movl $0, 1b(%%rip)"));
	printf("%d", FAULTS_IN_PLACE("", "call *8"));
	printf("%d", FAULTS_IN_PLACE("mov $4096, %%esp", "call 2f"));
	printf("%d", FAULTS_IN_PLACE("mov $4096, %%esp", "ret"));
	printf("%d", FAULTS_IN_PLACE("xor %%eax, %%eax", "div %%al"));
	printf("%d", FAULTS_IN_PLACE("sar $16, %%rax", "mov (%%rax), %%eax"));
	printf("%d", FAULTS_IN_PLACE("fld1; fstp %%st", "hlt"));
	/* Some CPUs store no such address. */
	printf(" x87 %d", last_x87 == 0 || last_x87 + 5 == (uint64_t)faulted.gregs[REG_R8]);
}

/* QEMU's own CPU takes these branches before it faults, so they are a check apart. */
static void wild_branches(void)
{
	struct sigaction action = { .sa_sigaction = note_fault, .sa_flags = SA_SIGINFO };

	sigaction(SIGSEGV, &action, NULL);
	printf("wild %d", FAULTS_IN_PLACE("", "jmp *%%rax"));
	printf("%d", FAULTS_IN_PLACE("", "call *%%rax"));
	printf("%d", FAULTS_IN_PLACE("push %%rax", "ret"));
}

static uint64_t watched;

/* Whether `culprit` traps just before the label 2, with RCX and RSI as they were. */
#define TRAPS_AFTER(before, culprit) ({ \
	memset(&faulted, 0, sizeof(faulted)); \
	asm volatile("mov %%rsp, %%r10; lea 2f(%%rip), %%r9; mov $7, %%ecx; mov $9, %%esi;" \
		     before ";" culprit "; 2: mov %%r10, %%rsp" \
		     : "+m"(watched) :: "rcx", "rsi", "r9", "r10", "memory"); \
	faulted.gregs[REG_RIP] == faulted.gregs[REG_R9] && faulted.gregs[REG_RCX] == 7 && \
		faulted.gregs[REG_RSI] == 9; \
})

static void watchpoints(void)
{
	struct perf_event_attr attr = {
		.type = PERF_TYPE_BREAKPOINT, .size = sizeof(attr), .bp_type = HW_BREAKPOINT_W,
		.bp_addr = (uintptr_t)&watched, .bp_len = sizeof(watched), .sample_period = 1,
		.exclude_kernel = 1, .remove_on_exec = 1, .sigtrap = 1,
	};
	int event = syscall(SYS_perf_event_open, &attr, 0, -1, -1, 0), right = 0;
	uint64_t hits = 0;

	catch_on_own_stack(SIGTRAP);
	for (int round = 0; round < 5; round++) {
		right += TRAPS_AFTER("", "incq %0");
		right += TRAPS_AFTER("", "movq %%xmm0, %0");
		right += TRAPS_AFTER("lea 8+%0, %%rsp", "call 2f; ud2");
		right += TRAPS_AFTER("lea 8+%0, %%rsp", "call *%%r9; ud2");
	}
	if (read(event, &hits, sizeof(hits)) > 0)
		printf("watchpoints %d of %lu", right, hits);
	close(event);
}

int main(int count, char **words)
{
	static const struct {
		const char *name;
		void (*run)(void);
	} checks[] = {
		{ "vectors", vectors }, { "atomics", atomics },		   { "rewrites", rewrites },
		{ "faults", faults },	{ "thread", rewrite_by_thread }, { "wild", wild_branches },
		{ "watchpoints", watchpoints },
	};

	for (int word = 1; word < count; word++) {
		for (unsigned i = 0; i < sizeof(checks) / sizeof(*checks); i++) {
			if (!strcmp(words[word], checks[i].name))
				checks[i].run(), putchar('\n');
		}
	}
	return 0;
}

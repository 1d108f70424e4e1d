/*
 * A multiboot kernel whose two CPUs race on all that the VMM patches or reads: the handlers' text,
 * the IDT, the debug store and the paravirt page. Each does a thousand things for each dot after
 * "rounds". Whatever fault that leads to, it starts its loop afresh.
 */
#include "bare-pmu.h"

#define DOORBELL 0x54564d00
#define DEBUGCTL 0x1d9
#define DS_AREA 0x600
#define APIC_ICR 0x830
#define TRAMPOLINE 0x8000
#define PAGE 0x400000
#define BUFFER 0x401000
#define HANDLERS 0x402000
#define AT(type, address) (*(volatile type *)(uint32_t)(address))

static volatile uint32_t done[2], goal, seeds[2] = { 1, 2 };
uint8_t stacks[2][8192];

void recover(void), trampoline(void), trampoline_end(void), work(uint32_t cpu);
__asm__(".code16\n"
	"trampoline: lgdtl %cs:0x100; lidtl %cs:0x108; mov $1, %eax; mov %eax, %cr0; ljmpl $8, $1f\n"
	"trampoline_end:\n"
	".code32\n"
	"1: mov $16, %eax; mov %eax, %ds; mov %eax, %es; mov %eax, %ss\n"
	"   mov $0x1b, %ecx; rdmsr; or $0xc00, %eax; wrmsr\n"
	/* The IRET ends an NMI, and clears the trap flag. */
	"recover: mov $0x802, %ecx; rdmsr; imul $8192, %eax, %edx; lea stacks + 8192(%edx), %esp\n"
	"   push %eax; push $0; push $2; push $8; push $work; iret");

static uint32_t below(uint32_t cpu, uint32_t limit)
{
	uint32_t state = seeds[cpu];

	state ^= state << 13;
	state ^= state >> 17;
	state ^= state << 5;
	return (seeds[cpu] = state) % limit;
}

/* Starts as the VMM knows, as it does not, or as its own hook does. */
static void write_handler(uint32_t handler, uint32_t kind)
{
	static const uint32_t starts[] = { 0x9090006a, 0x90905d55, 0x9090e4e6, 0x90909090 };

	AT(uint8_t, handler + 4) = 0xe9;
	AT(uint32_t, handler + 5) = (uint32_t)recover - (handler + 9);
	AT(uint32_t, handler) = starts[kind];
}

static void race_on_hooks(uint32_t cpu)
{
	uint32_t handler = HANDLERS + 16 * below(cpu, 8), vector = below(cpu, 2) ? 13 : 3 * below(cpu, 3);

	switch (below(cpu, 6)) {
	case 0: write_handler(handler, below(cpu, 4)); break;
	case 1: set_gate(vector, (void (*)(void))handler); break;
	case 2: rdpmc(below(cpu, 3)); break;
	case 3: __asm__ volatile("int3"); break;
	case 4: __asm__ volatile("ud2"); break;
	default: __asm__ volatile("mov %0, %%fs" : : "r"(0x1234));
	}
}

static void race_on_registers(uint32_t cpu)
{
	switch (below(cpu, pmu.stride == 1 ? 6 : 3)) {
	case 0: wrmsr(pmu.select, below(cpu, 2) ? COUNT_INSTRUCTIONS | INTERRUPT : 0); break;
	case 1: wrmsr(pmu.counter, MINUS(1 + below(cpu, 500))); break;
	case 2: wrmsr(APIC_LVTPC, 4 << 8); wrmsr(pmu.control, 1); break;
	case 3: wrmsr(DS_AREA, PAGE); break;
	case 4: wrmsr(DEBUGCTL, below(cpu, 3) ? 0 : 0xc0 | below(cpu, 2) << 8); break;
	default: AT(uint32_t, PAGE + 4 * below(cpu, 4)) = BUFFER + 12 * below(cpu, 300);
	}
}

static void race_on_the_page(uint32_t cpu)
{
	/* Start, trace and stop. */
	const uint32_t commands[] = {
		40 | 2 << 16, 0, 0, 1, 1, 0, below(cpu, 500), 0, below(cpu, 2), 0,
		32 | 4 << 16, 0, !below(cpu, 3), 0, BUFFER, 0, below(cpu, 200), 0,
		16 | 3 << 16, 0, below(cpu, 4), 0,
	};

	if (below(cpu, 2)) {
		for (uint32_t word = 0; word < sizeof(commands) / 4; word++)
			AT(uint32_t, PAGE + 1024 + 4 * word) = commands[word];
		wrmsr(DOORBELL, PAGE | sizeof(commands) | below(cpu, 2));
		return;
	}
	/* Long enough to span the other's doorbell. */
	for (int turn = 0; turn < 20; turn++)
		AT(uint8_t, PAGE + below(cpu, 2) * 1024 + below(cpu, sizeof(commands))) = below(cpu, 48);
}

void work(uint32_t cpu)
{
	while (done[cpu] < goal) {
		done[cpu]++;
		if (below(cpu, 2))
			race_on_hooks(cpu);
		else if (pmu.counters)
			race_on_registers(cpu);
		else
			race_on_the_page(cpu);
	}
	if (pmu.counters)
		wrmsr(pmu.select, 0);
	while (cpu || done[1] < goal)
		__asm__ volatile("pause");
	outb(EXIT_PORT, 42);
}

void kernel_main(uint32_t magic, const uint32_t *info)
{
	(void)magic;
	for (const char *dot = command(info, "rounds"); *dot == '.'; dot++)
		goal += 1000;
	set_up();
	/* A handler that is rewritten as it runs may lead past its jump. */
	for (uint32_t at = 0; at < 4096; at++)
		AT(uint8_t, HANDLERS + at) = 0xcc;
	for (uint32_t handler = 0; handler < 8; handler++)
		write_handler(HANDLERS + 16 * handler, handler % 2);
	for (int vector = 0; vector < 256; vector++)
		set_gate(vector, (void (*)(void))(HANDLERS + 16 * (vector % 8)));

	for (uint32_t at = 0; at < (uint32_t)trampoline_end - (uint32_t)trampoline; at++)
		AT(uint8_t, TRAMPOLINE + at) = AT(uint8_t, (uint32_t)trampoline + at);
	__asm__ volatile("sgdt %c0; sidt %c0 + 8" : : "i"(TRAMPOLINE + 0x100) : "memory");
	wrmsr(APIC_ICR, 1ull << 32 | 0x4500);
	wrmsr(APIC_ICR, 1ull << 32 | 0x4600 | TRAMPOLINE >> 12);
	while (!done[1])
		__asm__ volatile("pause");
	print("racing\n");
	recover();
}

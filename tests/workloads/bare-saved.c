/* A multiboot kernel that waits for a byte of input wherever a snapshot is to be taken. */
#include "bare-pmu.h"

#define LINE_STATUS (SERIAL + 5)
#define DEBUGCTL 0x1d9
#define DS_AREA 0x600
#define TRACE (1 << 6 | 1 << 7)
#define NOT_IN_KERNEL (1 << 9)
#define MOST_REGISTERS 24

static uint32_t records[3 * 16];
static volatile uint32_t area[4];

static void await_input(void)
{
	print("waiting\n");
	while (!(inb(LINE_STATUS) & 1))
		;
	inb(SERIAL);
}

static bool is_intel(void)
{
	return pmu.stride == 1;
}

static void read_registers(uint64_t *value)
{
	*value++ = rdmsr(pmu.control);
	*value++ = rdmsr(pmu.status);
	for (uint32_t i = 0; i < pmu.counters; i++) {
		*value++ = rdmsr(pmu.select + i * pmu.stride);
		*value++ = rdmsr(pmu.counter + i * pmu.stride);
	}
	if (is_intel()) {
		*value++ = rdmsr(DEBUGCTL);
		*value++ = rdmsr(DS_AREA);
	}
}

static void compare_registers(void)
{
	static uint64_t before[MOST_REGISTERS], after[MOST_REGISTERS];
	uint32_t changed = 0;

	read_registers(before);
	await_input();
	read_registers(after);
	for (int i = 0; i < MOST_REGISTERS; i++)
		changed += before[i] != after[i];
	report("changed", changed);
}

static void take_interrupts(void)
{
	interrupts = 0;
	__asm__ volatile("sti");
	count_loop(pmu.control, 1, 10000);
	__asm__ volatile("cli");
	report("interrupts", interrupts);
	report("status", rdmsr(pmu.status));
	report("count", rdmsr(pmu.counter));
	wrmsr(pmu.clear, 1);
}

/* Prints an empty line for each round of 20,009 instructions, until input comes. */
static void count_until_input(void)
{
	uint32_t rounds = 0, scratch = 1;

	wrmsr(pmu.counter, 0);
	__asm__ volatile("wrmsr; 1: mov $10000, %%edx; 2: dec %%edx; jnz 2b; inc %1;"
			 "mov $0x3f8000a, %%eax; shld $16, %%eax, %%edx; out %%al, %%dx;"
			 "mov $0xfd, %%dl; in %%dx, %%al; test $1, %%al; jz 1b;"
			 "xor %%eax, %%eax; xor %%edx, %%edx; wrmsr"
			 : "+a"(scratch), "+r"(rounds), "+d"((uint32_t){ 0 }) : "c"(pmu.control) : "memory");
	/* The starting WRMSR, and the two XORs. */
	report("miscounted", (uint32_t)rdmsr(pmu.counter) - rounds * 20009 - 3);
}

void kernel_main(void)
{
	static const uint8_t events[] = { 0xc0, 0xc2, 0xc3, 0xc4, 0xc5, 0xc6, 0xc8, 0x3c };

	set_up();
	wrmsr(APIC_LVTPC, PMI_VECTOR);
	wrmsr(pmu.control, 0);
	for (uint32_t i = 0; i < pmu.counters; i++) {
		wrmsr(pmu.select + i * pmu.stride, COUNT_IN_KERNEL | events[i] | (i ? 0 : INTERRUPT));
		wrmsr(pmu.counter + i * pmu.stride, i ? 0x1234500000ull * i : MINUS(1000));
	}
	if (is_intel()) {
		area[0] = area[1] = (uint32_t)records;
		area[2] = (uint32_t)records + sizeof(records);
		area[3] = ~0u;
		wrmsr(DS_AREA, (uint32_t)area);
		wrmsr(DEBUGCTL, TRACE | NOT_IN_KERNEL);
	}

	/* One counter is about to overflow. */
	compare_registers();
	take_interrupts();
	if (is_intel()) {
		count_loop(DEBUGCTL, TRACE, 6);
		report("records", (area[1] - area[0]) / 12);
	}

	/* It has overflowed, and its interrupt is waiting. */
	wrmsr(pmu.counter, MINUS(1000));
	count_loop(pmu.control, 1, 10000);
	compare_registers();
	take_interrupts();

	count_until_input();
	outb(EXIT_PORT, 42);
}

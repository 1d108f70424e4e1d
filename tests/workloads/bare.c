/* A multiboot kernel that works the PMU's registers by hand, and reports what it finds. */
#include "bare-pmu.h"

#define FAULTS(access) ({ faults = 0; access; faults; })

/* Not every host lets a VMM serve RDPMC. */
static void each_counter(bool by_rdpmc)
{
	for (uint32_t i = 0; i < pmu.counters; i++) {
		wrmsr(pmu.counter + i * pmu.stride, 0);
		count_loop(pmu.select + i * pmu.stride, COUNT_INSTRUCTIONS, 1000000);
		report("loop", by_rdpmc ? rdpmc(i) : rdmsr(pmu.counter + i * pmu.stride));
	}
}

/* Five instructions, of which the port write and the RDPMC leave the guest. */
static void forced_exits(void)
{
	uint32_t right = 0;

	wrmsr(pmu.select, COUNT_INSTRUCTIONS);
	for (int i = 0; i < 1000; i++) {
		uint32_t before, after;

		__asm__ volatile("rdpmc; mov %%eax, %1; nop; out %%al, $0x80; nop; rdpmc"
				 : "=&a"(after), "=&r"(before) : "c"(0) : "edx");
		right += after - before == 5;
	}
	wrmsr(pmu.select, 0);
	report("exact-sequences", right);
}

static void overflow(const char *name, uint32_t lvt)
{
	interrupts = 0;
	wrmsr(APIC_LVTPC, lvt);
	wrmsr(pmu.counter, MINUS(100000));
	__asm__ volatile("sti");
	count_loop(pmu.select, COUNT_INSTRUCTIONS | INTERRUPT, 1000000);
	__asm__ volatile("cli");
	report(name, interrupts);
	report("status", rdmsr(pmu.status));
	wrmsr(pmu.clear, 1);
}

static void bad_accesses(void)
{
	report("bad-index", FAULTS(rdpmc(pmu.counters)));
	report("good-index", FAULTS(rdpmc(0)));
	report("bad-register", FAULTS(rdmsr(0x12345678)));
}

static uint32_t hex_word(const char *text)
{
	uint32_t value = 0;

	for (int i = 0; i < 4; i++)
		value = value << 4 | (text[i] <= '9' ? text[i] - '0' : text[i] - 'a' + 10);
	return value;
}

/* Counts two events, such as " 00c0 00c2", over 500,000 rounds of the loop in mix.S. */
static void count_mix(const char *events)
{
	uint32_t both = 3, rounds = 500000, scratch = 0;

	wrmsr(pmu.control, 0);
	for (int i = 0; i < 2; i++) {
		wrmsr(pmu.counter + i * pmu.stride, 0);
		wrmsr(pmu.select + i * pmu.stride, COUNT_IN_KERNEL | hex_word(events + 1 + 5 * i));
	}
	__asm__ volatile(".pushsection .text.leaf, \"ax\"; 3: ret; .popsection; wrmsr;"
			 "1: call 3b; call 3b; .rept 4; imul %%eax, %%eax; .endr; lock incl %2;"
			 "test %1, %1; jz 2f; jmp 2f; 2: .rept 6; nop; .endr; dec %1; jnz 1b;"
			 "xor %%eax, %%eax; wrmsr"
			 : "+a"(both), "+r"(rounds), "+m"(scratch) : "c"(pmu.control), "d"(0) : "memory");
	report("first", rdpmc(0));
	report("second", rdpmc(1));
}

/* Asks for an interrupt at every instruction, and sleeps until it has it. */
static void storm(void)
{
	wrmsr(APIC_LVTPC, PMI_VECTOR);
	wrmsr(pmu.select, COUNT_INSTRUCTIONS | INTERRUPT);
	for (;;) {
		wrmsr(pmu.counter, MINUS(1));
		__asm__ volatile("sti; hlt; cli");
		wrmsr(pmu.clear, 1);
	}
}

/*
 * With a skid, moves the host's NMI through each part of an exit. The PMI must then come without
 * another exit's help. The pauses keep clear of the rate cap.
 */
static void sweep(void)
{
	uint32_t late = 0;

	wrmsr(APIC_LVTPC, PMI_VECTOR);
	wrmsr(pmu.select, COUNT_INSTRUCTIONS | INTERRUPT);
	__asm__ volatile("sti");
	for (uint32_t ahead = 0; ahead < 2000; ahead += 5) {
		uint32_t before = interrupts, turns = 5000 + ahead, pause = 200000;

		wrmsr(pmu.counter, MINUS(10000));
		__asm__ volatile("1: dec %0; jnz 1b; cpuid" : "+S"(turns) : : "eax", "ebx", "ecx", "edx");
		turns = 0;
		while (interrupts == before && ++turns < 20000)
			;
		late += interrupts != before + 1;
		wrmsr(pmu.clear, 1);
		__asm__ volatile("1: dec %0; jnz 1b" : "+r"(pause));
	}
	report("late", late);
	outb(EXIT_PORT, 0);
}

/* For the benchmark: does one thing a hundred times for each dot, while four counters run. */
static void repeat(const uint32_t *info, const char *dots)
{
	static const uint8_t events[] = { 0xc2, 0xc3, 0xc4, 0xc6, 0xc8, 0xcc, 0xd1, 0xd4, 0xe0, 0xe1 };
	bool reads = command(info, "read"), rotates = command(info, "rotate");
	bool samples = command(info, "sample"), asks_kvm = command(info, "efer");
	uint32_t times = 0;

	while (*dots++ == '.')
		times += 100;
	wrmsr(APIC_LVTPC, PMI_VECTOR);
	for (int i = 0; i < 4 && pmu.counters; i++)
		wrmsr(pmu.select + i * pmu.stride, i ? COUNT_IN_KERNEL | events[i] : COUNT_INSTRUCTIONS | INTERRUPT);
	for (uint32_t i = 0; i < times; i++) {
		if (reads) {
			rdmsr(pmu.counter);
		} else if (rotates) {
			wrmsr(pmu.select + pmu.stride, COUNT_IN_KERNEL | events[i % sizeof(events)]);
		} else if (samples) {
			wrmsr(pmu.counter, MINUS(2000000));
			__asm__ volatile("sti");
			while (interrupts == i)
				;
			wrmsr(pmu.clear, 1);
		} else if (asks_kvm) {
			rdmsr(0xc0000080);
		} else {
			__asm__ volatile("cpuid" : : : "eax", "ebx", "ecx", "edx");
		}
	}
	outb(EXIT_PORT, 0);
}

void kernel_main(uint32_t magic, const uint32_t *info)
{
	set_up();

	report("magic", magic == 0x2badb002);
	report("upper-mib", info[2] >> 10);
	report("ram-mib", fw_cfg(3) >> 20);
	report("cpus", fw_cfg(5));
	print("cmdline ");
	print((const char *)info[4]);
	print("\n");
	report("counters", pmu.counters);

	/* Commands that never end: two count over and over, and one never stops its counter. */
	while (command(info, "mix"))
		count_mix(command(info, "mix"));
	/* QEMU starts a guest with the global control clear. */
	if (command(info, "busy") && pmu.control)
		wrmsr(pmu.control, (1 << pmu.counters) - 1);
	while (command(info, "busy"))
		each_counter(false);
	while (command(info, "spin"))
		wrmsr(pmu.select, COUNT_INSTRUCTIONS);
	if (command(info, "storm"))
		storm();
	if (command(info, "sweep"))
		sweep();
	if (command(info, "repeat"))
		repeat(info, command(info, "repeat"));
	if (command(info, "overreach"))
		wrmsr(pmu.select + pmu.counters * pmu.stride, COUNT_INSTRUCTIONS);
	if (command(info, "once")) {
		each_counter(false);
		outb(EXIT_PORT, 0);
	}
	if (pmu.counters) {
		each_counter(true);
		forced_exits();
		overflow("unmasked", PMI_VECTOR);
		overflow("masked", PMI_VECTOR | LVT_MASKED);
	}
	bad_accesses();
	set_gate(13, odd_fault_handler);
	print("\n");
	bad_accesses();
	outb(EXIT_PORT, 42);
}

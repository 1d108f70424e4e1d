/* A multiboot kernel that works the PMU's registers by hand, and reports what it finds. */
#include "bare.h"

#define COUNT_INSTRUCTIONS (0xc0 | 1 << 17 | 1 << 22)
#define INTERRUPT (1 << 20)
#define MINUS(count) ((1ull << 48) - (count))
#define FAULTS(access) ({ faults = 0; access; faults; })

#define APIC_BASE 0x1b
#define APIC_X2 (3 << 10)
#define APIC_SPURIOUS 0x80f
#define APIC_LVTPC 0x834
#define LVT_MASKED (1 << 16)
#define PMI_VECTOR 0x40

static struct pmu {
	uint32_t counters, select, counter, stride, status, clear;
} pmu;

static void find_pmu(void)
{
	if (cpuid(0).ebx == 0x756e6547)
		pmu = (struct pmu){ cpuid(0xa).eax >> 8 & 0xff, 0x186, 0x4c1, 1, 0x38e, 0x390 };
	else if (cpuid(0x80000000).eax >= 0x80000022)
		pmu = (struct pmu){ cpuid(0x80000022).ebx & 0xf, 0xc0010200, 0xc0010201, 2,
				    0xc0000300, 0xc0000302 };
}

/* The starting WRMSR, 2 for each turn, and 1 more. The stopping WRMSR does not count. */
static void count_loop(uint32_t select_msr, uint32_t select, uint32_t turns)
{
	__asm__ volatile("wrmsr; 1: dec %1; jnz 1b; xor %0, %0; wrmsr"
			 : "+a"(select), "+r"(turns) : "c"(select_msr), "d"(0) : "memory");
}

static void each_counter(void)
{
	for (uint32_t i = 0; i < pmu.counters; i++) {
		wrmsr(pmu.counter + i * pmu.stride, 0);
		count_loop(pmu.select + i * pmu.stride, COUNT_INSTRUCTIONS, 1000000);
		report("loop", rdpmc(i));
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

static bool is_command(const uint32_t *info, const char *name)
{
	for (const char *cmdline = (const char *)info[4]; *name == *cmdline; cmdline++)
		if (!*name++)
			return true;
	return false;
}

void kernel_main(uint32_t magic, const uint32_t *info)
{
	set_gate(13, usual_fault_handler);
	set_gate(PMI_VECTOR, interrupt_handler);
	wrmsr(APIC_BASE, rdmsr(APIC_BASE) | APIC_X2);
	wrmsr(APIC_SPURIOUS, 0x1ff);
	find_pmu();

	report("magic", magic == 0x2badb002);
	report("upper-mib", info[2] >> 10);
	report("ram-mib", fw_cfg(3) >> 20);
	report("cpus", fw_cfg(5));
	print("cmdline ");
	print((const char *)info[4]);
	print("\n");
	report("counters", pmu.counters);

	/* Two commands that never end: one counts over and over, and one never stops its counter. */
	while (is_command(info, "busy"))
		each_counter();
	while (is_command(info, "spin"))
		wrmsr(pmu.select, COUNT_INSTRUCTIONS);
	if (pmu.counters) {
		each_counter();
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

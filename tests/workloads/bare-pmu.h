/* What the test kernels that work either vendor's PMU have in common. */
#include "bare.h"

#define CORE_COUNTERS (1 << 23)
#define COUNT_IN_KERNEL (1 << 17 | 1 << 22)
#define COUNT_INSTRUCTIONS (COUNT_IN_KERNEL | 0xc0)
#define INTERRUPT (1 << 20)
#define MINUS(count) ((1ull << 48) - (count))

#define APIC_BASE 0x1b
#define APIC_X2 (3 << 10)
#define APIC_SPURIOUS 0x80f
#define APIC_LVTPC 0x834
#define LVT_MASKED (1 << 16)
#define PMI_VECTOR 0x40

static struct pmu {
	uint32_t counters, select, counter, stride, status, control, clear;
} pmu;

static inline void find_pmu(void)
{
	if (cpuid(0).ebx == 0x756e6547 && cpuid(0xa).eax)
		pmu = (struct pmu){ cpuid(0xa).eax >> 8 & 0xff, 0x186, 0x4c1, 1, 0x38e, 0x38f, 0x390 };
	else if (cpuid(0x80000000).eax >= 0x80000022 && cpuid(0x80000022).eax & 1)
		pmu = (struct pmu){ cpuid(0x80000022).ebx & 0xf, 0xc0010200, 0xc0010201, 2,
				    0xc0000300, 0xc0000301, 0xc0000302 };
	else if (cpuid(0x80000001).ecx & CORE_COUNTERS)
		pmu = (struct pmu){ 6, 0xc0010200, 0xc0010201, 2, 0, 0, 0 };
}

/* The starting WRMSR, 2 for each turn, and 1 more. The stopping WRMSR does not count. */
static inline void count_loop(uint32_t select_msr, uint32_t select, uint32_t turns)
{
	__asm__ volatile("wrmsr; 1: dec %1; jnz 1b; xor %0, %0; wrmsr"
			 : "+a"(select), "+r"(turns) : "c"(select_msr), "d"(0) : "memory");
}

/* What follows the word on the command line, or NULL. QEMU puts the kernel's path in front. */
static inline const char *command(const uint32_t *info, const char *word)
{
	const char *cmdline = (const char *)info[4];

	for (const char *at = cmdline; *at; at++) {
		int same = 0;

		while (word[same] && word[same] == at[same])
			same++;
		if (!word[same] && (at == cmdline || at[-1] == ' '))
			return at + same;
	}
	return 0;
}

static inline void set_up(void)
{
	set_gate(13, usual_fault_handler);
	set_gate(PMI_VECTOR, interrupt_handler);
	wrmsr(APIC_BASE, rdmsr(APIC_BASE) | APIC_X2);
	wrmsr(APIC_SPURIOUS, 0x1ff);
	find_pmu();
}

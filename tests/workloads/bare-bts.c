/* A multiboot kernel that traces itself into sound and unsound debug store areas. */
#include "bare.h"

#define DEBUGCTL 0x1d9
#define DS_AREA 0x600
#define CIRCULAR (1 << 6 | 1 << 7)
#define INTERRUPTING (CIRCULAR | 1 << 8)
#define NOT_IN_KERNEL (1 << 9)
#define PMI_VECTOR 0x40
#define DEVICE 0xfec00000

struct area {
	uint32_t base, index, maximum, threshold;
};

static struct record {
	uint32_t from, to, flags;
} records[32];
static volatile struct area area;
extern const char spin[], spin_branch[];

static __attribute__((noinline, noclone)) void trace(uint32_t control, uint32_t branches)
{
	__asm__ volatile("sti; wrmsr; spin: dec %1; spin_branch: jns spin; xor %0, %0; wrmsr; cli"
			 : "+a"(control), "+r"(branches) : "c"(DEBUGCTL), "d"(0) : "memory");
}

static void lay_out(uint32_t base, uint32_t size, uint32_t threshold)
{
	area = (struct area){ base, base, base + size, base + threshold };
	wrmsr(DS_AREA, (uint32_t)&area);
	interrupts = 0;
}

static uint32_t stored(void)
{
	return (area.index - area.base) / sizeof(struct record);
}

static void sound_areas(void)
{
	const uint32_t base = (uint32_t)records, size = sizeof(struct record);

	lay_out(base, 10 * size, 11 * size);
	trace(CIRCULAR | NOT_IN_KERNEL, 5);
	report("filtered", stored());
	trace(CIRCULAR, 23);
	report("circular", stored());
	report("right", records[9].from == (uint32_t)spin_branch && records[9].to == (uint32_t)spin);
	report("beyond", records[10].from);

	/* The fifth record passes this threshold. The interrupt and its return are two more. */
	lay_out(base, 10 * size, 4 * size + 1);
	trace(INTERRUPTING, 20);
	report("interrupts", interrupts);
	report("at-once", records[5].from == (uint32_t)spin && records[5].to == (uint32_t)interrupt_handler);
	report("full", stored());

	/* It ends one branch after its threshold. */
	lay_out(base, 10 * size, 4 * size);
	trace(INTERRUPTING, 5);
	report("tail", stored() == 7 && records[6].from == (uint32_t)spin_branch);
}

/* In all, 300 records have nowhere to go. */
static void unsound_areas(void)
{
	lay_out((uint32_t)records + 1, 120, 999);
	trace(CIRCULAR, 3);
	report("misaligned", stored());
	lay_out(DEVICE, 1200, 9999);
	trace(CIRCULAR, 100);
	lay_out(-60, 120, 0);
	trace(CIRCULAR, 100);
	wrmsr(DS_AREA, DEVICE);
	trace(CIRCULAR, 100);
	lay_out((uint32_t)&area, sizeof(area), 999);
	trace(CIRCULAR, 1);
	report("alive", 1);
}

static __attribute__((noinline, noclone)) void crash(void)
{
	static const uint16_t no_table[3];

	__asm__ volatile("lidt %0; ud2" : : "m"(no_table));
}

void kernel_main(uint32_t magic, const uint32_t *info)
{
	(void)magic;
	set_gate(PMI_VECTOR, interrupt_handler);
	wrmsr(0x1b, rdmsr(0x1b) | 3 << 10);
	wrmsr(0x80f, 0x1ff);
	wrmsr(0x834, PMI_VECTOR);
	if (*(const char *)info[4]) {
		lay_out((uint32_t)records, sizeof(records), 999);
		wrmsr(DEBUGCTL, CIRCULAR);
		crash();
	}
	sound_areas();
	unsound_areas();
	outb(EXIT_PORT, 42);
}

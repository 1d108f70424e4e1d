/*
 * A multiboot kernel that throws random operations at the PMU's registers, the doorbell and the
 * devices: a thousand for each dot after "rounds". It lies high in 64 MiB, out of its own reach.
 */
#include "bare-pmu.h"

#define DOORBELL 0x54564d00
#define SCRATCH 0x400000
#define SCRATCH_SIZE 0x8000
#define ECAM 0xe0000000
#define BARS 0xc0000000
#define BAR_SIZE 0x8000
#define DEVICES 3
#define AT(type, address) (*(volatile type *)(uint32_t)(address))

static uint32_t state = 1;

static uint32_t below(uint32_t limit)
{
	state ^= state << 13;
	state ^= state >> 17;
	state ^= state << 5;
	return limit ? state % limit : state;
}

#define PICK(array) ((array)[below(sizeof(array) / sizeof(*(array)))])

static uint32_t pointer(void)
{
	return SCRATCH + below(SCRATCH_SIZE / 8) * 8;
}

static uint64_t value(void)
{
	switch (below(8)) {
	case 0: return below(16);
	case 1: return below(4096);
	case 2: return pointer();
	case 3: return MINUS(below(5000));
	case 4: return 0x530000 | below(256);
	case 5: return 1ull << (26 + below(38));
	case 6: return -(uint64_t)below(4096);
	default: return (uint64_t)below(0) << 32 | below(0) | 1 << 28;
	}
}

static void access(uint32_t address)
{
	switch (below(4)) {
	case 0: AT(uint32_t, address); break;
	case 1: AT(uint8_t, address) = value(); break;
	case 2: AT(uint16_t, address) = value(); break;
	default: AT(uint32_t, address & ~3) = value();
	}
}

static void pmu_register(void)
{
	static const uint32_t intel[] = { 0xc1, 0x186, 0x1d6, 0x309, 0x345, 0x38d, 0x4c1, 0x5fd };
	static const uint32_t amd[] = { 0xc0000300, 0xc0010000, 0xc0010004, 0xc0010200, 0xc0010208 };
	uint32_t msr = (pmu.stride == 1 ? PICK(intel) : PICK(amd)) + below(4);

	if (below(16) == 0)
		rdpmc(below(2) << 30 | below(10));
	else if (below(4) == 0)
		rdmsr(msr);
	else
		wrmsr(msr, value());
}

/* Commands whose sizes mostly add up. */
static void doorbell(void)
{
	uint32_t page = pointer() & ~0xfff, length = 0;

	for (int commands = below(4); commands; commands--) {
		uint32_t words = below(6);

		AT(uint64_t, page + 1024 + length) = (8 + 8 * words) | below(6) << 16;
		for (length += 8; words; words--, length += 8)
			AT(uint64_t, page + 1024 + length) = below(2) ? (uint64_t)below(4) << 32 | below(5) : value();
	}
	wrmsr(DOORBELL, below(16) ? page | length | below(2) : value());
}

static uint32_t queue_at(uint32_t device, uint32_t queue)
{
	return SCRATCH + 0x400 * (2 * device + queue);
}

/* As a driver would, with queues of 16. */
static void start(uint32_t device)
{
	uint32_t config = ECAM + (device + 1) * 0x8000, common = BARS + device * BAR_SIZE;

	AT(uint32_t, config + 0x10) = common;
	AT(uint16_t, config + 4) = 6;
	AT(uint8_t, common + 20) = 0;
	for (uint32_t queue = 0; queue < 2; queue++) {
		AT(uint32_t, queue_at(device, queue) + 0x100) = 0;
		AT(uint16_t, common + 22) = queue;
		AT(uint16_t, common + 24) = 16;
		AT(uint16_t, common + 28) = 1;
		for (uint32_t ring = 0; ring < 3; ring++)
			AT(uint32_t, common + 32 + 8 * ring) = queue_at(device, queue) + 0x100 * ring;
	}
	AT(uint8_t, common + 20) = 15;
}

/* A chain that looks like a disk's request, but for a word or two. */
static void request(uint32_t device, uint32_t queue)
{
	uint32_t table = queue_at(device, queue), header = pointer(), kind = below(9);
	uint16_t next = AT(uint16_t, table + 0x102);
	uint32_t chain[] = { header, 0, 16, 1 | 1 << 16,
			     pointer(), 0, 512 * below(4), (kind == 1 ? 1 : 3) | 2 << 16,
			     pointer(), 0, 1, 2 };

	AT(uint64_t, header) = kind;
	AT(uint64_t, header + 8) = below(2) ? below(130) : value();
	while (below(2))
		PICK(chain) = value();
	for (uint32_t i = 0; i < 12; i++)
		AT(uint32_t, table + 4 * i) = chain[i];
	AT(uint16_t, table + 0x104 + 2 * (next % 16)) = below(8) ? 0 : value();
	AT(uint16_t, table + 0x102) = next + 1;
	AT(uint16_t, BARS + device * BAR_SIZE + 0x1000 + 4 * queue) = 0;
}

static void device(void)
{
	/* None that ends the machine, or prints. */
	static const uint16_t ports[] = { 0x20, 0x40, 0x80, 0xe4, 0x3f9, 0x510, 0xcf8, 0xcfc };
	uint32_t device = below(DEVICES), bar = BARS + device * BAR_SIZE;

	switch (below(64)) {
	case 0: start(device); break;
	case 1 ... 2: access(ECAM + below(DEVICES + 2) * 0x8000 + below(0x100)); break;
	case 3 ... 8: access(bar + below(0x40)); break;
	case 9 ... 14: access(bar + below(8) * 0x1000 + below(0x40)); break;
	case 15 ... 18: inb(PICK(ports) + below(4)); break;
	case 19 ... 22: outb(PICK(ports) + below(2), value()); break;
	default: request(device, below(2));
	}
}

void ignore(void);
__asm__("ignore: iret");

void kernel_main(uint32_t magic, const uint32_t *info)
{
	const char *dots = command(info, "rounds");
	uint32_t done = 0, rounds = 0;

	(void)magic;
	/* The command line lies low, where the VMM will be told to write. */
	while (dots[rounds] == '.')
		rounds++;
	for (int vector = 0; vector < 256; vector++)
		set_gate(vector, vector < 32 ? ignore : interrupt_handler);
	set_up();
	wrmsr(APIC_LVTPC, 4 << 8);
	while (rounds--) {
		for (int i = 0; i < 1000; i++, done++) {
			AT(uint64_t, pointer()) = value();
			if (below(2))
				device();
			else if (pmu.counters ? below(16) : !below(16))
				pmu_register();
			else
				doorbell();
		}
		report("done", done);
	}
	print("resting\n");
	for (;;)
		__asm__ volatile("cli; hlt");
}

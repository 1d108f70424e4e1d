/* The least that a 32-bit multiboot test kernel needs: ports, MSRs, an IDT and output. */
#include <stdbool.h>
#include <stdint.h>

#define SERIAL 0x3f8
#define EXIT_PORT 0xf4

static inline void outb(uint16_t port, uint8_t value)
{
	__asm__ volatile("outb %0, %1" : : "a"(value), "Nd"(port));
}

static inline uint8_t inb(uint16_t port)
{
	uint8_t value;

	__asm__ volatile("inb %1, %0" : "=a"(value) : "Nd"(port));
	return value;
}

static inline uint32_t fw_cfg(uint16_t key)
{
	uint32_t value = 0;

	__asm__ volatile("outw %0, %1" : : "a"(key), "d"(0x510));
	for (int shift = 0; shift < 32; shift += 8)
		value |= (uint32_t)inb(0x511) << shift;
	return value;
}

struct cpuid {
	uint32_t eax, ebx, ecx, edx;
};

static inline struct cpuid cpuid(uint32_t leaf)
{
	struct cpuid r;

	__asm__("cpuid" : "=a"(r.eax), "=b"(r.ebx), "=c"(r.ecx), "=d"(r.edx) : "a"(leaf), "c"(0));
	return r;
}

/* The #GP handler counts faults and steps over these two-byte instructions. */
extern volatile uint32_t faults;

static inline void wrmsr(uint32_t msr, uint64_t value)
{
	__asm__ volatile("wrmsr" : : "c"(msr), "A"(value) : "memory");
}

static inline uint64_t rdmsr(uint32_t msr)
{
	uint64_t value;

	__asm__ volatile("rdmsr" : "=A"(value) : "c"(msr) : "memory");
	return value;
}

static inline uint64_t rdpmc(uint32_t index)
{
	uint64_t value;

	__asm__ volatile("rdpmc" : "=A"(value) : "c"(index) : "memory");
	return value;
}

static inline void print(const char *text)
{
	while (*text)
		outb(SERIAL, *text++);
}

static void print_number(uint32_t number)
{
	if (number >= 10)
		print_number(number / 10);
	outb(SERIAL, '0' + number % 10);
}

static inline void report(const char *name, uint32_t value)
{
	print(name);
	print(" ");
	print_number(value);
	print("\n");
}

extern uint64_t idt[256];

static inline void set_gate(int vector, void (*handler)(void))
{
	uint32_t address = (uint32_t)handler;

	idt[vector] = (uint64_t)((address & 0xffff0000) | 0x8e00) << 32 | 8 << 16 | (address & 0xffff);
}

/* The first starts as most handlers do; the second as nothing that the VMM knows. */
void usual_fault_handler(void), odd_fault_handler(void);

/* Counts an interrupt, and acknowledges it to the x2APIC. */
void interrupt_handler(void);
extern volatile uint32_t interrupts;

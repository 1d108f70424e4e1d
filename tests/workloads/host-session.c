/*
 * Checks of /dev/vpmu-host, with a guest of a few instructions. Each says nothing, and exits with
 * 0, if all is well.
 */
#define _GNU_SOURCE
#include <err.h>
#include <errno.h>
#include <fcntl.h>
#include <pthread.h>
#include <stddef.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <unistd.h>
#include <sys/ioctl.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/wait.h>
#include <linux/kvm.h>
#include <linux/perf_event.h>
#include <linux/vpmu_host.h>
#include <linux/vpmu_plan.h>

#define CHECK(condition) do { \
	if (!(condition)) \
		err(1, "%s:%d: not %s; errno", __FILE__, __LINE__, #condition); \
} while (0)
#define FAILS(call, error) CHECK((intptr_t)(call) == -1 && errno == (error))
#define ARGUMENT(type, ...) \
	(&(struct vpmu_host_##type){ .size = sizeof(struct vpmu_host_##type), __VA_ARGS__ })
#define INSTRUCTIONS(in) \
	((struct vpmu_host_event){ PERF_TYPE_HARDWARE, VPMU_HOST_KERNEL, in, PERF_COUNT_HW_INSTRUCTIONS })

#define NOBODY 65534
#define PAGE 4096
#define READ_WRITE (PROT_READ | PROT_WRITE)
#define TURNS 1000000

struct session {
	int fd;
	size_t size;
	volatile struct vpmu_host_page *page;
};

static int open_session(void)
{
	int fd = open("/dev/vpmu-host", O_RDWR);

	CHECK(fd >= 0);
	return fd;
}

static int attach(int fd, __u32 records)
{
	return ioctl(fd, VPMU_HOST_ATTACH, ARGUMENT(attach, .records = records));
}

static int program(int fd, __u32 counter, struct vpmu_host_event event)
{
	return ioctl(fd, VPMU_HOST_PROGRAM, ARGUMENT(program, .counter = counter, .event = event));
}

static struct session start_session(__u32 records, __u32 counters)
{
	struct vpmu_host_attach *attach = ARGUMENT(attach, .records = records);
	struct vpmu_host_reserve *reserve = ARGUMENT(reserve, .wanted = counters);
	int fd = open_session();
	void *page;

	CHECK(!ioctl(fd, VPMU_HOST_ATTACH, attach));
	CHECK(!ioctl(fd, VPMU_HOST_RESERVE, reserve) && reserve->counters == counters);
	page = mmap(NULL, attach->map_size, READ_WRITE, MAP_SHARED, fd, 0);
	CHECK(page != MAP_FAILED);
	return (struct session){ fd, attach->map_size, page };
}

/* In real mode. Each interrupt and exception leads to: out %al, $0x80; iret */
static int create_vcpu_with(const void *code, size_t size)
{
	enum { HANDLER = 0x400, CODE = 0x410 };
	uint8_t *ram = mmap(NULL, PAGE, READ_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
	struct kvm_userspace_memory_region low = { 0, 0, 0, PAGE, (uintptr_t)ram };
	int vm = ioctl(open("/dev/kvm", O_RDWR), KVM_CREATE_VM, 0);
	int vcpu = ioctl(vm, KVM_CREATE_VCPU, 0);
	struct kvm_enable_cap msrs = { .cap = KVM_CAP_X86_USER_SPACE_MSR, .args = { KVM_MSR_EXIT_REASON_FILTER } };
	struct kvm_sregs sregs;

	for (int vector = 0; vector < 256; vector++)
		((uint32_t *)ram)[vector] = HANDLER;
	memcpy(ram + HANDLER, "\xe6\x80\xcf", 3);
	memcpy(ram + CODE, code, size);
	CHECK(!ioctl(vm, KVM_ENABLE_CAP, &msrs));
	CHECK(!ioctl(vm, KVM_SET_USER_MEMORY_REGION, &low));
	CHECK(!ioctl(vcpu, KVM_GET_SREGS, &sregs));
	sregs.cs.base = sregs.cs.selector = 0;
	CHECK(!ioctl(vcpu, KVM_SET_SREGS, &sregs));
	CHECK(!ioctl(vcpu, KVM_SET_REGS, &(struct kvm_regs){ .rip = CODE, .rsp = PAGE, .rflags = 2 }));
	return vcpu;
}

/* For ever: mov $TURNS, %ecx; 1: dec %ecx; jnz 1b; out %al, $0x80 */
static int create_vcpu(void)
{
	static const uint8_t code[] = "\x66\xb9\x40\x42\x0f\x00\x66\x49\x75\xfc\xe6\x80\xeb\xf2";

	return create_vcpu_with(code, sizeof(code));
}

static __u64 kvms_exits(int vcpu)
{
	static char all[1 << 16];
	const struct kvm_stats_header *header = (void *)all;

	CHECK(read(ioctl(vcpu, KVM_GET_STATS_FD, 0), all, sizeof(all)) > 0);
	for (__u32 i = 0; i < header->num_desc; i++) {
		const struct kvm_stats_desc *stat =
			(void *)&all[header->desc_offset + i * (sizeof(*stat) + header->name_size)];

		if (!strcmp(stat->name, "exits"))
			return *(__u64 *)&all[header->data_offset + stat->offset];
	}
	errx(1, "KVM counts no exits");
}

static __u64 nanoseconds(clockid_t clock)
{
	struct timespec now;

	CHECK(!clock_gettime(clock, &now));
	return now.tv_sec * 1000000000ull + now.tv_nsec;
}

static void counts_by_state(void)
{
	struct session s = start_session(0, 2);
	int vcpu = create_vcpu();

	CHECK(!program(s.fd, 0, INSTRUCTIONS(VPMU_HOST_GUEST)));
	CHECK(!program(s.fd, 1, INSTRUCTIONS(VPMU_HOST_HYPERVISOR)));
	for (__u64 round = 1; round <= 20; round++) {
		CHECK(!ioctl(vcpu, KVM_RUN, 0) && !usleep(1000));
		/* KVM carries the OUT out. */
		CHECK(s.page->counters[0].count == round * (2 * TURNS + 2) - 1);
	}
	CHECK(s.page->counters[1].count > 0 && s.page->counters[1].count < s.page->counters[0].count);
	CHECK(s.page->exits == kvms_exits(vcpu) && s.page->arrivals > 20);
}

static void overflows_are_tagged(void)
{
	struct session s = start_session(0, 2);
	int vcpu = create_vcpu();

	for (__u16 state = VPMU_HOST_GUEST; state <= VPMU_HOST_HYPERVISOR; state++) {
		volatile struct vpmu_host_counter *counter = &s.page->counters[state];
		__u64 before = nanoseconds(CLOCK_MONOTONIC);

		CHECK(!program(s.fd, state, INSTRUCTIONS(state)));
		counter->alarm = 100000;
		s.page->rearm = 1;
		if (state == VPMU_HOST_GUEST) {
			FAILS(ioctl(vcpu, KVM_RUN, 0), EINTR);
			CHECK(counter->count - counter->alarm < 300);
		}
		while (s.page->overflows == state)
			ioctl(vcpu, KVM_RUN, 0);
		CHECK(s.page->overflows == state + 1u && counter->overflow_state == state);
		CHECK(counter->overflow_ns > before && counter->overflow_ns < nanoseconds(CLOCK_MONOTONIC));
	}
}

static void a_full_ring_says_so(void)
{
	struct session s = start_session(16, 0);
	const volatile struct vpmu_host_record *ring = (void *)s.page + VPMU_HOST_RING_OFFSET;
	int vcpu = create_vcpu();

	while (!s.page->lost)
		CHECK(!ioctl(vcpu, KVM_RUN, 0));
	CHECK(s.page->head == 16 && ring[0].kind == VPMU_HOST_ARRIVES && !ring[0].after_loss);
	s.page->tail = 16;
	CHECK(!ioctl(vcpu, KVM_RUN, 0) && s.page->head > 16 && ring[0].after_loss);

	/* What is written to the page misleads nobody else. */
	close(s.fd);
	s = start_session(16, 1);
	CHECK(!program(s.fd, 0, INSTRUCTIONS(VPMU_HOST_GUEST)));
	for (int round = 0; round < 50; round++) {
		for (size_t i = 0; i < s.size; i++)
			((volatile uint8_t *)s.page)[i] = rand();
		CHECK(!ioctl(vcpu, KVM_RUN, 0) || errno == EINTR);
	}
}

static void in_child(void (*check)(struct session), struct session s)
{
	pid_t child = fork();
	int status;

	if (!child) {
		check(s);
		exit(0);
	}
	CHECK(waitpid(child, &status, 0) == child && !status);
}

static void is_shut_out(struct session s)
{
	FAILS(attach(s.fd, 0), EPERM);
	FAILS(ioctl(s.fd, VPMU_HOST_RESERVE, ARGUMENT(reserve)), EPERM);
	FAILS(mmap(NULL, PAGE, READ_WRITE, MAP_SHARED, s.fd, 0), EPERM);
	if (s.page)
		FAILS(msync((void *)s.page, PAGE, MS_ASYNC), ENOMEM);
}

static void *attach_and_exit(void *s)
{
	*(struct session *)s = start_session(16, 1);
	CHECK(!program(((struct session *)s)->fd, 0, INSTRUCTIONS(VPMU_HOST_GUEST)));
	return NULL;
}

static void keeps_to_its_process(void)
{
	struct session s;
	pthread_t thread;

	in_child(is_shut_out, (struct session){ .fd = open_session() });
	in_child(is_shut_out, start_session(0, 0));

	/* Another thread's session outlives it, and is not ours to program. */
	CHECK(!pthread_create(&thread, NULL, attach_and_exit, &s) && !pthread_join(thread, NULL));
	FAILS(program(s.fd, 0, (struct vpmu_host_event){}), EPERM);
	CHECK(!ioctl(create_vcpu(), KVM_RUN, 0) && !s.page->exits && !s.page->counters[0].count);

	CHECK(!setresuid(NOBODY, NOBODY, NOBODY));
	s = start_session(16, 1);
	FAILS(program(s.fd, 0, INSTRUCTIONS(VPMU_HOST_HYPERVISOR)), EACCES);
}

static void refuses_bad_arguments(void)
{
	static const struct vpmu_host_event bad_events[] = {
		{ PERF_TYPE_SOFTWARE, VPMU_HOST_USER, 0, 0 },
		{ PERF_TYPE_HARDWARE, 4, 0, 0 },
		{ PERF_TYPE_HARDWARE, VPMU_HOST_USER, 2, 0 },
		{ PERF_TYPE_HARDWARE, VPMU_HOST_USER, 0, 4ull << 32 },
		{ PERF_TYPE_RAW, VPMU_HOST_USER, 0, 1ull << 41 | 0xc0 },
	};
	__u32 longer[8] = { sizeof(longer), [7] = 1 };
	int fd = open_session();
	struct session s;

	FAILS(ioctl(fd, VPMU_HOST_SERVE + 1, longer), ENOTTY);
	FAILS(ioctl(fd, VPMU_HOST_ATTACH, NULL), EFAULT);
	FAILS(ioctl(fd, VPMU_HOST_ATTACH, (__u32[4]){ 12 }), EINVAL);
	FAILS(ioctl(fd, VPMU_HOST_ATTACH, (__u32[4]){ -1 }), E2BIG);
	FAILS(ioctl(fd, VPMU_HOST_ATTACH, longer), E2BIG);
	FAILS(ioctl(fd, VPMU_HOST_ATTACH, ARGUMENT(attach, .flags = 1)), EINVAL);
	FAILS(attach(fd, 3), EINVAL);
	FAILS(attach(fd, 2 * VPMU_HOST_MAX_RECORDS), EINVAL);
	FAILS(mmap(NULL, PAGE, READ_WRITE, MAP_SHARED, fd, 0), ENXIO);

	s = start_session(1024, 1);
	FAILS(attach(s.fd, 0), EBUSY);
	FAILS(program(s.fd, 1, INSTRUCTIONS(VPMU_HOST_GUEST)), EINVAL);
	for (size_t i = 0; i < sizeof(bad_events) / sizeof(*bad_events); i++)
		FAILS(program(s.fd, 0, bad_events[i]), EINVAL);
	FAILS(program(s.fd, 0, (struct vpmu_host_event){ PERF_TYPE_HARDWARE, 1, 0, 99 }), ENOENT);
	FAILS(mmap(NULL, s.size - PAGE, READ_WRITE, MAP_SHARED, s.fd, 0), EINVAL);
	FAILS(mmap(NULL, s.size + PAGE, READ_WRITE, MAP_SHARED, s.fd, 0), EINVAL);
	FAILS(mmap(NULL, s.size, READ_WRITE, MAP_SHARED, s.fd, PAGE), EINVAL);
	FAILS(mmap(NULL, s.size, READ_WRITE, MAP_PRIVATE, s.fd, 0), EINVAL);
	CHECK(mmap(NULL, s.size, PROT_EXEC, MAP_SHARED, s.fd, 0) == MAP_FAILED);
	FAILS(mprotect((void *)s.page, s.size, PROT_EXEC), EACCES);
	FAILS(mremap((void *)s.page, s.size, 2 * s.size, MREMAP_MAYMOVE), EFAULT);

	for (int others = 1; others < VPMU_HOST_MAX_PER_THREAD; others++)
		CHECK(!attach(open_session(), 0));
	FAILS(attach(fd, 0), EBUSY);
}

static void is_out_of_memory(struct session unused)
{
	(void)unused;
	FAILS(attach(open_session(), 0), ENOMEM);
}

static void bounds_locked_memory(void)
{
	struct session s;

	CHECK(!setrlimit(RLIMIT_MEMLOCK, &(struct rlimit){ 7 * PAGE, 7 * PAGE }));
	CHECK(!setresuid(NOBODY, NOBODY, NOBODY));
	FAILS(attach(open_session(), 2048), ENOMEM);
	for (int round = 0; round < 2; round++) {
		s = start_session(1024, 0);
		/* The limit is the user's, so another process does not get round it. */
		in_child(is_out_of_memory, s);
		CHECK(!munmap((void *)s.page, s.size) && !close(s.fd));
	}
}

#define PLAYED_MSR 0x1234
#define RULE(plan, key) ((plan)->rules[VPMU_PLAN_HASH(key)])

static volatile struct vpmu_plan *plan;
static volatile int is_done;

/* Keeps only what makes each access reach the plan. */
static void scribble(void)
{
	size_t reach = offsetof(struct vpmu_plan, choices) >> rand() % 6;
	__u64 key = (rand() % 2 ? VPMU_PLAN_RDMSR : VPMU_PLAN_WRMSR) | PLAYED_MSR;

	((volatile uint8_t *)plan)[rand() % reach] = rand() % 3 ? rand() % 4 : rand();
	RULE(plan, key) = (struct vpmu_plan_rule){ key, -1, rand() % 10, rand(), rand(), 0, 0 };
	plan->programs[rand() % 4] = rand() % 2 ? VPMU_PLAN_ON | VPMU_PLAN_INTERRUPTS | rand() % 2 : 0;
	plan->is_on = 1;
}

static void *keep_scribbling(void *unused)
{
	while (!is_done)
		scribble();
	return unused;
}

static void survives_a_hostile_plan(void)
{
	/* For ever: mov $PLAYED_MSR, %ecx; rdmsr; and $0x38, %ax; wrmsr; dec %bl; jnz .; out %al, $0x80 */
	static const uint8_t code[] = "\x66\xb9\x34\x12\x00\x00\x0f\x32\x83\xe0\x38\x0f\x30"
				      "\xfe\xcb\x75\xef\xe6\x80\xeb\xeb";
	struct vpmu_host_serve *serve = ARGUMENT(serve, .version = VPMU_PLAN_VERSION);
	int vcpu = create_vcpu_with(code, sizeof(code));
	struct session s = start_session(0, 2);
	__u64 handed_over = 0;
	pthread_t thread;

	FAILS(ioctl(s.fd, VPMU_HOST_SERVE, ARGUMENT(serve, .version = 99)), EPROTO);
	CHECK(!ioctl(s.fd, VPMU_HOST_SERVE, serve));
	FAILS(ioctl(start_session(0, 0).fd, VPMU_HOST_SERVE, serve), EEXIST);
	plan = mmap(NULL, serve->map_size, READ_WRITE, MAP_SHARED, s.fd, VPMU_HOST_PLAN_OFFSET);
	CHECK(plan != MAP_FAILED);
	for (int i = 0; i < 100; i++)
		scribble();
	CHECK(!pthread_create(&thread, NULL, keep_scribbling, NULL));
	for (int round = 0; round < 20000; round++) {
		if (round % 50 == 0) {
			memset((void *)plan, 0, offsetof(struct vpmu_plan, choices));
			*(struct vpmu_plan_event *)plan->events =
				(struct vpmu_plan_event){ PERF_COUNT_HW_INSTRUCTIONS, 0, VPMU_HOST_KERNEL, 0, 0 };
			plan->events[1] = plan->events[0];
			plan->lent = plan->max_running = plan->nr_counters = 3;
			for (int i = 0; i < 2; i++) {
				/* A period of one. */
				plan->counters[i] = (struct vpmu_plan_counter){ .due = 1, .bit = ~0ull };
				CHECK(!program(s.fd, i, INSTRUCTIONS(VPMU_HOST_GUEST)));
			}
		}
		scribble();
		if (ioctl(vcpu, KVM_RUN, 0))
			CHECK(errno == EINTR);
		else
			handed_over++;
	}
	is_done = 1;
	/* Most exits went to user space, but some were served. */
	CHECK(!pthread_join(thread, NULL) && s.page->exits > handed_over + 2000);
}

/* Leaves it to the exit to close it. */
static void comes_and_goes(void)
{
	CHECK(!program(start_session(16, 2).fd, 1, INSTRUCTIONS(VPMU_HOST_GUEST)));
}

#define NAMED(check) { #check, check }

static const struct {
	const char *name;
	void (*run)(void);
} checks[] = {
	NAMED(counts_by_state), NAMED(overflows_are_tagged), NAMED(a_full_ring_says_so),
	NAMED(keeps_to_its_process), NAMED(refuses_bad_arguments), NAMED(bounds_locked_memory),
	NAMED(survives_a_hostile_plan), NAMED(comes_and_goes),
};

int main(int argc, char **argv)
{
	for (size_t i = 0; argc == 2 && i < sizeof(checks) / sizeof(*checks); i++) {
		if (!strcmp(argv[1], checks[i].name)) {
			checks[i].run();
			return 0;
		}
	}
	errx(2, "no such check");
}

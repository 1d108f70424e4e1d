// SPDX-License-Identifier: GPL-2.0
/* Counter sessions: the calls on /dev/vpmu. */

#include <linux/miscdevice.h>
#include <linux/module.h>
#include <linux/nospec.h>
#include <linux/sched/signal.h>
#include <linux/slab.h>

#include "vpmu.h"

static_assert(VPMU_MAX_COUNTERS == VPMU_PV_COUNTERS);
static_assert(VPMU_KERNEL == VPMU_PV_KERNEL && VPMU_USER == VPMU_PV_USER);

/**
 * struct session - one open of the device
 * @lock: makes its calls take turns
 * @set: its counters
 * @is_started: as of the last call
 * @trace: in use once @set points to it
 * @mailbox: written only by the CPU that the set is on
 */
struct session {
	struct mutex lock;
	struct vpmu_set set;
	bool is_started;
	struct vpmu_trace trace;
	struct vpmu_mailbox mailbox;
};

union argument {
	struct {
		u32 size;
		u32 flags;
	};
	struct vpmu_info info;
	struct vpmu_allocate allocate;
	struct vpmu_free free;
	struct vpmu_configure configure;
	struct vpmu_write write;
	struct vpmu_read read;
	struct vpmu_attach attach;
	struct vpmu_trace_configure trace_configure;
	struct vpmu_trace_status trace_status;
	struct vpmu_trace_read trace_read;
	struct vpmu_trace_clear trace_clear;
};

static void send_overflow(struct vpmu_counter *counter, struct pt_regs *regs)
{
	struct vpmu_member *member = container_of(counter, struct vpmu_member, counter);
	struct session *session = container_of(member->set, struct session, set);
	bool may_see = user_mode(regs) || counter->event.rings & VPMU_KERNEL;
	struct vpmu_overflow message = {
		.kind = VPMU_MESSAGE_OVERFLOW,
		.counter = member - session->set.members,
		.periods = 1 + div64_u64(-local64_read(&member->left), member->period),
		.value = local64_read(&member->count),
		.ip = may_see ? instruction_pointer(regs) : 0,
	};

	local64_add(message.periods * member->period, &member->left);
	vpmu_mailbox_send(&session->mailbox, &message);
}

static u32 state_of(const struct session *session)
{
	const struct perf_event *carrier = session->set.carrier;

	if (!carrier)
		return 0;
	if (!(READ_ONCE(carrier->attach_state) & PERF_ATTACH_CONTEXT))
		return VPMU_ATTACHED | VPMU_ENDED;
	if (READ_ONCE(carrier->state) == PERF_EVENT_STATE_ERROR)
		return VPMU_ATTACHED | VPMU_DISPLACED;
	return VPMU_ATTACHED | (session->is_started ? VPMU_STARTED : 0);
}

static bool owns(const struct session *session, u32 counters)
{
	return !(counters & ~session->set.allocated);
}

static int call_info(struct session *session, union argument *arg)
{
	arg->info.supply = vpmu_nr_counters;
	arg->info.available = vpmu_supply_available();
	arg->info.counters = session->set.allocated;
	arg->info.state = state_of(session);
	return 0;
}

static void add_counters(struct vpmu_set *set, void *data)
{
	struct vpmu_allocate *allocate = data;

	allocate->counters = 0;
	while (hweight32(allocate->counters) < allocate->count) {
		unsigned int index = ffz(set->allocated);
		struct vpmu_member *member = &set->members[index];

		*member = (struct vpmu_member){
			.counter = { .count = &member->count, .overflow = send_overflow },
			.set = set,
		};
		set->allocated |= BIT(index);
		allocate->counters |= BIT(index);
	}
}

static int call_allocate(struct session *session, union argument *arg)
{
	int err;

	if (!arg->allocate.count)
		return -EINVAL;
	/* Perf makes room only as the set arrives, and taking it off for that would lose counts. */
	if (state_of(session) & VPMU_STARTED)
		return -EINPROGRESS;
	err = vpmu_supply_take(arg->allocate.count);
	if (!err)
		vpmu_set_change(&session->set, add_counters, &arg->allocate);
	return err;
}

static void remove_counters(struct vpmu_set *set, void *data)
{
	set->allocated &= ~*(u32 *)data;
}

static void free_counters(struct session *session, u32 counters)
{
	vpmu_set_change(&session->set, remove_counters, &counters);
	vpmu_supply_give(hweight32(counters));
}

static int call_free(struct session *session, union argument *arg)
{
	if (arg->free.reserved || !owns(session, arg->free.counters))
		return -EINVAL;
	free_counters(session, arg->free.counters);
	return 0;
}

static struct vpmu_pv_event event_of(const struct vpmu_config *config)
{
	return (struct vpmu_pv_event){ config->type, config->rings, config->config };
}

static int check_config(const struct vpmu_config *config)
{
	struct vpmu_pv_event event = event_of(config);

	if (config->period > S64_MAX || config->rings & ~(VPMU_KERNEL | VPMU_USER))
		return -EINVAL;
	if (config->rings & VPMU_KERNEL && !perfmon_capable())
		return -EACCES;
	return vpmu_probe(&event);
}

static void set_configs(struct vpmu_set *set, void *data)
{
	const struct vpmu_configure *configure = data;
	unsigned long counters = configure->counters;
	unsigned int index;

	for_each_set_bit(index, &counters, VPMU_MAX_COUNTERS) {
		struct vpmu_member *member = &set->members[index];

		member->counter.event = event_of(&configure->configs[index]);
		member->period = configure->configs[index].period;
		member->counter.left = member->period ? &member->left : NULL;
		local64_set(&member->left, member->period);
	}
}

static int call_configure(struct session *session, union argument *arg)
{
	unsigned long counters = arg->configure.counters;
	unsigned int index;

	if (arg->configure.reserved || !owns(session, arg->configure.counters))
		return -EINVAL;
	for_each_set_bit(index, &counters, VPMU_MAX_COUNTERS) {
		int err = check_config(&arg->configure.configs[index]);

		if (err)
			return err;
	}
	vpmu_set_change(&session->set, set_configs, &arg->configure);
	return 0;
}

static void set_values(struct vpmu_set *set, void *data)
{
	const struct vpmu_write *write = data;
	unsigned long counters = write->counters;
	unsigned int index;

	for_each_set_bit(index, &counters, VPMU_MAX_COUNTERS) {
		struct vpmu_member *member = &set->members[index];

		local64_set(&member->count, write->values[index]);
		local64_set(&member->left, member->period);
		member->counter.counted_ns = 0;
		member->counter.missed_ns = 0;
	}
}

static int call_write(struct session *session, union argument *arg)
{
	if (arg->write.reserved || !owns(session, arg->write.counters))
		return -EINVAL;
	vpmu_set_change(&session->set, set_values, &arg->write);
	return 0;
}

static void get_counts(struct vpmu_set *set, void *data)
{
	struct vpmu_count *counts = data;
	unsigned int index;

	for_each_set_bit(index, &set->allocated, VPMU_MAX_COUNTERS) {
		struct vpmu_member *member = &set->members[index];

		counts[index].value = local64_read(&member->count);
		counts[index].counted_ns = member->counter.counted_ns;
		counts[index].missed_ns = member->counter.missed_ns;
	}
}

static int call_read(struct session *session, union argument *arg)
{
	memset(arg->read.counts, 0, sizeof(arg->read.counts));
	arg->read.counters = session->set.allocated;
	/* First, so that counts which come with VPMU_ENDED are final. */
	arg->read.state = state_of(session);
	vpmu_set_inspect(&session->set, get_counts, arg->read.counts);
	return 0;
}

static int attach_to_thread(struct session *session, pid_t tid)
{
	struct task_struct *task;
	int err;

	rcu_read_lock();
	task = get_pid_task(tid ? find_vpid(tid) : task_pid(current), PIDTYPE_PID);
	rcu_read_unlock();
	if (!task)
		return -ESRCH;

	/* No setuid exec may come between the check and the carrier that such an exec removes. */
	err = down_read_killable(&task->signal->exec_update_lock);
	if (!err) {
		err = vpmu_may_ptrace(task) ? vpmu_set_attach(&session->set, task, -1) : -EACCES;
		up_read(&task->signal->exec_update_lock);
	}
	put_task_struct(task);
	return err;
}

static int attach_to_cpu(struct session *session, unsigned int cpu)
{
	if (cpu >= nr_cpu_ids || !cpu_possible(cpu))
		return -EINVAL;
	return perfmon_capable() ? vpmu_set_attach(&session->set, NULL, cpu) : -EACCES;
}

static int call_attach(struct session *session, union argument *arg)
{
	if (arg->attach.target > VPMU_TARGET_CPU || arg->attach.id < 0)
		return -EINVAL;
	if (session->set.carrier)
		return -EISCONN;
	if (arg->attach.target == VPMU_TARGET_CPU)
		return attach_to_cpu(session, arg->attach.id);
	return attach_to_thread(session, arg->attach.id);
}

static int call_detach(struct session *session, union argument *arg)
{
	if (!session->set.carrier)
		return -ENOTCONN;
	vpmu_set_detach(&session->set);
	session->is_started = false;
	return 0;
}

static int call_start(struct session *session, union argument *arg)
{
	if (!session->set.carrier)
		return -ENOTCONN;
	if (state_of(session) & VPMU_ENDED)
		return -ESRCH;
	perf_event_enable(session->set.carrier);
	session->is_started = true;
	return 0;
}

static int call_stop(struct session *session, union argument *arg)
{
	if (!session->set.carrier)
		return -ENOTCONN;
	perf_event_disable(session->set.carrier);
	session->is_started = false;
	return 0;
}

static int call_trace_configure(struct session *session, union argument *arg)
{
	if (state_of(session) & VPMU_STARTED)
		return -EINPROGRESS;
	return vpmu_trace_create(&session->set, &session->trace, &arg->trace_configure);
}

static int access_trace(struct session *session, vpmu_access_t *access, union argument *arg)
{
	if (!session->set.trace)
		return -ENODATA;
	vpmu_set_change(&session->set, access, arg);
	return 0;
}

static int call_trace_status(struct session *session, union argument *arg)
{
	return access_trace(session, vpmu_trace_status, arg);
}

static int call_trace_read(struct session *session, union argument *arg)
{
	int err = arg->trace_read.reserved ? -EINVAL : access_trace(session, vpmu_trace_read, arg);

	return !err && arg->trace_read.index == U64_MAX ? -EINVAL : err;
}

static int call_trace_drain(struct session *session, union argument *arg)
{
	return arg->trace_read.reserved ? -EINVAL : access_trace(session, vpmu_trace_drain, arg);
}

static int call_trace_clear(struct session *session, union argument *arg)
{
	u64 end = arg->trace_clear.end;
	int err = access_trace(session, vpmu_trace_status, arg);

	if (err || (end > arg->trace_status.end && end != U64_MAX))
		return err ?: -EINVAL;
	arg->trace_clear.end = end;
	return access_trace(session, vpmu_trace_clear, arg);
}

static const struct call {
	int (*run)(struct session *session, union argument *arg);
	u32 size;
	bool replies;
} calls[] = {
	[_IOC_NR(VPMU_INFO)] = { call_info, sizeof(struct vpmu_info), true },
	[_IOC_NR(VPMU_ALLOCATE)] = { call_allocate, sizeof(struct vpmu_allocate), true },
	[_IOC_NR(VPMU_FREE)] = { call_free, sizeof(struct vpmu_free) },
	[_IOC_NR(VPMU_CONFIGURE)] = { call_configure, sizeof(struct vpmu_configure) },
	[_IOC_NR(VPMU_WRITE)] = { call_write, sizeof(struct vpmu_write) },
	[_IOC_NR(VPMU_READ)] = { call_read, sizeof(struct vpmu_read), true },
	[_IOC_NR(VPMU_ATTACH)] = { call_attach, sizeof(struct vpmu_attach) },
	[_IOC_NR(VPMU_DETACH)] = { call_detach },
	[_IOC_NR(VPMU_START)] = { call_start },
	[_IOC_NR(VPMU_STOP)] = { call_stop },
	[_IOC_NR(VPMU_TRACE_CONFIGURE)] = { call_trace_configure,
					    sizeof(struct vpmu_trace_configure) },
	[_IOC_NR(VPMU_TRACE_STATUS)] = { call_trace_status, sizeof(struct vpmu_trace_status), true },
	[_IOC_NR(VPMU_TRACE_READ)] = { call_trace_read, sizeof(struct vpmu_trace_read), true },
	[_IOC_NR(VPMU_TRACE_DRAIN)] = { call_trace_drain, sizeof(struct vpmu_trace_read), true },
	[_IOC_NR(VPMU_TRACE_CLEAR)] = { call_trace_clear, sizeof(struct vpmu_trace_clear) },
};

static int fetch_argument(union argument *arg, const void __user *from, u32 size)
{
	if (!size)
		return from ? -EINVAL : 0;
	/* The size first, since a short argument may end at an unmapped page. */
	if (get_user(arg->size, (const u32 __user *)from))
		return -EFAULT;
	if (arg->size != size)
		return -EINVAL;
	if (copy_from_user(arg, from, size))
		return -EFAULT;
	return arg->flags ? -EINVAL : 0;
}

static long session_ioctl(struct file *file, unsigned int number, unsigned long address)
{
	struct session *session = file->private_data;
	void __user *user = (void __user *)address;
	const struct call *call;
	union argument arg;
	int err;

	if (number - VPMU_INFO >= ARRAY_SIZE(calls))
		return -ENOTTY;
	call = &calls[array_index_nospec(number - VPMU_INFO, ARRAY_SIZE(calls))];
	err = fetch_argument(&arg, user, call->size);
	if (err)
		return err;

	/* Before the call, so that one whose reply cannot be written changes nothing. */
	if (call->replies && put_user(arg.size, (u32 __user *)user))
		return -EFAULT;
	if (mutex_lock_killable(&session->lock))
		return -EINTR;
	err = call->run(session, &arg);
	mutex_unlock(&session->lock);
	if (!err && call->replies && copy_to_user(user, &arg, call->size))
		return -EFAULT;
	return err;
}

static ssize_t session_read(struct file *file, char __user *to, size_t size, loff_t *position)
{
	struct session *session = file->private_data;

	return vpmu_mailbox_read(&session->mailbox, to, size, !(file->f_flags & O_NONBLOCK));
}

static __poll_t session_poll(struct file *file, poll_table *table)
{
	struct session *session = file->private_data;

	return vpmu_mailbox_poll(&session->mailbox, file, table);
}

static int session_mmap(struct file *file, struct vm_area_struct *area)
{
	struct session *session = file->private_data;

	return vpmu_trace_mmap(&session->set, area);
}

static int session_open(struct inode *inode, struct file *file)
{
	struct session *session = kvzalloc(sizeof(*session), GFP_KERNEL_ACCOUNT);

	if (!session)
		return -ENOMEM;
	mutex_init(&session->lock);
	vpmu_set_init(&session->set);
	vpmu_mailbox_init(&session->mailbox);
	session->trace.mailbox = &session->mailbox;
	file->private_data = session;
	return stream_open(inode, file);
}

static int session_release(struct inode *inode, struct file *file)
{
	struct session *session = file->private_data;

	if (session->set.carrier)
		vpmu_set_detach(&session->set);
	free_counters(session, session->set.allocated);
	if (session->set.trace)
		vpmu_trace_destroy(&session->trace);
	vpmu_mailbox_destroy(&session->mailbox);
	kvfree(session);
	return 0;
}

static const struct file_operations session_operations = {
	.owner = THIS_MODULE,
	.open = session_open,
	.release = session_release,
	.unlocked_ioctl = session_ioctl,
	.compat_ioctl = compat_ptr_ioctl,
	.read = session_read,
	.poll = session_poll,
	.mmap = session_mmap,
};

static struct miscdevice device = {
	.minor = MISC_DYNAMIC_MINOR,
	.name = "vpmu",
	.fops = &session_operations,
	.mode = 0666,
};

int __init vpmu_sessions_init(void)
{
	return misc_register(&device);
}

void vpmu_sessions_exit(void)
{
	misc_deregister(&device);
}

// SPDX-License-Identifier: GPL-2.0
/* The file: its calls, and its mapping. */

#include <linux/cred.h>
#include <linux/fs.h>
#include <linux/mm.h>
#include <linux/module.h>
#include <linux/nospec.h>
#include <linux/sched/mm.h>
#include <linux/sched/user.h>
#include <linux/slab.h>
#include <linux/uaccess.h>
#include <linux/version.h>
#include <linux/vmalloc.h>

#include "vpmu_host.h"

struct head {
	u32 size;
	u32 flags;
};

union argument {
	struct head head;
	struct vpmu_host_attach attach;
	struct vpmu_host_reserve reserve;
	struct vpmu_host_probe probe;
	struct vpmu_host_program program;
	struct vpmu_host_exit_name exit_name;
	struct vpmu_host_serve serve;
};

void vh_pages_free(struct vh_session *session, void *pages, size_t size)
{
	vfree(pages);
	atomic_long_sub(PFN_UP(size), &session->payer->user->locked_vm);
}

/* The user pays, not the process, which could hand the file on and exit. */
void *vh_pages_allocate(struct vh_session *session, size_t size)
{
	unsigned long locked;
	void *pages = NULL;

	if (!session->payer)
		session->payer = get_current_cred();
	locked = atomic_long_add_return(PFN_UP(size), &session->payer->user->locked_vm);
	if (locked <= rlimit(RLIMIT_MEMLOCK) >> PAGE_SHIFT || capable(CAP_IPC_LOCK))
		pages = vmalloc_user(size);
	if (!pages)
		vh_pages_free(session, NULL, size);
	return pages;
}

static size_t page_and_ring_size(const struct vh_session *session)
{
	return PAGE_ALIGN(VPMU_HOST_RING_OFFSET + session->records * sizeof(struct vpmu_host_record));
}

static int attach(struct vh_session *session, union argument *argument)
{
	u32 records = argument->attach.records;
	int err;

	if (records > VPMU_HOST_MAX_RECORDS || (records && !is_power_of_2(records)))
		return -EINVAL;
	if (session->thread)
		return -EBUSY;
	session->records = records;
	session->page = vh_pages_allocate(session, page_and_ring_size(session));
	if (!session->page)
		return -ENOMEM;
	err = records ? vh_exit_trace_start(session) : 0;
	if (!err)
		err = vh_watch(session);
	if (err) {
		vh_exit_trace_stop(session);
		vh_pages_free(session, session->page, page_and_ring_size(session));
		return err;
	}
	argument->attach.map_size = page_and_ring_size(session);
	return 0;
}

static int serve(struct vh_session *session, union argument *argument)
{
	int err = 0;

	if (session->thread != current)
		return -EPERM;
	if (argument->serve.version != VPMU_PLAN_VERSION)
		return -EPROTO;
	if (!session->run.plan)
		err = this_cpu_read(vh_serving) ? -EEXIST : vh_serve_start(session);
	argument->serve.map_size = PAGE_ALIGN(sizeof(*session->run.plan));
	argument->serve.now_ns = vh_now();
	return err;
}

static int reserve(struct vh_session *session, union argument *argument)
{
	int err;

	if (session->thread != current)
		return -EPERM;
	err = vh_pool_reserve(session, argument->reserve.wanted);
	argument->reserve.counters = session->reserved;
	return err;
}

static int probe(struct vh_session *session, union argument *argument)
{
	struct vh_encoding encoding;

	return vh_event_encode(session, &argument->probe.event, &encoding);
}

static int program(struct vh_session *session, union argument *argument)
{
	const struct vpmu_host_program *program = &argument->program;
	bool starts = program->event.rings;
	struct vh_encoding encoding;
	int err;

	if (session->thread != current)
		return -EPERM;
	if (program->counter >= session->reserved || program->reserved)
		return -EINVAL;
	err = starts ? vh_event_encode(session, &program->event, &encoding) : 0;
	if (err)
		return err;
	local_irq_disable();
	err = vh_counter_program(session, array_index_nospec(program->counter, session->reserved),
				 starts ? &encoding : NULL);
	local_irq_enable();
	return err;
}

static int exit_name(struct vh_session *session, union argument *argument)
{
	const char *name = vh_exit_name(argument->exit_name.reason);

	if (!name)
		return -ENOENT;
	strscpy_pad(argument->exit_name.name, name, sizeof(argument->exit_name.name));
	return 0;
}

#define CALL(name, run, replies) \
	[_IOC_NR(VPMU_HOST_##name) - _IOC_NR(VPMU_HOST_ATTACH)] = \
		{ run, sizeof(struct vpmu_host_##run), replies }

static const struct call {
	int (*run)(struct vh_session *session, union argument *argument);
	size_t size;
	bool replies;
} calls[] = {
	CALL(ATTACH, attach, true),
	CALL(RESERVE, reserve, true),
	CALL(PROBE, probe, false),
	CALL(PROGRAM, program, false),
	CALL(EXIT_NAME, exit_name, true),
	CALL(SERVE, serve, true),
};

static long session_ioctl(struct file *file, unsigned int command, unsigned long address)
{
	unsigned int index = command - VPMU_HOST_ATTACH;
	struct vh_session *session = file->private_data;
	void __user *user = (void __user *)address;
	const struct call *call;
	union argument argument;
	u32 size;
	int err;

	if (index >= ARRAY_SIZE(calls))
		return -ENOTTY;
	call = &calls[array_index_nospec(index, ARRAY_SIZE(calls))];
	if (session->mm != current->mm)
		return -EPERM;
	if (get_user(size, (u32 __user *)user))
		return -EFAULT;
	if (size < call->size)
		return -EINVAL;
	if (size > PAGE_SIZE)
		return -E2BIG;
	err = copy_struct_from_user(&argument, call->size, user, size);
	if (err)
		return err;
	if (argument.head.flags)
		return -EINVAL;

	mutex_lock(&session->lock);
	err = call->run(session, &argument);
	mutex_unlock(&session->lock);
	if (!err && call->replies && copy_to_user(user, &argument, call->size))
		return -EFAULT;
	return err;
}

/* A child must not watch its parent's thread, and nobody runs this memory. */
static void confine(struct vm_area_struct *vma)
{
#if LINUX_VERSION_CODE < KERNEL_VERSION(6, 3, 0)
	vma->vm_flags = (vma->vm_flags | VM_DONTCOPY) & ~VM_MAYEXEC;
#else
	vm_flags_mod(vma, VM_DONTCOPY, VM_MAYEXEC);
#endif
}

static int session_mmap(struct file *file, struct vm_area_struct *vma)
{
	struct vh_session *session = file->private_data;
	void *pages = NULL;
	size_t size = 0;

	if (session->mm != current->mm)
		return -EPERM;
	/* Pairs with vh_watch(). */
	if (!smp_load_acquire(&session->thread))
		return -ENXIO;
	if (!vma->vm_pgoff) {
		pages = session->page;
		size = page_and_ring_size(session);
	} else if (vma->vm_pgoff == VPMU_HOST_PLAN_OFFSET >> PAGE_SHIFT) {
		/* Pairs with vh_serve_start(). */
		pages = smp_load_acquire(&session->run.plan);
		size = sizeof(*session->run.plan);
	}
	if (!pages || vma_pages(vma) != PFN_UP(size))
		return -EINVAL;
	if (!(vma->vm_flags & VM_SHARED) || vma->vm_flags & VM_EXEC)
		return -EINVAL;
	confine(vma);
	return remap_vmalloc_range(vma, pages, 0);
}

static int session_open(struct inode *inode, struct file *file)
{
	struct vh_session *session;

	if (!current->mm)
		return -EPERM;
	session = kzalloc(sizeof(*session), GFP_KERNEL_ACCOUNT);
	if (!session)
		return -ENOMEM;
	mutex_init(&session->lock);
	INIT_LIST_HEAD(&session->holding);
	session->mm = current->mm;
	mmgrab(session->mm);
	file->private_data = session;
	return nonseekable_open(inode, file);
}

static int session_release(struct inode *inode, struct file *file)
{
	struct vh_session *session = file->private_data;

	if (session->thread) {
		vh_exit_trace_stop(session);
		vh_unwatch(session);
		vh_serve_stop(session);
		vh_pool_release(session);
		put_task_struct(session->thread);
		vh_pages_free(session, session->page, page_and_ring_size(session));
	}
	if (session->payer)
		put_cred(session->payer);
	mmdrop(session->mm);
	kfree(session);
	return 0;
}

const struct file_operations vh_session_fops = {
	.owner = THIS_MODULE,
	.open = session_open,
	.release = session_release,
	.unlocked_ioctl = session_ioctl,
	.compat_ioctl = compat_ptr_ioctl,
	.mmap = session_mmap,
};

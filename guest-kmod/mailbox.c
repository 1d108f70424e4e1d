// SPDX-License-Identifier: GPL-2.0
/* A session's messages, on their way from an NMI to read(). */

#include <linux/pid_namespace.h>
#include <linux/sched/signal.h>

#include "vpmu.h"

static void wake_readers(struct irq_work *work)
{
	wake_up_interruptible(&container_of(work, struct vpmu_mailbox, wake)->readers);
}

void vpmu_mailbox_init(struct vpmu_mailbox *mailbox)
{
	mailbox->pid_ns = get_pid_ns(task_active_pid_ns(current));
	init_irq_work(&mailbox->wake, wake_readers);
	init_waitqueue_head(&mailbox->readers);
	mutex_init(&mailbox->read_lock);
	INIT_KFIFO(mailbox->messages);
}

void vpmu_mailbox_destroy(struct vpmu_mailbox *mailbox)
{
	irq_work_sync(&mailbox->wake);
	put_pid_ns(mailbox->pid_ns);
}

/* Adds where and when it happened. There may be only one sender at a time. */
void vpmu_mailbox_send(struct vpmu_mailbox *mailbox, struct vpmu_overflow *message)
{
	message->size = sizeof(*message);
	message->cpu = smp_processor_id();
	message->tid = task_pid_nr_ns(current, mailbox->pid_ns);
	message->dropped = mailbox->dropped;
	message->time_ns = ktime_get_mono_fast_ns();
	if (kfifo_put(&mailbox->messages, *message)) {
		mailbox->dropped = 0;
		irq_work_queue(&mailbox->wake);
	} else if (mailbox->dropped < U32_MAX) {
		mailbox->dropped++;
	}
}

ssize_t vpmu_mailbox_read(struct vpmu_mailbox *mailbox, char __user *to, size_t size, bool waits)
{
	unsigned int copied;
	int err;

	if (size < sizeof(struct vpmu_overflow))
		return -EINVAL;
	for (;;) {
		if (mutex_lock_interruptible(&mailbox->read_lock))
			return -ERESTARTSYS;
		err = kfifo_to_user(&mailbox->messages, to, size, &copied);
		mutex_unlock(&mailbox->read_lock);
		if (copied)
			return copied;
		if (err || !waits)
			return err ?: -EAGAIN;
		if (wait_event_interruptible(mailbox->readers, !kfifo_is_empty(&mailbox->messages)))
			return -ERESTARTSYS;
	}
}

__poll_t vpmu_mailbox_poll(struct vpmu_mailbox *mailbox, struct file *file, poll_table *table)
{
	poll_wait(file, &mailbox->readers, table);
	return kfifo_is_empty(&mailbox->messages) ? 0 : EPOLLIN | EPOLLRDNORM;
}

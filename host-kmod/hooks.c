// SPDX-License-Identifier: GPL-2.0
/* Keeps our probes on their tracepoints while any thread is attached, and only then. */

#include <linux/module.h>
#include <linux/tracepoint.h>

#include "vpmu_host.h"

static struct hook {
	const char *name;
	void *probe;
	struct tracepoint *tracepoint;
	struct module *owner;
	bool is_on;
} hooks[] = {
	{ "sched_switch", vh_on_switch },
	{ "kvm_entry", vh_on_entry },
	{ "kvm_exit", vh_on_exit },
	{ "kvm_userspace_exit", vh_on_return },
};

#define for_each_hook(hook) for (hook = hooks; hook < hooks + ARRAY_SIZE(hooks); hook++)

static DEFINE_MUTEX(hooks_lock);
static unsigned int users;

static void consider(struct tracepoint *tracepoint, void *owner)
{
	struct hook *hook;

	for_each_hook(hook) {
		if (!hook->tracepoint && !strcmp(hook->name, tracepoint->name) &&
		    try_module_get(owner)) {
			hook->tracepoint = tracepoint;
			hook->owner = owner;
		}
	}
}

static int consider_module(struct notifier_block *block, unsigned long action, void *data)
{
	struct module *module = ((struct tp_module *)data)->mod;
	unsigned int i;

	if (action != MODULE_STATE_COMING)
		return NOTIFY_DONE;
	for (i = 0; i < module->num_tracepoints; i++)
		consider(tracepoint_ptr_deref(&module->tracepoints_ptrs[i]), module);
	return NOTIFY_OK;
}

static void find_tracepoints(void)
{
	struct notifier_block block = { .notifier_call = consider_module };

	for_each_kernel_tracepoint(consider, NULL);
	/* A new notifier is told of every module that is loaded already. */
	if (!register_tracepoint_module_notifier(&block))
		unregister_tracepoint_module_notifier(&block);
}

static void unhook(void)
{
	struct hook *hook;

	for_each_hook(hook) {
		if (hook->is_on)
			tracepoint_probe_unregister(hook->tracepoint, hook->probe, NULL);
		hook->is_on = false;
	}
	tracepoint_synchronize_unregister();
	for_each_hook(hook) {
		if (hook->tracepoint)
			module_put(hook->owner);
		hook->tracepoint = NULL;
	}
}

static int hook_up(void)
{
	struct hook *hook;

	find_tracepoints();
	for_each_hook(hook) {
		int err = -ENODEV;

		if (hook->tracepoint)
			err = tracepoint_probe_register(hook->tracepoint, hook->probe, NULL);
		if (err) {
			unhook();
			return err;
		}
		hook->is_on = true;
	}
	return 0;
}

int vh_hooks_get(void)
{
	int err;

	mutex_lock(&hooks_lock);
	err = users ? 0 : hook_up();
	if (!err)
		users++;
	mutex_unlock(&hooks_lock);
	return err;
}

void vh_hooks_put(void)
{
	mutex_lock(&hooks_lock);
	if (!--users)
		unhook();
	mutex_unlock(&hooks_lock);
}

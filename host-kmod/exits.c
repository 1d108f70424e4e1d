// SPDX-License-Identifier: GPL-2.0
/*
 * The reasons for exits. KVM exports no way to ask for one, but puts it in its trace event. That
 * costs more than the bare tracepoint, so only a session with a ring has it.
 */

#include <linux/trace_events.h>
#include <asm/svm.h>
#include <asm/trapnr.h>
#include <asm/vmx.h>

#include "vpmu_host.h"

struct exit_entry {
	struct trace_entry common;
	u32 reason;
};

struct exit_name {
	/* SVM_EXIT_ERR is -1 in 32 or 64 bits, by the version. The event has the lower half. */
	u64 reason;
	const char *name;
};

static const struct exit_name svm_names[] = { SVM_EXIT_REASONS, {} };
static const struct exit_name vmx_names[] = { VMX_EXIT_REASONS, {} };

static bool is_vmx(void)
{
	return boot_cpu_has(X86_FEATURE_VMX);
}

const char *vh_exit_name(u32 reason)
{
	const struct exit_name *known = is_vmx() ? vmx_names : svm_names;

	while (known->name && (u32)known->reason != reason)
		known++;
	return known->name;
}

static void on_exit_event(struct perf_event *event, struct perf_sample_data *data,
			  struct pt_regs *regs)
{
	const struct exit_entry *entry = data->raw->frag.data;
	unsigned long flags;

	local_irq_save(flags);
	/* VMX keeps flags in the upper half. */
	vh_record(event->overflow_handler_context, VPMU_HOST_EXIT, vh_now(),
		  is_vmx() ? (u16)entry->reason : entry->reason);
	local_irq_restore(flags);
}

static bool starts_with_reason(struct trace_event_call *call)
{
	const struct trace_event_fields *field = call->class->fields_array;

	return field->type && !strcmp(field->name, "exit_reason") && field->size == sizeof(u32);
}

/* For the calling thread. */
int vh_exit_trace_start(struct vh_session *session)
{
	struct trace_event_file *file = trace_get_event_file(NULL, "kvm", "kvm_exit");
	struct perf_event *event = ERR_PTR(-ENODEV);
	struct perf_event_attr attr = {
		.size = sizeof(attr),
		.type = PERF_TYPE_TRACEPOINT,
		.sample_period = 1,
		.sample_type = PERF_SAMPLE_RAW,
	};

	if (IS_ERR(file))
		return -ENODEV;
	attr.config = file->event_call->event.type;
	if (starts_with_reason(file->event_call))
		event = vh_event_create(&attr, -1, on_exit_event, session);
	trace_put_event_file(file);
	if (IS_ERR(event))
		return PTR_ERR(event);
	session->exit_trace = event;
	return 0;
}

void vh_exit_trace_stop(struct vh_session *session)
{
	if (session->exit_trace)
		perf_event_release_kernel(session->exit_trace);
	session->exit_trace = NULL;
}

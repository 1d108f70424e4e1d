// SPDX-License-Identifier: GPL-2.0
/* How the perf tool spells raw events. They are the host's, whose vendor is the guest's too. */

#include <linux/device.h>

#include "vpmu.h"

struct alias {
	struct device_attribute attr;
	u8 on_intel;
	u8 on_amd;
};

static bool is_intel(void)
{
	return boot_cpu_data.x86_vendor == X86_VENDOR_INTEL;
}

static ssize_t event_show(struct device *dev, struct device_attribute *attr, char *page)
{
	return sysfs_emit(page, "config:0-7%s\n", is_intel() ? "" : ",32-35");
}

static DEVICE_ATTR_RO(event);
PMU_FORMAT_ATTR(umask, "config:8-15");
PMU_FORMAT_ATTR(edge, "config:18");
PMU_FORMAT_ATTR(inv, "config:23");
PMU_FORMAT_ATTR(cmask, "config:24-31");

static struct attribute *formats[] = {
	&dev_attr_event.attr,
	&format_attr_umask.attr,
	&format_attr_edge.attr,
	&format_attr_inv.attr,
	&format_attr_cmask.attr,
	NULL
};

static u8 encoding_of(const struct attribute *attr)
{
	const struct alias *alias = container_of(attr, struct alias, attr.attr);

	return is_intel() ? alias->on_intel : alias->on_amd;
}

static ssize_t alias_show(struct device *dev, struct device_attribute *attr, char *page)
{
	return sysfs_emit(page, "event=%#x\n", encoding_of(&attr->attr));
}

static umode_t alias_mode(struct kobject *kobj, struct attribute *attr, int index)
{
	struct vpmu_pv_event event = { PERF_TYPE_RAW, VPMU_PV_USER, encoding_of(attr) };

	return vpmu_probe(&event) ? 0 : attr->mode;
}

#define ALIAS(label, on_intel, on_amd) \
	(&(struct alias){ { { .name = label, .mode = 0444 }, .show = alias_show }, on_intel, on_amd }.attr.attr)

static struct attribute *aliases[] = {
	ALIAS("cpu-cycles", 0x3c, 0x76),
	ALIAS("instructions", 0xc0, 0xc0),
	ALIAS("branch-instructions", 0xc4, 0xc2),
	ALIAS("branch-misses", 0xc5, 0xc3),
	NULL
};

static const struct attribute_group format_group = {
	.name = "format",
	.attrs = formats,
};

static const struct attribute_group events_group = {
	.name = "events",
	.attrs = aliases,
	.is_visible = alias_mode,
};

const struct attribute_group *vpmu_attr_groups[] = { &format_group, &events_group, NULL };

//! One VM's metrics, for Prometheus. What the VM does not have, or cannot tell, is left out.

use std::collections::HashMap;

use prometheus::{CounterVec, GaugeVec, Opts, Registry, Result, TextEncoder};
use tallyvm_machine::control::{ExtraRequest, Vm};
use tallyvm_machine::{Flow, Traffic, VcpuStats};

use crate::condition::{self, Totals};
use crate::ps::Row;
use crate::vms;

/// The values of a family's labels, and its own.
type Sample<const N: usize> = ([String; N], f64);

struct Families(Registry);

impl Families {
    /// A name that ends in `_total` is a counter's.
    fn add<const N: usize>(
        &self,
        (name, help): (&str, &str),
        labels: [&str; N],
        samples: impl IntoIterator<Item = Sample<N>>,
    ) -> Result<()> {
        let (options, samples) = (Opts::new(name, help), samples.into_iter());
        if name.ends_with("_total") {
            let family = CounterVec::new(options, &labels)?;
            samples.for_each(|(labels, value)| family.with_label_values(&labels).inc_by(value));
            self.0.register(Box::new(family))
        } else {
            let family = GaugeVec::new(options, &labels)?;
            samples.for_each(|(labels, value)| family.with_label_values(&labels).set(value));
            self.0.register(Box::new(family))
        }
    }

    fn add_one(&self, family: (&str, &str), value: Option<impl Into<f64>>) -> Result<()> {
        self.add(family, [], value.map(|value| ([], value.into())))
    }
}

pub(super) fn render(vm: &Vm, row: &Row) -> anyhow::Result<String> {
    let of_all = HashMap::from([("vm".into(), row.name.to_string())]);
    let families = Families(Registry::new_custom(Some("tallyvm".into()), Some(of_all))?);
    add_status(&families, row)?;
    if matches!(row.state, "running" | "paused") {
        let totals = condition::ask(&vm.connect()?.0, &ExtraRequest::Totals, vms::TIMEOUT)?;
        add_vcpus(&families, &totals)?;
        add_traffic(
            &families,
            ["disk", "requests", "read", "write"],
            &totals.disks,
        )?;
        add_traffic(
            &families,
            ["network", "packets", "receive", "transmit"],
            &totals.networks,
        )?;
    }
    Ok(TextEncoder::new().encode_to_string(&families.0.gather())?)
}

#[rustfmt::skip]
fn add_status(to: &Families, row: &Row) -> Result<()> {
    let states = ["starting", "running", "paused", "unresponsive"];
    let states = states.map(|state| ([state.into()], (row.state == state).into()));
    to.add(("state", "1 for the state that the VM is in."), ["state"], states)?;
    to.add_one(("uptime_seconds", "Time since the VM was asked for."), row.uptime.map(|it| it as f64))?;

    let kind = (row.model.clone().zip(row.source.clone())).map(|kind| (kind.into(), 1.0));
    to.add(("pmu_info", "The vPMU's model and source."), ["model", "source"], kind)?;
    to.add_one(("pmu_counters", "General counters that each vCPU has."), row.counters)?;
    let leased = row.lease.as_ref().map(|it| ([it.tenant.clone()], it.counters.into()));
    to.add(("pmu_leased_counters", "Counters that the quota lets each vCPU run."), ["tenant"], leased)?;
    to.add_one(("pmu_interrupts_total", "PMIs sent to the guest."), row.interrupts.map(|it| it as f64))?;
    to.add_one(("pmu_estimated", "1 if some counts are estimates."), row.counters.map(|_| row.estimated))?;

    let losses = || row.losses.iter().map(|loss| (loss.report.kind.clone(), loss));
    let counts = losses().map(|(kind, loss)| {
        ([kind, loss.report.event.clone().unwrap_or_default()], loss.report.count as f64)
    });
    to.add(("pmu_losses_total", "How often each loss was noticed."), ["kind", "event"], counts)?;
    let present = losses().map(|(kind, loss)| ([kind], loss.present.into()));
    to.add(("pmu_loss_present", "1 while losses of this kind go on."), ["kind"], present)
}

#[rustfmt::skip]
fn add_vcpus(to: &Families, totals: &Totals) -> Result<()> {
    let vcpus = || totals.vcpus.iter().enumerate().map(|(id, vcpu)| (id.to_string(), vcpu));
    let add_time = |family, nanoseconds: fn(&VcpuStats) -> u64| {
        to.add(family, ["vcpu"], vcpus().map(|(id, it)| ([id], nanoseconds(it) as f64 / 1e9)))
    };
    add_time(("vcpu_running_seconds_total", "Time on a CPU, in the guest or for it."), |it| it.running)?;
    add_time(("vcpu_polling_seconds_total", "Time on a CPU in which KVM polled for a halted guest."), |it| it.polling)?;
    add_time(("vcpu_queued_seconds_total", "Time spent waiting for a CPU."), |it| it.queued)?;

    let exits = vcpus().flat_map(|(id, vcpu)| {
        (vcpu.exits.iter()).map(move |(reason, &count)| ([id.clone(), reason.clone()], count as f64))
    });
    to.add(("vcpu_exits_total", "VM exits."), ["vcpu", "reason"], exits)?;
    let used = totals.vpmus.iter().enumerate();
    let used = used.map(|(id, it)| ([id.to_string()], it.counter_time.as_secs_f64()));
    to.add(("pmu_run_seconds_total", "Time for which the guest's counters ran, added up."), ["vcpu"], used)
}

fn add_traffic(
    to: &Families,
    [device, units, inward, outward]: [&str; 4],
    devices: &[Traffic],
) -> Result<()> {
    let add = |what: &str, help: &str, value: fn(Flow) -> u64| {
        let samples = devices.iter().enumerate().flat_map(|(id, it)| {
            [(inward, it.to_guest), (outward, it.from_guest)]
                .map(|(direction, flow)| ([id.to_string(), direction.into()], value(flow) as f64))
        });
        let name = format!("{device}_{what}_total");
        to.add((&name, help), [device, "direction"], samples)
    };
    add(
        units,
        &format!("The guest's {units} that succeeded."),
        |it| it.count,
    )?;
    add(
        "bytes",
        &format!("The data of the guest's {units}."),
        |it| it.bytes,
    )?;
    add(
        "failures",
        &format!("The guest's {units} that failed or were dropped."),
        |it| it.failures,
    )
}

//! What was counted in one interval, as JSON and as tables.

use std::collections::BTreeMap;
use std::time::Duration;

use serde::{Serialize, Serializer};
use tallyvm_machine::VcpuStats;
use tallyvm_machine::control::Name;
use vpmu_capture::{Count, Event, EventCounts};

use super::switches::{self, Switching};
use super::watch::Totals;
use crate::table::table;

const JSON_VERSION: u32 = 1;
const REASONS_SHOWN: usize = 5;

#[derive(Serialize)]
pub(crate) struct Interval {
    version: u32,
    seconds: f64,
    vms: Vec<Vm>,
    /// By event. It is empty unless the whole host was counted.
    #[serde(serialize_with = "as_map")]
    host: Vec<(String, Figure)>,
}

#[derive(Serialize)]
struct Vm {
    name: Name,
    emulated: bool,
    events: Vec<ByState>,
    exits_are_traced: bool,
    vcpus: Vec<Vcpu>,
    /// By vCPU. It is empty without the host's module.
    switches: Vec<Switching>,
}

#[derive(Serialize)]
#[serde(rename_all = "kebab-case")]
struct ByState {
    event: String,
    guest_user: Figure,
    guest_kernel: Figure,
    hypervisor: Figure,
}

#[derive(Clone, Copy, Serialize)]
struct Figure {
    /// `None` if the event never had a counter.
    count: Option<u64>,
    estimated: bool,
}

/// The four times, in seconds, make up the whole. They are `None` if the VM did not answer.
#[derive(Serialize)]
struct Vcpu {
    running: Option<f64>,
    polling: Option<f64>,
    halted: Option<f64>,
    queued: Option<f64>,
    successful_polls: Option<u64>,
    exits: BTreeMap<String, u64>,
}

impl Interval {
    pub(super) fn new(length: Duration) -> Self {
        Self {
            version: JSON_VERSION,
            seconds: length.as_secs_f64(),
            vms: Vec::new(),
            host: Vec::new(),
        }
    }

    pub(super) fn add_host(&mut self, totals: &[EventCounts], earlier: &[EventCounts]) {
        for ByState {
            event,
            hypervisor: outside_guests,
            ..
        } in by_state(totals, earlier)
        {
            match self.of_host(&event) {
                Some(sum) => *sum = sum.join(outside_guests, u64::saturating_add),
                None => self.host.push((event, outside_guests)),
            }
        }
    }

    fn of_host(&mut self, event: &str) -> Option<&mut Figure> {
        (self.host.iter_mut()).find_map(|(name, figure)| (name == event).then_some(figure))
    }

    /// If its hypervisor's work was counted as part of a host, that must have been added before.
    pub(super) fn add_vm(
        &mut self,
        name: &Name,
        totals: &Totals,
        earlier: &Totals,
        is_part_of_host: bool,
    ) {
        let events = by_state(&totals.events, &earlier.events);
        for counts in events.iter().filter(|_| is_part_of_host) {
            if let Some(rest) = self.of_host(&counts.event) {
                *rest = rest.join(counts.hypervisor, u64::saturating_sub);
            }
        }
        self.vms.push(Vm {
            name: name.clone(),
            emulated: totals.emulated,
            exits_are_traced: totals.exits_are_traced,
            vcpus: totals
                .vcpus
                .iter()
                .zip(&earlier.vcpus)
                .map(Vcpu::between)
                .collect(),
            switches: (totals.switches.iter().zip(&earlier.switches))
                .map(|(now, earlier)| Switching::between(now, earlier))
                .collect(),
            events,
        });
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.vms.is_empty() && self.host.is_empty()
    }

    pub(crate) fn tables(&self) -> String {
        let mut text = self.events_table();
        if !self.vms.is_empty() {
            text = text + "\n" + &self.vcpus_table();
        }
        let switches = || {
            self.vms
                .iter()
                .flat_map(|vm| vm.switches.iter().enumerate().map(move |vcpu| (vm, vcpu)))
        };
        if switches().next().is_some() {
            let rows = switches().map(|(vm, (id, vcpu))| vcpu.cells(vm.name.to_string(), id));
            text = text + "\n" + &table(switches::HEADINGS, rows);
        }
        let figures = self
            .vms
            .iter()
            .flat_map(|vm| &vm.events)
            .flat_map(ByState::figures);
        let figures: Vec<_> = figures
            .chain(self.host.iter().map(|(_, figure)| *figure))
            .collect();
        let caveats = [
            (
                figures.iter().any(|figure| figure.estimated),
                "~ marks an estimate: the event was sampled, or took turns on the host's counters.",
            ),
            (
                figures.iter().any(|figure| figure.count.is_none()),
                "An event is not counted while guests, or the host's module, hold all the counters; \
                 -e cpu-clock needs none.",
            ),
            (
                self.vms.iter().any(|vm| !vm.exits_are_traced),
                "Exits have coarse reasons; root, with tracefs mounted, sees KVM's own.",
            ),
            (
                switches().any(|(_, (_, vcpu))| vcpu.lost > 0),
                "Switch records were lost, so the stolen time and the cost of exits are short.",
            ),
            (
                self.vms.iter().any(|vm| vm.emulated),
                "The CPU is emulated: instructions and branches are true, cycles are modelled.",
            ),
        ];
        text += &format!("\nIn {:.2} seconds.\n", self.seconds);
        for (_, caveat) in caveats.iter().filter(|(applies, _)| *applies) {
            text = text + caveat + "\n";
        }
        text
    }

    fn events_table(&self) -> String {
        let none = || "-".to_owned();
        let of_vms = self.vms.iter().flat_map(|vm| {
            vm.events.iter().map(move |counts| {
                let [user, kernel, hypervisor] = counts.figures().map(Figure::cell);
                [
                    vm.name.to_string(),
                    counts.event.clone(),
                    user,
                    kernel,
                    hypervisor,
                    none(),
                ]
            })
        });
        let of_host = (self.host.iter())
            .map(|(event, figure)| [none(), event.clone(), none(), none(), none(), figure.cell()]);
        let headings = [
            "VM",
            "EVENT",
            ">GUEST-USER",
            ">GUEST-KERNEL",
            ">HYPERVISOR",
            ">HOST",
        ];
        table(headings, of_vms.chain(of_host))
    }

    fn vcpus_table(&self) -> String {
        let rows = self.vms.iter().flat_map(|vm| {
            vm.vcpus.iter().enumerate().map(|(id, vcpu)| {
                let times = [vcpu.running, vcpu.polling, vcpu.halted, vcpu.queued];
                let [running, polling, halted, queued] =
                    times.map(|time| time.map_or("-".into(), |time| format!("{time:.3}s")));
                let exits = grouped(
                    vcpu.exits
                        .values()
                        .fold(0, |sum, count| count.saturating_add(sum)),
                );
                let knows_exits = vm.exits_are_traced || vcpu.running.is_some();
                [
                    vm.name.to_string(),
                    id.to_string(),
                    running,
                    polling,
                    halted,
                    queued,
                    if knows_exits { exits } else { "-".into() },
                    vcpu.reasons(),
                ]
            })
        });
        table(
            [
                "VM",
                ">VCPU",
                ">RUNNING",
                ">POLLING",
                ">HALTED",
                ">QUEUED",
                ">EXITS",
                "BY REASON",
            ],
            rows,
        )
    }
}

fn as_map<S: Serializer>(pairs: &[(String, Figure)], to: S) -> Result<S::Ok, S::Error> {
    to.collect_map(pairs.iter().map(|(event, figure)| (event, figure)))
}

fn by_state(totals: &[EventCounts], earlier: &[EventCounts]) -> Vec<ByState> {
    let between = |(totals, earlier): (&EventCounts, &EventCounts)| {
        let is_sampled = totals.event.parse() == Ok(Event::Clock);
        let figure = |state: usize| {
            let count: Count = totals.counts[state] - earlier.counts[state];
            Figure {
                count: count.value(),
                estimated: is_sampled || count.is_partial(),
            }
        };
        ByState {
            event: totals.event.clone(),
            guest_user: figure(0),
            guest_kernel: figure(1),
            hypervisor: figure(2),
        }
    };
    totals.iter().zip(earlier).map(between).collect()
}

impl ByState {
    fn figures(&self) -> [Figure; 3] {
        [self.guest_user, self.guest_kernel, self.hypervisor]
    }
}

impl Figure {
    fn join(self, other: Self, by: fn(u64, u64) -> u64) -> Self {
        Self {
            count: self
                .count
                .zip(other.count)
                .map(|(own, other)| by(own, other)),
            estimated: self.estimated || other.estimated,
        }
    }

    fn cell(self) -> String {
        match self.count {
            None => "<not counted>".into(),
            Some(count) if self.estimated => format!("~{}", grouped(count)),
            Some(count) => grouped(count),
        }
    }
}

impl Vcpu {
    fn between((now, earlier): (&VcpuStats, &VcpuStats)) -> Self {
        let growth = |field: fn(&VcpuStats) -> u64| field(now).saturating_sub(field(earlier));
        let was_read = now.time != earlier.time;
        let seconds =
            |nanoseconds| was_read.then(|| Duration::from_nanos(nanoseconds).as_secs_f64());
        let (on_a_cpu, queued) = (growth(|stats| stats.running), growth(|stats| stats.queued));
        let polling = growth(|stats| stats.polling).min(on_a_cpu);
        let exits = now.exits.iter().map(|(reason, count)| {
            (
                reason.clone(),
                count.saturating_sub(*earlier.exits.get(reason).unwrap_or(&0)),
            )
        });
        Self {
            running: seconds(on_a_cpu - polling),
            polling: seconds(polling),
            halted: seconds(
                growth(|stats| stats.time)
                    .saturating_sub(on_a_cpu)
                    .saturating_sub(queued),
            ),
            queued: seconds(queued),
            successful_polls: was_read.then(|| growth(|stats| stats.successful_polls)),
            exits: exits.filter(|(_, count)| *count > 0).collect(),
        }
    }

    fn reasons(&self) -> String {
        let mut exits: Vec<_> = self.exits.iter().collect();
        exits.sort_by_key(|(_, count)| std::cmp::Reverse(**count));
        let shown = exits
            .iter()
            .take(REASONS_SHOWN)
            .map(|(reason, count)| format!("{reason} {count}"));
        let more = (exits.len() > REASONS_SHOWN).then(|| "...".to_owned());
        shown.chain(more).collect::<Vec<_>>().join(", ")
    }
}

/// As in 1,234,567.
fn grouped(number: u64) -> String {
    match number {
        ..1000 => number.to_string(),
        _ => format!("{},{:03}", grouped(number / 1000), number % 1000),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn counts(events: [u64; 3], counted: u64) -> Vec<EventCounts> {
        let counts = events.map(|events| serde_json::json!({"events": events, "wanted": 2 * counted.min(1), "counted": counted}));
        vec![
            serde_json::from_value(serde_json::json!({"event": "cycles", "counts": counts}))
                .unwrap(),
        ]
    }

    #[test]
    fn the_hosts_events_keep_their_order() {
        let totals = ["instructions", "cycles"].map(|event| EventCounts {
            event: event.into(),
            ..Default::default()
        });
        let mut interval = Interval::new(Duration::from_secs(1));
        interval.add_host(&totals, &totals);
        let table = interval.events_table();
        assert!(table.find("instructions") < table.find("cycles"), "{table}");
        let json = serde_json::to_value(&interval).unwrap();
        assert_eq!(json["host"]["cycles"]["count"], 0);
    }

    #[test]
    fn a_vm_that_did_not_answer_has_no_times() {
        let totals = Totals {
            vcpus: vec![VcpuStats::default()],
            ..Default::default()
        };
        let mut interval = Interval::new(Duration::from_secs(1));
        interval.add_vm(&"a".parse().unwrap(), &totals, &totals, false);
        let table = interval.vcpus_table();
        assert!(table.replace(' ', "").ends_with("a0-----\n"), "{table}");
        let json = serde_json::to_value(&interval).unwrap();
        assert!(json["vms"][0]["vcpus"][0]["halted"].is_null());
    }

    #[test]
    fn the_host_is_what_no_hypervisor_did() {
        let totals = |events, time: u64, exits| Totals {
            events,
            exits_are_traced: true,
            vcpus: vec![VcpuStats {
                time: 10 * time,
                running: 4 * time,
                polling: time,
                queued: time / 2,
                exits: [("\x1b[2Jhlt".into(), exits)].into(),
                ..Default::default()
            }],
            ..Default::default()
        };
        let mut interval = Interval::new(Duration::from_secs(1));
        interval.add_host(&counts([0, 0, 1000], 2), &counts([0; 3], 0));
        let (now, earlier) = (
            totals(counts([1000, 20, 300], 1), 100_000_000, 9),
            totals(counts([0; 3], 0), 0, 2),
        );
        interval.add_vm(&"a".parse().unwrap(), &now, &earlier, true);
        let text = interval.tables();
        let words = |line| {
            text.lines()
                .nth(line)
                .unwrap()
                .split_whitespace()
                .collect::<Vec<_>>()
                .join(" ")
        };
        assert_eq!(words(1), "a cycles ~2,000 ~40 ~600 -");
        assert_eq!(words(2), "- cycles - - - ~400");
        assert_eq!(
            words(5),
            r"a 0 0.300s 0.100s 0.550s 0.050s 7 \u{1b}[2Jhlt 7"
        );
    }
}

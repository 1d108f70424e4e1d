//! `tallyvm ps`: the running VMs.

use std::process::ExitCode;
use std::thread;
use std::time::Duration;

use nix::unistd::{Uid, User};
use serde::Serialize;
use tallyvm_machine::control::{self, ExtraRequest, Name, Request, Response, Status, Vm};
use tallyvm_machine::{LeaseStatus, LossReport};
use vpmu_source::HostModule;

use crate::condition::{self, Condition};
use crate::process;
use crate::text;
use crate::units::{format_size, format_uptime};

pub(crate) const JSON_VERSION: u32 = 1;
const TIMEOUT: Duration = Duration::from_secs(5);
/// VMs are asked in parallel, so that the silent ones do not each add their timeout.
const ASKED_AT_ONCE: usize = 64;
const HEADINGS: [&str; 11] = [
    "NAME", "PID", "USER", "STATE", "CPUS", "MEMORY", "UPTIME", "MODEL", "SOURCE", "LEASE",
    "COUNTS",
];

#[derive(clap::Args)]
pub(crate) struct Args {
    /// Print JSON
    #[arg(long)]
    json: bool,
}

/// One VM. Its name, process and user are the kernel's word; all else is its own.
#[derive(Serialize)]
pub(crate) struct Row {
    pub(crate) name: Name,
    pid: Option<i32>,
    user: String,
    pub(crate) state: &'static str,
    cpus: Option<u8>,
    memory: Option<u64>,
    pub(crate) uptime: Option<u64>,
    emulated: bool,
    pub(crate) model: Option<String>,
    pub(crate) source: Option<String>,
    host_module: bool,
    fast_path: bool,
    reserved: u8,
    pub(crate) counters: Option<u8>,
    pub(crate) interrupts: Option<u64>,
    pub(crate) estimated: bool,
    pub(crate) losses: Vec<Loss>,
    pub(crate) lease: Option<LeaseStatus>,
}

#[derive(Serialize)]
pub(crate) struct Loss {
    #[serde(flatten)]
    pub(crate) report: LossReport,
    /// Whether losses of its kind go on.
    pub(crate) present: bool,
}

pub(crate) fn run(args: &Args) -> anyhow::Result<ExitCode> {
    control::sweep();
    let mut rows = Vec::new();
    for vms in control::running()?.chunks(ASKED_AT_ONCE) {
        thread::scope(|scope| {
            let askers: Vec<_> = vms.iter().map(|vm| scope.spawn(|| Row::ask(vm))).collect();
            rows.extend(askers.into_iter().filter_map(|asker| asker.join().ok()?));
        });
    }
    process::print(&if args.json {
        text::json(&serde_json::json!({ "version": JSON_VERSION, "vms": rows }))?
    } else {
        table(&rows)
    })?;
    Ok(ExitCode::SUCCESS)
}

pub(crate) fn user_name(uid: Uid) -> String {
    match User::from_uid(uid) {
        Ok(Some(user)) => user.name,
        _ => uid.to_string(),
    }
}

impl Row {
    /// Returns nothing for a VM that has ended meanwhile.
    pub(crate) fn ask(vm: &Vm) -> Option<Self> {
        let pid = vm.pid().ok().map(|pid| pid.as_raw());
        let status = match vm.ask(&Request::Status, TIMEOUT) {
            Ok(Response::Status(status)) => Some(status),
            _ => None,
        };
        // A VM of the first release has none.
        let condition = (status.as_ref().filter(|status| status.started)).and_then(|_| {
            condition::ask(&vm.connect().ok()?.0, &ExtraRequest::Condition, TIMEOUT).ok()
        });
        let row = Self::new(
            vm.name().clone(),
            pid,
            user_name(vm.owner()),
            status.as_ref(),
            condition.as_ref(),
        );
        vm.is_alive().then_some(row)
    }

    fn new(
        name: Name,
        pid: Option<i32>,
        user: String,
        status: Option<&Status>,
        condition: Option<&Condition>,
    ) -> Self {
        let present_losses = condition.and_then(|it| it.present_losses.as_ref());
        let loss = |report: &LossReport| Loss {
            present: present_losses.is_none_or(|kinds| kinds.contains(&report.kind)),
            report: report.clone(),
        };
        let vpmu = status.and_then(|status| status.vpmu.as_ref());
        let reserved = vpmu.and_then(|vpmu| vpmu.reserved);
        Self {
            name,
            pid,
            user,
            state: match status {
                Some(_) if condition.is_some_and(|it| it.is_paused) => "paused",
                Some(status) if status.started => "running",
                Some(_) => "starting",
                None => "unresponsive",
            },
            cpus: status.map(|status| status.cpus),
            memory: status.map(|status| status.memory),
            uptime: status.map(|status| status.uptime),
            emulated: status.is_some_and(|status| status.emulated),
            model: vpmu.map(|vpmu| vpmu.model.clone()),
            source: vpmu.map(|vpmu| vpmu.source.clone()),
            host_module: reserved.is_some(),
            fast_path: reserved.is_some() && pid.is_some_and(HostModule::serves),
            reserved: reserved.unwrap_or(0),
            counters: vpmu.map(|vpmu| vpmu.counters),
            lease: status.and_then(|status| status.lease.clone()),
            estimated: vpmu.is_some_and(|vpmu| vpmu.estimated),
            interrupts: vpmu.map(|vpmu| vpmu.interrupts),
            losses: vpmu
                .iter()
                .flat_map(|vpmu| &vpmu.losses)
                .map(loss)
                .collect(),
        }
    }

    /// How far the guest's counts can be trusted.
    fn counts(&self) -> String {
        let [present, past] = [(true, "loss"), (false, "past loss")].map(|(present, label)| {
            let losses = self.losses.iter().filter(|loss| loss.present == present);
            let mut kinds: Vec<&str> = losses.map(|loss| &*loss.report.kind).collect();
            kinds.sort_unstable();
            kinds.dedup();
            (!kinds.is_empty()).then(|| format!("{label}: {}", kinds.join(", ")))
        });
        let caveats: Vec<&str> = [
            self.emulated.then_some("emulated"),
            self.estimated.then_some("estimated"),
            present.as_deref(),
            past.as_deref(),
        ]
        .into_iter()
        .flatten()
        .collect();
        if caveats.is_empty() {
            "ok".into()
        } else {
            caveats.join("; ")
        }
    }

    fn cells(&self) -> [String; HEADINGS.len()] {
        [
            Some(self.name.to_string()),
            self.pid.map(|pid| pid.to_string()),
            Some(self.user.clone()),
            Some(self.state.into()),
            self.cpus.map(|cpus| cpus.to_string()),
            self.memory.map(format_size),
            self.uptime.map(format_uptime),
            self.model.clone(),
            self.source.as_ref().map(|source| match self.host_module {
                true if self.fast_path => format!("{source}+kmod+fast"),
                true => format!("{source}+kmod"),
                false => source.clone(),
            }),
            self.lease.as_ref().map(|lease| {
                let alone = if lease.connected { "" } else { ", no broker" };
                format!("{}:{}{alone}", lease.tenant, lease.counters)
            }),
            self.model.as_ref().map(|_| self.counts()),
        ]
        .map(|cell| cell.unwrap_or_else(|| "-".into()))
    }
}

fn table(rows: &[Row]) -> String {
    crate::table::table(HEADINGS, rows.iter().map(Row::cells))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_table_shows_losses_and_disarms_what_a_vm_says() {
        let loss =
            serde_json::json!({ "kind": "throttled", "event": null, "count": 1, "message": "" });
        let status = serde_json::from_value(serde_json::json!({
            "cpus": 2, "memory": 1 << 30, "uptime": 61, "started": true, "emulated": false,
            "vpmu": {
                "model": "\x1b[2J", "source": "hardware", "counters": 4, "estimated": true,
                "interrupts": 0, "losses": [loss, loss],
            },
        }))
        .unwrap();
        let row = |name: &str, status| {
            Row::new(name.parse().unwrap(), Some(7), "ann".into(), status, None)
        };
        let table = table(&[row("a", Some(&status)), row("b", None)]);
        let expected = [
            r"NAME  PID  USER  STATE         CPUS  MEMORY  UPTIME  MODEL      SOURCE    LEASE  COUNTS",
            r"a     7    ann   running       2     1G      1m01s   \u{1b}[2J  hardware  -      estimated; loss: throttled",
            r"b     7    ann   unresponsive  -     -       -       -          -         -      -",
        ];
        assert_eq!(table.lines().collect::<Vec<_>>(), expected);

        let condition = Condition {
            is_ready: true,
            is_paused: true,
            present_losses: Some(vec!["stolen".into()]),
        };
        let row = Row::new(
            "a".parse().unwrap(),
            None,
            String::new(),
            Some(&status),
            Some(&condition),
        );
        assert_eq!(
            (row.state, &*row.counts()),
            ("paused", "estimated; past loss: throttled")
        );
    }
}

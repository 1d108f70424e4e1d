//! `tallyvm ps`: the running VMs.

use std::process::ExitCode;
use std::thread;
use std::time::Duration;

use nix::unistd::{Uid, User};
use serde::Serialize;
use tallyvm_machine::control::{self, Name, Request, Response, Status, Vm};
use tallyvm_machine::{LeaseStatus, LossReport};
use vpmu_source::HostModule;

use crate::process;
use crate::text;
use crate::units::{format_size, format_uptime};

const JSON_VERSION: u32 = 1;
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
struct Row {
    name: Name,
    pid: Option<i32>,
    user: String,
    state: &'static str,
    cpus: Option<u8>,
    memory: Option<u64>,
    uptime: Option<u64>,
    emulated: bool,
    model: Option<String>,
    source: Option<String>,
    host_module: bool,
    fast_path: bool,
    reserved: u8,
    counters: Option<u8>,
    estimated: bool,
    losses: Vec<LossReport>,
    lease: Option<LeaseStatus>,
}

pub(crate) fn run(args: &Args) -> anyhow::Result<ExitCode> {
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
    fn ask(vm: &Vm) -> Option<Self> {
        let pid = vm.pid().ok().map(|pid| pid.as_raw());
        let status = match vm.ask(&Request::Status, TIMEOUT) {
            Ok(Response::Status(status)) => Some(status),
            _ => None,
        };
        let row = Self::new(
            vm.name().clone(),
            pid,
            user_name(vm.owner()),
            status.as_ref(),
        );
        vm.is_alive().then_some(row)
    }

    fn new(name: Name, pid: Option<i32>, user: String, status: Option<&Status>) -> Self {
        let vpmu = status.and_then(|status| status.vpmu.as_ref());
        let reserved = vpmu.and_then(|vpmu| vpmu.reserved);
        Self {
            name,
            pid,
            user,
            state: match status {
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
            losses: vpmu.map(|vpmu| vpmu.losses.clone()).unwrap_or_default(),
        }
    }

    /// How far the guest's counts can be trusted.
    fn counts(&self) -> String {
        let mut kinds: Vec<&str> = self.losses.iter().map(|loss| &*loss.kind).collect();
        kinds.sort_unstable();
        kinds.dedup();
        let loss = format!("loss: {}", kinds.join(", "));
        let caveats: Vec<&str> = [
            self.emulated.then_some("emulated"),
            self.estimated.then_some("estimated"),
            (!kinds.is_empty()).then_some(&*loss),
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
        let row =
            |name: &str, status| Row::new(name.parse().unwrap(), Some(7), "ann".into(), status);
        let table = table(&[row("a", Some(&status)), row("b", None)]);
        let expected = [
            r"NAME  PID  USER  STATE         CPUS  MEMORY  UPTIME  MODEL      SOURCE    LEASE  COUNTS",
            r"a     7    ann   running       2     1G      1m01s   \u{1b}[2J  hardware  -      estimated; loss: throttled",
            r"b     7    ann   unresponsive  -     -       -       -          -         -      -",
        ];
        assert_eq!(table.lines().collect::<Vec<_>>(), expected);
    }
}

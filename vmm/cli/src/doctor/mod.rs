//! `tallyvm doctor`: what this host can do, and how to fix what is missing.

mod verify;

use std::fmt::{Display, Write};
use std::process::ExitCode;
use std::{fs, io};

use serde::Serialize;
use tallyvm_images::lab::Flavour;
use tallyvm_images::{Cache, Kernel};
use tallyvm_machine::host::{self, Kvm};
use tallyvm_share::{Export, Server};

use crate::process;

const JSON_VERSION: u32 = 1;
/// What `perf record` asks for by default, for each event on each CPU.
const PERFS_SAMPLE_RATE: i64 = 4000;

#[derive(clap::Args)]
pub(crate) struct Args {
    /// Boot guests, and check counts, samples, traces and profiles against known answers
    #[arg(long)]
    verify: bool,

    /// Print JSON
    #[arg(long)]
    json: bool,

    /// In a guest of --verify: answer its probes
    #[arg(long, hide = true, exclusive = true)]
    in_guest: bool,
}

#[derive(Serialize)]
struct Check {
    name: &'static str,
    #[serde(flatten)]
    finding: Finding,
}

#[derive(Serialize)]
struct Finding {
    ok: bool,
    detail: String,
    /// Present just when something is lacking.
    remedy: Option<String>,
}

fn fine(detail: impl Display) -> Finding {
    Finding {
        ok: true,
        detail: detail.to_string(),
        remedy: None,
    }
}

fn lacking(detail: impl Display, remedy: impl Display) -> Finding {
    Finding {
        ok: false,
        detail: detail.to_string(),
        remedy: Some(remedy.to_string()),
    }
}

/// Our errors read "cause; remedy".
fn failed(error: impl Into<anyhow::Error>) -> Finding {
    let message = format!("{:#}", error.into());
    match message.split_once("; ") {
        Some((cause, remedy)) => lacking(cause, remedy),
        None => lacking(message, "fix that, and run `tallyvm doctor` again"),
    }
}

pub(crate) fn run(args: &Args) -> anyhow::Result<ExitCode> {
    if args.in_guest {
        return verify::serve().map(|()| ExitCode::SUCCESS);
    }
    if args.verify {
        return verify::run(args.json);
    }
    let kvm = host::kvm();
    let needs_lab = matches!(kvm, Kvm::Absent(_));
    let reservable = host::reservable_counters();
    let needs_perf = !matches!(reservable, Ok(1..));
    let checks = [
        ("kvm", check_kvm(kvm)),
        ("counters", check_counters(needs_perf)),
        ("host-module", check_module(reservable)),
        (
            "perf-event-paranoid",
            check_paranoia(sysctl("perf_event_paranoid"), needs_perf),
        ),
        (
            "sample-rate",
            check_sample_rate(sysctl("perf_event_max_sample_rate")),
        ),
        ("nmi-watchdog", check_watchdog(sysctl("nmi_watchdog"))),
        ("guest-kernel", check_kernel().unwrap_or_else(failed)),
        (
            "qemu",
            check_lab(Flavour::Plain, needs_lab).unwrap_or_else(failed),
        ),
        (
            "pmu-lab",
            check_lab(Flavour::Pmu, needs_lab).unwrap_or_else(failed),
        ),
        ("file-sharing", check_sharing()),
        ("cpu-model", check_cpu_model(needs_lab)),
        ("fast-path", check_fast_path(!needs_perf)),
        ("kvm-vpmu", check_kvms_vpmu()),
    ]
    .map(|(name, finding)| Check { name, finding });

    process::print(&if args.json {
        crate::text::json(&serde_json::json!({ "version": JSON_VERSION, "checks": checks }))?
    } else {
        report(&checks)?
    })?;
    Ok(ExitCode::SUCCESS)
}

fn report(checks: &[Check]) -> Result<String, std::fmt::Error> {
    let mut text = String::new();
    for Check { name, finding } in checks {
        let verdict = if finding.ok { "ok" } else { "NO" };
        writeln!(text, "{verdict}  {name:20} {}", finding.detail)?;
        if let Some(remedy) = &finding.remedy {
            writeln!(text, "{:24} -> {remedy}", "")?;
        }
    }
    Ok(text)
}

fn sysctl(name: &str) -> Option<i64> {
    let text = fs::read_to_string(format!("/proc/sys/kernel/{name}")).ok()?;
    text.trim().parse().ok()
}

fn check_kvm(kvm: Kvm) -> Finding {
    match kvm {
        Kvm::Usable => fine(format_args!("usable, on {}", host::vendor())),
        Kvm::Denied(error) => failed(error),
        Kvm::Absent(why) => lacking(
            format_args!("{why}, so guests run in a lab, on an emulated CPU"),
            "turn on virtualisation in the firmware, or nested virtualisation in the \
             hypervisor, then run `sudo modprobe kvm_intel || sudo modprobe kvm_amd`",
        ),
    }
}

fn check_module(reservable: io::Result<u8>) -> Finding {
    match reservable.map_err(|error| (error.kind(), error)) {
        Ok(0) => fine("loaded, with no counter to reserve"),
        Ok(counters) => fine(format_args!(
            "loaded, and reserves {counters} counters for guests"
        )),
        Err((io::ErrorKind::NotFound, _)) if host::answers_rdpmc().unwrap_or(false) => lacking(
            "not loaded, and without it RDPMC works only in a Linux guest's kernel",
            "run `sudo modprobe vpmu_host`, or upgrade this host to Linux 6.9",
        ),
        Err((io::ErrorKind::NotFound, _)) => {
            fine("not loaded; it is optional, and keeps the host from taking a guest's counters")
        }
        Err((io::ErrorKind::PermissionDenied, _)) => lacking(
            "loaded, but you may not open /dev/vpmu-host",
            "install host-kmod/60-vpmu-host.rules in /etc/udev/rules.d, and join the kvm group",
        ),
        Err((_, error)) => lacking(
            format_args!("loaded, but it cannot follow a thread: {error}"),
            "load KVM, and check that `ulimit -l` is at least 1024",
        ),
    }
}

fn check_fast_path(has_module: bool) -> Finding {
    match has_module.then(host::fast_path_lack) {
        None => fine("off; it needs counters from the host's module"),
        Some(None) => fine("on: the host's module serves PMU accesses in the kernel"),
        Some(Some(why)) => failed(anyhow::anyhow!(why)),
    }
}

fn check_kvms_vpmu() -> Finding {
    fine(match vpmu_perf::is_kvms_vpmu_mediated() {
        true => {
            "mediated: model=native passes the PMU through, and cannot run beside source=hardware"
        }
        false => "not mediated: model=native is emulated, and can run beside the other models",
    })
}

fn check_counters(needs_perf: bool) -> Finding {
    match host::counters() {
        Ok(0) | Err(_) if !needs_perf => fine("guests get theirs from the host's module"),
        Ok(0) => lacking(
            "every hardware counter is taken",
            "end the host's other users of perf, such as a monitoring agent",
        ),
        Ok(free) => fine(format_args!("{free} free hardware counters")),
        Err(error) => failed(error),
    }
}

fn check_paranoia(level: Option<i64>, guests_need_perf: bool) -> Finding {
    let denied = match guests_need_perf {
        true => "counting a guest's kernel",
        false => "profiling guests, though their own counters work",
    };
    match level {
        None => lacking(
            "this kernel has no perf events",
            "boot one with CONFIG_PERF_EVENTS",
        ),
        // Above 1, an event may not count ring 0, not even a guest's.
        Some(level @ ..=1) => fine(level),
        Some(level) if may_monitor() => fine(format_args!("{level}, which does not bind you")),
        Some(level) => lacking(
            format_args!("{level}, which keeps you from {denied}"),
            "run `sudo sysctl kernel.perf_event_paranoid=1`",
        ),
    }
}

/// Whether we have a capability that lifts `perf_event_paranoid`.
fn may_monitor() -> bool {
    const CAP_SYS_ADMIN: u64 = 1 << 21;
    const CAP_PERFMON: u64 = 1 << 38;
    process::status_mask("CapEff") & (CAP_SYS_ADMIN | CAP_PERFMON) != 0
}

fn check_sample_rate(cap: Option<i64>) -> Finding {
    match cap {
        None => fine("no cap"),
        Some(cap @ PERFS_SAMPLE_RATE..) => fine(format_args!("up to {cap} samples a second")),
        Some(cap) => lacking(
            format_args!("the host throttles sampling above {cap} a second"),
            // The rate cannot be set while the percentage is 0 or 100.
            "run `sudo sysctl kernel.perf_cpu_time_max_percent=25 \
             kernel.perf_event_max_sample_rate=100000`",
        ),
    }
}

fn check_watchdog(enabled: Option<i64>) -> Finding {
    match enabled {
        None | Some(0) => fine("off"),
        Some(_) => lacking(
            "on, and holds a counter that guests could use",
            "run `sudo sysctl kernel.nmi_watchdog=0`",
        ),
    }
}

/// The only sure way to know that apt will yield a kernel is to fetch it, as `run` would.
fn check_kernel() -> anyhow::Result<Finding> {
    let kernel = Kernel::find_default(&Cache::open()?)?;
    Ok(fine(format_args!(
        "Linux {}, at {}",
        kernel.release(),
        kernel.image().display()
    )))
}

fn check_lab(flavour: Flavour, is_needed: bool) -> anyhow::Result<Finding> {
    let (present, absent, remedy) = match flavour {
        Flavour::Plain => (
            "installed",
            "not installed",
            "run `sudo apt install qemu-system-x86`",
        ),
        Flavour::Pmu => (
            "built",
            "not built",
            "run `tallyvm lab --pmu -- true`, which compiles QEMU for some minutes",
        ),
    };
    Ok(match flavour.is_built(&Cache::open()?) {
        true => fine(present),
        false if is_needed => lacking(absent, remedy),
        false => fine(format_args!("{absent}, and needed only by `tallyvm lab`")),
    })
}

fn check_cpu_model(needs_lab: bool) -> Finding {
    fine(if needs_lab {
        "guests see the lab's"
    } else if host::hides_cpu_model() {
        "guests see a generic one; for perf's names of this CPU's events, take --vpmu=cpu=host"
    } else {
        "guests see the host's"
    })
}

fn check_sharing() -> Finding {
    match Server::spawn(&Export {
        is_jailed: true,
        path: "/".into(),
        writable: false,
    }) {
        Ok(_) => fine("the file server starts"),
        Err(error) => failed(error),
    }
}

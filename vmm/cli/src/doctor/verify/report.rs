//! The verdicts, and what a reader of a bug report must know of the host. It names no user or path.

use std::arch::x86_64::__cpuid;
use std::fmt::Write;
use std::fs;

use serde::Serialize;
use tallyvm_images::lab::Flavour;
use tallyvm_images::{Cache, Kernel};
use tallyvm_machine::{VpmuStatus, host};

use crate::table::table;
use crate::text::inert;
use crate::vms;

/// Fields may be added; any other change needs a new version.
const VERSION: u32 = 1;

/// The values that a measurement may have.
#[derive(Clone, Copy, Serialize)]
pub(super) struct Expected {
    least: Option<i64>,
    most: Option<i64>,
}

impl Expected {
    pub(super) fn around(value: i64, tolerance: i64) -> Self {
        Self::between(value - tolerance, value + tolerance)
    }

    pub(super) fn between(least: i64, most: i64) -> Self {
        let (least, most) = (Some(least), Some(most));
        Self { least, most }
    }

    pub(super) fn at_least(least: i64) -> Self {
        let (least, most) = (Some(least), None);
        Self { least, most }
    }

    pub(super) fn at_most(most: i64) -> Self {
        let (least, most) = (None, Some(most));
        Self { least, most }
    }

    fn allows(self, value: i64) -> bool {
        self.least.is_none_or(|least| least <= value) && self.most.is_none_or(|most| value <= most)
    }

    fn text(self) -> String {
        match (self.least, self.most) {
            (Some(least), Some(most)) if least == most => least.to_string(),
            (Some(least), Some(most)) => format!("{least} to {most}"),
            (Some(least), None) => format!("at least {least}"),
            (None, most) => format!("at most {}", most.unwrap_or(i64::MAX)),
        }
    }
}

#[derive(Clone, Copy, PartialEq, Serialize)]
#[serde(rename_all = "lowercase")]
enum Verdict {
    Passed,
    Failed,
    Skipped,
}

#[derive(Serialize)]
struct Check {
    name: &'static str,
    result: Verdict,
    expected: Option<Expected>,
    measured: Option<i64>,
    /// Why nothing was measured.
    reason: Option<String>,
}

#[derive(Serialize)]
struct Host {
    cpu: String,
    vendor: String,
    /// CPUID.1:EAX.
    signature: String,
    kernel: String,
    guest_kernel: Option<String>,
    /// Whether the guests ran in a lab.
    emulated: bool,
    /// Whether the CPU says that it is a virtual one.
    virtual_machine: bool,
    nmi_watchdog: bool,
}

impl Host {
    fn this() -> Self {
        const HYPERVISOR: u32 = 1 << 31;
        let read = |path| fs::read_to_string(path).unwrap_or_default();
        let cpuinfo = read("/proc/cpuinfo");
        let cpu =
            (cpuinfo.lines()).find_map(|line| line.strip_prefix("model name")?.split_once(": "));
        Self {
            cpu: cpu.map_or("unknown", |(_, name)| name).into(),
            vendor: host::vendor(),
            signature: format!("{:#x}", __cpuid(1).eax),
            kernel: read("/proc/sys/kernel/osrelease").trim().into(),
            guest_kernel: (Cache::open().ok())
                .and_then(|cache| Some(Kernel::find_default(&cache).ok()?.release().into())),
            emulated: Flavour::current().is_some() || vms::labs_are_the_hosts(),
            virtual_machine: __cpuid(1).ecx & HYPERVISOR != 0,
            nmi_watchdog: read("/proc/sys/kernel/nmi_watchdog").trim() == "1",
        }
    }
}

#[derive(Serialize)]
struct Guest {
    model: String,
    source: String,
    counters: u8,
    /// How many counters the host's module held for it, if it used that.
    reserved: Option<u8>,
    /// Each one's kind, and its event. Their messages may name a tenant.
    losses: Vec<String>,
}

#[derive(Serialize)]
pub(super) struct Report {
    version: u32,
    tallyvm: &'static str,
    pub(super) ok: bool,
    host: Host,
    guests: Vec<Guest>,
    checks: Vec<Check>,
}

impl Report {
    pub(super) fn new() -> Self {
        Self {
            version: VERSION,
            tallyvm: env!("CARGO_PKG_VERSION"),
            ok: true,
            host: Host::this(),
            guests: Vec::new(),
            checks: Vec::new(),
        }
    }

    pub(super) fn add_guest(&mut self, vpmu: VpmuStatus) {
        let losses = vpmu.losses.into_iter().map(|loss| match loss.event {
            Some(event) => format!("{} {event}", loss.kind),
            None => loss.kind,
        });
        self.guests.push(Guest {
            model: vpmu.model,
            source: vpmu.source,
            counters: vpmu.counters,
            reserved: vpmu.reserved,
            losses: losses.collect(),
        });
    }

    pub(super) fn judge(&mut self, name: &'static str, expected: Expected, measured: i64) {
        let is_right = expected.allows(measured);
        self.ok &= is_right;
        self.checks.push(Check {
            name,
            result: if is_right {
                Verdict::Passed
            } else {
                Verdict::Failed
            },
            expected: Some(expected),
            measured: Some(measured),
            reason: None,
        });
    }

    /// These checks should have had a measurement.
    pub(super) fn fail(&mut self, names: &[&'static str], error: &anyhow::Error) {
        self.ok = false;
        self.unmeasured(
            names,
            Verdict::Failed,
            &without_paths(&format!("{error:#}")),
        );
    }

    /// This host cannot offer what these check.
    pub(super) fn skip(&mut self, names: &[&'static str], reason: &str) {
        self.unmeasured(names, Verdict::Skipped, reason);
    }

    fn unmeasured(&mut self, names: &[&'static str], result: Verdict, reason: &str) {
        self.checks.extend(names.iter().map(|name| Check {
            name,
            result,
            expected: None,
            measured: None,
            reason: Some(reason.into()),
        }));
    }

    fn names_of(&self, result: Verdict) -> Vec<&str> {
        let checks = self.checks.iter().filter(|check| check.result == result);
        checks.map(|check| check.name).collect()
    }

    pub(super) fn text(&self) -> Result<String, std::fmt::Error> {
        let host = &self.host;
        let mut text = format!("tallyvm  {}\n", self.tallyvm);
        let (cpu, kernel) = (inert(&host.cpu), inert(&host.kernel));
        writeln!(text, "CPU      {cpu} ({} {})", host.vendor, host.signature)?;
        let facts = [
            (host.nmi_watchdog, ", with the NMI watchdog"),
            (host.virtual_machine, ", in a virtual machine"),
        ];
        let facts = String::from_iter(facts.map(|(holds, fact)| if holds { fact } else { "" }));
        writeln!(text, "kernel   {kernel}{facts}")?;
        if host.emulated {
            text += "lab      the guests ran on an emulated host, so this says nothing of real counters\n";
        }
        let linux = inert(host.guest_kernel.as_deref().unwrap_or("unknown"));
        for guest in &self.guests {
            let (model, source, counters) = (&guest.model, &guest.source, guest.counters);
            write!(
                text,
                "guest    Linux {linux}, model={model},source={source},counters={counters}"
            )?;
            if let Some(reserved) = guest.reserved {
                write!(text, "; {reserved} reserved by the host's module")?;
            }
            if !guest.losses.is_empty() {
                write!(text, "; losses: {}", inert(&guest.losses.join(", ")))?;
            }
            text.push('\n');
        }

        let row = |check: &Check| {
            let result = match check.result {
                Verdict::Passed => "ok",
                Verdict::Failed => "FAILED",
                Verdict::Skipped => "skipped",
            };
            [
                check.name.into(),
                result.into(),
                check.expected.map_or("-".into(), Expected::text),
                check.measured.map_or("-".into(), |value| value.to_string()),
                check.reason.clone().unwrap_or_default(),
            ]
        };
        let headings = ["CHECK", "RESULT", ">EXPECTED", ">MEASURED", ""];
        writeln!(text, "\n{}", table(headings, self.checks.iter().map(row)))?;

        let [passed, skipped, failed] =
            [Verdict::Passed, Verdict::Skipped, Verdict::Failed].map(|it| self.names_of(it));
        let (passed, skipped) = (passed.len(), skipped.len());
        write!(
            text,
            "{passed} passed, {skipped} skipped, {} failed",
            failed.len()
        )?;
        if !failed.is_empty() {
            write!(text, ": {}", failed.join(", "))?;
        }
        Ok(text + "\n")
    }
}

/// An error may name a file, whose path may name the user.
fn without_paths(message: &str) -> String {
    let is_public = |word: &str| {
        ["/dev/kvm", "/proc/", "/sys/"]
            .iter()
            .any(|it| word.starts_with(it))
    };
    let words = message.split(' ');
    let words = words.map(|word| match word.contains('/') && !is_public(word) {
        true => "PATH",
        false => word,
    });
    Vec::from_iter(words).join(" ")
}

#[cfg(test)]
mod tests {
    use anyhow::anyhow;

    use super::*;

    fn example() -> Report {
        let mut report = Report::new();
        report.tallyvm = "0.1.0";
        report.host = Host {
            cpu: "AMD EPYC Processor".into(),
            vendor: "AuthenticAMD".into(),
            signature: "0x800f12".into(),
            kernel: "6.12.0".into(),
            guest_kernel: Some("6.12.0".into()),
            emulated: false,
            virtual_machine: false,
            nmi_watchdog: true,
        };
        report.guests.push(Guest {
            model: "amd".into(),
            source: "hardware".into(),
            counters: 5,
            reserved: None,
            losses: vec!["throttled instructions:u".into()],
        });
        report.judge("branches", Expected::around(1_000_000, 100), 1_000_100);
        report.judge("samples", Expected::between(196, 204), 195);
        report.skip(&["rdpmc"], "this host's KVM answers RDPMC itself");
        report.fail(&["profiler-samples"], &anyhow!("cannot open /home/ann/x"));
        report
    }

    #[test]
    fn the_json_is_that_of_the_fixture() {
        let fixture = include_str!("../../../fixtures/verify-v1.json");
        assert_eq!(crate::text::json(&example()).unwrap(), fixture);
    }

    #[test]
    fn the_text_names_what_failed_and_no_path() {
        let text = example().text().unwrap();
        assert!(text.ends_with("1 passed, 1 skipped, 2 failed: samples, profiler-samples\n"));
        assert!(
            text.contains("196 to 204") && !text.contains("/home"),
            "{text}"
        );
    }
}

//! A vCPU's exits and their reasons, from KVM's `kvm_exit` tracepoint.

use std::collections::BTreeMap;
use std::fs;
use std::sync::Arc;

use nix::unistd::Pid;
use vpmu_perf::{Scope, abi};

pub(crate) use vpmu_base::UNKNOWN_EXIT as UNKNOWN;

use crate::probe::{Entry, Fields, Probe, sample_every};

const TRACEFS: [&str; 2] = ["/sys/kernel/tracing", "/sys/kernel/debug/tracing"];
/// Room for some thousand exits.
const RING_PAGES: usize = 128;
/// The ring becomes readable after each so many.
pub(crate) const EXITS_PER_WAKEUP: u32 = 1024;
const ISA_VMX: u32 = 1;
/// VMX keeps flags above the reason.
const VMX_REASON: u32 = 0xffff;

/// The tracepoint, as its `format` file describes it.
pub(crate) struct Tracepoint {
    id: u64,
    reason_offset: usize,
    isa_offset: usize,
    vmx: BTreeMap<u32, Arc<str>>,
    svm: BTreeMap<u32, Arc<str>>,
}

impl Tracepoint {
    /// `None` if this user may not read tracefs.
    pub(crate) fn find() -> Option<Arc<Self>> {
        let format = |root| fs::read_to_string(format!("{root}/events/kvm/kvm_exit/format")).ok();
        Self::parse(&TRACEFS.into_iter().find_map(format)?).map(Arc::new)
    }

    fn parse(format: &str) -> Option<Self> {
        let number_after = |label| {
            let rest = format.split_once(label)?.1;
            rest.split([';', '\n']).next()?.parse::<usize>().ok()
        };
        let mut tables = format.split("__print_symbolic(").skip(1).map(names);
        Some(Self {
            id: number_after("\nID: ")? as u64,
            reason_offset: number_after(" exit_reason;\toffset:")?,
            isa_offset: number_after(" isa;\toffset:")?,
            vmx: tables.next()?,
            svm: tables.next()?,
        })
    }

    fn reason(&self, raw: &[u8]) -> Option<Arc<str>> {
        let field = |offset| Fields(raw).skip(offset)?.u32();
        let (names, code) = match field(self.isa_offset)? {
            ISA_VMX => (&self.vmx, field(self.reason_offset)? & VMX_REASON),
            _ => (&self.svm, field(self.reason_offset)?),
        };
        Some((names.get(&code).cloned()).unwrap_or_else(|| format!("{code:#x}").into()))
    }
}

/// Reads pairs such as `{ 0x040 + 14, "PF excp" }`, up to the end of their table.
fn names(text: &str) -> BTreeMap<u32, Arc<str>> {
    let number = |text: &str| match text.strip_prefix("0x") {
        Some(digits) => u32::from_str_radix(digits, 16).ok(),
        None => text.parse().ok(),
    };
    let pair = |text: &str| {
        let (sum, name) = text.split_once(", \"")?;
        let terms = sum.split('+').map(|term| number(term.trim()));
        let name = vpmu_base::plain_exit_name(name.split_once('"')?.0);
        Some((terms.sum::<Option<u32>>()?, name.into()))
    };
    let table = text.split("})").next().unwrap_or_default();
    table.split('{').filter_map(pair).collect()
}

/// The exits of one vCPU.
pub(crate) struct ExitTrace {
    tracepoint: Arc<Tracepoint>,
    pub(crate) probe: Probe,
    last_time: u64,
}

impl ExitTrace {
    /// `None` if this user may not read the tracepoint's data.
    pub(crate) fn open(tracepoint: &Arc<Tracepoint>, thread: Pid) -> Option<Self> {
        let mut attr = vpmu_perf::attributes(abi::PERF_TYPE_TRACEPOINT, tracepoint.id);
        sample_every(&mut attr, 1);
        attr.sample_type |= u64::from(abi::PERF_SAMPLE_RAW);
        attr.__bindgen_anon_2.wakeup_events = EXITS_PER_WAKEUP;
        let event = vpmu_perf::Event::open(attr, Scope::Thread(thread)).ok()?;
        let probe = Probe::new(event, RING_PAGES).ok()?;
        probe.event.set_enabled(true).ok()?;
        Some(Self {
            tracepoint: tracepoint.clone(),
            probe,
            last_time: 0,
        })
    }

    /// Calls `visit` with the time, reason and number of the exits since the last call, in order.
    pub(crate) fn drain(&mut self, mut visit: impl FnMut(u64, Arc<str>, u64)) {
        self.probe.drain(|entry| match entry {
            Entry::Sample(stamp, mut fields) => {
                self.last_time = stamp.time;
                let reason = fields.skip(4).and_then(|raw| self.tracepoint.reason(raw.0));
                visit(stamp.time, reason.unwrap_or_else(|| UNKNOWN.into()), 1);
            }
            Entry::Lost(count) => visit(self.last_time, UNKNOWN.into(), count),
            Entry::Throttled | Entry::Other(..) => {}
        });
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const FORMAT: &str = "name: kvm_exit\nID: 77\nformat:\n\
        \tfield:unsigned int exit_reason;\toffset:0;\tsize:4;\n\tfield:u32 isa;\toffset:4;\tsize:4;\n\
        print fmt: \"%s\", (REC->isa == 1) ? __print_symbolic(REC->exit_reason & 0xffff, \
        { 10, \"CPUID\" }) : __print_symbolic(REC->exit_reason, { 0x040 + 14, \"PF excp\" }, \
        { -1, \"bad\" }, { 0x072, \"cpuid\" }), __print_flags(REC->x, \" \", { 0x9, \"FLAG\" })";

    #[test]
    fn each_vendor_has_its_own_reasons() {
        let tracepoint = Tracepoint::parse(FORMAT).unwrap();
        let reason = |code: u32, isa| {
            let raw = [code, isa].map(u32::to_ne_bytes);
            tracepoint.reason(raw.as_flattened()).unwrap().to_string()
        };
        assert_eq!(tracepoint.id, 77);
        assert_eq!(reason(0x8000_000a, 1), "cpuid");
        assert_eq!(reason(0x72, 2), "cpuid");
        assert_eq!(reason(0x4e, 2), "pf_excp");
        assert_eq!(reason(9, 2), "0x9");
    }
}

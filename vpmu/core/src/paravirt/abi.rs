//! The page and its commands, as `guest-kmod/paravirt.h` has them. All is little-endian.

use std::mem::offset_of;

use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout};

use super::MAX_COUNTERS;
use crate::event::{Architectural, Event, EventKind, Rings, Vendor};
use crate::model::{self, Fault};
use crate::stack::BranchFilter;

pub(crate) const SIGNATURE: [[u8; 4]; 3] = [*b"tall", *b"yvm ", *b"vPMU"];

pub(super) const PAGE_SIZE: u64 = 4096;
pub(super) const INTERRUPTED: u64 = 0;
pub(super) const READINGS: u64 = 8;
pub(super) const TRACE_READING: u64 = READINGS + MAX_COUNTERS as u64 * size_of::<Reading>() as u64;
pub(super) const RELOADS: u64 = TRACE_READING + size_of::<TraceReading>() as u64;
pub(super) const DUES: u64 = RELOADS + 8 * MAX_COUNTERS as u64;
/// The guest's filter; then how many branches the VMM has put after that.
pub(super) const STACK_FILTER: u64 = DUES + 8 * MAX_COUNTERS as u64;
pub(super) const STACK_LENGTH: u64 = STACK_FILTER + 8;
pub(super) const STACK: u64 = STACK_LENGTH + 8;
pub(super) const COMMANDS: u64 = 1024;
pub(super) const COMMANDS_SIZE: usize = (PAGE_SIZE - COMMANDS) as usize;

/// In ECX of the second leaf.
pub(crate) const CAN_RELOAD: u32 = 2;
pub(crate) const CAN_STACK: u32 = 4;

/// In a stack's filter, the bit of the first kind of branch. The rings are the lowest two.
const FIRST_KIND: u64 = 1 << 8;

/// At [`INTERRUPTED`].
pub(super) const PAUSED: u64 = 1;
pub(super) const RELOADED: u64 = 2;

const RESUME: u64 = 1;
const ALIGNMENT: usize = 8;

const PROBE: u16 = 1;
const START: u16 = 2;
const STOP: u16 = 3;
const TRACE: u16 = 4;
const START_RELOADING: u16 = 5;

/// A branch's source and target.
pub(super) const RECORD_SIZE: u64 = 16;

const TYPE_HARDWARE: u32 = 0;
const TYPE_CACHE: u32 = 3;
const TYPE_RAW: u32 = 4;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Refusal {
    Unknown = 1,
    Invalid = 2,
    Unsupported = 3,
}

#[derive(Clone, Copy, FromBytes, Immutable, KnownLayout)]
#[repr(C)]
struct Head {
    size: u16,
    kind: u16,
    status: u32,
}

#[derive(Clone, Copy, FromBytes, Immutable, KnownLayout)]
#[repr(C)]
pub(super) struct EventName {
    kind: u32,
    rings: u32,
    config: u64,
}

#[derive(Clone, Copy, FromBytes, Immutable, KnownLayout)]
#[repr(C)]
pub(super) struct Start {
    pub(super) event: EventName,
    pub(super) period: u64,
    pub(super) counter: u32,
    pub(super) peers: u32,
}

#[derive(Clone, Copy, FromBytes, Immutable, KnownLayout)]
#[repr(C)]
pub(super) struct Stop {
    pub(super) counters: u32,
    pub(super) reserved: u32,
}

#[derive(Clone, Copy, Default, IntoBytes, Immutable)]
#[repr(C)]
pub(super) struct Reading {
    pub(super) count: u64,
    pub(super) counted_ns: u64,
    pub(super) missed_ns: u64,
}

/// Spans follow it, up to the command's size.
#[derive(Clone, Copy, FromBytes, Immutable, KnownLayout)]
#[repr(C)]
pub(super) struct Trace {
    pub(super) rings: u32,
    pub(super) reserved: u32,
}

#[derive(Clone, Copy, FromBytes, Immutable, KnownLayout)]
#[repr(C, packed)]
pub(super) struct Span {
    pub(super) address: u64,
    pub(super) records: u64,
}

#[derive(Clone, Copy, Default, IntoBytes, Immutable)]
#[repr(C)]
pub(super) struct TraceReading {
    pub(super) recorded: u64,
    pub(super) dropped: u64,
}

pub(super) enum Command<'a> {
    Probe(EventName),
    /// With whether the page has its next periods.
    Start(Start, bool),
    Stop(Stop),
    Trace(Trace, &'a [Span]),
}

/// The value that the guest writes to the doorbell.
pub(super) struct Doorbell {
    pub(super) page: u64,
    pub(super) length: usize,
    pub(super) resumes: bool,
}

impl Doorbell {
    pub(super) fn decode(value: u64) -> Result<Self, Fault> {
        let length = ((value % PAGE_SIZE) & !RESUME) as usize;
        if !length.is_multiple_of(ALIGNMENT) || length > COMMANDS_SIZE {
            return Err(Fault);
        }
        Ok(Self {
            page: value - value % PAGE_SIZE,
            resumes: value & RESUME != 0,
            length,
        })
    }
}

/// Our own copy of a page's commands, whose sizes have been found to add up.
pub(super) struct Batch<'a>(&'a mut [u8]);

impl<'a> Batch<'a> {
    pub(super) fn new(bytes: &'a mut [u8]) -> Result<Self, Fault> {
        let mut rest = &*bytes;
        while !rest.is_empty() {
            rest = &rest[first_size(rest).ok_or(Fault)?..];
        }
        Ok(Self(bytes))
    }

    /// Has each command carried out in turn, and fills in its status.
    pub(super) fn answer(mut self, mut obey: impl FnMut(Command) -> Result<(), Refusal>) {
        while let Some(bytes) = first_size(self.0).and_then(|size| self.0.split_off_mut(..size)) {
            let outcome = parse(bytes).and_then(&mut obey);
            let status = outcome.map_or_else(|refusal| refusal as u32, |()| 0);
            bytes[offset_of!(Head, status)..size_of::<Head>()]
                .copy_from_slice(&status.to_le_bytes());
        }
    }
}

fn first_size(commands: &[u8]) -> Option<usize> {
    let size = usize::from(Head::read_from_prefix(commands).ok()?.0.size);
    let fits = (size_of::<Head>()..=commands.len()).contains(&size);
    (fits && size.is_multiple_of(ALIGNMENT)).then_some(size)
}

/// Bytes past the fields that we know are a later version's.
fn parse(bytes: &[u8]) -> Result<Command<'_>, Refusal> {
    fn prefix<T: FromBytes>(bytes: &[u8]) -> Result<(T, &[u8]), Refusal> {
        T::read_from_prefix(bytes).map_err(|_| Refusal::Invalid)
    }
    let (head, body) = prefix::<Head>(bytes)?;
    Ok(match head.kind {
        PROBE => Command::Probe(prefix(body)?.0),
        START | START_RELOADING => Command::Start(prefix(body)?.0, head.kind == START_RELOADING),
        STOP => Command::Stop(prefix(body)?.0),
        TRACE => {
            let (trace, spans) = prefix(body)?;
            Command::Trace(
                trace,
                <[Span]>::ref_from_bytes(spans).or(Err(Refusal::Invalid))?,
            )
        }
        _ => return Err(Refusal::Unknown),
    })
}

pub(super) fn rings(bits: u32) -> Result<Rings, Refusal> {
    u8::try_from(bits)
        .ok()
        .and_then(Rings::from_bits)
        .ok_or(Refusal::Invalid)
}

/// `None` if the guest wants no stacks.
pub(super) fn stack_filter(bits: u64) -> Option<BranchFilter> {
    let rings = Rings::from_bits_truncate(bits as u8);
    let kinds = std::array::from_fn(|kind| bits & FIRST_KIND << kind != 0);
    (!rings.is_empty()).then_some(BranchFilter { rings, kinds })
}

impl EventName {
    /// Its group and value as a choice of a plan. It must have been decoded.
    pub(super) fn as_choice(self) -> (u32, u64) {
        (self.kind << 8 | self.rings, self.config)
    }

    /// Raw events are `vendor`'s.
    pub(super) fn decode(self, vendor: Vendor) -> Result<Event, Refusal> {
        let rings = Some(rings(self.rings)?)
            .filter(|rings| !rings.is_empty())
            .ok_or(Refusal::Invalid)?;
        let kind = match self.kind {
            TYPE_HARDWARE => hardware_event(self.config),
            TYPE_CACHE => EventKind::cache(self.config),
            TYPE_RAW => model::raw_event(vendor, self.config),
            _ => return Err(Refusal::Invalid),
        };
        let kind = kind.ok_or(Refusal::Unsupported)?;
        Ok(Event { kind, rings })
    }
}

/// By Linux's numbers for them.
fn hardware_event(number: u64) -> Option<EventKind> {
    Some(EventKind::Architectural(match number {
        0 => Architectural::Cycles,
        1 => Architectural::Instructions,
        4 => Architectural::Branches,
        5 => Architectural::BranchMisses,
        6 => Architectural::BusCycles,
        9 => Architectural::RefCycles,
        _ => return EventKind::generic(number),
    }))
}

#[cfg(test)]
mod tests {
    use vpmu_headers::{Header, layout};

    use super::*;
    use crate::BranchKind;

    #[test]
    fn the_guests_header_agrees() {
        let mut header = Header::new("guest-kmod/paravirt.h");
        layout!(header, Head = "vpmu_pv_head": size, kind, status);
        layout!(header, EventName = "vpmu_pv_event": rings, config);
        layout!(header, Reading = "vpmu_pv_reading": count, counted_ns, missed_ns);
        layout!(header, Start = "vpmu_pv_start" after Head: event, period, counter, peers);
        layout!(header, Stop = "vpmu_pv_stop" after Head: counters, reserved);
        layout!(header, Trace = "vpmu_pv_trace" after Head: rings, reserved);
        layout!(header, Span = "vpmu_pv_span": address, records);
        layout!(header, TraceReading = "vpmu_pv_trace_reading": recorded, dropped);
        for (name, value) in [
            ("offsetof(struct vpmu_pv_page, trace)", TRACE_READING),
            ("VPMU_PV_TRACE", TRACE.into()),
            ("sizeof(struct vpmu_pv_page)", PAGE_SIZE),
            ("offsetof(struct vpmu_pv_page, interrupted)", INTERRUPTED),
            ("offsetof(struct vpmu_pv_page, readings)", READINGS),
            ("offsetof(struct vpmu_pv_page, commands)", COMMANDS),
            ("VPMU_PV_COUNTERS", MAX_COUNTERS.into()),
            ("VPMU_PV_RESUME", RESUME),
            ("VPMU_PV_PROBE", PROBE.into()),
            ("VPMU_PV_START", START.into()),
            ("VPMU_PV_STOP", STOP.into()),
            ("VPMU_PV_START_RELOADING", START_RELOADING.into()),
            ("VPMU_PV_CAN_RELOAD", CAN_RELOAD.into()),
            ("VPMU_PV_PAUSED", PAUSED),
            ("VPMU_PV_RELOADED", RELOADED),
            ("offsetof(struct vpmu_pv_page, reloads)", RELOADS),
            ("offsetof(struct vpmu_pv_page, dues)", DUES),
            ("VPMU_PV_CAN_STACK", CAN_STACK.into()),
            ("VPMU_PV_STACK_DEPTH", crate::STACK_DEPTH as u64),
            (
                "VPMU_PV_CONDITIONAL",
                FIRST_KIND << BranchKind::Conditional as u8,
            ),
            ("VPMU_PV_JUMP", FIRST_KIND << BranchKind::Jump as u8),
            ("VPMU_PV_CALL", FIRST_KIND << BranchKind::Call as u8),
            ("VPMU_PV_RETURN", FIRST_KIND << BranchKind::Return as u8),
            ("offsetof(struct vpmu_pv_page, stack_filter)", STACK_FILTER),
            ("offsetof(struct vpmu_pv_page, stack_length)", STACK_LENGTH),
            ("offsetof(struct vpmu_pv_page, stack)", STACK),
            ("VPMU_PV_UNKNOWN", Refusal::Unknown as u64),
            ("VPMU_PV_INVALID", Refusal::Invalid as u64),
            ("VPMU_PV_UNSUPPORTED", Refusal::Unsupported as u64),
            ("VPMU_PV_KERNEL", Rings::KERNEL.bits().into()),
            ("VPMU_PV_USER", Rings::USER.bits().into()),
        ] {
            header.expect(name, value);
        }
        header.check();
    }
}

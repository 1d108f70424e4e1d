//! The vendors' registers, over the vendor-neutral bank of counters.

pub(crate) mod amd;
pub(crate) mod intel;
pub(crate) mod lbr;
mod select;

use crate::bank::Bank;
use crate::event::{Architectural, EventKind, Vendor};
use crate::layout::{CounterId, Layout};
use crate::store::BranchStore;

/// The access raises #GP in the guest, and changes nothing.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Fault;

/// What a register is, to a [plan](crate::plan).
pub(crate) enum Role {
    /// With the bits that a write may have.
    Counter(CounterId, u64),
    /// A write takes 32 bits, and extends their sign.
    NarrowCounter(CounterId),
    /// It programs so many counters, from this one on.
    Select(CounterId, u8),
    GlobalControl,
    GlobalStatus,
    /// With the bits that a write may have.
    StatusClear(u64),
}

pub(crate) trait Model {
    /// `None` for a register that the host's module is not to serve.
    fn role(&self, msr: u32) -> Option<Role>;

    fn read(&self, bank: &Bank, store: &BranchStore, msr: u32) -> Result<u64, Fault>;

    fn write(
        &mut self,
        bank: &mut Bank,
        store: &mut BranchStore,
        msr: u32,
        value: u64,
    ) -> Result<(), Fault>;

    /// Whether this write is meant to start a counter or a trace, valid or not.
    fn is_start(&self, msr: u32, value: u64) -> bool;

    /// The counter that RDPMC means by this index, were the PMU to have it.
    fn rdpmc_counter(&self, index: u32) -> Option<CounterId>;

    /// Whether one of its own registers has switched the last branch records on.
    fn records_last_branches(&self) -> bool {
        false
    }

    /// Whether a PMI clears the global control.
    fn freezes_on_pmi(&self) -> bool {
        false
    }
}

pub(crate) fn new(layout: Layout) -> Box<dyn Model> {
    match layout.vendor {
        Vendor::Intel => Box::new(intel::Intel::new(layout)),
        Vendor::Amd => Box::new(amd::Amd::new(layout)),
    }
}

/// The vendor's encodings of architectural events.
pub(crate) fn known_events(vendor: Vendor) -> &'static [(Architectural, u64)] {
    match vendor {
        Vendor::Intel => &intel::EVENTS,
        Vendor::Amd => &amd::EVENTS,
    }
}

/// The event that perf means by this raw configuration.
pub(crate) fn raw_event(vendor: Vendor, config: u64) -> Option<EventKind> {
    let select = select::EventSelect(config);
    select
        .is_raw_event(vendor)
        .then(|| select.kind(vendor, known_events(vendor)))
}

/// The place of `msr` among the `count` registers from `base` on.
fn index_from(base: u32, count: u8, msr: u32) -> Option<u8> {
    let index = u8::try_from(msr.checked_sub(base)?).ok()?;
    (index < count).then_some(index)
}

//! AMD's core performance counters, with PerfMonV2's global registers (APM volume 2, 13.2).
//!
//! Unlike Intel's, these registers drop reserved bits instead of faulting.

use std::ops::RangeInclusive;

use super::select::EventSelect;
use super::{Fault, Model, Role, index_from};
use crate::bank::Bank;
use crate::event::{Architectural, Vendor};
use crate::layout::{CounterId, Layout};
use crate::store::BranchStore;

pub(crate) const MAX_GENERAL: u8 = 6;
const LEGACY_COUNTERS: u8 = 4;

const GLOBAL_STATUS: u32 = 0xc000_0300;
const GLOBAL_CTL: u32 = 0xc000_0301;
const GLOBAL_STATUS_CLR: u32 = 0xc000_0302;
const GLOBAL_STATUS_SET: u32 = 0xc000_0303;
const LEGACY_SELECT0: u32 = 0xc001_0000;
const LEGACY_COUNTER0: u32 = 0xc001_0004;
/// Each counter's select, then its value.
const CORE_PAIRS: u32 = 0xc001_0200;

pub(crate) const MSR_RANGES: &[RangeInclusive<u32>] = &[
    GLOBAL_STATUS..=GLOBAL_STATUS_SET,
    LEGACY_SELECT0..=LEGACY_COUNTER0 + 3,
    CORE_PAIRS..=CORE_PAIRS + 11,
];

/// The events that every AMD family encodes alike and that Intel has too.
pub(super) const EVENTS: [(Architectural, u64); 4] = [
    (Architectural::Cycles, 0x76),
    (Architectural::Instructions, 0xc0),
    (Architectural::Branches, 0xc2),
    (Architectural::BranchMisses, 0xc3),
];

enum Register {
    Select(u8),
    Counter(u8),
    GlobalControl,
    GlobalStatus,
    StatusClear,
    StatusSet,
}

pub(super) struct Amd {
    layout: Layout,
    selects: [EventSelect; MAX_GENERAL as usize],
    counter_bits: u64,
}

impl Amd {
    pub(super) fn new(layout: Layout) -> Self {
        Self {
            layout,
            selects: Default::default(),
            counter_bits: layout.counter_bits(),
        }
    }

    /// Whether clearing these status bits ends a driver's reset of the PMU.
    ///
    /// Linux's leaves the global control at zero until perf is first used. A tool such as likwid
    /// knows from the CPU's family that there is no such register, and would never count.
    fn is_reset(&self, cleared: u64) -> bool {
        cleared == self.counter_bits && !self.selects.iter().any(|select| select.is_enabled())
    }

    fn decode(&self, msr: u32) -> Result<Register, Fault> {
        let legacy = |base| index_from(base, self.layout.general.min(LEGACY_COUNTERS), msr);
        Ok(match msr {
            GLOBAL_STATUS => Register::GlobalStatus,
            GLOBAL_CTL => Register::GlobalControl,
            GLOBAL_STATUS_CLR => Register::StatusClear,
            GLOBAL_STATUS_SET => Register::StatusSet,
            _ if let Some(index) = legacy(LEGACY_SELECT0) => Register::Select(index),
            _ if let Some(index) = legacy(LEGACY_COUNTER0) => Register::Counter(index),
            _ => match index_from(CORE_PAIRS, 2 * self.layout.general, msr).ok_or(Fault)? {
                place if place % 2 == 0 => Register::Select(place / 2),
                place => Register::Counter(place / 2),
            },
        })
    }
}

impl Model for Amd {
    fn role(&self, msr: u32) -> Option<Role> {
        Some(match self.decode(msr).ok()? {
            Register::Select(index) => Role::Select(CounterId::General(index), 1),
            Register::Counter(index) => Role::Counter(CounterId::General(index), u64::MAX),
            Register::GlobalControl => Role::GlobalControl,
            Register::GlobalStatus => Role::GlobalStatus,
            Register::StatusClear => Role::StatusClear(u64::MAX),
            Register::StatusSet => return None,
        })
    }

    fn read(&self, bank: &Bank, _: &BranchStore, msr: u32) -> Result<u64, Fault> {
        Ok(match self.decode(msr)? {
            Register::Select(index) => self.selects[usize::from(index)].0,
            Register::Counter(index) => bank.value(CounterId::General(index)).ok_or(Fault)?,
            Register::GlobalControl => bank.enabled(),
            Register::GlobalStatus => bank.status(),
            Register::StatusClear | Register::StatusSet => 0,
        })
    }

    fn write(
        &mut self,
        bank: &mut Bank,
        _: &mut BranchStore,
        msr: u32,
        value: u64,
    ) -> Result<(), Fault> {
        let counters = value & self.counter_bits;
        match self.decode(msr)? {
            Register::Select(index) => {
                let select = EventSelect(value & EventSelect::AMD_VALID);
                self.selects[usize::from(index)] = select;
                let id = CounterId::General(index);
                bank.set_program(id, select.program(Vendor::Amd, &EVENTS));
                bank.switch(id, select.is_enabled());
            }
            Register::Counter(index) => bank.set_value(CounterId::General(index), value),
            Register::GlobalControl => bank.enable(counters),
            Register::GlobalStatus => {}
            Register::StatusClear => {
                bank.clear_status(counters);
                if self.is_reset(counters) {
                    bank.enable(self.counter_bits);
                }
            }
            Register::StatusSet => bank.set_status(counters),
        }
        Ok(())
    }

    fn is_start(&self, msr: u32, value: u64) -> bool {
        let is_select = index_from(LEGACY_SELECT0, LEGACY_COUNTERS, msr).is_some()
            || index_from(CORE_PAIRS, 2 * MAX_GENERAL, msr).is_some_and(|place| place % 2 == 0);
        is_select && EventSelect(value).is_enabled()
    }

    fn rdpmc_counter(&self, index: u32) -> Option<CounterId> {
        u8::try_from(index).ok().map(CounterId::General)
    }
}

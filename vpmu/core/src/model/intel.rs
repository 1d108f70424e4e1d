//! Intel's architectural performance monitoring, version 2 (SDM volume 3B).

use std::ops::RangeInclusive;

use super::select::EventSelect;
use super::{Fault, Model, Role, index_from, lbr};
use crate::bank::{Bank, COUNTER_MASK, Program};
use crate::event::{Architectural, Event, EventKind, Rings, Vendor};
use crate::layout::{CounterId, Layout};
use crate::store::{BranchStore, Control};

pub(crate) const MAX_GENERAL: u8 = 8;

const PMC0: u32 = 0xc1;
const PERFEVTSEL0: u32 = 0x186;
const DEBUGCTL: u32 = 0x1d9;
const FIXED_CTR0: u32 = 0x309;
const PERF_CAPABILITIES: u32 = 0x345;
const FIXED_CTR_CTRL: u32 = 0x38d;
const GLOBAL_STATUS: u32 = 0x38e;
const GLOBAL_CTRL: u32 = 0x38f;
const GLOBAL_OVF_CTRL: u32 = 0x390;
const PEBS_ENABLE: u32 = 0x3f1;
const A_PMC0: u32 = 0x4c1;
const DS_AREA: u32 = 0x600;

pub(crate) const MSR_RANGES: &[RangeInclusive<u32>] = &[
    PMC0..=PMC0 + 7,
    PERFEVTSEL0..=PERFEVTSEL0 + 7,
    DEBUGCTL..=DEBUGCTL,
    FIXED_CTR0..=FIXED_CTR0 + 3,
    PERF_CAPABILITIES..=PERF_CAPABILITIES,
    FIXED_CTR_CTRL..=GLOBAL_OVF_CTRL,
    PEBS_ENABLE..=PEBS_ENABLE,
    A_PMC0..=A_PMC0 + 7,
    DS_AREA..=DS_AREA,
];

/// In the order of their bits in CPUID.0AH:EBX.
pub(crate) const EVENTS: [(Architectural, u64); 7] = [
    (Architectural::Cycles, 0x003c),
    (Architectural::Instructions, 0x00c0),
    (Architectural::BusCycles, 0x013c),
    (Architectural::CacheReferences, 0x4f2e),
    (Architectural::CacheMisses, 0x412e),
    (Architectural::Branches, 0x00c4),
    (Architectural::BranchMisses, 0x00c5),
];

const FIXED_EVENTS: [Architectural; 3] = [
    Architectural::Instructions,
    Architectural::Cycles,
    Architectural::RefCycles,
];

/// IA32_PERF_CAPABILITIES: whole counters can be written, through IA32_A_PMCx.
const FULL_WIDTH_WRITES: u64 = 1 << 13;
/// IA32_PERF_GLOBAL_OVF_CTRL: the DS buffer and "condition changed" bits, which we never set.
const OTHER_STATUS: u64 = 0b11 << 62;
const RDPMC_FIXED: u32 = 1 << 30;

/// IA32_FIXED_CTR_CTRL: four bits for each fixed counter.
#[derive(Clone, Copy, Default)]
struct FixedControl(u64);

impl FixedControl {
    const KERNEL: u64 = 1;
    const USER: u64 = 1 << 1;
    const INTERRUPT: u64 = 1 << 3;
    const ALL_RINGS: u64 = 0x3333_3333_3333_3333;

    fn valid_bits(counters: u8) -> u64 {
        let field = Self::KERNEL | Self::USER | Self::INTERRUPT;
        (0..counters).fold(0, |bits, index| bits | field << (4 * index))
    }

    fn program(self, index: u8) -> Option<Program> {
        let has = |bit: u64| self.0 & bit << (4 * index) != 0;
        let mut rings = Rings::empty();
        rings.set(Rings::KERNEL, has(Self::KERNEL));
        rings.set(Rings::USER, has(Self::USER));
        let kind = EventKind::Architectural(FIXED_EVENTS[usize::from(index)]);
        (!rings.is_empty()).then_some(Program {
            event: Event { kind, rings },
            interrupts: has(Self::INTERRUPT),
        })
    }
}

bitflags::bitflags! {
    /// IA32_DEBUGCTL. Kernels set some bits unasked, so those that we have no use for are only stored.
    #[derive(Clone, Copy, Default)]
    struct DebugControl: u64 {
        const LAST_BRANCH = 1;
        const BLOCK_STEP = 1 << 1;
        const TRACE = 1 << 6;
        const STORE = 1 << 7;
        const STORE_INTERRUPTS = 1 << 8;
        const NOT_IN_KERNEL = 1 << 9;
        const NOT_IN_USER_MODE = 1 << 10;
        const FREEZE_LBRS_ON_PMI = 1 << 11;
        const FREEZE_ON_PMI = 1 << 12;
        const FREEZE_IN_SMM = 1 << 14;
    }
}

impl DebugControl {
    const OF_THE_STORE: u64 = 0b1_1111 << 6;

    fn of_the_store(self) -> Control {
        let is_on = self.contains(Self::TRACE | Self::STORE);
        let mut rings = Rings::empty();
        rings.set(Rings::KERNEL, is_on && !self.contains(Self::NOT_IN_KERNEL));
        rings.set(Rings::USER, is_on && !self.contains(Self::NOT_IN_USER_MODE));
        Control {
            rings,
            is_circular: !self.contains(Self::STORE_INTERRUPTS),
        }
    }
}

enum Register {
    Select(u8),
    /// IA32_PMCx, which takes 32 bits and extends their sign.
    NarrowCounter(CounterId),
    Counter(CounterId),
    FixedControl,
    GlobalControl,
    GlobalStatus,
    StatusClear,
    DebugControl,
    DebugStore,
    Capabilities,
    /// There is no PEBS, but likwid gives up unless it can switch that off. It cannot be read.
    PebsEnable,
}

pub(super) struct Intel {
    layout: Layout,
    selects: [EventSelect; MAX_GENERAL as usize],
    fixed_control: FixedControl,
    counter_bits: u64,
    debug_control: DebugControl,
}

impl Intel {
    pub(super) fn new(layout: Layout) -> Self {
        Self {
            layout,
            selects: Default::default(),
            fixed_control: FixedControl::default(),
            counter_bits: layout.counter_bits(),
            debug_control: DebugControl::default(),
        }
    }

    fn decode(&self, msr: u32) -> Result<Register, Fault> {
        let general = |base| index_from(base, self.layout.general, msr);
        let fixed = index_from(FIXED_CTR0, self.layout.fixed, msr);
        Ok(match msr {
            DEBUGCTL => Register::DebugControl,
            DS_AREA if self.layout.has_branch_trace() => Register::DebugStore,
            PEBS_ENABLE => Register::PebsEnable,
            PERF_CAPABILITIES => Register::Capabilities,
            FIXED_CTR_CTRL => Register::FixedControl,
            GLOBAL_STATUS => Register::GlobalStatus,
            GLOBAL_CTRL => Register::GlobalControl,
            GLOBAL_OVF_CTRL => Register::StatusClear,
            _ if let Some(index) = general(PERFEVTSEL0) => Register::Select(index),
            _ if let Some(index) = general(PMC0) => {
                Register::NarrowCounter(CounterId::General(index))
            }
            _ if let Some(index) = general(A_PMC0) => Register::Counter(CounterId::General(index)),
            _ if let Some(index) = fixed => Register::Counter(CounterId::Fixed(index)),
            _ => return Err(Fault),
        })
    }
}

impl Model for Intel {
    fn role(&self, msr: u32) -> Option<Role> {
        Some(match self.decode(msr).ok()? {
            Register::Select(index) => Role::Select(CounterId::General(index), 1),
            Register::NarrowCounter(id) => Role::NarrowCounter(id),
            Register::Counter(id) => Role::Counter(id, COUNTER_MASK),
            Register::FixedControl => Role::Select(CounterId::Fixed(0), self.layout.fixed),
            Register::GlobalControl => Role::GlobalControl,
            Register::GlobalStatus => Role::GlobalStatus,
            Register::StatusClear => Role::StatusClear(self.counter_bits | OTHER_STATUS),
            Register::DebugControl
            | Register::DebugStore
            | Register::Capabilities
            | Register::PebsEnable => return None,
        })
    }

    fn read(&self, bank: &Bank, store: &BranchStore, msr: u32) -> Result<u64, Fault> {
        Ok(match self.decode(msr)? {
            Register::Select(index) => self.selects[usize::from(index)].0,
            Register::NarrowCounter(id) | Register::Counter(id) => bank.value(id).ok_or(Fault)?,
            Register::FixedControl => self.fixed_control.0,
            Register::GlobalControl => bank.enabled(),
            Register::GlobalStatus => bank.status(),
            Register::StatusClear => 0,
            Register::DebugControl => self.debug_control.bits(),
            Register::DebugStore => store.area,
            Register::PebsEnable => return Err(Fault),
            Register::Capabilities if self.layout.has_lbr => FULL_WIDTH_WRITES | lbr::INTEL_FORMAT,
            Register::Capabilities => FULL_WIDTH_WRITES,
        })
    }

    fn write(
        &mut self,
        bank: &mut Bank,
        store: &mut BranchStore,
        msr: u32,
        value: u64,
    ) -> Result<(), Fault> {
        let within = |valid: u64| {
            if value & !valid == 0 {
                Ok(value)
            } else {
                Err(Fault)
            }
        };
        match self.decode(msr)? {
            Register::Select(index) => {
                let select = EventSelect(within(EventSelect::INTEL_VALID)?);
                self.selects[usize::from(index)] = select;
                let id = CounterId::General(index);
                bank.set_program(id, select.program(Vendor::Intel, &EVENTS));
                bank.switch(id, select.is_enabled());
            }
            Register::NarrowCounter(id) => bank.set_value(id, i64::from(value as i32) as u64),
            Register::Counter(id) => bank.set_value(id, within(COUNTER_MASK)?),
            Register::FixedControl => {
                self.fixed_control.0 = within(FixedControl::valid_bits(self.layout.fixed))?;
                for index in 0..self.layout.fixed {
                    let (id, program) =
                        (CounterId::Fixed(index), self.fixed_control.program(index));
                    bank.set_program(id, program);
                    bank.switch(id, program.is_some());
                }
            }
            Register::GlobalControl => bank.enable(within(self.counter_bits)?),
            Register::StatusClear => {
                bank.clear_status(within(self.counter_bits | OTHER_STATUS)?);
            }
            Register::DebugControl => {
                let absent = if self.layout.has_branch_trace() {
                    0
                } else {
                    DebugControl::OF_THE_STORE
                };
                self.debug_control = DebugControl::from_bits(within(!absent)?).ok_or(Fault)?;
                store.set_control(self.debug_control.of_the_store());
            }
            // It must be canonical, with the widest addresses that a CPU has.
            Register::DebugStore if !matches!(value >> 56, 0 | 0xff) => return Err(Fault),
            Register::DebugStore => store.area = value,
            Register::PebsEnable => _ = within(0)?,
            Register::GlobalStatus | Register::Capabilities => return Err(Fault),
        }
        Ok(())
    }

    fn is_start(&self, msr: u32, value: u64) -> bool {
        match msr {
            GLOBAL_CTRL | PEBS_ENABLE => value != 0,
            FIXED_CTR_CTRL => value & FixedControl::ALL_RINGS != 0,
            DEBUGCTL => !(DebugControl::from_bits_retain(value).of_the_store().rings).is_empty(),
            _ => {
                index_from(PERFEVTSEL0, MAX_GENERAL, msr).is_some()
                    && EventSelect(value).is_enabled()
            }
        }
    }

    fn rdpmc_counter(&self, index: u32) -> Option<CounterId> {
        match index.checked_sub(RDPMC_FIXED) {
            Some(fixed) => u8::try_from(fixed).ok().map(CounterId::Fixed),
            None => u8::try_from(index).ok().map(CounterId::General),
        }
    }

    fn records_last_branches(&self) -> bool {
        self.debug_control.contains(DebugControl::LAST_BRANCH)
    }

    fn freezes_on_pmi(&self) -> bool {
        self.debug_control.contains(DebugControl::FREEZE_ON_PMI)
    }
}

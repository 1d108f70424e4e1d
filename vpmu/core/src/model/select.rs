//! The event select register, whose low half both vendors lay out alike.
//! Intel SDM volume 3B, "IA32_PERFEVTSELx MSRs"; AMD APM volume 2, 13.2.1.

use crate::bank::Program;
use crate::event::{Architectural, Event, EventKind, Rings, Vendor};

#[derive(Clone, Copy, Default)]
pub(super) struct EventSelect(pub(super) u64);

impl EventSelect {
    const EVENT_AND_UNIT_MASK: u64 = 0xffff;
    const USER: u64 = 1 << 16;
    const KERNEL: u64 = 1 << 17;
    const EDGE: u64 = 1 << 18;
    const INTERRUPT: u64 = 1 << 20;
    const ENABLE: u64 = 1 << 22;
    const INVERT: u64 = 1 << 23;
    const COUNTER_MASK: u64 = 0xff << 24;
    /// AMD only, as are the next two.
    const EVENT_HIGH: u64 = 0xf << 32;
    const GUEST_ONLY: u64 = 1 << 40;
    const HOST_ONLY: u64 = 1 << 41;
    /// Intel only. It drives a pin, which we do not have.
    const PIN_CONTROL: u64 = 1 << 19;
    /// Intel only: IN_TX and IN_TXCP. They become part of a raw event, as AMD's high bits do.
    const IN_TRANSACTION: u64 = 0b11 << 32;

    /// The bits that say what to count.
    const CONFIG: u64 = Self::EVENT_AND_UNIT_MASK | Self::EDGE | Self::INVERT | Self::COUNTER_MASK;
    const COMMON: u64 = Self::CONFIG | Self::USER | Self::KERNEL | Self::INTERRUPT | Self::ENABLE;
    /// AnyThread, which would show a sibling's events, comes only with version 3.
    pub(super) const INTEL_VALID: u64 = Self::COMMON | Self::PIN_CONTROL | Self::IN_TRANSACTION;
    pub(super) const AMD_VALID: u64 =
        Self::COMMON | Self::EVENT_HIGH | Self::GUEST_ONLY | Self::HOST_ONLY;

    /// Whether it has no bits but the vendor's event, and those that perf ignores in a raw one.
    pub(super) fn is_raw_event(self, vendor: Vendor) -> bool {
        let valid = match vendor {
            Vendor::Intel => Self::COMMON,
            Vendor::Amd => Self::COMMON | Self::EVENT_HIGH,
        };
        self.0 & !valid == 0
    }

    pub(super) fn is_enabled(self) -> bool {
        self.0 & Self::ENABLE != 0
    }

    #[inline]
    pub(super) fn kind(self, vendor: Vendor, known: &[(Architectural, u64)]) -> EventKind {
        let config = self.0 & (Self::CONFIG | Self::EVENT_HIGH);
        match known.iter().find(|&&(_, encoding)| encoding == config) {
            Some(&(event, _)) => EventKind::Architectural(event),
            None => EventKind::Raw { vendor, config },
        }
    }

    /// `known` gives the vendor's encodings of architectural events.
    #[inline]
    pub(super) fn program(self, vendor: Vendor, known: &[(Architectural, u64)]) -> Option<Program> {
        let has = |bit| self.0 & bit != 0;
        let mut rings = Rings::empty();
        rings.set(Rings::USER, has(Self::USER));
        rings.set(Rings::KERNEL, has(Self::KERNEL));
        // Our guest cannot run guests of its own, so it is always the host.
        let counts_in_host = has(Self::HOST_ONLY) || !has(Self::GUEST_ONLY);
        if !has(Self::ENABLE) || rings.is_empty() || !counts_in_host {
            return None;
        }

        let kind = self.kind(vendor, known);
        Some(Program {
            event: Event { kind, rings },
            interrupts: has(Self::INTERRUPT),
        })
    }
}

//! A host for both the core and `plan.c`: a few counters, and a page of the guest's.

#![allow(unsafe_code)]

use std::cell::RefCell;
use std::rc::Rc;
use std::time::Duration;

use vpmu_core::paravirt::GuestRam;
use vpmu_core::{Event, Fault, Health, Meter, NO_ALARM, Plan, Reading, Refusal, Rings, Source};

pub(super) const SERVED: u32 = 1;
pub(super) const RAISE: u32 = 4;
pub(super) const RETURN: u32 = 8;
/// Where the VMM has the guest's only page.
const PAGE_ADDRESS: u64 = 0x7000_0000;

#[derive(Default)]
struct Slot {
    /// Its config and rings.
    event: Option<(u64, Rings)>,
    count: u64,
    alarm: Option<u64>,
}

pub(super) struct State {
    slots: Vec<Slot>,
    pub(super) page: Vec<u8>,
    /// Whether the module finds the page swapped out, and can move no counter.
    pub(super) is_awkward: bool,
    pub(super) retargets: u64,
}

#[derive(Clone)]
pub(super) struct Host(pub(super) Rc<RefCell<State>>);

impl Host {
    pub(super) fn new(slots: u8) -> Self {
        Self(Rc::new(RefCell::new(State {
            slots: (0..slots).map(|_| Slot::default()).collect(),
            page: vec![0; 4096],
            is_awkward: false,
            retargets: 0,
        })))
    }

    /// Each event has a rate of its own. Returns whether an alarm has fired.
    pub(super) fn count(&self, ring: Rings, amount: u64) -> bool {
        let mut has_fired = false;
        for slot in &mut self.0.borrow_mut().slots {
            if let Some((config, _)) = slot.event.filter(|(_, rings)| rings.contains(ring)) {
                slot.count += amount * (1 + config % 5);
                has_fired |= slot.alarm.take_if(|alarm| *alarm <= slot.count).is_some();
            }
        }
        has_fired
    }

    fn with_page(&self, at: u64, size: usize, access: impl FnOnce(&mut [u8])) -> Option<()> {
        let page = &mut self.0.borrow_mut().page;
        page.get_mut(at as usize..)?.get_mut(..size).map(access)
    }
}

impl Source for Host {
    fn open(&mut self, event: Event) -> Result<Box<dyn Meter>, Refusal> {
        let config = self.encode(event).unwrap().1;
        let slots = &mut self.0.borrow_mut().slots;
        let index = (slots.iter().position(|slot| slot.event.is_none())).ok_or(Refusal::Busy)?;
        slots[index].event = Some((config, event.rings));
        Ok(Box::new(SlotMeter(self.clone(), index)))
    }

    fn encode(&self, event: Event) -> Option<(u32, u64)> {
        let hash = |hash: u64, byte| hash.wrapping_mul(31).wrapping_add(u64::from(byte));
        Some((0, event.kind.to_string().bytes().fold(0, hash)))
    }

    fn run_time(&mut self) -> Duration {
        unreachable!("there is a slot for each counter")
    }
}

struct SlotMeter(Host, usize);

impl Meter for SlotMeter {
    fn read(&mut self) -> Reading {
        Reading {
            count: self.0.0.borrow().slots[self.1].count,
            health: Health::Counting,
        }
    }

    fn set_alarm(&mut self, events: u64) {
        let slot = &mut self.0.0.borrow_mut().slots[self.1];
        slot.alarm = (events < NO_ALARM).then_some(slot.count + events);
    }

    fn slot(&self) -> Option<u8> {
        Some(self.1 as u8)
    }
}

impl Drop for SlotMeter {
    fn drop(&mut self) {
        self.0.0.borrow_mut().slots[self.1] = Slot::default();
    }
}

impl GuestRam for Host {
    fn read(&self, address: u64, into: &mut [u8]) -> Result<(), Fault> {
        (self.with_page(address, into.len(), |page| into.copy_from_slice(page))).ok_or(Fault)
    }

    fn write(&self, address: u64, bytes: &[u8]) -> Result<(), Fault> {
        (self.with_page(address, bytes.len(), |page| page.copy_from_slice(bytes))).ok_or(Fault)
    }

    fn host_address(&self, address: u64) -> Option<usize> {
        (address == 0).then_some(PAGE_ADDRESS as usize)
    }
}

/// It starts as a `struct vp_run`.
#[repr(C)]
pub(super) struct Module {
    pub(super) plan: Box<Plan>,
    pub(super) now: u64,
    earliest_pmi: u64,
    host: Host,
}

#[allow(improper_ctypes)]
unsafe extern "C" {
    pub(super) safe fn vp_access(run: &mut Module, key: u64, value: &mut u64, rings: u32) -> u32;
    pub(super) safe fn vp_poll(run: &mut Module) -> u32;
}

impl Module {
    pub(super) fn new(host: Host) -> Self {
        Self {
            plan: Box::default(),
            now: 0,
            earliest_pmi: 0,
            host,
        }
    }

    fn with_slot(&self, index: u32, access: impl FnOnce(&mut Slot)) -> bool {
        assert!(index < 16);
        let slots = &mut self.host.0.borrow_mut().slots;
        slots.get_mut(index as usize).map(access).is_some()
    }

    fn with_page(&self, address: u64, size: u32, access: impl FnOnce(&mut [u8])) -> bool {
        let (at, is_awkward) = (
            address.wrapping_sub(PAGE_ADDRESS),
            self.host.0.borrow().is_awkward,
        );
        !is_awkward && self.host.with_page(at, size as usize, access).is_some()
    }
}

#[unsafe(no_mangle)]
extern "C" fn vp_host_read(run: &Module, slot: u32, count: *mut u64) -> bool {
    // SAFETY: plan.c passes a place for one count.
    run.with_slot(slot, |slot| unsafe { count.write(slot.count) })
}

#[unsafe(no_mangle)]
extern "C" fn vp_host_set_alarm(run: &Module, slot: u32, count: u64) {
    run.with_slot(slot, |slot| slot.alarm = Some(count));
}

#[unsafe(no_mangle)]
extern "C" fn vp_host_retarget(run: &Module, slot: u32, _: u32, rings: u16, config: u64) -> bool {
    let event = Some((config, Rings::from_bits_truncate(rings as u8)));
    run.host.0.borrow_mut().retargets += 1;
    let is_awkward = run.host.0.borrow().is_awkward;
    !is_awkward
        && run.with_slot(slot, |slot| {
            *slot = Slot {
                event,
                ..Slot::default()
            }
        })
}

#[unsafe(no_mangle)]
extern "C" fn vp_host_copy_in(run: &Module, to: *mut u8, from: u64, size: u32) -> bool {
    // SAFETY: plan.c passes a place of that size, or the stack protector says that it has not.
    run.with_page(from, size, |page| unsafe {
        to.copy_from(page.as_ptr(), page.len())
    })
}

#[unsafe(no_mangle)]
extern "C" fn vp_host_copy_out(run: &Module, to: u64, from: *const u8, size: u32) -> bool {
    // SAFETY: plan.c passes that many bytes.
    run.with_page(to, size, |page| unsafe {
        from.copy_to(page.as_mut_ptr(), page.len())
    })
}

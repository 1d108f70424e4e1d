//! Once its events are open, the way to a register and back allocates nothing.

#![allow(unsafe_code)]

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;

use crate::rig::{INSTRUCTIONS, INTERRUPT, RANGE, Rig, VENDORS};

thread_local! {
    static ALLOCATIONS: Cell<usize> = const { Cell::new(0) };
}

struct Counting;

#[global_allocator]
static ALLOCATOR: Counting = Counting;

// SAFETY: the system's allocator does all of the work.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        ALLOCATIONS.set(ALLOCATIONS.get() + 1);
        // SAFETY: the caller's promises are the same.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        // SAFETY: as above.
        unsafe { System.dealloc(pointer, layout) }
    }
}

#[test]
fn switching_and_sampling_allocate_nothing() {
    for vendor in VENDORS {
        let mut rig = Rig::new(vendor, 6);
        rig.select(0, INSTRUCTIONS | INTERRUPT);
        let before = ALLOCATIONS.get();
        for _ in 0..100 {
            rig.enable(0);
            let overflowed = rig.status();
            rig.acknowledge(overflowed);
            rig.preset(0, RANGE - 100_000);
            rig.enable(1);
            rig.run(200);
        }
        assert_eq!((ALLOCATIONS.get(), rig.apic.interrupts), (before, 100));
    }
}

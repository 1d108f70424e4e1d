//! The device's calls and mapping, as `host-kmod/include/uapi/linux/vpmu_host.h` has them.

#![allow(unsafe_code)]

use std::fs::File;
use std::io;
use std::num::NonZeroUsize;
use std::ptr::NonNull;
use std::sync::atomic::AtomicU64;

use nix::errno::Errno;
use nix::sys::mman::{MapFlags, ProtFlags, mmap, munmap};
use vpmu_ioctl::{Argument, arguments};
use zerocopy::{FromBytes, IntoBytes};

pub(super) const MAX_COUNTERS: usize = 16;
pub(super) const GUEST: usize = 0;
pub(super) const HYPERVISOR: usize = 1;
pub(super) const ARRIVES: u16 = 1;
pub(super) const DEPARTS: u16 = 2;
pub(super) const ENTRY: u16 = 3;
pub(super) const EXIT: u16 = 4;
pub(super) const PLAN_OFFSET: i64 = 0x1000_0000;
const RING_OFFSET: usize = 4096;

arguments! {
    Attach = 0xbd40 { records: u32, map_size: u32 }
    Reserve = 0xbd41 { wanted: u32, counters: u32 }
    Probe = 0xbd42 { event: Event }
    Program = 0xbd43 { counter: u32, reserved: u32, event: Event }
    ExitName = 0xbd44 { reason: u32, name: [u8; 36] }
    Serve = 0xbd45 { version: u32, map_size: u32, now_ns: u64 }
}

#[derive(Clone, Copy, Default, FromBytes, IntoBytes)]
#[repr(C)]
pub(crate) struct Event {
    pub(super) kind: u32,
    pub(super) rings: u16,
    pub(super) state: u16,
    pub(super) config: u64,
}

#[repr(C)]
pub(super) struct Counter {
    pub(super) count: AtomicU64,
    pub(super) alarm: AtomicU64,
    pub(super) missed: AtomicU64,
    overflow_ns: AtomicU64,
    overflow_state: AtomicU64,
}

#[repr(C)]
pub(super) struct Page {
    pub(super) state_ns: [AtomicU64; 2],
    pub(super) exits: AtomicU64,
    arrivals: AtomicU64,
    pub(super) overflows: AtomicU64,
    pub(super) rearm: AtomicU64,
    pub(super) head: AtomicU64,
    pub(super) tail: AtomicU64,
    pub(super) lost: AtomicU64,
    pub(super) counters: [Counter; MAX_COUNTERS],
}

#[derive(Clone, Copy)]
#[repr(C)]
pub(super) struct Record {
    pub(super) time_ns: u64,
    pub(super) value: u64,
    pub(super) kind: u16,
    pub(super) after_loss: u16,
    pub(super) cpu: u32,
}

/// As [`vpmu_ioctl::call`], with errors that can be matched.
pub(super) fn call<A: Argument>(device: &File, fill: impl FnOnce(&mut A)) -> Result<A, Errno> {
    vpmu_ioctl::call(device, fill)
        .map_err(|error| Errno::from_raw(error.raw_os_error().unwrap_or(0)))
}

/// A session's page and ring.
pub(super) struct Mapping {
    page: NonNull<Page>,
    size: usize,
    records: u32,
}

// SAFETY: it is plain shared memory, which any thread of the process may use.
unsafe impl Send for Mapping {}

impl Mapping {
    /// Attaches the calling thread, with a ring of so many records.
    pub(super) fn attach(device: &File, records: u32) -> io::Result<Self> {
        let size = call(device, |attach: &mut Attach| attach.records = records)?.map_size as usize;
        let needed = RING_OFFSET + records as usize * size_of::<Record>();
        let length = NonZeroUsize::new(size).filter(|_| size >= needed);
        let length = length.ok_or(io::ErrorKind::InvalidData)?;
        let access = ProtFlags::PROT_READ | ProtFlags::PROT_WRITE;
        // SAFETY: a new mapping at an address of the kernel's choosing aliases nothing.
        let page = unsafe { mmap(None, length, access, MapFlags::MAP_SHARED, device, 0) }?.cast();
        Ok(Self {
            page,
            size,
            records,
        })
    }

    pub(super) fn page(&self) -> &Page {
        // SAFETY: the page is mapped for as long as we live, and holds only atomics.
        unsafe { self.page.as_ref() }
    }

    /// The record of this number, which must lie from the tail up to the head to make sense.
    pub(super) fn record(&self, number: u64) -> Record {
        let index = (number % u64::from(self.records)) as usize;
        // SAFETY: the mapping has room for all the ring's records, and any bytes make one.
        unsafe {
            let ring = self.page.byte_add(RING_OFFSET).cast::<Record>();
            ring.add(index).read_volatile()
        }
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        // SAFETY: we mapped it with this size, and no reference into it outlives us.
        let _ = unsafe { munmap(self.page.cast(), self.size) };
    }
}

#[cfg(test)]
mod tests {
    use vpmu_core::Rings;
    use vpmu_headers::{Header, layout};

    use vpmu_ioctl::Head;

    use super::*;

    #[test]
    fn the_modules_header_agrees() {
        let mut header = Header::new("host-kmod/include/uapi/linux/vpmu_host.h");
        layout!(header, Attach = "vpmu_host_attach" after Head: records, map_size);
        layout!(header, Reserve = "vpmu_host_reserve" after Head: wanted, counters);
        layout!(header, Probe = "vpmu_host_probe" after Head: event);
        layout!(header, Program = "vpmu_host_program" after Head: counter, event);
        layout!(header, ExitName = "vpmu_host_exit_name" after Head: reason, name);
        layout!(header, Serve = "vpmu_host_serve" after Head: version, map_size, now_ns);
        layout!(header, Event = "vpmu_host_event": rings, state, config);
        layout!(header, Counter = "vpmu_host_counter":
            count, alarm, missed, overflow_ns, overflow_state);
        layout!(header, Page = "vpmu_host_page":
            state_ns, exits, arrivals, overflows, rearm, head, tail, lost, counters);
        layout!(header, Record = "vpmu_host_record": time_ns, value, kind, after_loss, cpu);
        for (name, value) in [
            ("ATTACH", Attach::CALL),
            ("RESERVE", Reserve::CALL),
            ("PROBE", Probe::CALL),
            ("PROGRAM", Program::CALL),
            ("EXIT_NAME", ExitName::CALL),
            ("SERVE", Serve::CALL),
            ("PLAN_OFFSET", PLAN_OFFSET as u32),
            ("GUEST", GUEST as u32),
            ("HYPERVISOR", HYPERVISOR as u32),
            ("KERNEL", Rings::KERNEL.bits().into()),
            ("USER", Rings::USER.bits().into()),
            ("RING_OFFSET", RING_OFFSET as u32),
            ("ARRIVES", ARRIVES.into()),
            ("DEPARTS", DEPARTS.into()),
            ("ENTRY", ENTRY.into()),
            ("EXIT", EXIT.into()),
        ] {
            header.expect(&format!("VPMU_HOST_{name}"), value.into());
        }
        header.check();
    }
}

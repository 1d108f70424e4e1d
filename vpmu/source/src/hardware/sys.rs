//! A pinned, guest-only perf event on the calling thread, with its mapped page and ring.

#![allow(unsafe_code)]

use std::fs::File;
use std::io::{self, Read};
use std::num::NonZeroUsize;
use std::os::fd::{AsRawFd, FromRawFd};
use std::ptr::NonNull;
use std::sync::atomic::{Ordering, compiler_fence, fence};

use nix::sys::mman::{MapFlags, ProtFlags, mmap, munmap};
use nix::sys::signal::Signal;
use perf_event_open_sys::bindings as perf;
use vpmu_core::{NO_ALARM, Rings};

const PAGE: usize = 4096;
/// The control page, then a ring of one page.
const MAPPING: NonZeroUsize = NonZeroUsize::new(2 * PAGE).unwrap();
const CAP_USER_RDPMC: u64 = 1 << 2;
/// The width of the narrowest counters. Above the width the page's offset is of no use: the
/// kernel takes it sometimes from a sign-extended counter, and sometimes from a bare one.
pub(super) const TRUE_BITS: u32 = 40;

// From <fcntl.h>; the libc crate lacks them.
const F_SETSIG: libc::c_int = 10;
const F_SETOWN_EX: libc::c_int = 15;
const F_OWNER_TID: libc::c_int = 0;

/// An event as `perf_event_attr` names it.
#[derive(Clone, Copy)]
pub(super) struct Encoding {
    pub(super) kind: u32,
    pub(super) config: u64,
}

/// Not `Send`: RDPMC reads the right counter only on the thread that opened the event.
pub(super) struct PerfEvent {
    file: File,
    mapping: Option<Mapping>,
}

fn check(result: libc::c_int) -> io::Result<libc::c_int> {
    if result < 0 {
        return Err(io::Error::last_os_error());
    }
    Ok(result)
}

impl PerfEvent {
    pub(super) fn open(encoding: Encoding, rings: Rings) -> io::Result<Self> {
        let mut attr = perf::perf_event_attr {
            size: size_of::<perf::perf_event_attr>() as u32,
            type_: encoding.kind,
            config: encoding.config,
            ..Default::default()
        };
        // Only a sampling event can be given a period later.
        attr.__bindgen_anon_1.sample_period = NO_ALARM;
        // Pinned, it either counts all the time or says that it has stopped.
        attr.set_pinned(1);
        attr.set_exclude_host(1);
        attr.set_exclude_user((!rings.contains(Rings::USER)).into());
        attr.set_exclude_kernel((!rings.contains(Rings::KERNEL)).into());

        let flags = perf::PERF_FLAG_FD_CLOEXEC.into();
        // SAFETY: `attr` is whole, and states its own size.
        let fd =
            check(unsafe { perf_event_open_sys::perf_event_open(&mut attr, 0, -1, -1, flags) })?;
        Ok(Self {
            // SAFETY: the descriptor is new, and nothing else owns it.
            file: unsafe { File::from_raw_fd(fd) },
            mapping: None,
        })
    }

    /// Maps the event, and has each overflow send `signal` to the calling thread.
    pub(super) fn watch(&mut self, signal: Signal) -> io::Result<()> {
        self.mapping = Some(Mapping::new(&self.file)?);
        let fd = self.file.as_raw_fd();
        let owner = [F_OWNER_TID, nix::unistd::gettid().as_raw()];
        // SAFETY: the descriptor is open, and `owner` is laid out as struct f_owner_ex.
        unsafe {
            check(libc::fcntl(fd, F_SETOWN_EX, owner.as_ptr()))?;
            check(libc::fcntl(fd, F_SETSIG, signal as libc::c_int))?;
            check(libc::fcntl(fd, libc::F_SETFL, libc::O_ASYNC))?;
        }
        Ok(())
    }

    /// Makes the event overflow `events` from now, and as often from then on.
    pub(super) fn set_period(&self, events: u64) -> io::Result<()> {
        nix::ioctl_write_ptr!(perf_event_ioc_period, b'$', 4, u64);
        // SAFETY: the descriptor is a perf event, and the kernel only reads `events`.
        unsafe { perf_event_ioc_period(self.file.as_raw_fd(), &events) }?;
        Ok(())
    }

    pub(super) fn is_on_a_counter(&self) -> bool {
        self.read().is_some()
    }

    /// `None` once the event has lost its counter: the kernel then reports end of file.
    fn read(&self) -> Option<u64> {
        let mut count = [0; 8];
        (&self.file).read_exact(&mut count).ok()?;
        Some(u64::from_ne_bytes(count))
    }

    /// The count, right in its low [`TRUE_BITS`]; `None` once the event has lost its counter.
    pub(super) fn count(&self) -> Option<u64> {
        let live = self.mapping.as_ref().and_then(Mapping::live_count);
        live.or_else(|| self.read())
    }

    /// The count when the event last left its counter.
    pub(super) fn last_count(&self) -> u64 {
        self.mapping.as_ref().map_or(0, Mapping::offset)
    }

    /// Whether the kernel has throttled the event since the last call.
    pub(super) fn was_throttled(&mut self) -> bool {
        self.mapping.as_mut().is_some_and(Mapping::drain)
    }
}

struct Mapping(NonNull<perf::perf_event_mmap_page>);

/// Reads a field of the control page, which the kernel changes under us.
macro_rules! field {
    ($mapping:expr, $($name:ident).+) => {
        // SAFETY: the page is mapped for as long as the `Mapping` lives, and holds only integers.
        unsafe { (&raw const (*$mapping.0.as_ptr()).$($name).+).read_volatile() }
    };
}

impl Mapping {
    fn new(file: &File) -> io::Result<Self> {
        let access = ProtFlags::PROT_READ | ProtFlags::PROT_WRITE;
        // SAFETY: a new mapping at an address of the kernel's choosing aliases nothing.
        let base = unsafe { mmap(None, MAPPING, access, MapFlags::MAP_SHARED, file, 0) }?;
        Ok(Self(base.cast()))
    }

    fn offset(&self) -> u64 {
        field!(self, offset) as u64
    }

    /// Reads the counter without a system call, if the event is on one and RDPMC is allowed.
    fn live_count(&self) -> Option<u64> {
        loop {
            let sequence = field!(self, lock);
            compiler_fence(Ordering::SeqCst);
            if field!(self, __bindgen_anon_1.capabilities) & CAP_USER_RDPMC == 0 {
                return None;
            }
            let index = field!(self, index).checked_sub(1)?;
            let count = self.offset().wrapping_add(rdpmc(index));
            compiler_fence(Ordering::SeqCst);
            if field!(self, lock) == sequence {
                return Some(count);
            }
        }
    }

    /// Empties the ring, and says whether it told of throttling.
    fn drain(&mut self) -> bool {
        let head = field!(self, data_head);
        let mut tail = field!(self, data_tail);
        fence(Ordering::Acquire);
        let mut throttled = false;
        while tail < head {
            // SAFETY: the ring is the mapping's second page. Records are aligned to the
            // eight bytes of a header, so no header wraps round.
            let header = unsafe {
                let header = self.0.byte_add(PAGE + tail as usize % PAGE);
                header.cast::<perf::perf_event_header>().read_volatile()
            };
            throttled |= header.type_ == perf::PERF_RECORD_THROTTLE;
            tail += u64::from(header.size).max(8);
        }
        fence(Ordering::Release);
        // SAFETY: the page is mapped writable, and this field is ours to write.
        unsafe { (&raw mut (*self.0.as_ptr()).data_tail).write_volatile(head) };
        throttled
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        // SAFETY: we mapped it with this size, and no reference into it outlives us.
        let _ = unsafe { munmap(self.0.cast(), MAPPING.get()) };
    }
}

fn rdpmc(index: u32) -> u64 {
    let (low, high): (u32, u32);
    // SAFETY: RDPMC touches no memory, and the kernel has just offered us this index.
    unsafe {
        std::arch::asm!(
            "rdpmc",
            in("ecx") index, out("eax") low, out("edx") high,
            options(nostack, preserves_flags),
        );
    }
    u64::from(high) << 32 | u64::from(low)
}

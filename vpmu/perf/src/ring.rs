//! An event's mapping: its control page, and the ring of records that follows.

use std::io;
use std::num::NonZeroUsize;
use std::ptr::NonNull;
use std::sync::atomic::{Ordering, compiler_fence, fence};

use nix::sys::mman::{MapFlags, ProtFlags, mmap, munmap};

use crate::{Event, abi};

const PAGE: usize = 4096;
const CAP_USER_RDPMC: u64 = 1 << 2;
const HEADER: usize = size_of::<abi::perf_event_header>();

/// An event's mapping. Not `Send`: RDPMC reads the right counter only on the event's own thread.
pub struct Ring {
    control: NonNull<abi::perf_event_mmap_page>,
    size: usize,
}

/// Reads a field of the control page, which the kernel changes under us.
macro_rules! field {
    ($ring:expr, $($name:ident).+) => {
        // SAFETY: the page is mapped for as long as the `Ring` lives, and holds only integers.
        unsafe { (&raw const (*$ring.control.as_ptr()).$($name).+).read_volatile() }
    };
}

impl Ring {
    /// Maps a ring of `pages`, which must be a power of two.
    pub fn new(event: &Event, pages: usize) -> io::Result<Self> {
        let size = pages * PAGE;
        let length = NonZeroUsize::MIN.saturating_add(PAGE + size - 1);
        let access = ProtFlags::PROT_READ | ProtFlags::PROT_WRITE;
        // SAFETY: a new mapping at an address of the kernel's choosing aliases nothing.
        let base = unsafe { mmap(None, length, access, MapFlags::MAP_SHARED, &event.0, 0) }?;
        Ok(Self {
            control: base.cast(),
            size,
        })
    }

    /// The count when the event last left its counter.
    #[inline]
    pub fn last_count(&self) -> u64 {
        field!(self, offset) as u64
    }

    /// Reads the counter without a system call, if the event is on one and RDPMC is allowed.
    /// The event must be the calling thread's own.
    #[inline]
    pub fn live_count(&self) -> Option<u64> {
        loop {
            let sequence = field!(self, lock);
            compiler_fence(Ordering::SeqCst);
            if field!(self, __bindgen_anon_1.capabilities) & CAP_USER_RDPMC == 0 {
                return None;
            }
            let index = field!(self, index).checked_sub(1)?;
            let count = self.last_count().wrapping_add(rdpmc(index));
            compiler_fence(Ordering::SeqCst);
            if field!(self, lock) == sequence {
                return Some(count);
            }
        }
    }

    /// Whether it has no record.
    #[inline]
    pub fn is_empty(&self) -> bool {
        field!(self, data_head) == field!(self, data_tail)
    }

    /// Empties the ring, calling `visit` with each record's header and body.
    pub fn drain(&mut self, mut visit: impl FnMut(abi::perf_event_header, &[u8])) {
        let head = field!(self, data_head);
        let mut tail = field!(self, data_tail);
        fence(Ordering::Acquire);
        while tail < head {
            let at = tail as usize % self.size;
            // SAFETY: the ring follows the control page. Records are aligned to the eight bytes
            // of a header, so no header wraps round.
            let header: abi::perf_event_header = unsafe { self.at(at).cast().read_volatile() };
            let size = usize::from(header.size).clamp(HEADER, self.size);
            let before_the_wrap = size.min(self.size - at);
            // SAFETY: both pieces are in the ring, and the kernel leaves them alone until the tail
            // has passed them.
            let [first, rest] = [
                (at + HEADER, before_the_wrap - HEADER),
                (0, size - before_the_wrap),
            ]
            .map(|(at, length)| unsafe {
                NonNull::slice_from_raw_parts(self.at(at), length).as_ref()
            });
            match rest {
                [] => visit(header, first),
                _ => visit(header, &[first, rest].concat()),
            }
            tail += size as u64;
        }
        fence(Ordering::Release);
        // SAFETY: the page is mapped writable, and this field is ours to write.
        unsafe { (&raw mut (*self.control.as_ptr()).data_tail).write_volatile(head) };
    }

    /// # Safety
    ///
    /// `offset` must be at most the ring's size.
    unsafe fn at(&self, offset: usize) -> NonNull<u8> {
        // SAFETY: the result is within the mapping, or just past it.
        unsafe { self.control.byte_add(PAGE + offset).cast() }
    }
}

impl Drop for Ring {
    fn drop(&mut self) {
        // SAFETY: we mapped it with this size, and no reference into it outlives us.
        let _ = unsafe { munmap(self.control.cast(), PAGE + self.size) };
    }
}

#[inline]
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

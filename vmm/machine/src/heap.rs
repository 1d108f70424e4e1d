//! Has glibc give freed memory back.
//!
//! A profiler's request runs on a thread of its own, and reads tens of megabytes of the guest's
//! kernel. Left alone, glibc would keep as much in each arena that has served one.

#![allow(unsafe_code)]

/// Has glibc give each large block of this process a mapping of its own. Without that, a machine
/// that is profiled again and again keeps tens of megabytes.
pub fn map_large_blocks() {
    #[cfg(target_env = "gnu")]
    // SAFETY: the call takes no pointer.
    unsafe {
        libc::mallopt(libc::M_MMAP_THRESHOLD, 256 << 10);
    }
}

pub(crate) fn trim() {
    #[cfg(target_env = "gnu")]
    // SAFETY: the call takes no pointer, and touches only free memory.
    unsafe {
        libc::malloc_trim(0);
    }
}

//! Brings a vCPU out of the guest with a signal.
//!
//! The handler sets `immediate_exit`, so a signal that lands just before `KVM_RUN` is not lost.
//! A profiler's signal also leaves word that it wants a snapshot.

#![allow(unsafe_code)]

use std::cell::Cell;
use std::ops::{Deref, DerefMut};
use std::ptr;
use std::sync::atomic::{AtomicBool, Ordering};

use kvm_ioctls::VcpuFd;
use nix::sys::signal::{SaFlags, SigAction, SigHandler, SigSet, Signal, sigaction};
use nix::unistd::{Pid, getpid};
use vpmu_capture::SNAPSHOT_SIGNAL;

use crate::error::{Context, Result};

/// Not a real-time signal, so that many alarms make one exit and no queue can overflow.
pub(crate) const KICK: Signal = Signal::SIGIO;

thread_local! {
    static IMMEDIATE_EXIT: Cell<*mut u8> = const { Cell::new(ptr::null_mut()) };
    static SNAPSHOT_WANTED: AtomicBool = const { AtomicBool::new(false) };
}

pub(crate) fn is_snapshot_wanted() -> bool {
    SNAPSHOT_WANTED.with(|wanted| wanted.load(Ordering::SeqCst))
}

pub(super) fn forget_snapshot() {
    SNAPSHOT_WANTED.with(|wanted| wanted.store(false, Ordering::SeqCst));
}

/// Kicks a thread of this process. To any but a vCPU's, that does nothing.
pub(super) fn kick(thread: Pid) {
    // SAFETY: the call takes no pointer, and the signal has a handler.
    unsafe { libc::tgkill(getpid().as_raw(), thread.as_raw(), KICK as libc::c_int) };
}

extern "C" fn on_kick(signal: libc::c_int) {
    if signal == SNAPSHOT_SIGNAL as libc::c_int {
        SNAPSHOT_WANTED.with(|wanted| wanted.store(true, Ordering::SeqCst));
    }
    let flag = IMMEDIATE_EXIT.get();
    if !flag.is_null() {
        // SAFETY: the pointer is set only while a `Kickable` keeps `kvm_run` mapped.
        unsafe { flag.write_volatile(1) };
    }
}

/// Must precede the first kick, which would otherwise kill the process.
pub(crate) fn install_handler() -> Result<()> {
    let action = SigAction::new(
        SigHandler::Handler(on_kick),
        SaFlags::SA_RESTART,
        SigSet::empty(),
    );
    for signal in [KICK, SNAPSHOT_SIGNAL] {
        // SAFETY: the handler only touches constant-initialised thread-locals, and stores a byte.
        unsafe { sigaction(signal, &action) }.to("install the vCPU signal handler")?;
    }
    Ok(())
}

/// A vCPU that [`KICK`], sent to this thread, brings out of the guest.
pub(super) struct Kickable {
    fd: VcpuFd,
    /// Keeps the value on its thread.
    _flag: *mut u8,
}

impl Kickable {
    pub(super) fn new(mut fd: VcpuFd) -> Result<Self> {
        (KICK | SNAPSHOT_SIGNAL)
            .thread_unblock()
            .to("unblock the vCPU signal")?;
        let flag = &raw mut fd.get_kvm_run().immediate_exit;
        IMMEDIATE_EXIT.set(flag);
        Ok(Self { fd, _flag: flag })
    }
}

impl Drop for Kickable {
    fn drop(&mut self) {
        IMMEDIATE_EXIT.set(ptr::null_mut());
    }
}

impl Deref for Kickable {
    type Target = VcpuFd;

    fn deref(&self) -> &VcpuFd {
        &self.fd
    }
}

impl DerefMut for Kickable {
    fn deref_mut(&mut self) -> &mut VcpuFd {
        &mut self.fd
    }
}

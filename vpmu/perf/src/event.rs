//! A perf event's descriptor.

use std::fs::{self, File};
use std::io::{self, Read};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, FromRawFd, OwnedFd};

use nix::errno::Errno;
use nix::sys::signal::Signal;
use nix::unistd::Pid;

use crate::abi;

// From <fcntl.h>; the libc crate lacks them.
const F_SETSIG: libc::c_int = 10;
const F_SETOWN_EX: libc::c_int = 15;
const F_OWNER_TID: libc::c_int = 0;

/// Where an event counts.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Scope {
    /// In the calling thread.
    Caller,
    /// In this thread, on any CPU.
    Thread(Pid),
    /// On this CPU, in any thread.
    Cpu(usize),
}

/// The attributes of an event that only counts.
pub fn attributes(kind: u32, config: u64) -> abi::perf_event_attr {
    abi::perf_event_attr {
        type_: kind,
        config,
        ..Default::default()
    }
}

/// `kernel.perf_event_paranoid`.
pub fn paranoia() -> Option<i32> {
    let level = fs::read_to_string("/proc/sys/kernel/perf_event_paranoid").ok()?;
    level.trim().parse().ok()
}

/// An open perf event.
pub struct Event(pub(crate) File);

impl From<OwnedFd> for Event {
    fn from(fd: OwnedFd) -> Self {
        Self(fd.into())
    }
}

/// It is readable when its ring is half full.
impl AsFd for Event {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

impl From<Event> for OwnedFd {
    fn from(event: Event) -> Self {
        event.0.into()
    }
}

impl Event {
    /// Opens one, to be closed on exec.
    pub fn open(mut attributes: abi::perf_event_attr, scope: Scope) -> io::Result<Self> {
        let (thread, cpu) = match scope {
            Scope::Caller => (0, -1),
            Scope::Thread(thread) => (thread.as_raw(), -1),
            Scope::Cpu(cpu) => (-1, cpu as libc::c_int),
        };
        attributes.size = size_of_val(&attributes) as u32;
        let flags = abi::PERF_FLAG_FD_CLOEXEC.into();
        // SAFETY: the attributes are whole, and state their own size.
        let fd = unsafe {
            perf_event_open_sys::perf_event_open(&mut attributes, thread, cpu, -1, flags)
        };
        // SAFETY: the descriptor is new, and nothing else owns it.
        Ok(Self(unsafe { File::from_raw_fd(Errno::result(fd)?) }))
    }

    /// Has each overflow send `signal` to `thread`.
    pub fn signal(&self, thread: Pid, signal: Signal) -> io::Result<()> {
        let fd = self.0.as_raw_fd();
        let owner = [F_OWNER_TID, thread.as_raw()];
        // SAFETY: the descriptor is open, and `owner` is laid out as struct f_owner_ex.
        unsafe {
            Errno::result(libc::fcntl(fd, F_SETOWN_EX, owner.as_ptr()))?;
            Errno::result(libc::fcntl(fd, F_SETSIG, signal as libc::c_int))?;
            Errno::result(libc::fcntl(fd, libc::F_SETFL, libc::O_ASYNC))?;
        }
        Ok(())
    }

    /// Makes the event overflow `events` from now, and as often from then on.
    pub fn set_period(&self, events: u64) -> io::Result<()> {
        nix::ioctl_write_ptr!(perf_event_ioc_period, b'$', 4, u64);
        // SAFETY: the descriptor is a perf event, and the kernel only reads `events`.
        unsafe { perf_event_ioc_period(self.0.as_raw_fd(), &events) }?;
        Ok(())
    }

    /// Starts or stops it.
    pub fn set_enabled(&self, enabled: bool) -> io::Result<()> {
        use perf_event_open_sys::ioctls::{DISABLE, ENABLE};
        let request = if enabled { ENABLE } else { DISABLE };
        // SAFETY: the descriptor is a perf event, and neither request takes a pointer.
        Errno::result(unsafe { request(self.0.as_raw_fd(), 0) })?;
        Ok(())
    }

    /// Starts it, and lets it overflow this many more times before it stops by itself.
    pub fn enable_for(&self, overflows: u32) -> io::Result<()> {
        use perf_event_open_sys::ioctls::REFRESH;
        // SAFETY: the descriptor is a perf event, and the request takes no pointer.
        Errno::result(unsafe { REFRESH(self.0.as_raw_fd(), overflows as libc::c_int) })?;
        Ok(())
    }

    /// The count and whatever `read_format` adds, padded with zeros. `None` once a pinned event
    /// has lost its counter.
    pub fn read<const N: usize>(&self) -> Option<[u64; N]> {
        let mut words = [[0; 8]; N];
        let length = (&self.0).read(words.as_flattened_mut()).ok()?;
        (length > 0).then(|| words.map(u64::from_ne_bytes))
    }
}

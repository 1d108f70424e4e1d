//! The calls that have no safe wrapper elsewhere.

#![allow(unsafe_code)]

use std::ffi::{CStr, OsStr, c_int, c_void};
use std::fs::File;
use std::os::fd::{AsRawFd, BorrowedFd, FromRawFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::net::UnixDatagram;
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::path::PathBuf;
use std::process::{Command, ExitStatus};
use std::{io, mem, ptr};

use nix::errno::Errno;
use nix::fcntl::{FcntlArg, FdFlag, fcntl};
use nix::sys::prctl;
use nix::sys::signal::Signal;
use nix::unistd::{self, Gid, Pid, Uid};
use vmm_sys_util::eventfd::EventFd;

use crate::session::User;
use crate::session::terminal::WindowSize;

/// Has `signal` sent to the child when the thread that spawns it ends, however that comes about.
pub(crate) fn die_with_thread(command: &mut Command, signal: Signal) {
    let parent = unistd::getpid();
    let arm = move || {
        prctl::set_pdeathsig(signal)?;
        // The parent may have died before that took effect.
        match unistd::getppid() == parent {
            true => Ok(()),
            false => Err(Errno::ESRCH.into()),
        }
    };
    // SAFETY: `arm` only makes system calls; it neither allocates nor locks.
    unsafe { command.pre_exec(arm) };
}

/// Lets the child inherit `fd`, and returns its number there. Ours closes with `command`.
pub(crate) fn pass_fd(command: &mut Command, fd: OwnedFd) -> c_int {
    let number = fd.as_raw_fd();
    let inherit = move || Ok(fcntl(&fd, FcntlArg::F_SETFD(FdFlag::empty())).map(drop)?);
    // SAFETY: `inherit` only makes a system call.
    unsafe { command.pre_exec(inherit) };
    number
}

pub(crate) fn duplicate(event: &EventFd) -> io::Result<OwnedFd> {
    // SAFETY: `event` keeps the descriptor open for as long as it is borrowed.
    unsafe { BorrowedFd::borrow_raw(event.as_raw_fd()) }.try_clone_to_owned()
}

/// Runs the child as `user` in a new session, which `terminal` controls.
pub(crate) fn log_in(command: &mut Command, user: &User, terminal: Option<File>) {
    let (uid, gid) = (Uid::from_raw(user.uid), Gid::from_raw(user.gid));
    let groups: Vec<_> = user.groups.iter().copied().map(Gid::from_raw).collect();
    let enter = move || {
        unistd::setsid()?;
        if let Some(terminal) = &terminal {
            // SAFETY: TIOCSCTTY takes an integer.
            Errno::result(unsafe { libc::ioctl(terminal.as_raw_fd(), libc::TIOCSCTTY, 0) })?;
        }
        unistd::setgroups(&groups)?;
        unistd::setgid(gid)?;
        Ok(unistd::setuid(uid)?)
    };
    // SAFETY: `enter` only makes system calls; `groups` was allocated before the fork.
    unsafe { command.pre_exec(enter) };
}

/// Reaps any child. Unlike nix's `wait`, this copes with death by a real-time signal.
pub(crate) fn wait_any() -> io::Result<(Pid, ExitStatus)> {
    let mut status = 0;
    // SAFETY: `status` is a valid place for the result.
    let pid = Errno::result(unsafe { libc::wait(&mut status) })?;
    Ok((Pid::from_raw(pid), ExitStatus::from_raw(status)))
}

pub(crate) fn is_ignored(signal: c_int) -> bool {
    // SAFETY: all zeroes is a valid `sigaction`, and without a new action the call only reads.
    unsafe {
        let mut action: libc::sigaction = mem::zeroed();
        libc::sigaction(signal, ptr::null(), &mut action);
        action.sa_sigaction == libc::SIG_IGN
    }
}

pub(crate) fn window_size(terminal: &File) -> io::Result<WindowSize> {
    let mut size = winsize(0, 0);
    // SAFETY: TIOCGWINSZ writes one `winsize`.
    Errno::result(unsafe { libc::ioctl(terminal.as_raw_fd(), libc::TIOCGWINSZ, &mut size) })?;
    Ok(WindowSize {
        rows: size.ws_row,
        columns: size.ws_col,
    })
}

pub(crate) fn set_window_size(terminal: &File, size: WindowSize) -> io::Result<()> {
    let size = winsize(size.rows, size.columns);
    // SAFETY: TIOCSWINSZ reads one `winsize`.
    Errno::result(unsafe { libc::ioctl(terminal.as_raw_fd(), libc::TIOCSWINSZ, &size) })?;
    Ok(())
}

fn winsize(ws_row: u16, ws_col: u16) -> libc::winsize {
    libc::winsize {
        ws_row,
        ws_col,
        ws_xpixel: 0,
        ws_ypixel: 0,
    }
}

/// Unlike `openpty`, this leaves no descriptor for a child to inherit.
pub(crate) fn open_pty_slave(master: &File) -> io::Result<File> {
    let flags = libc::O_RDWR | libc::O_NOCTTY | libc::O_CLOEXEC;
    // SAFETY: TIOCGPTPEER takes an integer, and returns a descriptor that nothing else owns.
    unsafe {
        Errno::result(libc::unlockpt(master.as_raw_fd()))?;
        let fd = Errno::result(libc::ioctl(master.as_raw_fd(), libc::TIOCGPTPEER, flags))?;
        Ok(File::from_raw_fd(fd))
    }
}

pub(crate) fn raise_loopback() -> io::Result<()> {
    // Any socket will do for an interface's ioctls.
    let socket = UnixDatagram::unbound()?;
    // SAFETY: all zeroes is a valid `ifreq`.
    let mut request: libc::ifreq = unsafe { mem::zeroed() };
    request.ifr_name[..2].copy_from_slice(&b"lo".map(u8::cast_signed));
    request.ifr_ifru.ifru_flags = libc::IFF_UP as i16;
    // SAFETY: SIOCSIFFLAGS reads one `ifreq`.
    Errno::result(unsafe { libc::ioctl(socket.as_raw_fd(), libc::SIOCSIFFLAGS as _, &request) })?;
    Ok(())
}

/// The shared objects in this process, the loader among them, by the paths that opened them.
pub(crate) fn loaded_libraries() -> Vec<PathBuf> {
    unsafe extern "C" fn note(info: *mut libc::dl_phdr_info, _: usize, all: *mut c_void) -> c_int {
        // SAFETY: the loader passes a valid record with a C string, and `all` is the vector below.
        let (name, all) = unsafe {
            let name = CStr::from_ptr((*info).dlpi_name);
            (name.to_bytes(), &mut *all.cast::<Vec<PathBuf>>())
        };
        // The program itself and the vDSO have no path.
        if name.contains(&b'/') {
            all.push(OsStr::from_bytes(name).into());
        }
        0
    }
    let mut all = Vec::<PathBuf>::new();
    // SAFETY: `note` is called only before this returns, while `all` is otherwise untouched.
    unsafe { libc::dl_iterate_phdr(Some(note), (&raw mut all).cast()) };
    all
}

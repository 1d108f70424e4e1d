//! The calls that have no safe wrapper elsewhere.

#![allow(unsafe_code)]

use std::ffi::{CStr, OsStr, c_int, c_void};
use std::fs::File;
use std::net::Ipv4Addr;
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
use nix::sys::stat::{Mode, umask};
use nix::unistd::{self, Gid, Pid, Uid};
use vmm_sys_util::eventfd::EventFd;

use crate::session::frame::Launch;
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

/// The soft and the hard limit on each resource that the kernel has, by its number.
pub(crate) fn resource_limits() -> Vec<[u64; 2]> {
    let limit = |resource| {
        let mut limit = libc::rlimit {
            rlim_cur: 0,
            rlim_max: 0,
        };
        // SAFETY: the call writes one `rlimit`.
        let is_known = unsafe { libc::getrlimit(resource, &mut limit) } == 0;
        is_known.then_some([limit.rlim_cur, limit.rlim_max])
    };
    (0..).map_while(limit).collect()
}

/// Runs the child as `launch` says, in a new session which `terminal` controls.
pub(crate) fn log_in(command: &mut Command, launch: &Launch, terminal: Option<File>) {
    let (user, limits) = (&launch.plan.user, launch.setup.limits.clone());
    let mask = Mode::from_bits_truncate(launch.plan.umask);
    let (uid, gid) = (Uid::from_raw(user.uid), Gid::from_raw(user.gid));
    let groups: Vec<_> = user.groups.iter().copied().map(Gid::from_raw).collect();
    let enter = move || {
        unistd::setsid()?;
        if let Some(terminal) = &terminal {
            // SAFETY: TIOCSCTTY takes an integer.
            Errno::result(unsafe { libc::ioctl(terminal.as_raw_fd(), libc::TIOCSCTTY, 0) })?;
        }
        for (resource, &[rlim_cur, rlim_max]) in (0..).zip(&limits) {
            // SAFETY: the call reads one `rlimit`. An older kernel may not know the resource.
            unsafe { libc::setrlimit(resource, &libc::rlimit { rlim_cur, rlim_max }) };
        }
        umask(mask);
        unistd::setgroups(&groups)?;
        unistd::setgid(gid)?;
        Ok(unistd::setuid(uid)?)
    };
    // SAFETY: `enter` only makes system calls; `groups` and `limits` were allocated before the fork.
    unsafe { command.pre_exec(enter) };
}

/// Waits until any child has ended, and leaves it to be reaped.
pub(crate) fn await_child() -> io::Result<()> {
    // SAFETY: all zeroes is a valid `siginfo_t`, and a valid place for the result.
    Errno::result(unsafe {
        libc::waitid(
            libc::P_ALL,
            0,
            &mut mem::zeroed(),
            libc::WEXITED | libc::WNOWAIT,
        )
    })?;
    Ok(())
}

/// Reaps a child that has ended. Unlike nix's `wait`, this copes with death by a real-time signal.
pub(crate) fn reap() -> Option<(Pid, ExitStatus)> {
    let mut status = 0;
    // SAFETY: `status` is a valid place for the result.
    let pid = unsafe { libc::waitpid(-1, &mut status, libc::WNOHANG) };
    (pid > 0).then(|| (Pid::from_raw(pid), ExitStatus::from_raw(status)))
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

fn interface_request(name: &str) -> libc::ifreq {
    // SAFETY: all zeroes is a valid `ifreq`.
    let mut request: libc::ifreq = unsafe { mem::zeroed() };
    let places = request.ifr_name[..libc::IFNAMSIZ - 1].iter_mut();
    places
        .zip(name.bytes())
        .for_each(|(place, byte)| *place = byte.cast_signed());
    request
}

pub(crate) fn raise_interface(name: &str) -> io::Result<()> {
    // Any socket will do for these ioctls.
    let socket = UnixDatagram::unbound()?;
    let mut request = interface_request(name);
    let fd = socket.as_raw_fd();
    // SAFETY: both calls take one `ifreq`, whose flags the first fills in.
    unsafe {
        Errno::result(libc::ioctl(fd, libc::SIOCGIFFLAGS as _, &mut request))?;
        request.ifr_ifru.ifru_flags |= libc::IFF_UP as i16;
        Errno::result(libc::ioctl(fd, libc::SIOCSIFFLAGS as _, &request))?;
    }
    Ok(())
}

/// Gives an interface that is up an address in a /24, and the default route.
pub(crate) fn set_addresses(name: &str, own: Ipv4Addr, gateway: Ipv4Addr) -> io::Result<()> {
    let socket = std::net::UdpSocket::bind((Ipv4Addr::UNSPECIFIED, 0))?;
    let address = |address: Ipv4Addr| {
        let mut sa_data = [0; 14];
        // After the port.
        sa_data[2..6].copy_from_slice(&address.octets().map(u8::cast_signed));
        let sa_family = libc::AF_INET as _;
        libc::sockaddr { sa_family, sa_data }
    };
    let mask = Ipv4Addr::new(255, 255, 255, 0);
    for (call, value) in [(libc::SIOCSIFADDR, own), (libc::SIOCSIFNETMASK, mask)] {
        let mut request = interface_request(name);
        request.ifr_ifru.ifru_addr = address(value);
        // SAFETY: both calls read one `ifreq`.
        Errno::result(unsafe { libc::ioctl(socket.as_raw_fd(), call as _, &request) })?;
    }
    let any = address(Ipv4Addr::UNSPECIFIED);
    // SAFETY: all zeroes is a valid `rtentry`, and SIOCADDRT reads one.
    Errno::result(unsafe {
        let mut route: libc::rtentry = mem::zeroed();
        (route.rt_dst, route.rt_genmask, route.rt_gateway) = (any, any, address(gateway));
        route.rt_flags = libc::RTF_UP | libc::RTF_GATEWAY;
        libc::ioctl(socket.as_raw_fd(), libc::SIOCADDRT as _, &route)
    })?;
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

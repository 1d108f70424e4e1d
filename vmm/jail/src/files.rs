//! Confines a running process's file accesses with Landlock.
//!
//! Landlock applies only to the thread that asks for it. So each thread is sent a signal, whose
//! handler asks.

#![allow(unsafe_code)]

use std::collections::HashSet;
use std::os::fd::{AsRawFd, OwnedFd};
use std::path::PathBuf;
use std::sync::atomic::{AtomicI32, Ordering::SeqCst};
use std::time::{Duration, Instant};
use std::{fs, io, thread};

use landlock::{
    ABI, Access as _, AccessFs, BitFlags, PathBeneath, PathFd, Ruleset, RulesetAttr,
    RulesetCreatedAttr, RulesetError, make_bitflags,
};

const TIMEOUT: Duration = Duration::from_secs(20);

static RULESET: AtomicI32 = AtomicI32::new(-1);
/// The last thread to have run the handler, negated if it failed.
static ANSWER: AtomicI32 = AtomicI32::new(0);

/// The kernel has Landlock, and would not apply it.
#[derive(Debug, thiserror::Error)]
#[error("cannot confine the process's files with Landlock ({0})")]
pub struct ConfineError(io::Error);

/// What stays allowed at a path, and beneath it.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub enum Access {
    /// To read files and list folders.
    Read,
    /// To read and write one device.
    Device,
    /// To list, remove and rename files, and to bind sockets; but to open no file.
    Names,
}

impl Access {
    fn rights(self) -> BitFlags<AccessFs> {
        match self {
            Self::Read => make_bitflags!(AccessFs::{ReadFile | ReadDir}),
            Self::Device => make_bitflags!(AccessFs::{ReadFile | WriteFile}),
            Self::Names => {
                make_bitflags!(AccessFs::{ReadDir | RemoveFile | RemoveDir | MakeReg | MakeSock})
            }
        }
    }
}

/// `None` on a kernel without Landlock.
fn ruleset(allowed: &[(PathBuf, Access)]) -> Result<Option<OwnedFd>, RulesetError> {
    let mut ruleset = Ruleset::default()
        .handle_access(AccessFs::from_all(ABI::V3))?
        .create()?;
    for (path, access) in allowed {
        if let Ok(path) = PathFd::new(path) {
            ruleset = ruleset.add_rule(PathBeneath::new(path, access.rights()))?;
        }
    }
    Ok(ruleset.into())
}

extern "C" fn confine_this_thread(_: libc::c_int) {
    // SAFETY: these system calls take no pointer, and errno is this thread's own.
    unsafe {
        let errno = *libc::__errno_location();
        let is_done = libc::prctl(libc::PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) == 0
            && libc::syscall(libc::SYS_landlock_restrict_self, RULESET.load(SeqCst), 0) == 0;
        ANSWER.store(libc::gettid() * if is_done { 1 } else { -1 }, SeqCst);
        *libc::__errno_location() = errno;
    }
}

/// Gives up, for good and in every thread, all paths but the `allowed` ones that exist. Open files
/// are not affected. It does nothing on a kernel without Landlock.
///
/// It takes the last real-time signal, which may interrupt another thread's system call.
pub fn confine_files(allowed: &[(PathBuf, Access)]) -> Result<(), ConfineError> {
    let confine = || match ruleset(allowed).map_err(io::Error::other)? {
        Some(ruleset) => confine_all_threads(&ruleset),
        None => Ok(()),
    };
    confine().map_err(ConfineError)
}

fn confine_all_threads(ruleset: &OwnedFd) -> io::Result<()> {
    RULESET.store(ruleset.as_raw_fd(), SeqCst);
    // SAFETY: the handler makes only system calls and atomic accesses. glibc adds SA_RESTART.
    unsafe {
        libc::signal(
            libc::SIGRTMAX(),
            confine_this_thread as *const () as libc::sighandler_t,
        )
    };
    let mut confined = HashSet::new();
    // A thread that is not confined yet may start another.
    while let Some(thread) = own_threads()?.find(|thread| !confined.contains(thread)) {
        confine_thread(thread)?;
        confined.insert(thread);
    }
    Ok(())
}

/// Those that KVM adds run no code of ours, and take no signal.
fn own_threads() -> io::Result<impl Iterator<Item = i32>> {
    Ok(fs::read_dir("/proc/self/task")?
        .flatten()
        .filter_map(|entry| {
            let name = fs::read(entry.path().join("comm")).ok()?;
            let thread = entry.file_name().to_str()?.parse().ok();
            thread.filter(|_| !name.starts_with(b"kvm-"))
        }))
}

fn confine_thread(thread: i32) -> io::Result<()> {
    // SAFETY: the call takes no pointer, and the signal has a handler.
    let send = |signal| unsafe { libc::tgkill(libc::getpid(), thread, signal) } == 0;
    let began = Instant::now();
    let mut is_alive = send(libc::SIGRTMAX());
    while is_alive && ANSWER.load(SeqCst) != thread {
        if ANSWER.load(SeqCst) == -thread || began.elapsed() > TIMEOUT {
            return Err(io::Error::other(format!(
                "thread {thread} was not confined"
            )));
        }
        thread::sleep(Duration::from_micros(100));
        is_alive = send(0);
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use std::process::Command;
    use std::sync::mpsc;

    use super::*;

    /// It confines its whole process, so it runs in one of its own.
    #[test]
    fn threads_that_were_there_before_are_confined_too() {
        const IS_CHILD: &str = "CONFINE_THIS_PROCESS";
        if std::env::var_os(IS_CHILD).is_none() {
            let mut child = Command::new(std::env::current_exe().unwrap());
            let output = child
                .arg("were_there_before")
                .env(IS_CHILD, "")
                .output()
                .unwrap();
            return assert!(output.status.success(), "{output:?}");
        }
        let has_landlock = ruleset(&[]).unwrap().is_some();
        let (go, wait) = mpsc::channel();
        let earlier = thread::spawn(move || {
            wait.recv().unwrap();
            ["/proc/version", "/etc/passwd"].map(|path| fs::read(path).is_ok())
        });
        confine_files(&[("/proc".into(), Access::Read)]).unwrap();
        go.send(()).unwrap();
        assert_eq!(earlier.join().unwrap(), [true, !has_landlock]);
    }
}

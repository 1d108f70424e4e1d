//! Seccomp filters, and Landlock rules, for the processes and threads that a guest can reach.
//!
//! A process [enters](enter) its role for all its threads, and a thread may then narrow its own.
//! Any other call fails with `ENOSYS`. Killing instead would let a new C library's harmless probe
//! end a tenant's VM; and it is the answer on which `clone3`, whose flags no filter can see,
//! gives way to `clone`.

#[cfg(not(target_env = "gnu"))]
compile_error!("the filters list the system calls of glibc; build for x86_64-unknown-linux-gnu");

mod calls;
mod files;

use std::collections::BTreeMap;

use seccompiler::{
    BpfProgram, SeccompAction, SeccompCmpArgLen, SeccompCmpOp, SeccompCondition, SeccompFilter,
    SeccompRule, TargetArch,
};

pub use files::{Access, ConfineError, confine_files};

/// The kernel would not take a filter.
#[derive(Debug, thiserror::Error)]
#[error("cannot install a seccomp filter ({0})")]
pub struct Error(seccompiler::Error);

/// What a process or a thread is for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    /// The whole VMM, once its machine is built.
    Vmm,
    /// The whole server of a shared folder.
    FileServer,
    /// A vCPU's thread.
    Vcpu,
    /// The thread of the console and the network.
    EventLoop,
    /// A disk's thread.
    Disk,
}

/// A system call, if each of these arguments has this value under this mask.
struct Call(libc::c_long, Vec<Argument>);

#[derive(Clone, Copy)]
struct Argument {
    index: u8,
    mask: u32,
    value: u32,
}

/// Gives up, for good, every call that `role` has no use for. Threads inherit that.
///
/// A process must enter its role before any of its threads enters one.
pub fn enter(role: Role) -> Result<(), Error> {
    let program = compile(calls::of(role)).map_err(|error| Error(error.into()))?;
    match role {
        Role::Vmm | Role::FileServer => seccompiler::apply_filter_all_threads(&program),
        Role::Vcpu | Role::EventLoop | Role::Disk => seccompiler::apply_filter(&program),
    }
    .map_err(Error)
}

/// The same as [`enter`] for a VM's profiler process, which reads files that the guest chooses.
pub fn enter_as_profiler() -> Result<(), Error> {
    let program = compile(calls::of_the_profiler()).map_err(|error| Error(error.into()))?;
    seccompiler::apply_filter_all_threads(&program).map_err(Error)
}

fn compile(calls: Vec<Call>) -> Result<BpfProgram, seccompiler::BackendError> {
    let condition = |Argument { index, mask, value }| {
        let test = SeccompCmpOp::MaskedEq(mask.into());
        SeccompCondition::new(index, SeccompCmpArgLen::Dword, test, value.into())
    };
    let mut rules = BTreeMap::<_, Vec<_>>::new();
    for Call(number, arguments) in calls {
        let ways = rules.entry(number).or_default();
        if !arguments.is_empty() {
            let conditions = arguments.into_iter().map(condition);
            ways.push(SeccompRule::new(conditions.collect::<Result<_, _>>()?)?);
        }
    }
    let otherwise = SeccompAction::Errno(libc::ENOSYS as u32);
    SeccompFilter::new(rules, otherwise, SeccompAction::Allow, TargetArch::x86_64)?.try_into()
}

#[cfg(test)]
mod tests {
    use std::fs::File;
    use std::io::{self, Write};
    use std::net::UdpSocket;
    use std::os::unix::net::UnixDatagram;
    use std::process::Command;
    use std::thread;

    use super::*;

    /// What a thread can still do under the role's filter, which no other thread gets.
    fn abilities(role: Role) -> Vec<&'static str> {
        let attempts = move || {
            let mut null = File::options().write(true).open("/dev/null").unwrap();
            seccompiler::apply_filter(&compile(calls::of(role)).unwrap()).unwrap();
            let outcomes: [(_, io::Result<()>); 7] = [
                ("write", null.write_all(b"x")),
                ("open", File::open("/dev/null").map(drop)),
                ("create", File::create("/dev/null").map(drop)),
                ("thread", thread::Builder::new().spawn(|| ()).map(drop)),
                ("unix", UnixDatagram::unbound().map(drop)),
                ("network", UdpSocket::bind("127.0.0.1:0").map(drop)),
                ("run", Command::new("true").status().map(drop)),
            ];
            Vec::from_iter(
                outcomes
                    .into_iter()
                    .filter_map(|(name, it)| it.ok().map(|()| name)),
            )
        };
        thread::spawn(attempts).join().unwrap()
    }

    #[test]
    fn each_role_can_do_its_own_work_alone() {
        assert_eq!(abilities(Role::Vmm), ["write", "open", "thread", "unix"]);
        assert_eq!(
            abilities(Role::FileServer),
            ["write", "open", "create", "thread"]
        );
        for role in [Role::Vcpu, Role::EventLoop, Role::Disk] {
            assert_eq!(abilities(role), ["write"], "{role:?}");
        }
    }

    #[test]
    #[allow(unsafe_code)]
    fn a_vcpu_has_only_the_kvm_ioctls_that_it_needs() {
        const KVM_RUN: libc::c_ulong = 0xae80;
        const KVM_SET_USER_MEMORY_REGION: libc::c_ulong = 0x4020_ae46;
        let errors = thread::spawn(|| {
            seccompiler::apply_filter(&compile(calls::of(Role::Vcpu)).unwrap()).unwrap();
            [KVM_RUN, KVM_SET_USER_MEMORY_REGION].map(|request| {
                // SAFETY: no descriptor has that number.
                unsafe { libc::ioctl(-1, request, 0) };
                io::Error::last_os_error().raw_os_error()
            })
        });
        assert_eq!(
            errors.join().unwrap(),
            [libc::EBADF, libc::ENOSYS].map(Some)
        );
    }

    #[test]
    fn the_vmm_may_do_whatever_its_threads_do() {
        let numbers = |role| calls::of(role).into_iter().map(|call| call.0);
        for number in [Role::Vcpu, Role::EventLoop, Role::Disk]
            .into_iter()
            .flat_map(numbers)
        {
            assert!(numbers(Role::Vmm).any(|own| own == number), "{number}");
        }
    }

    #[test]
    fn the_profiler_has_no_call_that_deletes() {
        use libc::{SYS_rename, SYS_renameat, SYS_renameat2, SYS_rmdir, SYS_unlink, SYS_unlinkat};
        let deleting = [
            SYS_rename,
            SYS_renameat,
            SYS_renameat2,
            SYS_rmdir,
            SYS_unlink,
            SYS_unlinkat,
        ];
        assert!(
            (calls::of_the_profiler().iter()).all(|Call(number, _)| !deleting.contains(number))
        );
    }
}

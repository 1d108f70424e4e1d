//! The calls of each role.

use libc::*;

use crate::{Argument, Call, Role};

/// The second byte of an ioctl's request says whose it is.
const KVM: u32 = 0xae;
const PERF: u32 = b'$' as u32;
const HOST_MODULE: u32 = 0xbd;

/// To allocate, wait, log and end.
#[rustfmt::skip]
const ANY_THREAD: &[c_long] = &[
    SYS_brk, SYS_clock_gettime, SYS_clock_nanosleep, SYS_close, SYS_exit, SYS_exit_group, SYS_futex,
    SYS_getpid, SYS_getrandom, SYS_gettid, SYS_madvise, SYS_mremap, SYS_munmap, SYS_read,
    SYS_restart_syscall, SYS_rt_sigprocmask, SYS_rt_sigreturn, SYS_sched_yield, SYS_sigaltstack,
    SYS_write,
];
/// On sockets that are connected already. A signal's handler may run on any thread, and sends too.
const TALKING: &[c_long] = &[SYS_recvfrom, SYS_recvmsg, SYS_sendmsg, SYS_sendto];
#[rustfmt::skip]
const VCPU: &[c_long] = &[
    SYS_fcntl, SYS_lseek, SYS_pread64, SYS_statx, SYS_timer_delete, SYS_timer_settime,
];
const EVENT_LOOP: &[c_long] = &[SYS_epoll_ctl, SYS_epoll_wait, SYS_shutdown];
const DISK: &[c_long] = &[SYS_fdatasync, SYS_pread64, SYS_pwrite64];
#[rustfmt::skip]
const ANY_PROCESS: &[c_long] = &[
    SYS_epoll_create1, SYS_eventfd2, SYS_fallocate, SYS_fstat, SYS_fsync, SYS_ftruncate,
    SYS_getdents64, SYS_getegid, SYS_geteuid, SYS_getgid, SYS_getuid, SYS_newfstatat, SYS_poll,
    SYS_readlink, SYS_readlinkat, SYS_rseq, SYS_rt_sigaction, SYS_sched_getaffinity,
    SYS_set_robust_list, SYS_unlinkat,
];
/// Most are for the control socket and the profiler; the last few for the way out.
#[rustfmt::skip]
const VMM: &[c_long] = &[
    SYS_accept4, SYS_bind, SYS_connect, SYS_getcwd, SYS_getpgrp, SYS_getsockopt, SYS_listen,
    SYS_perf_event_open, SYS_pipe2, SYS_prlimit64, SYS_sched_setaffinity, SYS_seccomp,
    SYS_setsockopt, SYS_socketpair, SYS_timer_create, SYS_uname, SYS_copy_file_range, SYS_sendfile,
    SYS_splice, SYS_kill, SYS_rename, SYS_rmdir, SYS_unlink, SYS_wait4,
];
#[rustfmt::skip]
const FILE_SERVER: &[c_long] = &[
    SYS_capget, SYS_capset, SYS_copy_file_range, SYS_dup, SYS_fchdir, SYS_fchmod, SYS_fchmodat,
    SYS_fchownat, SYS_fgetxattr, SYS_flistxattr, SYS_flock, SYS_fremovexattr, SYS_fsetxattr,
    SYS_fstatfs, SYS_getxattr, SYS_linkat, SYS_listxattr, SYS_mkdirat, SYS_mknodat,
    SYS_name_to_handle_at, SYS_openat, SYS_openat2, SYS_preadv, SYS_preadv2, SYS_pwritev,
    SYS_pwritev2, SYS_removexattr, SYS_renameat, SYS_renameat2, SYS_setgroups, SYS_setresgid,
    SYS_setresuid, SYS_setxattr, SYS_symlinkat, SYS_syncfs, SYS_umask, SYS_utimensat, SYS_writev,
];

fn masked(index: u8, mask: c_int, value: c_int) -> Argument {
    let (mask, value) = (mask as u32, value as u32);
    Argument { index, mask, value }
}

fn equal(index: u8, value: c_int) -> Argument {
    masked(index, -1, value)
}

fn ioctls_of(owner: u32) -> Call {
    Call(SYS_ioctl, vec![masked(1, 0xff00, (owner << 8) as c_int)])
}

fn ioctl(request: c_ulong) -> Call {
    Call(SYS_ioctl, vec![equal(1, request as c_int)])
}

fn prctl(option: c_int) -> Call {
    Call(SYS_prctl, vec![equal(0, option)])
}

pub(crate) fn of(role: Role) -> Vec<Call> {
    let only_threads = || Call(SYS_clone, vec![masked(0, CLONE_THREAD, CLONE_THREAD)]);
    let (whole, limited): (&[&[c_long]], _) = match role {
        Role::Vcpu => (
            &[VCPU],
            vec![
                ioctls_of(KVM),
                ioctls_of(PERF),
                ioctls_of(HOST_MODULE),
                // On the calling thread.
                Call(SYS_perf_event_open, vec![equal(1, 0), equal(2, -1)]),
            ],
        ),
        Role::EventLoop => (&[EVENT_LOOP], Vec::new()),
        Role::Disk => (&[DISK], Vec::new()),
        Role::Vmm => (
            &[VCPU, EVENT_LOOP, DISK, ANY_PROCESS, VMM],
            vec![
                ioctls_of(KVM),
                ioctls_of(PERF),
                ioctls_of(HOST_MODULE),
                ioctl(FIONBIO),
                ioctl(TIOCGPGRP),
                ioctl(TIOCGWINSZ),
                only_threads(),
                prctl(PR_SET_NAME),
                prctl(PR_SET_NO_NEW_PRIVS),
                Call(
                    SYS_openat,
                    vec![masked(2, O_CREAT | O_TRUNC | O_TMPFILE & !O_DIRECTORY, 0)],
                ),
                Call(SYS_socket, vec![equal(0, AF_UNIX)]),
            ],
        ),
        Role::FileServer => (
            &[
                EVENT_LOOP,
                DISK,
                ANY_PROCESS,
                FILE_SERVER,
                &[SYS_fcntl, SYS_lseek, SYS_statx],
            ],
            vec![only_threads(), prctl(PR_SET_NAME)],
        ),
    };
    let whole = [ANY_THREAD, TALKING]
        .into_iter()
        .chain(whole.iter().copied());
    let whole = whole.flatten().map(|&number| Call(number, Vec::new()));
    let of_any_thread = [
        // The log asks whether its terminal is raw, and a panic puts that right.
        ioctl(TCSETS),
        ioctl(TCSETS2),
        ioctl(TCGETS),
        ioctl(TCGETS2),
        Call(SYS_mmap, vec![masked(2, PROT_EXEC, 0)]),
        Call(SYS_mprotect, vec![masked(2, PROT_EXEC, 0)]),
        Call(SYS_tgkill, vec![equal(0, std::process::id() as c_int)]),
    ];
    whole.chain(limited).chain(of_any_thread).collect()
}

//! The calls of each role.

use libc::*;

use crate::{Argument, Call, Role};

/// The second byte of an ioctl's request says whose it is.
const KVM: u32 = 0xae;
const PERF: u32 = b'$' as u32;
const HOST_MODULE: u32 = 0xbd;

/// KVM's ioctls that a vCPU's thread makes, by number, with the most frequent first.
#[rustfmt::skip]
const KVM_FOR_A_VCPU: &[u32] = &[
    0x80,       // RUN
    0x81, 0x82, // GET_REGS, SET_REGS
    0x83, 0x84, // GET_SREGS, SET_SREGS
    0x8e, 0x8f, // GET_LAPIC, SET_LAPIC
    0x9a,       // NMI
    0x9b,       // SET_GUEST_DEBUG
    0x9f, 0xa0, // GET_VCPU_EVENTS, SET_VCPU_EVENTS; on a VM, GET_PIT2, SET_PIT2
    0x88, 0x89, // GET_MSRS, SET_MSRS
    0x98, 0x99, // GET_MP_STATE, SET_MP_STATE
    0x8c, 0x8d, // GET_FPU, SET_FPU
    0xa1, 0xa2, // GET_DEBUGREGS, SET_DEBUGREGS
    0xa4, 0xa5, // GET_XSAVE, SET_XSAVE; on a VM, the second is SIGNAL_MSI
    0xa6, 0xa7, // GET_XCRS, SET_XCRS
    0xad,       // KVMCLOCK_CTRL
    0xce,       // GET_STATS_FD
    0x6a,       // SET_GSI_ROUTING, as the guest sets its devices up
    0x76, 0x79, // IRQFD, IOEVENTFD, likewise
];
/// Those that the VMM needs besides: to start a vCPU, and for snapshots, reboots and quotas.
#[rustfmt::skip]
const KVM_FOR_THE_VMM: &[u32] = &[
    0x91, 0xa3, // GET_CPUID2, GET_TSC_KHZ
    0x61,       // IRQ_LINE
    0x62, 0x63, // GET_IRQCHIP, SET_IRQCHIP
    0x7b, 0x7c, // SET_CLOCK, GET_CLOCK
    0xb2,       // SET_PMU_EVENT_FILTER
];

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
#[rustfmt::skip]
const EVENT_LOOP: &[c_long] = &[SYS_epoll_ctl, SYS_epoll_wait, SYS_shutdown, SYS_timerfd_settime];
const DISK: &[c_long] = &[SYS_fdatasync, SYS_pread64, SYS_pwrite64];
#[rustfmt::skip]
const ANY_PROCESS: &[c_long] = &[
    SYS_epoll_create1, SYS_eventfd2, SYS_fallocate, SYS_fstat, SYS_fsync, SYS_ftruncate,
    SYS_getdents64, SYS_getegid, SYS_geteuid, SYS_getgid, SYS_getuid, SYS_newfstatat, SYS_poll,
    SYS_readlink, SYS_readlinkat, SYS_rseq, SYS_rt_sigaction, SYS_sched_getaffinity,
    SYS_set_robust_list,
];
/// Most are for the control socket and the lease; the last few are for ending.
#[rustfmt::skip]
const VMM: &[c_long] = &[
    SYS_accept4, SYS_bind, SYS_connect, SYS_getcwd, SYS_getpgrp, SYS_getsockopt, SYS_listen,
    SYS_pipe2, SYS_prlimit64, SYS_sched_setaffinity, SYS_seccomp,
    SYS_setsockopt, SYS_socketpair, SYS_timer_create, SYS_uname, SYS_copy_file_range, SYS_sendfile,
    SYS_splice, SYS_kill, SYS_rename, SYS_rmdir, SYS_unlink, SYS_unlinkat, SYS_wait4,
];
#[rustfmt::skip]
const PROFILER: &[c_long] = &[
    SYS_connect, SYS_fcntl, SYS_getcwd, SYS_getsockopt, SYS_lseek, SYS_perf_event_open, SYS_pread64,
    SYS_prlimit64, SYS_sched_setaffinity, SYS_setsockopt, SYS_statx, SYS_uname,
];
#[rustfmt::skip]
const FILE_SERVER: &[c_long] = &[
    SYS_capget, SYS_capset, SYS_copy_file_range, SYS_dup, SYS_fchdir, SYS_fchmod, SYS_fchmodat,
    SYS_fchownat, SYS_fgetxattr, SYS_flistxattr, SYS_flock, SYS_fremovexattr, SYS_fsetxattr,
    SYS_fstatfs, SYS_getxattr, SYS_linkat, SYS_listxattr, SYS_mkdirat, SYS_mknodat,
    SYS_name_to_handle_at, SYS_openat, SYS_openat2, SYS_preadv, SYS_preadv2, SYS_pwritev,
    SYS_pwritev2, SYS_removexattr, SYS_renameat, SYS_renameat2, SYS_setgroups, SYS_setresgid,
    SYS_setresuid, SYS_setxattr, SYS_symlinkat, SYS_syncfs, SYS_umask, SYS_unlinkat,
    SYS_utimensat, SYS_writev,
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

/// For KVM and the vPMU's sources. A filter tries them in this order.
fn of_a_vcpu(more_of_kvm: &[u32]) -> Vec<Call> {
    let kvm = |&number: &u32| {
        Call(
            SYS_ioctl,
            vec![masked(1, 0xffff, (KVM << 8 | number) as c_int)],
        )
    };
    let mut calls = Vec::from_iter(KVM_FOR_A_VCPU.iter().chain(more_of_kvm).map(kvm));
    calls.insert(1, ioctls_of(PERF));
    calls.push(ioctls_of(HOST_MODULE));
    // On the calling thread.
    calls.push(Call(SYS_perf_event_open, vec![equal(1, 0), equal(2, -1)]));
    calls
}

fn only_threads() -> Call {
    Call(SYS_clone, vec![masked(0, CLONE_THREAD, CLONE_THREAD)])
}

/// To start threads, open files that exist, and use Unix sockets.
fn of_a_client() -> [Call; 5] {
    let creates = O_CREAT | O_TRUNC | O_TMPFILE & !O_DIRECTORY;
    [
        only_threads(),
        prctl(PR_SET_NAME),
        ioctl(FIONBIO),
        Call(SYS_openat, vec![masked(2, creates, 0)]),
        Call(SYS_socket, vec![equal(0, AF_UNIX)]),
    ]
}

pub(crate) fn of_the_profiler() -> Vec<Call> {
    let limited = of_a_client().into_iter().chain([ioctls_of(PERF)]);
    with_the_basics(&[EVENT_LOOP, ANY_PROCESS, PROFILER], limited.collect())
}

pub(crate) fn of(role: Role) -> Vec<Call> {
    let (whole, limited): (&[&[c_long]], _) = match role {
        Role::Vcpu => (&[VCPU], of_a_vcpu(&[])),
        Role::EventLoop => (&[EVENT_LOOP], Vec::new()),
        Role::Disk => (&[DISK], Vec::new()),
        Role::Vmm => {
            let mut limited = of_a_vcpu(KVM_FOR_THE_VMM);
            limited.extend(of_a_client());
            limited.extend([
                ioctl(TIOCGPGRP),
                ioctl(TIOCGWINSZ),
                prctl(PR_SET_NO_NEW_PRIVS),
            ]);
            (&[VCPU, EVENT_LOOP, DISK, ANY_PROCESS, VMM], limited)
        }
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
    with_the_basics(whole, limited)
}

/// Calls that are allowed `whole`, those whose arguments are `limited`, and what any thread needs.
fn with_the_basics(whole: &[&[c_long]], limited: Vec<Call>) -> Vec<Call> {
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

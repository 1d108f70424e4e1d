//! Where a vCPU's time has gone, and how often it has left the guest.

use std::collections::{BTreeMap, HashMap};
use std::fs::File;
use std::io::{self, Read};
use std::os::fd::{AsRawFd, FromRawFd};
use std::time::Duration;

use kvm_ioctls::VcpuFd;
use nix::time::{ClockId, clock_gettime};
use serde::{Deserialize, Serialize};

use crate::error::{Context, Result};

/// The reasons that KVM counts for anyone, by the names of its statistics.
const REASONS: [(&str, &str); 7] = [
    ("halt_exits", "hlt"),
    ("io_exits", "io"),
    ("mmio_exits", "mmio"),
    ("irq_exits", "interrupt"),
    ("irq_window_exits", "interrupt_window"),
    ("hypercalls", "hypercall"),
    ("pf_taken", "page_fault"),
];

/// A vCPU's running totals. Times are in nanoseconds.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct VcpuStats {
    /// When they were read, on `CLOCK_MONOTONIC`.
    pub time: u64,
    /// On a CPU, in the guest or for it.
    pub running: u64,
    /// The part of that in which the guest had halted, and KVM spun in case it woke soon.
    pub polling: u64,
    /// The halts that ended while KVM spun.
    pub successful_polls: u64,
    /// Ready to run, and waiting for a CPU.
    pub queued: u64,
    /// By a few coarse reasons. The rest are `other`.
    pub exits: BTreeMap<String, u64>,
}

impl VcpuStats {
    /// Must be called on the vCPU's own thread, whose `/proc/thread-self/schedstat` is given.
    pub(crate) fn read(vcpu: &VcpuFd, schedstat: Option<&File>) -> Result<Self> {
        let kvm = kvm_statistics(vcpu).context("read KVM's statistics")?;
        let get = |name| kvm.get(name).copied().unwrap_or_default();
        let mut exits = BTreeMap::from(REASONS.map(|(name, reason)| (reason.into(), get(name))));
        exits.insert(
            "other".into(),
            get("exits").saturating_sub(exits.values().sum()),
        );

        let [_, queued, _] = schedstat
            .map_or(Err(io::ErrorKind::NotFound.into()), vpmu_base::schedstat)
            .context("read a vCPU's run-queue time")?;
        let running =
            clock_gettime(ClockId::CLOCK_THREAD_CPUTIME_ID).context("read a vCPU's run time")?;
        Ok(Self {
            time: vpmu_base::now(),
            running: Duration::from(running).as_nanos() as u64,
            polling: get("halt_poll_success_ns") + get("halt_poll_fail_ns"),
            successful_polls: get("halt_successful_poll"),
            queued,
            exits,
        })
    }
}

/// The first value of each statistic (Documentation/virt/kvm/api.rst, `KVM_GET_STATS_FD`).
#[allow(unsafe_code)]
fn kvm_statistics(vcpu: &VcpuFd) -> io::Result<HashMap<String, u64>> {
    const DESCRIPTOR_SIZE: usize = 16;
    nix::ioctl_none!(kvm_get_stats_fd, 0xae, 0xce);

    // SAFETY: the request takes no argument, and returns a new descriptor that nothing else owns.
    let mut file = unsafe { File::from_raw_fd(kvm_get_stats_fd(vcpu.as_raw_fd())?) };
    let mut bytes = Vec::new();
    file.read_to_end(&mut bytes)?;

    let number = |at: usize| Some(u32::from_ne_bytes(*bytes.get(at..)?.first_chunk()?) as usize);
    let parse = || {
        let (name_size, count, descriptors, data) =
            (number(4)?, number(8)?, number(16)?, number(20)?);
        let statistic = |index| {
            let at = descriptors + index * (DESCRIPTOR_SIZE + name_size);
            let name =
                std::ffi::CStr::from_bytes_until_nul(bytes.get(at + DESCRIPTOR_SIZE..)?).ok()?;
            let value = bytes.get(data + number(at + 8)?..)?.first_chunk()?;
            Some((name.to_str().ok()?.to_owned(), u64::from_ne_bytes(*value)))
        };
        (0..count).map(statistic).collect::<Option<_>>()
    };
    parse().ok_or(io::ErrorKind::InvalidData.into())
}

//! Opens perf events for VMMs that may not. They count only inside the caller's own guest.

use std::fs;
use std::os::fd::OwnedFd;

use nix::unistd::Pid;
use vpmu_core::{Event, Vendor};
use vpmu_lease::protocol::Reply;
use vpmu_source::{HostPmu, host_vendor};

/// The vendor whose raw events the policy and the clients mean.
pub(crate) fn vendor() -> Vendor {
    host_vendor().unwrap_or(Vendor::Intel)
}

pub(crate) fn describe() -> Result<Reply, String> {
    let pmu =
        HostPmu::probe().map_err(|error| format!("the broker has no counters to lend: {error}"))?;
    Ok(Reply::Pmu {
        events: pmu.events().iter().map(ToString::to_string).collect(),
        counters: pmu.free_counters(),
    })
}

pub(crate) fn open(uid: u32, pid: i32, thread: i32, event: Event) -> Result<OwnedFd, String> {
    // Numbers can be reused, so it is asked both before and after.
    let is_callers = || {
        let status = fs::read_to_string(format!("/proc/{pid}/task/{thread}/status"));
        let own_ids = format!("Uid:\t{uid}\t{uid}\t{uid}\t{uid}");
        let is_own = status.is_ok_and(|status| status.lines().any(|line| line == own_ids));
        is_own
            .then_some(())
            .ok_or(format!("thread {thread} is not one of the caller's"))
    };
    is_callers()?;
    let fd = vpmu_source::lend(Pid::from_raw(thread), event);
    is_callers()?;
    fd.map_err(|error| format!("the host cannot count {event}: {error}"))
}

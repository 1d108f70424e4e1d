//! The fast path: the plan by which the module serves a vCPU's PMU accesses.

#![allow(unsafe_code)]

use std::num::NonZeroUsize;
use std::ops::{Deref, DerefMut};
use std::ptr::NonNull;
use std::time::{Duration, Instant};

use nix::errno::Errno;
use nix::sys::mman::{MapFlags, ProtFlags, mmap, munmap};
use vpmu_core::{Plan, Planner};

use super::{Attachment, HostModule, sys};

/// Why the host's module will not serve PMU accesses.
#[derive(Debug, thiserror::Error)]
#[error("{}", match .0 {
    Errno::EACCES => "it is switched off; write Y to /sys/module/vpmu_host/parameters/fast_path",
    Errno::ENOTTY | Errno::EPROTO => "the module is of another version; install this one's",
    Errno::EBUSY => "a live patch or a tracer has one of the functions of KVM that it hooks; remove that",
    Errno::EOPNOTSUPP => "this kernel lacks ftrace or kprobes, or its KVM is too old; upgrade it",
    Errno::ENOMEM => "locked memory is short; raise `ulimit -l`",
    other => other.desc(),
})]
pub struct ServeError(Errno);

/// The attached thread's plan. It stays on that thread, so the module never uses it while we do.
pub struct SharedPlan {
    plan: NonNull<Plan>,
    size: usize,
}

impl Attachment {
    /// Has the module serve the attached thread's vCPU, from now until the attachment and the plan
    /// are dropped. Only that thread may call this, and only once.
    pub fn serve(&self) -> Result<(SharedPlan, Planner), ServeError> {
        let ask = || {
            let before = Instant::now();
            let reply = sys::call(&self.device, |it: &mut sys::Serve| {
                it.version = Plan::VERSION
            });
            reply
                .map(|reply| (before.elapsed(), before, reply))
                .map_err(ServeError)
        };
        // The quickest call tells the module's clock best. A time namespace shifts ours.
        let [first, calls @ ..] = [ask()?, ask()?, ask()?, ask()?];
        let (took, before, reply) = calls.into_iter().min_by_key(|call| call.0).unwrap_or(first);
        let epoch = before + took / 2 - Duration::from_nanos(reply.now_ns);

        let size = reply.map_size as usize;
        let length = NonZeroUsize::new(size).filter(|_| size >= size_of::<Plan>());
        let length = length.ok_or(ServeError(Errno::EPROTO))?;
        let (access, shared) = (
            ProtFlags::PROT_READ | ProtFlags::PROT_WRITE,
            MapFlags::MAP_SHARED,
        );
        // SAFETY: a new mapping at an address of the kernel's choosing aliases nothing.
        let plan = unsafe { mmap(None, length, access, shared, &self.device, sys::PLAN_OFFSET) };
        let plan = plan.map_err(ServeError)?.cast();
        Ok((SharedPlan { plan, size }, Planner::new(epoch)))
    }
}

impl HostModule {
    /// Whether the module serves the PMU accesses of the VM in this process, as far as we may look.
    pub fn serves(process: i32) -> bool {
        let maps = std::fs::read(format!("/proc/{process}/maps")).unwrap_or_default();
        let offset = format!(" {:08x} ", sys::PLAN_OFFSET);
        let is_plan = |line: &str| line.ends_with(Self::PATH) && line.contains(&offset);
        String::from_utf8_lossy(&maps).lines().any(is_plan)
    }
}

impl Deref for SharedPlan {
    type Target = Plan;

    fn deref(&self) -> &Plan {
        // SAFETY: it is mapped for as long as we live, and any bytes make a plan.
        unsafe { self.plan.as_ref() }
    }
}

impl DerefMut for SharedPlan {
    fn deref_mut(&mut self) -> &mut Plan {
        // SAFETY: likewise. The module writes to it only inside this thread's KVM_RUN.
        unsafe { self.plan.as_mut() }
    }
}

impl Drop for SharedPlan {
    fn drop(&mut self) {
        // SAFETY: we mapped it with this size, and no reference into it outlives us.
        let _ = unsafe { munmap(self.plan.cast(), self.size) };
    }
}

//! The fast path, on which the host's module serves the guest's PMU accesses in the kernel.

use std::error::Error;
use std::panic::resume_unwind;
use std::thread;
use std::time::Instant;

use kvm_ioctls::{Kvm, VcpuExit};
use vpmu_core::{Layout, Planner, Vendor, Vpmu};
use vpmu_source::{Attachment, Exact, HostModule, SharedPlan};

use crate::host;
use crate::probe::ProbeGuest;

/// One vCPU's plan.
pub(crate) struct FastPath {
    pub(crate) plan: SharedPlan,
    pub(crate) planner: Planner,
}

type Outcome<T> = Result<T, Box<dyn Error + Send + Sync>>;

/// Tries the host module's fast path with a tiny guest, and says why it does not work here.
/// The module's hooks stay in place until the result is dropped.
pub fn test_fast_path(kvm: &Kvm) -> Outcome<Attachment> {
    // A thread can have only one plan, and the caller's may run a vCPU.
    let tried = thread::scope(|scope| {
        let attempt = || {
            let thread = HostModule::open()?.attach()?;
            test(kvm, &thread).map(|()| thread)
        };
        scope.spawn(attempt).join()
    });
    tried.unwrap_or_else(|panic| resume_unwind(panic))
}

fn test(kvm: &Kvm, thread: &Attachment) -> Outcome<()> {
    const SELECT: u32 = 0xc001_0200;
    const COUNTER: u32 = SELECT + 1;
    const VALUE: u32 = 0x7a11_7a11;
    let load = |opcode: u8, value: u32| [&[0x66, opcode][..], &value.to_le_bytes()].concat();
    let (eax, ecx, edx) = (0xb8, 0xb9, 0xba);
    let [wrmsr, rdmsr, rdpmc] = [0x30, 0x32, 0x33].map(|opcode| vec![0x0f, opcode]);
    // The value passes through each hook, and must then come out as an access that is declined.
    #[rustfmt::skip]
    let code = [
        load(ecx, COUNTER), load(eax, VALUE), load(edx, 0), wrmsr.clone(),
        load(eax, 0), rdmsr,
        load(ecx, COUNTER + 2), wrmsr.clone(),
        load(ecx, 1), load(eax, 0), rdpmc,
        load(ecx, SELECT), wrmsr,
    ];

    let (mut plan, mut planner) = thread.serve()?;
    let mut pmu = Vpmu::new(Layout::new(Vendor::Amd, 2, |_| true), Box::new(Exact));
    pmu.write_rules(&mut plan, false);
    let mut guest = ProbeGuest::new(kvm, &code.concat())?;
    host::exit_on_filtered_msrs(&guest.vm)?;
    pmu.hand_over(&mut planner, &mut plan, Instant::now());
    let exit = loop {
        match guest.vcpu.run() {
            Err(error) if error.errno() == libc::EINTR => {}
            exit => break exit?,
        }
    };
    match exit {
        VcpuExit::X86Wrmsr(write) if (write.index, write.data) == (SELECT, VALUE.into()) => Ok(()),
        _ => Err("its hooks do not work with this kernel's KVM".into()),
    }
}

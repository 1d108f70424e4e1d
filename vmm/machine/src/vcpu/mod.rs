//! A vCPU's thread: runs the guest, and hands each VM exit to the vPMU or to a device.

mod control;

use kvm_bindings::CpuId;
use kvm_ioctls::{VcpuExit, VcpuFd, VmFd};
use tallyvm_jail::Role;
use vpmu_kvm::{Entry, Handling, Kickable, VcpuPmu, VcpuPmuState, VmPmu, msr};

use crate::board::Board;
use crate::ending::Exit;
use crate::error::{Context, Error, Result, SnapshotError};
use crate::requests::Inbox;
use crate::vcpu_state::{HWCR, SavedVcpu, State};
use control::VcpuControl;

/// What firmware would leave in MSRs.
const FIRMWARE_MSRS: [(u32, u64); 2] = [
    // Fast strings; neither BTS nor PEBS.
    (
        msr::MISC_ENABLE,
        1 | msr::MISC_ENABLE_NO_BTS | msr::MISC_ENABLE_NO_PEBS,
    ),
    // IA32_MTRR_DEF_TYPE: enabled, write-back.
    (0x2ff, 1 << 11 | 6),
];

pub(crate) fn create(vm: &VmFd, id: u8, cpuid: &CpuId, pmu: &VmPmu) -> Result<VcpuFd> {
    let vcpu = match vm.create_vcpu(id.into()) {
        Err(error) if let Some(cause) = pmu.explain_failed_vcpu(error) => return Err(cause.into()),
        outcome => outcome.context("create a vCPU")?,
    };
    vcpu.set_cpuid2(cpuid).context("set a vCPU's CPUID")?;
    let hwcr = (vpmu_kvm::linux_version() >= (6, 7)).then_some(HWCR);
    for (index, data) in FIRMWARE_MSRS.into_iter().chain(hwcr) {
        msr::set(&vcpu, index, data)?;
    }
    Ok(vcpu)
}

/// A vCPU, as its own thread has it.
struct Vcpu<'a> {
    id: u16,
    fd: Kickable,
    pmu: VcpuPmu<'a>,
    board: &'a Board,
}

/// Runs the vCPU on this thread until the machine ends. Returns the exit, if this vCPU made it.
pub(crate) fn run(
    id: u16,
    fd: VcpuFd,
    inbox: Inbox,
    saved: Option<&VcpuPmuState>,
    board: &Board,
) -> Result<Option<Exit>> {
    let fd = Kickable::new(fd)?;
    let mut pmu = VcpuPmu::new(&board.pmu, id, &fd, &board.vm, &board.memory)?;
    if let Some(saved) = saved {
        pmu.restore(saved)
            .or(Err(SnapshotError::Inconsistent("vPMU")))?;
    }
    let mut vcpu = Vcpu { id, fd, pmu, board };
    let mut control = VcpuControl::new(inbox);
    board.jail(Role::Vcpu)?;

    let exit = loop {
        if !vcpu.pmu.is_busy() {
            control.between_runs(&mut vcpu)?;
        }
        if board.ending.is_reached() {
            break None;
        }
        match (vcpu.run_once(control.wants_rest())?, &board.on_reset) {
            (Some(Exit::Reset), Some(on_reset)) => {
                control.awaits_reboot = true;
                on_reset();
            }
            (None, _) => {}
            (exit, _) => break exit,
        }
    };
    vcpu.pmu.end(&vcpu.fd)?;
    Ok(exit)
}

impl Vcpu<'_> {
    fn save(&mut self) -> Result<SavedVcpu> {
        Ok(SavedVcpu {
            kvm: State::save(&self.fd, &self.board.msrs)?,
            pmu: self.pmu.save(),
        })
    }

    fn reset(&mut self) -> Result<()> {
        self.pmu.reset(&self.fd)?;
        self.pmu.forget_events(&mut self.fd);
        self.board.power_on()?.vcpus[usize::from(self.id)].restore(&self.fd, None, true)
    }

    fn run_once(&mut self, wants_rest: bool) -> Result<Option<Exit>> {
        let (vcpu, pmu, bus) = (&mut self.fd, &mut self.pmu, &self.board.bus);
        match pmu.before_run(vcpu)? {
            Entry::Run => {}
            Entry::Again => return Ok(None),
            Entry::CountsLost => return Ok(Some(Exit::CounterLoss)),
        }
        if wants_rest {
            pmu.request_rest(vcpu);
        }
        let mut end = None;
        if let Handling::NotMine(exit) = pmu.handle_exit(vcpu.run())? {
            match exit {
                VcpuExit::IoOut(port, data) => end = bus.write_port(port, data),
                VcpuExit::IoIn(port, data) => bus.read_port(port, data),
                VcpuExit::MmioRead(address, data) => bus.read_memory(address, data),
                VcpuExit::MmioWrite(address, data) => bus.write_memory(address, data),
                VcpuExit::Shutdown => end = Some(Exit::TripleFault),
                VcpuExit::FailEntry(reason, _) => return Err(Error::failed_entry(reason)),
                other => {
                    let reason = format!("{other:x?}");
                    let rip = vcpu.get_regs().context("read a vCPU's registers")?.rip;
                    return Err(Error::Guest { reason, rip });
                }
            }
        }
        pmu.finish_exit(vcpu)?;
        Ok(end)
    }
}

//! A vCPU's thread: runs the guest, and hands each exit to a device or to the vPMU.

mod attendant;
pub(crate) mod cpu;
pub(crate) mod kick;
pub(crate) mod orders;
pub(crate) mod segment;
pub(crate) mod state;
pub(crate) mod stats;

use kvm_bindings::{CpuId, Msrs, kvm_msr_entry};
use kvm_ioctls::{Kvm, VcpuExit, VcpuFd, VmFd};
use tallyvm_jail::Role;

use crate::board::Board;
use crate::config::Exit;
use crate::error::{Context, Error, Result};
use crate::follow::{Follower, Next};
use crate::snapshot::SavedVcpu;
use crate::vpmu::{PmuState, VcpuPmu};
use attendant::Attendant;
use kick::Kickable;
use orders::Inbox;

pub(crate) const MSR_MISC_ENABLE: u32 = 0x1a0;
pub(crate) const MISC_ENABLE_NO_BTS: u64 = 1 << 11;
pub(crate) const MSR_STAR: u32 = 0xc000_0081;
pub(crate) const MSR_CSTAR: u32 = 0xc000_0083;

/// What firmware would leave in MSRs.
const FIRMWARE_MSRS: [(u32, u64); 2] = [
    // IA32_MISC_ENABLE: fast strings; neither BTS nor PEBS.
    (MSR_MISC_ENABLE, 1 | MISC_ENABLE_NO_BTS | 1 << 12),
    // IA32_MTRR_DEF_TYPE: enabled, write-back.
    (0x2ff, 1 << 11 | 6),
];
/// AMD's HWCR: the TSC counts at the P0 frequency. It only spares the guest a line in its log, and
/// before Linux 6.7 would cost the host one.
const HWCR: (u32, u64) = (0xc001_0015, 1 << 24);

pub(crate) fn create(vm: &VmFd, id: u8, cpuid: &CpuId) -> Result<VcpuFd> {
    let vcpu = vm.create_vcpu(id.into()).to("create a vCPU")?;
    vcpu.set_cpuid2(cpuid).to("set a vCPU's CPUID")?;
    let hwcr = (crate::host::linux() >= (6, 7)).then_some(HWCR);
    for (index, data) in FIRMWARE_MSRS.into_iter().chain(hwcr) {
        set_msr(&vcpu, index, data)?;
    }
    Ok(vcpu)
}

fn one_msr(index: u32, data: u64) -> Result<Msrs> {
    let entry = kvm_msr_entry {
        index,
        data,
        ..Default::default()
    };
    Msrs::from_entries(&[entry]).to("name an MSR")
}

/// Returns whether KVM took the value.
pub(crate) fn set_msr(vcpu: &VcpuFd, index: u32, data: u64) -> Result<bool> {
    Ok(vcpu.set_msrs(&one_msr(index, data)?).to("write an MSR")? == 1)
}

/// A register that KVM does not have reads as zero.
pub(crate) fn get_msr(vcpu: &VcpuFd, index: u32) -> Result<u64> {
    try_get_msr(vcpu, index).map(Option::unwrap_or_default)
}

fn try_get_msr(vcpu: &VcpuFd, index: u32) -> Result<Option<u64>> {
    let mut msrs = one_msr(index, 0)?;
    let count = vcpu.get_msrs(&mut msrs).to("read an MSR")?;
    Ok((count == 1).then(|| msrs.as_slice()[0].data))
}

/// What KVM supports of a register that describes the CPU.
pub(crate) fn feature_msr(kvm: &Kvm, index: u32) -> Result<u64> {
    let mut msrs = one_msr(index, 0)?;
    kvm.get_msrs(&mut msrs).to("read a feature MSR")?;
    Ok(msrs.as_slice()[0].data)
}

/// Delivers an exception that has no error code, on the next entry.
pub(crate) fn raise_exception(vcpu: &VcpuFd, vector: u8) -> Result<()> {
    let mut events = vcpu.get_vcpu_events().to("read a vCPU's pending events")?;
    // Leaves alone the NMIs that other vCPUs may be sending.
    events.flags = 0;
    events.exception.injected = 1;
    events.exception.nr = vector;
    events.exception.has_error_code = 0;
    vcpu.set_vcpu_events(&events).to("raise an exception")
}

/// Why `KVM_RUN` returned.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Cause {
    PmuRegister,
    Port(u16),
    /// With DR6.
    Debug(u64),
    Kick,
    Other,
}

/// A vCPU, as its own thread has it.
struct Vcpu<'a> {
    id: u16,
    fd: Kickable,
    pmu: Option<VcpuPmu<'a>>,
    /// As it was before the guest, or a snapshot, had touched it.
    new_pmu: Option<PmuState>,
    follower: Follower<'a>,
    /// Whether it is between two instructions, with nothing left for KVM to finish.
    is_at_rest: bool,
    /// Whether its last exit was for the vPMU's registers, and no more.
    is_in_pmu_access: bool,
    board: &'a Board,
}

/// Runs the vCPU on this thread until the machine ends. Returns the exit, if this vCPU made it.
// Profiles know the thread by this frame, which has to fit the 8 KiB that a sample copies.
#[inline(never)]
pub(crate) fn run(
    id: u16,
    fd: VcpuFd,
    inbox: Inbox,
    saved: Option<&PmuState>,
    board: &Board,
) -> Result<Option<Exit>> {
    let mut vcpu = Vcpu::new(id, fd, saved, board)?;
    let mut attendant = Attendant::new(inbox);
    board.jail(Role::Vcpu)?;

    let exit = loop {
        // Whatever else is wanted comes with a kick, which ends the next run at once.
        if !vcpu.is_in_pmu_access {
            attendant.attend(&mut vcpu)?;
        }
        if board.ending.is_reached() {
            break None;
        }
        match (vcpu.run_once(attendant.wants_rest())?, &board.on_reset) {
            (Some(Exit::Reset), Some(on_reset)) => {
                attendant.awaits_reboot = true;
                on_reset();
            }
            (None, _) => {}
            (exit, _) => break exit,
        }
    };
    vcpu.follower.finish(&vcpu.fd).map(|()| exit)
}

impl<'a> Vcpu<'a> {
    // Boxed, and built out of line, to keep the frame of `run` small.
    #[inline(never)]
    fn new(id: u16, fd: VcpuFd, saved: Option<&PmuState>, board: &'a Board) -> Result<Box<Self>> {
        let fd = Kickable::new(fd)?;
        let new_pmu = |shared| VcpuPmu::new(id, &fd, shared, board);
        let mut pmu = board.vpmu.as_deref().map(new_pmu).transpose()?;
        let mut vcpu = Box::new(Self {
            new_pmu: pmu.as_mut().map(VcpuPmu::save),
            follower: Follower::new(board, id),
            is_at_rest: true,
            is_in_pmu_access: false,
            id,
            fd,
            pmu,
            board,
        });
        if let Some((pmu, saved)) = vcpu.pmu.as_mut().zip(saved) {
            pmu.restore(saved)?;
        }
        Ok(vcpu)
    }

    fn save(&mut self) -> Result<SavedVcpu> {
        Ok(SavedVcpu {
            kvm: state::State::save(&self.fd, &self.board.msrs)?,
            pmu: self.pmu.as_mut().map(VcpuPmu::save),
        })
    }

    fn reset(&mut self) -> Result<()> {
        self.follower.reset(&self.fd)?;
        if let Some((pmu, new)) = self.pmu.as_mut().zip(self.new_pmu.as_ref()) {
            pmu.restore(new)?;
        }
        self.board.power_on()?.vcpus[usize::from(self.id)].restore(&self.fd, None, true)
    }

    fn run_once(&mut self, wants_rest: bool) -> Result<Option<Exit>> {
        let (vcpu, follower, bus) = (&mut *self.fd, &mut self.follower, &self.board.bus);
        let mut pmu = self.pmu.as_mut();
        (self.is_at_rest, self.is_in_pmu_access) = (false, false);
        if let Some(pmu) = &mut pmu
            && let Some(exit) = pmu.before_entry(vcpu)?
        {
            return Ok(Some(exit));
        }
        if follower.prepare(vcpu, pmu.as_deref_mut())? == Next::Repeat {
            return Ok(None);
        }
        if wants_rest && !follower.is_in_a_hook() {
            vcpu.set_kvm_immediate_exit(1);
        }
        let exit = vcpu.run();
        if let Some(pmu) = &mut pmu {
            pmu.left_guest();
        }

        let cause = match (exit, &mut pmu) {
            (Ok(VcpuExit::X86Rdmsr(access)), Some(pmu)) => pmu.read_msr(access),
            (Ok(VcpuExit::X86Wrmsr(access)), Some(pmu)) => pmu.write_msr(access),
            (Ok(VcpuExit::Debug(debug)), _) => Cause::Debug(debug.dr6),
            (Ok(VcpuExit::IoOut(port, data)), _) => match bus.write_port(port, data) {
                Some(exit) => return Ok(Some(exit)),
                None => Cause::Port(port),
            },
            (Ok(VcpuExit::IoIn(port, data)), _) => {
                bus.read_port(port, data);
                Cause::Port(port)
            }
            (Ok(VcpuExit::MmioRead(address, data)), _) => {
                bus.read_memory(address, data);
                Cause::Other
            }
            (Ok(VcpuExit::MmioWrite(address, data)), _) => {
                bus.write_memory(address, data);
                Cause::Other
            }
            (Ok(VcpuExit::Shutdown), _) => return Ok(Some(Exit::TripleFault)),
            (Ok(VcpuExit::FailEntry(reason, _)), _) => return Err(Error::failed_entry(reason)),
            (Ok(other), _) => {
                let reason = format!("{other:x?}");
                let rip = vcpu.get_regs().to("read a vCPU's registers")?.rip;
                return Err(Error::Guest { reason, rip });
            }
            (Err(error), _) if error.errno() == libc::EINTR => {
                vcpu.set_kvm_immediate_exit(0);
                Cause::Kick
            }
            // A vCPU that had been waiting for its start-up IPI.
            (Err(error), _) if error.errno() == libc::EAGAIN => Cause::Other,
            (Err(error), _) => return Err(error).to("run a vCPU"),
        };
        let is_hook = follower.after_exit(vcpu, cause, pmu.as_deref_mut())?;
        if let Some(pmu) = pmu {
            pmu.after_exit(vcpu, if is_hook { Cause::Other } else { cause })?;
        }
        self.is_at_rest = cause == Cause::Kick && !follower.is_in_a_hook();
        self.is_in_pmu_access = cause == Cause::PmuRegister;
        Ok(None)
    }
}

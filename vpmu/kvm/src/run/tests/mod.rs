//! RDPMC, hooks, PMIs and the follower, on the `amd` model and the exact source, without KVM.

mod fake;

use kvm_bindings::{KVM_GUESTDBG_BLOCKIRQ, KVM_GUESTDBG_SINGLESTEP, kvm_debug_exit_arch};
use kvm_ioctls::{MsrExitReason, WriteMsrExit};
use vm_memory::{Bytes, GuestAddress};
use vpmu_core::{Layout, Vendor};

use super::*;
use crate::backend::Backend;
use crate::emulated::{EmulatedPmu, Shape};
use crate::follow::State;
use crate::options::Options;
use fake::{CODE, Fake, STACK, handler};

const SELECT: u32 = 0xc001_0200;
const COUNTER: u32 = 0xc001_0201;
/// Retired instructions, in ring 0.
const COUNT: u64 = 0x42_00c0;
const INTERRUPT: u64 = 1 << 20;
const GP: u8 = 13;
const HOOK: [u8; 2] = [0xe6, HOOK_PORT];
const NOP: u8 = 0x90;
const RDPMC: [u8; 2] = [0x0f, 0x33];
/// The interpreter leaves these two to the CPU.
const CPUID: [u8; 2] = [0x0f, 0xa2];
const IN: [u8; 2] = [0xe4, 0x80];

struct Rig<'a> {
    pmu: VcpuPmu<'a>,
    cpu: &'a Fake,
    memory: &'a GuestMemoryMmap,
}

fn with_guest(code: &[u8], test: impl FnOnce(&mut Rig)) {
    kick::install_handler().unwrap();
    let shape = Shape::Registers {
        layout: Layout::new(Vendor::Amd, 2, |_| true),
        is_intel_on_amd: false,
    };
    let backend = Backend::Exact { has_module: false };
    let mut vm = VmPmu::default();
    vm.emulated = Some(EmulatedPmu::new(shape, backend, &Options::default(), false));
    let (cpu, memory) = (&Fake::new(), &fake::memory(code));
    let pmu = VcpuPmu::on(&vm, 0, &cpu, cpu, memory).unwrap();
    test(&mut Rig { pmu, cpu, memory });
}

impl Rig<'_> {
    fn prepare(&mut self) -> Entry {
        self.cpu.0.borrow_mut().exits_immediately = false;
        self.pmu.prepare(&mut self.cpu).unwrap()
    }

    /// Returns whether the exit was the vPMU's.
    fn exit(&mut self, exit: Result<VcpuExit, kvm_ioctls::Error>) -> bool {
        let is_handled = matches!(self.pmu.handle_exit(exit).unwrap(), Handling::Handled);
        self.pmu.finish(&mut self.cpu).unwrap();
        is_handled
    }

    /// Returns whether it raised #GP.
    fn wrmsr(&mut self, index: u32, data: u64) -> bool {
        let mut error = 0;
        let access = WriteMsrExit {
            error: &mut error,
            reason: MsrExitReason::Filter,
            index,
            data,
        };
        assert!(self.exit(Ok(VcpuExit::X86Wrmsr(access))));
        error != 0
    }

    fn kick(&mut self) {
        assert!(self.exit(Err(kvm_ioctls::Error::new(libc::EINTR))));
    }

    /// The CPU has single-stepped an instruction of this length.
    fn step(&mut self, length: u64) {
        assert!(self.is_stepping());
        self.cpu.0.borrow_mut().regs.rip += length;
        assert!(self.exit(Ok(VcpuExit::Debug(kvm_debug_exit_arch::default()))));
    }

    fn fault_into_the_hook(&mut self) {
        assert_eq!(self.bytes_at(handler(GP)), HOOK);
        self.cpu.fault(GP, self.memory);
        assert!(self.exit(Ok(VcpuExit::IoOut(HOOK_PORT.into(), &[0]))));
    }

    /// Leaves the follower between two instructions, with the WRMSR counted.
    fn start_counting(&mut self) {
        self.wrmsr(SELECT, COUNT);
        self.prepare();
        self.kick();
    }

    fn is_stepping(&self) -> bool {
        self.cpu.0.borrow().guest_debug & KVM_GUESTDBG_SINGLESTEP != 0
    }

    fn bytes_at(&self, address: u64) -> [u8; 2] {
        self.memory.read_obj(GuestAddress(address)).unwrap()
    }

    fn rip_and_rsp(&self) -> (u64, u64) {
        let regs = self.cpu.0.borrow().regs;
        (regs.rip, regs.rsp)
    }

    fn count(&mut self) -> u64 {
        self.pmu.driver.as_mut().unwrap().engine.rdpmc(0).unwrap()
    }

    fn state(&self) -> &'static str {
        match self.pmu.follower.state {
            State::Native { .. } => "native",
            State::Interpreting => "interpreting",
            State::Translated(_) => "translated",
            State::Stepping(_) => "stepping",
            State::FinishingIo(_) => "finishing I/O",
        }
    }
}

#[test]
fn an_rdpmc_that_faults_is_served_without_following() {
    with_guest(&RDPMC, |rig| {
        rig.wrmsr(COUNTER, 5 << 32 | 1234);
        rig.fault_into_the_hook();
        let regs = rig.cpu.0.borrow().regs;
        assert_eq!((regs.rdx, regs.rax), (5, 1234));
        assert_eq!(rig.rip_and_rsp(), (CODE + 2, STACK));
        assert_eq!((rig.prepare(), rig.state()), (Entry::Run, "native"));
    });
}

#[test]
fn any_other_fault_passes_the_hook() {
    for (code, index) in [(CPUID, 0), (RDPMC, 2)] {
        with_guest(&code, |rig| {
            rig.cpu.0.borrow_mut().regs.rcx = index;
            rig.wrmsr(COUNTER, 0);
            rig.fault_into_the_hook();
            assert_eq!(rig.rip_and_rsp(), (handler(GP) + 2, STACK - 20));
            assert_eq!(rig.bytes_at(STACK - 20), [GP, 0]);
            assert_eq!((rig.prepare(), rig.state()), (Entry::Run, "native"));
        });
    }
}

#[test]
fn a_hook_on_unknown_instructions_is_lifted_and_stepped() {
    const PUSH_AND_POP: [u8; 2] = [0x55, 0x5d];
    with_guest(&CPUID, |rig| {
        rig.memory
            .write_obj(PUSH_AND_POP, GuestAddress(handler(GP)))
            .unwrap();
        rig.wrmsr(COUNTER, 0);
        rig.fault_into_the_hook();
        for offset in 0..2 {
            assert_eq!((rig.prepare(), rig.state()), (Entry::Run, "stepping"));
            assert_eq!(rig.rip_and_rsp().0, handler(GP) + offset);
            assert_eq!(rig.bytes_at(handler(GP)), PUSH_AND_POP);
            rig.step(1);
        }
        assert_eq!((rig.prepare(), rig.state()), (Entry::Run, "native"));
        assert_eq!(
            (rig.bytes_at(handler(GP)), rig.is_stepping()),
            (HOOK, false)
        );
    });
}

#[test]
fn a_pmi_goes_as_lvtpc_says_or_not_at_all() {
    const NMI: u32 = 4 << 8;
    const MASKED: u32 = 1 << 16;
    for (lvtpc, nmis, vectors) in [
        (NMI, 1, &[][..]),
        (0x40, 0, &[0x40]),
        (NMI | MASKED, 0, &[]),
    ] {
        with_guest(&[], |rig| {
            rig.cpu.0.borrow_mut().lvtpc = lvtpc;
            rig.wrmsr(COUNTER, u64::MAX);
            rig.wrmsr(SELECT, COUNT | INTERRUPT);
            rig.prepare();
            // A masked PMI is not kept for later.
            rig.cpu.0.borrow_mut().lvtpc = NMI;
            rig.kick();
            rig.prepare();
            let cpu = rig.cpu.0.borrow();
            assert_eq!((cpu.nmis, &cpu.vectors[..]), (nmis, vectors));
            let delivered = rig.pmu.vm.status().unwrap().interrupts;
            assert_eq!(delivered, u64::from(lvtpc & MASKED == 0));
        });
    }
}

#[test]
fn a_start_that_faults_is_a_loss() {
    with_guest(&[], |rig| {
        assert!(rig.wrmsr(COUNTER + 4, COUNT) && rig.wrmsr(SELECT + 4, COUNT));
        let losses = rig.pmu.vm.status().unwrap().losses;
        assert_eq!(
            (losses.len(), &*losses[0].kind, losses[0].count),
            (1, "refused", 1)
        );
    });
}

#[test]
fn the_follower_lets_kvm_finish_the_write_that_wakes_it() {
    with_guest(&[], |rig| {
        rig.wrmsr(SELECT, COUNT);
        assert_eq!(rig.state(), "native");
        assert_eq!((rig.prepare(), rig.state()), (Entry::Run, "finishing I/O"));
        assert!(rig.cpu.0.borrow().exits_immediately);
        rig.kick();
        assert_eq!(rig.state(), "interpreting");
        assert!(rig.pmu.is_between_instructions());
    });
}

#[test]
fn the_follower_takes_turns_with_the_cpu_and_counts_each_instruction_once() {
    with_guest(&[&[NOP; 4][..], &CPUID, &IN].concat(), |rig| {
        rig.start_counting();
        // After a signal the CPU goes first.
        assert_eq!((rig.prepare(), rig.state()), (Entry::Run, "stepping"));
        rig.step(1);
        assert_eq!((rig.prepare(), rig.state()), (Entry::Again, "interpreting"));
        assert_eq!((rig.rip_and_rsp().0, rig.count()), (CODE + 4, 5));

        assert_eq!((rig.prepare(), rig.state()), (Entry::Run, "stepping"));
        rig.step(2);
        rig.prepare();
        assert!(!rig.exit(Ok(VcpuExit::IoIn(0x80, &mut [0]))));
        assert_eq!((rig.prepare(), rig.state()), (Entry::Run, "finishing I/O"));
        rig.step(2);
        assert_eq!((rig.state(), rig.count()), ("interpreting", 7));
    });
}

#[test]
fn the_interrupt_that_ends_a_halt_is_not_held_back() {
    const HLT: u8 = 0xf4;
    let holds_back = |rig: &Rig| rig.cpu.0.borrow().guest_debug & KVM_GUESTDBG_BLOCKIRQ != 0;
    with_guest(&[HLT, NOP, NOP], |rig| {
        rig.start_counting();
        rig.prepare();
        assert!(holds_back(rig));
        rig.step(1);
        assert_eq!((rig.prepare(), holds_back(rig)), (Entry::Run, false));
    });
}

#[test]
fn an_event_ends_a_step_at_its_handlers_hook() {
    const PAGE_FAULT: u8 = 14;
    with_guest(&CPUID, |rig| {
        rig.start_counting();
        rig.prepare();
        rig.cpu.0.borrow_mut().regs.rflags |= crate::cpu::RFLAGS_TRAP;
        rig.cpu.fault(PAGE_FAULT, rig.memory);
        rig.cpu.0.borrow_mut().regs.rflags = 2;
        assert!(rig.exit(Ok(VcpuExit::IoOut(HOOK_PORT.into(), &[0]))));
        assert_eq!(
            (rig.state(), rig.rip_and_rsp().0),
            ("interpreting", handler(PAGE_FAULT) + 2)
        );
        // The step's trap flag is gone from the frame, and the CPUID has not counted.
        assert_eq!((rig.bytes_at(STACK - 4), rig.count()), ([2, 0], 2));
    });
}

#[test]
fn the_follower_lets_go_when_the_counter_stops() {
    with_guest(&CPUID, |rig| {
        rig.start_counting();
        rig.prepare();
        rig.wrmsr(SELECT, 0);
        assert_eq!((rig.prepare(), rig.state()), (Entry::Run, "finishing I/O"));
        rig.step(2);
        assert_eq!((rig.prepare(), rig.state()), (Entry::Run, "native"));
        assert!(!rig.is_stepping());
    });
}

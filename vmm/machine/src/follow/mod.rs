//! Follows a vCPU's instructions, for branch traces and exact counts.
//!
//! It takes turns: the interpreter runs what it can, and then the CPU runs one instruction, or
//! delivers an event. Every handler is hooked, so an event leads straight back here, where the
//! step's trap flag is taken out of its frame before the guest can see it. If only user mode is
//! wanted, the kernel then runs by itself until a hook on one of its returns.
//!
//! | Module | Job |
//! |---|---|
//! | `gates` | puts those hooks in place |
//! | `step`, `debug`, `outcome` | have the CPU run an instruction, and find out what it did |
//! | `system` | does the instructions that cannot be stepped |
//! | `audience`, `trace` | pass the branches on |

mod audience;
mod debug;
mod gates;
mod outcome;
mod step;
mod system;
mod trace;

use kvm_bindings::KVM_MP_STATE_RUNNABLE;
use kvm_ioctls::VcpuFd;
use vpmu_core::{Branch, Headroom, Retired, Rings};
use vpmu_guest::LinearAddress;
use vpmu_trace::{Instruction, Interpreter};

use crate::board::Board;
use crate::error::{Context, Result};
use crate::patch::Hook;
use crate::vcpu::cpu::{Cpu, RFLAGS_TRAP};
use crate::vcpu::kick;
use crate::vpmu::VcpuPmu;
use audience::Audience;
use debug::GuestDebug;
use gates::Gates;
use step::Step;
use system::Emulated;
pub use trace::{LastBranch, Stretch, Trace};
pub(crate) use trace::{Tracer, Traces};

/// The most instructions between two chances for an interrupt.
const SLICE: u64 = 20_000;
/// A followed kernel's timer tick can take longer than its period. So after an event, interrupts
/// wait for this many instructions.
const QUIET: u64 = 50_000;

/// What a vCPU's thread is to do.
#[derive(PartialEq, Eq)]
pub(crate) enum Next {
    Enter,
    /// The guest has moved on without KVM.
    Repeat,
}

/// The rings that are to be followed, by whom.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
struct Wishes {
    counted: Rings,
    traced_by_guest: Rings,
    traced_by_host: Rings,
}

impl Wishes {
    fn traced(self) -> Rings {
        self.traced_by_guest | self.traced_by_host
    }

    fn all(self) -> Rings {
        self.counted | self.traced()
    }
}

/// When interrupts may come.
#[derive(Default)]
struct Window {
    since_event: u64,
    is_in_shadow: bool,
    /// The PMU has raised an interrupt, which must not be late.
    is_urgent: bool,
}

type Pmu<'p, 'a> = Option<&'p mut VcpuPmu<'a>>;

pub(crate) struct Follower<'a> {
    board: &'a Board,
    wishes: Wishes,
    /// The guest runs by itself until a wish changes, or its kernel returns.
    is_coasting: bool,
    /// The registers, from when they are read until the next entry.
    cpu: Option<Cpu<'a>>,
    /// KVM is part of the way through an instruction, which only an entry finishes.
    is_unsettled: bool,
    /// The hook whose OUT that is. KVM skips it on entry if RIP is there.
    unfinished_hook: Option<LinearAddress>,
    /// KVM is known to have no event under way, and the vCPU is not halted.
    is_clean: bool,
    is_cpus_turn: bool,
    step: Option<Step>,
    /// The hook whose displaced bytes are being stepped.
    lifted: Option<Hook>,
    window: Window,
    was_sampled: bool,
    branches: Vec<Branch>,
    interpreter: Option<Interpreter<'a>>,
    debug: GuestDebug,
    gates: Gates,
    audience: Audience<'a>,
}

impl<'a> Follower<'a> {
    pub(crate) fn new(board: &'a Board, vcpu: u16) -> Self {
        Self {
            wishes: Wishes::default(),
            is_coasting: true,
            cpu: None,
            is_unsettled: false,
            unfinished_hook: None,
            is_clean: false,
            is_cpus_turn: false,
            step: None,
            lifted: None,
            window: Window::default(),
            was_sampled: false,
            branches: Vec::new(),
            interpreter: None,
            debug: GuestDebug::default(),
            gates: Gates::default(),
            audience: Audience::new(board, vcpu),
            board,
        }
    }

    pub(crate) fn trace_for(&mut self, tracer: Tracer) {
        self.audience.tracer = Some(tracer);
        self.is_coasting = false;
    }

    /// Whether a profiler has asked for a snapshot while we ran the guest's code.
    pub(crate) fn take_was_sampled(&mut self) -> bool {
        std::mem::take(&mut self.was_sampled)
    }

    /// Whether it is part of the way through a hook, where it cannot be left.
    pub(crate) fn is_in_a_hook(&self) -> bool {
        self.lifted.is_some()
    }

    /// Forgets the guest, which is about to boot again, and ends the host's trace of it.
    pub(crate) fn reset(&mut self, vcpu: &VcpuFd) -> Result<()> {
        self.gates.disarm(&self.board.hooks);
        self.debug.release(vcpu)?;
        *self = Self::new(self.board, self.audience.vcpu);
        Ok(())
    }

    /// Call when the machine has ended.
    pub(crate) fn finish(mut self, vcpu: &VcpuFd) -> Result<()> {
        self.audience
            .bequeath(vcpu, !self.wishes.traced().is_empty())
    }

    /// Call before each entry, after the PMU has raised its interrupt.
    #[inline]
    pub(crate) fn prepare(&mut self, vcpu: &mut VcpuFd, mut pmu: Pmu<'_, 'a>) -> Result<Next> {
        let (counted, traced_by_guest) = pmu
            .as_mut()
            .map(|pmu| pmu.followed_rings())
            .unwrap_or_default();
        let wishes = Wishes {
            traced_by_host: self.audience.rings(),
            counted,
            traced_by_guest,
        };
        self.is_coasting &= std::mem::replace(&mut self.wishes, wishes) == wishes;
        let was_interrupted = pmu.as_mut().is_some_and(|pmu| pmu.take_interrupted());
        match self.is_coasting {
            true => self.enter(vcpu),
            false => self.follow(vcpu, pmu, was_interrupted),
        }
    }

    #[inline(never)]
    fn follow(
        &mut self,
        vcpu: &mut VcpuFd,
        mut pmu: Pmu<'_, 'a>,
        was_interrupted: bool,
    ) -> Result<Next> {
        if was_interrupted {
            (self.window.is_urgent, self.is_cpus_turn, self.is_clean) = (true, true, false);
        }
        if self.is_unsettled {
            vcpu.set_kvm_immediate_exit(1);
            return self.enter(vcpu);
        }

        let mut cpu = self.take_cpu(vcpu)?;
        if let Some(hook) = self.lifted.take_if(|hook| !hook.covers(cpu.pc())) {
            self.board.hooks.lower(&hook, &cpu.space);
        }
        self.is_coasting = !self.must_follow(vcpu, &cpu)?;
        let has_moved = !self.is_coasting && self.advance(vcpu, &mut cpu, &mut pmu)?;
        if has_moved {
            self.cpu = Some(cpu);
            return Ok(Next::Repeat);
        }
        self.finish_hook(vcpu, &cpu)?;
        match self.is_coasting {
            true => self.coast(vcpu)?,
            false => self.begin_step(vcpu, &cpu, pmu)?,
        }
        self.enter(vcpu)
    }

    fn take_cpu(&mut self, vcpu: &VcpuFd) -> Result<Cpu<'a>> {
        self.cpu
            .take()
            .map_or_else(|| Cpu::read(vcpu, &self.board.memory), Ok)
    }

    #[inline]
    fn enter(&mut self, vcpu: &mut VcpuFd) -> Result<Next> {
        if let Some(cpu) = self.cpu.take() {
            self.finish_hook(vcpu, &cpu)?;
        }
        (self.unfinished_hook, self.is_clean) = (None, false);
        Ok(Next::Enter)
    }

    /// If RIP is at the hook that KVM last exited from, has it finish that OUT and puts RIP back.
    fn finish_hook(&mut self, vcpu: &mut VcpuFd, cpu: &Cpu) -> Result<()> {
        if self.unfinished_hook.take() != Some(cpu.pc()) {
            return Ok(());
        }
        // The flag stays set, since a kick may have set it too.
        vcpu.set_kvm_immediate_exit(1);
        let _interrupted = vcpu.run();
        cpu.write_back(vcpu)
    }

    fn must_follow(&mut self, vcpu: &VcpuFd, cpu: &Cpu) -> Result<bool> {
        let (board, wishes) = (self.board, self.wishes);
        if wishes.all().is_empty() {
            self.gates.disarm(&board.hooks);
            return Ok(self.lifted.is_some());
        }
        let entry_text = self
            .audience
            .inspector(vcpu, cpu)?
            .and_then(|linux| linux.entry_text());
        let catches_returns = self.gates.arm(&board.hooks, cpu, entry_text)?;
        if self.lifted.is_some() || !catches_returns || wishes.all().contains(Rings::KERNEL) {
            return Ok(true);
        }
        Ok(match &mut self.audience.tracer {
            _ if cpu.ring() == Rings::KERNEL => false,
            Some(tracer) if (wishes.counted | wishes.traced_by_guest).is_empty() => {
                tracer.covers_current_task(&board.memory, &cpu.state(vcpu)?)
            }
            _ => true,
        })
    }

    fn coast(&mut self, vcpu: &VcpuFd) -> Result<()> {
        self.window = Window::default();
        self.debug.forget_breakpoints();
        self.debug.release(vcpu)
    }

    /// Runs as much as can be run here, and returns whether that was anything.
    fn advance(&mut self, vcpu: &VcpuFd, cpu: &mut Cpu, pmu: &mut Pmu<'_, 'a>) -> Result<bool> {
        let has_breakpoints = self.debug.has_breakpoints(vcpu)?;
        if self.lifted.is_some() || !self.is_clean && !self.check_clean(vcpu)? {
            return Ok(false);
        }
        if let Some(hook) = self.board.hooks.in_place_at(cpu.pc(), &cpu.space) {
            self.pass(vcpu, cpu, hook, pmu)?;
            return Ok(true);
        }
        let only_steps = has_breakpoints || pmu.as_ref().is_some_and(|pmu| pmu.only_steps());
        if !self.is_cpus_turn && !only_steps && self.interpret(vcpu, cpu, pmu)? {
            return Ok(true);
        }
        self.emulate(vcpu, cpu, cpu.instruction(), pmu)
    }

    fn check_clean(&mut self, vcpu: &VcpuFd) -> Result<bool> {
        let events = vcpu.get_vcpu_events().to("read a vCPU's pending events")?;
        let state = vcpu.get_mp_state().to("read a vCPU's run state")?;
        let (exception, nmi) = (events.exception, events.nmi);
        let under_way =
            exception.injected | exception.pending | events.interrupt.injected | nmi.injected;
        let is_nmi_due = nmi.pending != 0 && nmi.masked == 0;
        self.is_cpus_turn |= events.interrupt.shadow != 0;
        self.is_clean = under_way == 0 && !is_nmi_due && state.mp_state == KVM_MP_STATE_RUNNABLE;
        Ok(self.is_clean)
    }

    fn interpret(&mut self, vcpu: &VcpuFd, cpu: &mut Cpu, pmu: &mut Pmu<'_, 'a>) -> Result<bool> {
        let Some(context) = cpu.context() else {
            return Ok(false);
        };
        let (ring, mut registers) = (cpu.ring(), cpu.registers());
        let mut headroom = Headroom {
            instructions: SLICE,
            records: SLICE,
        };
        if let Some(pmu) = pmu {
            headroom = pmu.followed().headroom(ring, cpu);
            headroom.instructions = headroom.instructions.min(SLICE);
        }
        let interpreter = self
            .interpreter
            .get_or_insert_with(|| Interpreter::new(&self.board.memory));
        let run = interpreter.run(
            &context,
            &mut registers,
            headroom,
            &mut self.branches,
            kick::is_snapshot_wanted,
        );
        self.was_sampled = kick::is_snapshot_wanted();
        self.is_cpus_turn = true;
        // A repeated string instruction can get part of the way.
        if registers == cpu.registers() && run.retired.instructions == 0 {
            return Ok(false);
        }
        cpu.set_registers(&registers);
        self.store(vcpu, cpu)?;
        self.window.is_in_shadow = run.is_in_shadow();
        self.retire(ring, run.retired, pmu);
        self.emit(vcpu, cpu, ring, ring, pmu)?;
        Ok(true)
    }

    /// Returns whether `instruction`, at RIP, was one of those that are done here.
    fn emulate(
        &mut self,
        vcpu: &VcpuFd,
        cpu: &mut Cpu,
        instruction: Instruction,
        pmu: &mut Pmu<'_, 'a>,
    ) -> Result<bool> {
        let (from, ring) = (cpu.pc().0, cpu.ring());
        match system::emulate(vcpu, cpu, instruction)? {
            Emulated::Not => return Ok(false),
            Emulated::Done => {}
            // Its handler may have left work for an interrupt, such as to wake a trace's reader.
            Emulated::EndedAnNmi => (self.is_cpus_turn, self.window.is_urgent) = (true, true),
        }
        self.store(vcpu, cpu)?;
        self.window.is_in_shadow = false;
        self.window.since_event += 1;
        if let Some(pmu) = pmu {
            pmu.retire(ring);
        }
        self.branches.push(Branch {
            from,
            to: cpu.pc().0,
        });
        self.emit(vcpu, cpu, ring, cpu.ring(), pmu).map(|()| true)
    }

    fn begin_step(&mut self, vcpu: &VcpuFd, cpu: &Cpu, pmu: Pmu<'_, 'a>) -> Result<()> {
        let step = Step::new(cpu);
        let Window {
            since_event,
            is_in_shadow,
            is_urgent,
        } = self.window;
        let is_handled_natively =
            self.gates.catches_returns && !self.wishes.all().contains(Rings::KERNEL);
        let is_due = !self.is_clean || is_urgent || is_handled_natively || since_event >= QUIET;
        if step.is_ours {
            self.debug
                .step(vcpu, is_due && !is_in_shadow && self.lifted.is_none())?;
        }
        if let Some(pmu) = pmu {
            pmu.take_credited();
        }
        self.step = Some(step);
        Ok(())
    }

    /// While KVM steps, it hides the trap flag. So it never does while the guest has set that.
    fn store(&mut self, vcpu: &VcpuFd, cpu: &mut Cpu) -> Result<()> {
        if cpu.regs.rflags & RFLAGS_TRAP != 0 {
            self.debug.release(vcpu)?;
        }
        cpu.write_back(vcpu)?;
        cpu.segments_changed = false;
        Ok(())
    }

    fn retire(&mut self, ring: Rings, retired: Retired, pmu: &mut Pmu<'_, 'a>) {
        self.window.since_event += retired.instructions;
        if let Some(pmu) = pmu {
            pmu.followed().credit(ring, retired);
        }
    }

    /// Passes on the branches so far, which all lead from one ring to another or the same.
    fn emit(
        &mut self,
        vcpu: &VcpuFd,
        cpu: &Cpu,
        from: Rings,
        to: Rings,
        pmu: &mut Pmu<'_, 'a>,
    ) -> Result<()> {
        if self.branches.is_empty() {
            return Ok(());
        }
        if let Some(pmu) = pmu {
            pmu.followed().record(&self.branches, from, to, cpu);
        }
        let heard = self
            .audience
            .hear(vcpu, cpu, &self.branches, from | to, self.wishes.traced());
        self.branches.clear();
        heard
    }
}

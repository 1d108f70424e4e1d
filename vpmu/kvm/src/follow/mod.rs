//! Follows a vCPU's instructions, for branch traces and exact counts.
//!
//! It takes turns: translated code or the interpreter runs what it can, and then the CPU runs one
//! instruction, or delivers an event. Every handler is hooked, so an event leads straight back here, where the
//! step's trap flag is taken out of its frame before the guest can see it. If only user mode is
//! wanted, the kernel then runs by itself until a hook on one of its returns.
//!
//! | Module | Job |
//! |---|---|
//! | `gates` | puts those hooks in place |
//! | `translated`, `cache` | run a program in the code cache |
//! | `step`, `debug`, `outcome` | have the CPU run an instruction, and find out what it did |
//! | `system` | does the instructions that cannot be stepped |
//! | `stack` | runs the branches that a sample is to have |
//! | `records` | runs the guest's loop over those branches |
//! | `state` | says where in those turns the vCPU is |
//! | `results`, `sinks` | pass the counts and branches on |

mod cache;
mod debug;
mod gates;
mod outcome;
mod records;
mod results;
mod sinks;
mod stack;
mod state;
mod step;
mod system;
mod translated;

use vm_memory::GuestMemoryMmap;
use vpmu_core::{Branch, BranchCounts, Headroom, Rings};
use vpmu_trace::{BlockCount, Instruction, Interpreter, Obstacle, Translator};

use crate::cpu::{Cpu, RFLAGS_TRAP};
use crate::driver::Driver;
use crate::error::Result;
use crate::hooks::{Hook, Hooks, Passage};
use crate::kick;
use crate::vcpu::Vcpu;
pub use cache::CachePlace;
pub(crate) use cache::CodeCache;
use debug::GuestDebug;
use gates::Gates;
use sinks::BranchSinks;
pub(crate) use sinks::Shared;
pub use sinks::{BranchSink, LastBranch};
pub(crate) use state::State;
pub(crate) use step::Event;
use step::Step;
use system::Emulated;

/// The most instructions between two chances for an interrupt.
const SLICE: u64 = 20_000;
/// The same where translated code will soon take over: after an instruction that has no
/// translation, and on a page that has none.
const SHORT_SLICES: [u64; 2] = [50, 2000];
/// A followed kernel's timer tick can take longer than its period. So after an event, interrupts
/// wait for this many instructions.
const QUIET: u64 = 50_000;

/// What a vCPU's thread is to do.
pub(crate) enum Next {
    Enter,
    /// The guest has moved on without KVM.
    Again,
    /// RIP is at this hook, which must be dispatched.
    AtHook(Hook),
}

/// The rings that are to be followed, by purpose.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
struct Wanted {
    counted: Rings,
    traced_by_guest: Rings,
    traced_by_host: Rings,
    /// The host counts their blocks.
    profiled: Rings,
}

impl Wanted {
    fn traced(self) -> Rings {
        self.traced_by_guest | self.traced_by_host
    }

    fn all(self) -> Rings {
        self.counted | self.profiled | self.traced()
    }
}

/// When interrupts may come.
#[derive(Default)]
struct Window {
    since_event: u64,
    is_in_shadow: bool,
    /// The next must not be late: it is a PMI, or the guest is waiting for it.
    is_urgent: bool,
}

type Pmu<'p, 'a> = Option<&'p mut Driver<'a>>;

/// How far `cpu` may run before the PMU has to be called.
fn headroom(cpu: &Cpu, pmu: &Pmu) -> Headroom {
    let unlimited = Headroom {
        instructions: u64::MAX,
        records: u64::MAX,
    };
    (pmu.as_ref()).map_or(unlimited, |pmu| pmu.engine.headroom(cpu.ring(), cpu))
}

/// Most vCPUs never need one. It is boxed since, on the stack, it would put the vCPU thread's outer
/// frames beyond what a host's sample copies.
struct LazyInterpreter<'a>(&'a GuestMemoryMmap, Option<Box<Interpreter<'a>>>);

impl<'a> LazyInterpreter<'a> {
    fn get(&mut self) -> &mut Interpreter<'a> {
        (self.1).get_or_insert_with(|| Box::new(Interpreter::new(self.0)))
    }
}

pub(crate) struct Follower<'a> {
    hooks: &'a Hooks,
    memory: &'a GuestMemoryMmap,
    pub(crate) state: State,
    wanted: Wanted,
    /// The registers, from when they are read until the next entry.
    cpu: Option<Cpu<'a>>,
    /// KVM is known to have no event under way, and the vCPU is not halted.
    is_clean: bool,
    /// The next instruction is for the CPU, not the interpreter.
    is_cpus_turn: bool,
    /// An interrupt has ended the last stay in the code cache as soon as it began.
    is_starved: bool,
    /// Since the last PMI, the interpreter has not got far in the guest's loop over its branch records.
    has_failed_at_records: bool,
    window: Window,
    was_sampled: bool,
    /// What has run and is yet to be passed on.
    branches: Vec<Branch>,
    blocks: Vec<BlockCount>,
    interpreter: LazyInterpreter<'a>,
    translator: Option<Translator<'a>>,
    debug: GuestDebug,
    gates: Gates,
    sinks: BranchSinks<'a>,
}

impl<'a> Follower<'a> {
    pub(crate) fn new(
        shared: &'a Shared,
        hooks: &'a Hooks,
        memory: &'a GuestMemoryMmap,
        is_linux: bool,
        vcpu: u16,
    ) -> Self {
        Self {
            state: State::default(),
            wanted: Wanted::default(),
            cpu: None,
            is_clean: false,
            is_cpus_turn: false,
            is_starved: false,
            has_failed_at_records: false,
            window: Window::default(),
            was_sampled: false,
            branches: Vec::new(),
            blocks: Vec::new(),
            interpreter: LazyInterpreter(memory, None),
            translator: (shared.cache.as_ref()).and_then(|cache| cache.translator(memory, vcpu)),
            debug: GuestDebug::default(),
            gates: Gates::default(),
            sinks: BranchSinks::new(shared, memory, is_linux, vcpu),
            hooks,
            memory,
        }
    }

    pub(crate) fn trace_into(&mut self, sink: Box<dyn BranchSink>) {
        self.sinks.host = Some(sink);
        self.wake();
    }

    /// Takes control before the next entry, if the guest has been running by itself.
    pub(crate) fn wake(&mut self) {
        self.state.wake();
    }

    /// The same if any ring is wanted, since the vCPU may be about to leave the kernel.
    pub(crate) fn expect_user_mode(&mut self) {
        if !self.wanted.all().is_empty() {
            self.wake();
        }
    }

    /// Whether nothing is being followed.
    pub(crate) fn is_idle(&self) -> bool {
        self.wanted.all().is_empty() && !self.is_translated()
    }

    /// Whether [`Self::prepare`] would leave the vCPU's events alone.
    pub(crate) fn stays_native(&mut self, pmu: &Driver) -> bool {
        matches!(self.state, State::Native { .. })
            && !pmu.has_lbr()
            && self.wishes(Some(pmu)) == self.wanted
    }

    #[inline]
    fn wishes(&mut self, pmu: Option<&Driver>) -> Wanted {
        let (counted, traced_by_guest) = pmu.map(Driver::followed_rings).unwrap_or_default();
        let (traced_by_host, profiled) = self.sinks.rings();
        Wanted {
            traced_by_host,
            profiled,
            counted,
            traced_by_guest,
        }
    }

    pub(crate) fn take_was_sampled(&mut self) -> bool {
        std::mem::take(&mut self.was_sampled)
    }

    /// Forgets the guest, which is about to boot again, and ends the host's trace of it.
    pub(crate) fn reset(&mut self, vcpu: &dyn Vcpu) -> Result<()> {
        self.gates.disarm(self.hooks);
        self.debug.release(vcpu)?;
        let sinks = &self.sinks;
        *self = Self::new(
            sinks.shared,
            self.hooks,
            self.memory,
            sinks.is_linux,
            sinks.vcpu,
        );
        Ok(())
    }

    /// Call when the VM has ended.
    pub(crate) fn end(mut self, vcpu: &dyn Vcpu) -> Result<()> {
        (self.sinks).save_last_branches(vcpu, !self.wanted.traced().is_empty())
    }

    /// Call before each entry, after the PMU has sent its PMI.
    #[inline]
    pub(crate) fn prepare(
        &mut self,
        vcpu: &mut dyn Vcpu,
        passage: &mut Passage,
        mut pmu: Pmu<'_, 'a>,
        has_pmi: bool,
    ) -> Result<Next> {
        let wanted = self.wishes(pmu.as_deref());
        self.has_failed_at_records &= !has_pmi;
        if self.is_translated() {
            // What has run so far is passed on under the old wishes.
            if self.wanted != wanted {
                vcpu.exit_immediately();
            }
            return self.enter(vcpu, passage);
        }
        let awaits_stack = pmu.as_deref_mut().and_then(Driver::awaited_stack).is_some();
        if std::mem::replace(&mut self.wanted, wanted) != wanted || awaits_stack {
            self.wake();
        }
        match self.state {
            State::Native { .. } => self.enter(vcpu, passage),
            _ => self.follow(vcpu, passage, pmu, has_pmi),
        }
    }

    #[inline(never)]
    fn follow(
        &mut self,
        vcpu: &mut dyn Vcpu,
        passage: &mut Passage,
        mut pmu: Pmu<'_, 'a>,
        has_pmi: bool,
    ) -> Result<Next> {
        if has_pmi {
            (self.window.is_urgent, self.is_cpus_turn, self.is_clean) = (true, true, false);
        }
        if matches!(self.state, State::FinishingIo(_)) {
            vcpu.exit_immediately();
            return self.enter(vcpu, passage);
        }

        let mut cpu = self.take_cpu(vcpu)?;
        passage.lower_if_past(&cpu);
        let is_in_hook = passage.is_lifted();
        let must_follow = self.must_follow(vcpu, &cpu, is_in_hook)?;
        let next = match pmu.as_deref_mut().and_then(Driver::awaited_stack) {
            Some((_, filter)) => {
                Some(self.gather_stack(vcpu, &mut cpu, filter, is_in_hook, &mut pmu)?)
            }
            None if must_follow && !is_in_hook => self.advance(vcpu, &mut cpu, &mut pmu)?,
            None => None,
        };
        if let Some(next) = next {
            self.cpu = Some(cpu);
            return match next {
                Next::Enter => self.enter(vcpu, passage),
                next => Ok(next),
            };
        }
        passage.finish_out(vcpu, &cpu)?;
        self.state = match must_follow {
            true => State::Stepping(self.begin_step(vcpu, &cpu, is_in_hook, pmu)?),
            false => self.let_go(vcpu).map(|()| State::default())?,
        };
        self.enter(vcpu, passage)
    }

    pub(crate) fn take_cpu(&mut self, vcpu: &dyn Vcpu) -> Result<Cpu<'a>> {
        (self.cpu.take()).map_or_else(|| Cpu::read(vcpu, self.memory), Ok)
    }

    /// Saves reading the registers again before the next entry.
    pub(crate) fn keep_cpu(&mut self, cpu: Cpu<'a>) {
        self.cpu = Some(cpu);
    }

    #[inline]
    fn enter(&mut self, vcpu: &mut dyn Vcpu, passage: &mut Passage) -> Result<Next> {
        if let Some(cpu) = &self.cpu {
            passage.finish_out(vcpu, cpu)?;
            self.cpu = None;
        }
        self.is_clean = false;
        Ok(Next::Enter)
    }

    fn must_follow(&mut self, vcpu: &dyn Vcpu, cpu: &Cpu, is_in_hook: bool) -> Result<bool> {
        let wanted = self.wanted;
        if wanted.all().is_empty() {
            self.gates.disarm(self.hooks);
            return Ok(is_in_hook);
        }
        let entry_text = (self.sinks.inspector(vcpu, cpu)?).and_then(|linux| linux.entry_text());
        let catches_returns = self.gates.arm(self.hooks, cpu, entry_text)?;
        if is_in_hook || !catches_returns || wanted.all().contains(Rings::KERNEL) {
            return Ok(true);
        }
        Ok(match &mut self.sinks.host {
            _ if cpu.ring() == Rings::KERNEL => false,
            Some(sink) if (wanted.counted | wanted.traced_by_guest).is_empty() => {
                sink.covers_current_task(self.memory, &cpu.state(vcpu)?)
            }
            _ => true,
        })
    }

    /// Lets the guest run by itself.
    fn let_go(&mut self, vcpu: &dyn Vcpu) -> Result<()> {
        self.window = Window::default();
        self.debug.forget_breakpoints();
        self.debug.release(vcpu)
    }

    /// Runs as much as can be run here. `None` if the next instruction is for the CPU.
    fn advance(
        &mut self,
        vcpu: &dyn Vcpu,
        cpu: &mut Cpu,
        pmu: &mut Pmu<'_, 'a>,
    ) -> Result<Option<Next>> {
        let has_breakpoints = self.debug.has_breakpoints(vcpu)?;
        if !self.is_clean && !self.check_clean(vcpu, cpu.ring())? {
            return Ok(None);
        }
        if let Some(hook) = self.hooks.in_place_at(cpu.pc(), &cpu.space) {
            return Ok(Some(Next::AtHook(hook)));
        }
        let only_steps = !self.debug.watches_only_writes(vcpu)?
            || pmu.as_ref().is_some_and(|pmu| pmu.only_steps());
        if !self.is_cpus_turn && !only_steps {
            let mut headroom = headroom(cpu, pmu);
            let mut slice = SLICE;
            if self.may_translate(cpu) {
                slice = match self.enter_cache(vcpu, cpu, headroom, pmu)? {
                    None => return Ok(Some(Next::Enter)),
                    Some(Obstacle::Instruction) => SHORT_SLICES[0],
                    Some(_) => SHORT_SLICES[1],
                };
            }
            headroom.instructions = headroom.instructions.min(slice);
            if !has_breakpoints && self.interpret(vcpu, cpu, headroom, pmu)? {
                return Ok(Some(Next::Again));
            }
        }
        let has_moved = self.emulate(vcpu, cpu, cpu.instruction(), pmu)?;
        Ok(has_moved.then_some(Next::Again))
    }

    fn check_clean(&mut self, vcpu: &dyn Vcpu, ring: Rings) -> Result<bool> {
        let events = vcpu.events()?;
        // User mode cannot halt.
        let is_runnable = ring == Rings::USER || vcpu.is_runnable()?;
        let (exception, nmi) = (events.exception, events.nmi);
        let under_way =
            exception.injected | exception.pending | events.interrupt.injected | nmi.injected;
        let is_nmi_due = nmi.pending != 0 && nmi.masked == 0;
        self.is_cpus_turn |= events.interrupt.shadow != 0;
        self.is_clean = under_way == 0 && !is_nmi_due && is_runnable;
        Ok(self.is_clean)
    }

    fn interpret(
        &mut self,
        vcpu: &dyn Vcpu,
        cpu: &mut Cpu,
        headroom: Headroom,
        pmu: &mut Pmu<'_, 'a>,
    ) -> Result<bool> {
        let Some(context) = cpu.interpreter_context() else {
            return Ok(false);
        };
        let (ring, mut registers) = (cpu.ring(), cpu.registers());
        let interpreter = self.interpreter.get();
        let blocks = self
            .wanted
            .profiled
            .contains(ring)
            .then_some(&mut self.blocks);
        let run = interpreter.run_and_count(
            &context,
            &mut registers,
            headroom,
            &mut self.branches,
            blocks,
            kick::is_sample_wanted,
        );
        self.was_sampled = kick::is_sample_wanted();
        self.is_cpus_turn = true;
        // A repeated string instruction can get part of the way.
        if registers == cpu.registers() && run.retired.instructions == 0 {
            self.blocks.clear();
            return Ok(false);
        }
        cpu.set_registers(&registers);
        self.store(vcpu, cpu)?;
        self.window.is_in_shadow = run.is_in_shadow();
        self.retire(ring, run.retired.instructions, &run.branch_counts, pmu);
        self.emit(vcpu, cpu, ring, ring, pmu)?;
        Ok(true)
    }

    /// Returns whether `instruction`, at RIP, was one of those that are done here.
    fn emulate(
        &mut self,
        vcpu: &dyn Vcpu,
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
        self.profile_one(ring, from, BranchCounts::default());
        if let Some(pmu) = pmu {
            pmu.retire(ring);
        }
        self.branches.push(Branch {
            from,
            to: cpu.pc().0,
        });
        self.emit(vcpu, cpu, ring, cpu.ring(), pmu).map(|()| true)
    }

    fn begin_step(
        &mut self,
        vcpu: &dyn Vcpu,
        cpu: &Cpu,
        is_in_hook: bool,
        pmu: Pmu<'_, 'a>,
    ) -> Result<Step> {
        let step = Step::new(cpu);
        let Window {
            since_event,
            is_in_shadow,
            is_urgent,
        } = self.window;
        let is_handled_natively =
            self.gates.catches_returns && !self.wanted.all().contains(Rings::KERNEL);
        let is_due = !self.is_clean || is_urgent || is_handled_natively || since_event >= QUIET;
        if step.is_ours {
            self.debug
                .step(vcpu, is_due && !is_in_shadow && !is_in_hook)?;
        }
        if let Some(pmu) = pmu {
            pmu.take_credited();
        }
        Ok(step)
    }

    /// Writes the registers back. KVM hides the trap flag while it single-steps, so stepping ends
    /// first if the guest has set that flag.
    pub(crate) fn store(&mut self, vcpu: &dyn Vcpu, cpu: &mut Cpu) -> Result<()> {
        if cpu.regs.rflags & RFLAGS_TRAP != 0 {
            self.debug.release(vcpu)?;
        }
        cpu.write_back(vcpu)?;
        cpu.segments_changed = false;
        Ok(())
    }
}

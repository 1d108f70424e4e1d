//! A guest under some VMM, with counters on all the processes that run it.

use std::io::{BufRead, BufReader, Write};
use std::ops::{Div, Sub};
use std::process::{Child, ChildStdout, Stdio};
use std::time::{Duration, Instant};

use tallyvm_images::lab::Flavour;
use tallyvm_tests::cpu::all_retired;
use tallyvm_tests::host;
use vpmu_perf::{Event, Scope, abi};

/// The smaller size takes at least this long. The lab's clock is steady, and a real host's needs more.
const SHORTEST_RUN: Duration = Duration::from_millis(3);
const LONGER_ON_SILICON: u32 = 50;
/// A sample or a turn of the multiplexer costs so little that with fewer, the host's periodic work
/// would move the figure by up to a quarter.
const FEWEST_SPINS: u64 = 160;
/// Waking eight vCPUs costs as much as hundreds of reads.
const FEWEST_READS: u64 = 2048;
const LARGER: u64 = 4;
const REPEATS: usize = 3;

/// What was spent.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Cost {
    pub(crate) instructions: f64,
    /// Those of them that a counter saw. It stands still while perf reprograms the PMU.
    pub(crate) counted: f64,
    pub(crate) cycles: f64,
    pub(crate) exits: f64,
    pub(crate) user_exits: f64,
    pub(crate) seconds: f64,
    pub(crate) nmis: f64,
}

impl Cost {
    pub(crate) fn zip(self, other: Self, join: impl Fn(f64, f64) -> f64) -> Self {
        Self {
            instructions: join(self.instructions, other.instructions),
            counted: join(self.counted, other.counted),
            cycles: join(self.cycles, other.cycles),
            exits: join(self.exits, other.exits),
            user_exits: join(self.user_exits, other.user_exits),
            seconds: join(self.seconds, other.seconds),
            nmis: join(self.nmis, other.nmis),
        }
    }
}

impl Sub for Cost {
    type Output = Self;

    fn sub(self, other: Self) -> Self {
        self.zip(other, |a, b| a - b)
    }
}

impl Div<f64> for Cost {
    type Output = Self;

    fn div(self, by: f64) -> Self {
        self.zip(self, |a, _| a / by)
    }
}

/// Counts in the calling thread, and in whatever that starts from now on.
fn inherited(kind: u32, config: u64) -> Option<Event> {
    let mut attributes = vpmu_perf::attributes(kind, config);
    attributes.set_inherit(1);
    attributes.set_pinned(1);
    Event::open(attributes, Scope::Caller).ok()
}

fn tracepoint(name: &str) -> Option<Event> {
    let id = std::fs::read_to_string(format!("/sys/kernel/tracing/events/kvm/{name}/id")).ok()?;
    let event = inherited(abi::PERF_TYPE_TRACEPOINT, id.trim().parse().ok()?)?;
    event.set_enabled(false).ok().map(|()| event)
}

pub(crate) struct Subject {
    vmm: Child,
    stdout: BufReader<ChildStdout>,
    instructions: Option<Event>,
    retired_before: f64,
    cycles: Option<Event>,
    exits: [Option<Event>; 2],
    /// From the launch to the guest's first command.
    pub(crate) launch: Cost,
}

impl Subject {
    /// `vmm` runs the command that follows it in a guest. A lab needs no counter to measure it.
    pub(crate) fn boot(vmm: &str, has_counter: bool) -> Self {
        let hardware =
            |event: u32| has_counter.then(|| inherited(abi::PERF_TYPE_HARDWARE, event.into()))?;
        let instructions = hardware(abi::PERF_COUNT_HW_INSTRUCTIONS);
        // The lab's are made up, and would cost a counter.
        let cycles =
            (Flavour::current().is_none()).then(|| hardware(abi::PERF_COUNT_HW_CPU_CYCLES));
        let exits = ["kvm_exit", "kvm_userspace_exit"].map(tracepoint);
        let (start, retired_before) = (Instant::now(), all_retired().unwrap_or_default());
        let mut command = host::shell(&format!("exec {vmm} -- sh -c 'echo done 0; exec sh'"));
        let mut vmm = command
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .spawn()
            .unwrap();
        let mut subject = Self {
            stdout: BufReader::new(vmm.stdout.take().unwrap()),
            cycles: cycles.flatten(),
            launch: Cost::default(),
            vmm,
            instructions,
            retired_before,
            exits,
        };
        subject.launch = subject.await_answer(start);
        subject
    }

    /// Leaves the whole PMU to the guest.
    pub(crate) fn free_counter(&mut self) {
        self.instructions = None;
    }

    pub(crate) fn pid(&self) -> u32 {
        self.vmm.id()
    }

    fn await_answer(&mut self, start: Instant) -> Cost {
        let mut line = String::new();
        self.stdout.read_line(&mut line).unwrap();
        let nmis = line
            .strip_prefix("done ")
            .expect("the guest has ended")
            .trim()
            .parse()
            .unwrap();
        let count = |event: &Option<Event>| {
            event
                .as_ref()
                .and_then(Event::read)
                .map_or(f64::NAN, |[count]| count as f64)
        };
        let counted = count(&self.instructions);
        Cost {
            instructions: all_retired().map_or(counted, |all| all - self.retired_before),
            counted,
            cycles: count(&self.cycles),
            exits: count(&self.exits[0]),
            user_exits: count(&self.exits[1]),
            seconds: start.elapsed().as_secs_f64(),
            nmis,
        }
    }

    fn tell(&mut self, line: &str, start: Instant) -> Cost {
        writeln!(self.vmm.stdin.as_ref().unwrap(), "{line}").unwrap();
        self.await_answer(start)
    }

    fn run(&mut self, work: &str, units: u64) -> Cost {
        let start = Instant::now();
        let before = self.tell("nothing 0", start);
        self.tell(&format!("{work} {units}"), start) - before
    }

    /// The cost of one unit of `work` under `tool`, several times over. Tracing exits adds to their
    /// cost, so they have a run of their own, which comes last.
    pub(crate) fn measure(&mut self, tool: &str, work: &str) -> Vec<Cost> {
        let fewest = match work {
            "spin" => FEWEST_SPINS,
            "read" | "read-clock" => FEWEST_READS,
            _ => 16,
        };
        self.measure_from(tool, work, fewest)
    }

    /// The same, with a smaller size of at least `small` units.
    pub(crate) fn measure_from(&mut self, tool: &str, work: &str, mut small: u64) -> Vec<Cost> {
        self.tell(&format!("{tool} costs; echo done 0"), Instant::now());
        let shortest = SHORTEST_RUN * Flavour::current().map_or(LONGER_ON_SILICON, |_| 1);
        let fixed = [(); 2].map(|()| self.run(work, 8).seconds)[1];
        while self.run(work, small).seconds < fixed + shortest.as_secs_f64() {
            small *= 2;
        }
        let one = |this: &mut Self| {
            (this.run(work, LARGER * small) - this.run(work, small)) / ((LARGER - 1) * small) as f64
        };
        let mut costs = Vec::from_iter((0..REPEATS).map(|_| one(self)));
        let trace = |this: &Self, on| {
            this.exits
                .iter()
                .flatten()
                .for_each(|it| it.set_enabled(on).unwrap())
        };
        trace(self, true);
        costs.push(one(self));
        trace(self, false);
        self.tell("end 0", Instant::now());
        costs
    }
}

impl Drop for Subject {
    fn drop(&mut self) {
        // Waiting closes its input, which ends the shell.
        self.vmm.wait().unwrap();
    }
}

//! The guest's half: it measures what it is asked to, and judges nothing.

use std::arch::x86_64::__cpuid;
use std::hint::black_box;
use std::io::{self, Write};

use anyhow::Context;
use serde::{Deserialize, Serialize};
use tallyvm_machine::control::{receive, send};
use vpmu_perf::{Event, Ring, Scope, abi, attributes};

use super::loops::{light, split};

/// The turns of the loop that is counted.
pub(super) const TURNS: u64 = 1_000_000;
/// The branches that the traced loop takes.
pub(super) const TRACED_BRANCHES: u64 = 1000;
/// The VM exits of [`Probe::CountExits`].
const EXITS: u64 = 20;
/// The guest's name for this process, whatever its file is called.
pub(super) const COMM: &str = "tallyvm-verify";

const RING_PAGES: usize = 64;
/// The bits that every PMU's RDPMC has.
const RDPMC_MASK: u64 = (1 << 40) - 1;

/// One of perf's generic events.
#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
pub(super) enum Generic {
    Cycles,
    Instructions,
    Branches,
}

/// A request, and the numbers that answer it.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub(super) enum Probe {
    /// None.
    Ping,
    /// What [`TURNS`] turns add to an event in user mode.
    Count(Generic),
    /// The cycles of ten times as many, in both rings.
    CountCycles,
    /// What a CPUID adds to the instructions of both rings.
    CountExits,
    /// Samples [`split`] for about so many periods: the rounds, the event's count, all samples,
    /// and those in the heavy loop.
    Sample {
        event: Generic,
        period: u64,
        periods: u64,
    },
    /// 1 if programs are allowed RDPMC.
    MayUseRdpmc,
    /// What [`TURNS`] turns add to the instructions, by RDPMC.
    CountByRdpmc,
    /// In how many of so many tries RDPMC gives cycles between two reads by system call.
    CompareRdpmc(u64),
    /// How often BTS has the loop's branch.
    Trace,
    /// Runs so many rounds of [`split`]. None.
    Work(u64),
}

pub(super) type Answer = Result<Vec<i64>, String>;

/// Answers the probes on stdin until it ends.
pub(crate) fn serve() -> anyhow::Result<()> {
    std::fs::write("/proc/self/comm", COMM).context("cannot name this process")?;
    while let Ok(probe) = receive::<Probe>(&mut io::stdin()) {
        let answer: Answer = measure(probe).map_err(|error| format!("{error:#}"));
        send(&mut io::stdout(), &answer)?;
        io::stdout().flush()?;
    }
    Ok(())
}

fn measure(probe: Probe) -> anyhow::Result<Vec<i64>> {
    Ok(match probe {
        Probe::Ping => vec![],
        Probe::Count(event) => {
            let event = open(in_user_mode(event))?;
            vec![cost_of_turns(|| read(&event))?]
        }
        Probe::CountCycles => {
            let event = open(in_both_rings(Generic::Cycles))?;
            light(10 * TURNS);
            vec![read(&event)? as i64]
        }
        Probe::CountExits => vec![cost_of_exits()?],
        Probe::Sample {
            event,
            period,
            periods,
        } => sample(event, period, periods)?.map(|n| n as i64).into(),
        Probe::MayUseRdpmc => {
            let setting = std::fs::read_to_string("/sys/bus/event_source/devices/cpu/rdpmc");
            vec![(!setting.is_ok_and(|setting| setting.trim() == "0")).into()]
        }
        Probe::CountByRdpmc => {
            let event = open(in_user_mode(Generic::Instructions))?;
            let ring = Ring::new(&event, 1)?;
            vec![cost_of_turns(|| rdpmc(&ring))?]
        }
        Probe::CompareRdpmc(tries) => vec![compare_rdpmc(tries)?],
        Probe::Trace => vec![trace()?],
        Probe::Work(rounds) => {
            (0..rounds).for_each(|round| _ = split(round));
            vec![]
        }
    })
}

fn in_both_rings(event: Generic) -> abi::perf_event_attr {
    let config = match event {
        Generic::Cycles => abi::PERF_COUNT_HW_CPU_CYCLES,
        Generic::Instructions => abi::PERF_COUNT_HW_INSTRUCTIONS,
        Generic::Branches => abi::PERF_COUNT_HW_BRANCH_INSTRUCTIONS,
    };
    attributes(abi::PERF_TYPE_HARDWARE, config.into())
}

fn in_user_mode(event: Generic) -> abi::perf_event_attr {
    let mut attributes = in_both_rings(event);
    attributes.set_exclude_kernel(1);
    attributes
}

fn open(attributes: abi::perf_event_attr) -> anyhow::Result<Event> {
    Event::open(attributes, Scope::Caller).context("perf_event_open")
}

fn read(event: &Event) -> anyhow::Result<u64> {
    let [count] = event.read().context("the event cannot be read")?;
    Ok(count)
}

fn rdpmc(ring: &Ring) -> anyhow::Result<u64> {
    ring.live_count().context("the guest offers no RDPMC")
}

/// What `work` and the reading itself add to a count, in each of so many runs, least first.
fn costs(
    runs: usize,
    count: &impl Fn() -> anyhow::Result<u64>,
    work: impl Fn(u64),
    amount: u64,
) -> anyhow::Result<Vec<i64>> {
    let run = |_| {
        let before = count()?;
        work(black_box(amount));
        Ok((count()?.wrapping_sub(before) & RDPMC_MASK) as i64)
    };
    let mut costs = (0..runs).map(run).collect::<anyhow::Result<Vec<_>>>()?;
    costs.sort_unstable();
    Ok(costs)
}

/// Subtracting a run of one turn leaves the loop alone. The median leaves out a run that had page
/// faults or was preempted.
fn cost_of_turns(count: impl Fn() -> anyhow::Result<u64>) -> anyhow::Result<i64> {
    const RUNS: usize = 5;
    let median = |turns| anyhow::Ok(costs(RUNS, &count, |n| _ = light(n), turns)?[RUNS / 2]);
    Ok(median(1 + TURNS)? - median(1)?)
}

/// The least of many runs is one without a timer tick.
fn cost_of_exits() -> anyhow::Result<i64> {
    const RUNS: usize = 50;
    let event = open(in_both_rings(Generic::Instructions))?;
    let exit = |times| (0..times).for_each(|_| _ = black_box(__cpuid(0)));
    let least = |exits| anyhow::Ok(costs(RUNS, &|| read(&event), exit, exits)?[0]);
    Ok((least(EXITS)? - least(0)?) / EXITS as i64)
}

fn compare_rdpmc(tries: u64) -> anyhow::Result<i64> {
    let event = open(in_both_rings(Generic::Cycles))?;
    let ring = Ring::new(&event, 1)?;
    let mut between = 0;
    for _ in 0..tries {
        let before = read(&event)?;
        light(TURNS);
        let by_rdpmc = rdpmc(&ring)?.wrapping_sub(before) & RDPMC_MASK;
        between += i64::from((1..=read(&event)?.saturating_sub(before)).contains(&by_rdpmc));
    }
    Ok(between)
}

/// An event that is yet to be enabled, and whose samples have `fields`.
fn open_sampler(event: Generic, period: u64, fields: u32) -> anyhow::Result<(Event, Ring)> {
    let mut attributes = in_user_mode(event);
    attributes.__bindgen_anon_1.sample_period = period;
    attributes.sample_type = fields.into();
    attributes.set_disabled(1);
    let event = open(attributes)?;
    let ring = Ring::new(&event, RING_PAGES)?;
    Ok((event, ring))
}

fn take_samples(ring: &mut Ring) -> Vec<Vec<u64>> {
    let mut samples = Vec::new();
    ring.drain(|header, body| {
        if header.type_ == abi::PERF_RECORD_SAMPLE {
            let words = body.as_chunks().0.iter();
            samples.push(words.map(|word| u64::from_ne_bytes(*word)).collect());
        }
    });
    samples
}

fn sample(event: Generic, period: u64, periods: u64) -> anyhow::Result<[u64; 4]> {
    let (event, mut ring) = open_sampler(event, period, abi::PERF_SAMPLE_IP)?;
    event.set_enabled(true)?;
    let (mut rounds, mut count) = (0, 0);
    let heavy = loop {
        let [heavy, _] = split(rounds);
        rounds += 1;
        let before = std::mem::replace(&mut count, read(&event)?);
        // A counter that stands still would never get there.
        if count >= period * periods || count == before {
            break heavy;
        }
    };
    event.set_enabled(false)?;
    let samples = take_samples(&mut ring);
    let in_heavy = samples.iter().filter(|sample| heavy.contains(sample[0]));
    Ok([rounds, count, samples.len() as u64, in_heavy.count() as u64])
}

/// Linux uses BTS for branches with a period of one, which is how GDB asks for it.
fn trace() -> anyhow::Result<i64> {
    let fields = abi::PERF_SAMPLE_IP | abi::PERF_SAMPLE_ADDR;
    let (event, mut ring) = open_sampler(Generic::Branches, 1, fields)?;
    event.set_enabled(true)?;
    let traced = light(TRACED_BRANCHES + 1);
    event.set_enabled(false)?;
    let mut branches = take_samples(&mut ring);
    branches.retain(|branch| branch[..] == [traced.jnz, traced.dec]);
    Ok(branches.len() as i64)
}

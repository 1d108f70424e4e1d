//! `tallyvm doctor --verify`: boots guests, and holds what they measure against known answers.
//!
//! The first guest has the default vPMU. The second has what that may lack, BTS and the exact
//! source, and takes no counters from the host's profiler.

mod guest;
mod loops;
mod probes;
mod profiler;
mod report;

use std::process::ExitCode;
use std::time::{Duration, Instant};

use tallyvm_machine::control::Sampling;

use crate::{process, vms};
use guest::Guest;
use loops::{INSTRUCTIONS_PER_TURN, split_instructions};
pub(super) use probes::serve;
use probes::{Generic, Probe, TRACED_BRANCHES, TURNS};
use report::{Expected, Report};

const INSTRUCTIONS: i64 = (INSTRUCTIONS_PER_TURN * TURNS) as i64;
const BRANCHES: i64 = TURNS as i64;
/// Many CPUs count an instruction and a branch for each interrupt, fault and VM exit. The loop
/// takes about a millisecond, and so has only a few.
const OVERCOUNT: i64 = 100;
/// The loop around a CPUID has about 10 instructions, and KVM's handler has more than 500.
const MOST_PER_EXIT: i64 = 100;

const INSTRUCTION_PERIOD: u64 = 2_000_003;
/// Long enough for an emulated host's handler to stay under the rate cap.
const CLOCK_PERIOD: u64 = 20_000_003;
const HEAVY_PERCENT: i64 = 75;

const NO_COUNTERS: &str = "needs hardware counters; see `tallyvm doctor`";

pub(super) fn run(as_json: bool) -> anyhow::Result<ExitCode> {
    let mut report = Report::new();
    let mut has_counters = false;
    with_guest(&mut report, "boot", &["--vpmu"], |report, guest| {
        has_counters = guest.vpmu()?.source == "hardware";
        check_counting(report, guest, has_counters);
        check_sampling(report, guest, has_counters);
        check_rdpmc(report, guest, has_counters)
    });
    // Linux has no BTS with page-table isolation on.
    let exact = ["--vpmu=model=intel,source=exact", "--append=pti=off"];
    with_guest(&mut report, "boot-exact", &exact, |report, guest| {
        check_profiler(report, guest, has_counters);
        check_following(report, guest);
        Ok(())
    });
    process::print(&match as_json {
        true => crate::text::json(&report)?,
        false => report.text()?,
    })?;
    Ok(ExitCode::from(u8::from(!report.ok)))
}

/// A guest that does not start, or does not last, fails under `name`.
fn with_guest(
    report: &mut Report,
    name: &'static str,
    options: &[&str],
    checks: impl FnOnce(&mut Report, &mut Guest) -> anyhow::Result<()>,
) {
    log::info!("checking a guest with {}", options[0]);
    let vpmu = Guest::boot(options).and_then(|mut guest| {
        checks(report, &mut guest)?;
        guest.vpmu()
    });
    match vpmu {
        Ok(vpmu) => report.add_guest(vpmu),
        Err(error) => report.fail(&[name], &error),
    }
}

fn check(
    report: &mut Report,
    guest: &mut Guest,
    name: &'static str,
    probe: Probe,
    expected: Expected,
) {
    match guest.ask(probe) {
        Ok([measured]) => report.judge(name, expected, measured),
        Err(error) => report.fail(&[name], &error),
    }
}

fn percent(part: i64, whole: i64) -> i64 {
    (100 * part + whole / 2).checked_div(whole).unwrap_or(0)
}

fn check_counting(report: &mut Report, guest: &mut Guest, has_counters: bool) {
    // No CPU takes ten turns in a cycle, or in a tick of its TSC.
    check(
        report,
        guest,
        "cycles",
        Probe::CountCycles,
        Expected::at_least(TURNS as i64),
    );
    for (name, probe, expected) in [
        (
            "instructions",
            Probe::Count(Generic::Instructions),
            Expected::around(INSTRUCTIONS, OVERCOUNT),
        ),
        (
            "branches",
            Probe::Count(Generic::Branches),
            Expected::around(BRANCHES, OVERCOUNT),
        ),
        (
            "guest-only",
            Probe::CountExits,
            Expected::at_most(MOST_PER_EXIT),
        ),
    ] {
        match has_counters {
            true => check(report, guest, name, probe, expected),
            false => report.skip(&[name], NO_COUNTERS),
        }
    }
}

/// A period of instructions gives a known number of samples. Skid moves each by a few hundred
/// instructions, in loops of millions.
fn expected_samples(instructions: u64) -> Expected {
    let samples = (instructions / INSTRUCTION_PERIOD) as i64;
    Expected::around(samples, samples / 50 + 1)
}

/// Time is spent less evenly than instructions are.
fn expected_share(has_counters: bool) -> Expected {
    Expected::around(HEAVY_PERCENT, if has_counters { 4 } else { 10 })
}

fn check_sampling(report: &mut Report, guest: &mut Guest, has_counters: bool) {
    const NAMES: [&str; 2] = ["samples", "sample-share"];
    let (event, period, periods) = match has_counters {
        true => (Generic::Instructions, INSTRUCTION_PERIOD, 200),
        false => (Generic::Cycles, CLOCK_PERIOD, 300),
    };
    let [rounds, count, samples, heavy] = match guest.ask(Probe::Sample {
        event,
        period,
        periods,
    }) {
        Ok(numbers) => numbers,
        Err(error) => return report.fail(&NAMES, &error),
    };
    let expected = if has_counters {
        expected_samples(split_instructions(rounds as u64))
    } else {
        // A timer that fires late stands for several periods.
        let periods = (count / period as i64).max(periods as i64);
        Expected::between(periods * 4 / 5, periods + 1)
    };
    report.judge(NAMES[0], expected, samples);
    report.judge(
        NAMES[1],
        expected_share(has_counters),
        percent(heavy, samples),
    );
}

fn check_rdpmc(report: &mut Report, guest: &mut Guest, has_counters: bool) -> anyhow::Result<()> {
    const NAMES: [&str; 2] = ["rdpmc", "rdpmc-instructions"];
    const TRIES: u8 = 10;
    if guest.ask(Probe::MayUseRdpmc)? == [0] {
        report.skip(
            &NAMES,
            "it is off for programs on this host; see `tallyvm doctor`",
        );
        return Ok(());
    }
    let (probe, always) = (
        Probe::CompareRdpmc(TRIES.into()),
        Expected::around(TRIES.into(), 0),
    );
    check(report, guest, NAMES[0], probe, always);
    let expected = Expected::around(INSTRUCTIONS, OVERCOUNT);
    match has_counters {
        true => check(report, guest, NAMES[1], Probe::CountByRdpmc, expected),
        false => report.skip(&NAMES[1..], NO_COUNTERS),
    }
    Ok(())
}

/// The follower has no overcounts.
fn check_following(report: &mut Report, guest: &mut Guest) {
    for (name, probe, answer) in [
        (
            "exact-instructions",
            Probe::Count(Generic::Instructions),
            INSTRUCTIONS,
        ),
        ("exact-branches", Probe::Count(Generic::Branches), BRANCHES),
        ("bts", Probe::Trace, TRACED_BRANCHES as i64),
    ] {
        check(report, guest, name, probe, Expected::around(answer, 0));
    }
}

fn check_profiler(report: &mut Report, guest: &mut Guest, has_counters: bool) {
    const NAMES: [&str; 4] = [
        "profiler-samples",
        "profiler-process",
        "profiler-stacks",
        "profiler-share",
    ];
    const ROUNDS: u64 = 10;
    /// On the clock: enough for 400 samples at the lab's rate.
    const LEAST_TIME: Duration = Duration::from_secs(2);
    let is_allowed = vpmu_perf::paranoia().is_some_and(|level| level <= 1 || super::may_monitor());
    if !is_allowed && !vms::labs_are_the_hosts() {
        return report.skip(&NAMES, "needs kernel.perf_event_paranoid=1, or root");
    }
    let sampling = Sampling {
        event: Some(
            if has_counters {
                "instructions"
            } else {
                "cpu-clock"
            }
            .into(),
        ),
        period: has_counters.then_some(INSTRUCTION_PERIOD),
        ..Sampling::default()
    };
    let mut start = None;
    let is_enough =
        || has_counters || start.get_or_insert_with(Instant::now).elapsed() > LEAST_TIME;
    let samples = match profiler::record(guest, sampling, ROUNDS, is_enough) {
        Ok(samples) => samples,
        Err(error) => return report.fail(&NAMES, &error),
    };
    let expected = match has_counters {
        true => expected_samples(split_instructions(ROUNDS)),
        false => Expected::at_least(1),
    };
    report.judge(NAMES[0], expected, samples.all);
    report.judge(
        NAMES[1],
        Expected::at_least(95),
        percent(samples.ours, samples.all),
    );
    if !profiler::has_symbols() {
        return report.skip(&NAMES[2..], "needs a tallyvm that is not stripped");
    }
    report.judge(
        NAMES[2],
        Expected::at_least(95),
        percent(samples.whole, samples.all),
    );
    report.judge(
        NAMES[3],
        expected_share(has_counters),
        percent(samples.heavy, samples.all),
    );
}

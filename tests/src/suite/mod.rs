//! Runs a suite on the right host, times each test, and shows what cannot run there as ignored.

mod needs;
mod outcome;
mod selection;

use std::env;
use std::panic::{self, AssertUnwindSafe};
use std::process::ExitCode;
use std::time::Instant;

use clap::Parser;
use tallyvm_images::lab::Flavour;

use crate::lab::{CHANGES, Lab, quote, uses_labs};
use crate::{Guest, host};
pub use needs::Needs;
pub use outcome::{Outcome, Verdict};
pub use selection::Selection;

/// Where benchmarks leave their results.
pub const BENCH_FOLDER: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../target/bench");

/// The host that a suite is written for, and gets when it is run by itself.
#[derive(Clone, Copy)]
pub enum Place {
    /// A KVM host: this machine if it is one, or else this flavour of lab.
    Kvm(Flavour),
    /// This [`Lab`].
    Lab(&'static str),
    /// This machine if it has KVM, or else steady labs without PerfMonV2 and with it.
    Benchmark,
    /// The same, and then a steady lab with Linux 7 and one with Intel's CPU.
    WideBenchmark,
    /// This machine, whatever it is.
    Outside,
}

impl Place {
    fn labs(self) -> Vec<Lab> {
        const BENCHMARK: [&str; 4] = [
            "steady+kmod",
            "steady+kmod+perfmon-v2",
            "steady+kmod+perfmon-v2+7",
            "steady+kmod+intel=tiger-lake",
        ];
        let is_chosen = || env::var_os(CHANGES).is_some();
        let chosen = |words| vec![Lab::new(words).as_chosen()];
        match self {
            Self::Kvm(Flavour::Plain) => chosen("plain"),
            Self::Kvm(Flavour::Pmu) => chosen("pmu"),
            Self::Lab(words) => chosen(words),
            Self::Benchmark | Self::WideBenchmark if is_chosen() => chosen("steady+kmod"),
            Self::Benchmark => BENCHMARK[..2].iter().map(|it| Lab::new(it)).collect(),
            Self::WideBenchmark => BENCHMARK.map(Lab::new).into(),
            Self::Outside => Vec::new(),
        }
    }
}

/// The guest that the last test left for the next.
type Slot = Option<Guest>;

/// A test, which fails by panicking.
pub struct Test {
    name: String,
    needs: Vec<Needs>,
    ignored: Option<String>,
    lab: Option<Lab>,
    body: Box<dyn FnOnce(&mut Slot)>,
}

impl Test {
    fn with_slot(name: &str, needs: Needs, body: impl FnOnce(&mut Slot) + 'static) -> Self {
        assert!(!name.contains(char::is_whitespace), "{name}");
        Self {
            name: name.into(),
            needs: vec![needs],
            ignored: None,
            lab: None,
            body: Box::new(body),
        }
    }

    /// A test that has the host to itself.
    pub fn new(name: &str, needs: Needs, body: impl FnOnce() + 'static) -> Self {
        Self::with_slot(name, needs, |slot| {
            *slot = None;
            body();
        })
    }

    /// A test in a guest that was booted with `options`. Since a boot is slow, tests that
    /// follow one another with the same options share their guest.
    pub fn in_guest(name: &str, needs: Needs, options: &str, body: fn(&mut Guest)) -> Self {
        let options = options.to_owned();
        Self::with_slot(name, needs, move |slot| {
            let booted = slot.take().filter(|guest| guest.options() == options);
            let mut guest = booted.unwrap_or_else(|| Guest::boot(&options));
            body(&mut guest);
            *slot = Some(guest);
        })
    }

    /// The same test, with one more need.
    pub fn needing(mut self, needs: Needs) -> Self {
        self.needs.push(needs);
        self
    }

    /// The same test, which cannot run for this reason.
    pub fn ignored(mut self, reason: &str) -> Self {
        self.ignored = Some(reason.into());
        self
    }

    /// The same test, in a [`Lab`] of its own. For suites that run [outside](Place::Outside).
    pub fn in_lab(mut self, words: &str) -> Self {
        self.lab = Some(Lab::new(words));
        self
    }

    fn run(self, slot: &mut Slot) -> Verdict {
        if let Some(reason) = self.ignored {
            return Verdict::Ignored(reason);
        }
        if let Some(lab) = self.lab.filter(|_| Flavour::current().is_none()) {
            return run_in_own_lab(&lab, &self.name);
        }
        match self.needs.into_iter().find_map(Needs::lack) {
            Some(reason) => Verdict::Ignored(reason.into()),
            None => timed(|| (self.body)(slot)),
        }
    }
}

/// Tests that each have the host to themselves, named after their functions.
#[macro_export]
macro_rules! tests {
    ($needs:path: $($test:path),+ $(,)?) => {
        vec![$($crate::Test::new(stringify!($test), $needs, $test)),+]
    };
}

fn timed(body: impl FnOnce()) -> Verdict {
    let start = Instant::now();
    let result = panic::catch_unwind(AssertUnwindSafe(body));
    let seconds = start.elapsed().as_secs_f64();
    result.map_or(Verdict::Failed(seconds), |()| Verdict::Passed(seconds))
}

/// A command for the shell that starts this suite again.
fn again(arguments: impl IntoIterator<Item = String>) -> String {
    let suite = env::current_exe().unwrap().display().to_string();
    quote([suite].into_iter().chain(arguments))
}

fn run_in_own_lab(lab: &Lab, name: &str) -> Verdict {
    if let Some(reason) = (Needs::Emulator.lack().map(String::from)).or_else(|| lab.lack()) {
        return Verdict::Ignored(reason);
    }
    let mut inside = None;
    let verdict = timed(|| {
        let script = again(["--exact", name].map(String::from));
        let output = lab.command(&[], &script).output().unwrap();
        for line in String::from_utf8_lossy(&output.stdout).lines() {
            match Outcome::parse(line) {
                Some(outcome) => inside = Some(outcome.verdict),
                None if line.starts_with(TOTALS) => {}
                None => println!("{line}"),
            }
        }
        let said = String::from_utf8_lossy(&output.stderr);
        assert!(
            output.status.success() && inside.is_some(),
            "in {lab}\n{said}"
        );
    });
    match inside {
        Some(ignored @ Verdict::Ignored(_)) => ignored,
        _ => verdict,
    }
}

const TOTALS: &str = "suite result:";

fn run_here(tests: Vec<Test>) -> bool {
    let (start, mut slot) = (Instant::now(), None);
    let [mut passed, mut failed, mut ignored] = [0; 3];
    for test in tests {
        let name = test.name.clone();
        let verdict = test.run(&mut slot);
        match verdict {
            Verdict::Passed(_) => passed += 1,
            Verdict::Failed(_) => failed += 1,
            Verdict::Ignored(_) => ignored += 1,
        }
        println!("{}", Outcome { name, verdict });
    }
    let seconds = start.elapsed().as_secs();
    println!("{TOTALS} {passed} passed, {failed} failed, {ignored} ignored in {seconds}s");
    failed == 0
}

fn run_in(lab: &Lab, shares: &[&str], tests: &[Test]) -> bool {
    if let Some(reason) = lab.lack() {
        let ignored = |test: &Test| Test::new(&test.name, Needs::Nothing, || ()).ignored(&reason);
        return run_here(tests.iter().map(ignored).collect());
    }
    let status = lab.command(shares, &again(env::args().skip(1))).status();
    status.expect("cannot start a lab").success()
}

/// A suite's `main`. If it needs a lab, it starts itself again inside one.
pub fn run_suite(place: Place, tests: fn() -> Vec<Test>) -> ExitCode {
    let selection = Selection::parse();
    // Listing the tests fetches their kernels, which a lab could not: it has no network.
    let mut tests = tests();
    tests.retain(|test| selection.has(&test.name));
    if selection.list {
        tests.iter().for_each(|test| println!("{}", test.name));
        return ExitCode::SUCCESS;
    }
    if tests.is_empty() {
        eprintln!("no test has such a name; --list prints them");
        return ExitCode::FAILURE;
    }
    let shares = Vec::from_iter(
        matches!(place, Place::Benchmark | Place::WideBenchmark).then_some(BENCH_FOLDER),
    );
    for folder in &shares {
        std::fs::create_dir_all(folder).unwrap();
    }

    let (labs, is_in_lab) = (place.labs(), Flavour::current().is_some());
    let has_passed = if !labs.is_empty() && !is_in_lab && uses_labs() {
        let failures = labs.iter().filter(|lab| !run_in(lab, &shares, &tests));
        failures.count() == 0
    } else {
        // These suites are written for a host that has all its counters to give.
        let is_ordinary = matches!(place, Place::Kvm(_)) && is_in_lab;
        let _all = (is_ordinary && host::has_module()).then(|| host::Setting::reservation(16));
        run_here(tests)
    };
    ExitCode::from(u8::from(!has_passed))
}

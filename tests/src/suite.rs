//! Runs a suite on the right host, and shows what cannot run there as skipped, with the reason.

use std::env;

use std::process::{Command, ExitCode, ExitStatus};
use std::sync::{Arc, LazyLock, Mutex, PoisonError};

use libtest_mimic::{Arguments, Trial};
use tallyvm_images::lab::Flavour;
use tallyvm_machine::host::{Kvm, answers_rdpmc, counters, kvm};

use crate::{Guest, host, kernels, stock_kernels};

/// Set this to use labs even where KVM is usable.
const FORCE_LAB: &str = "TALLYVM_TEST_LAB";

/// Set this to one of [`stock_kernels`], with `+kmod` for the host's module, to choose the labs' own.
const LAB_HOST: &str = "TALLYVM_TEST_HOST";

/// Where benchmarks leave their results.
pub const BENCH_FOLDER: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../target/bench");

/// The host that a suite is written for.
#[derive(Clone, Copy)]
pub enum Place {
    /// A KVM host: this machine if it is one, or else this flavour of lab.
    Kvm(Flavour),
    /// The same with a PMU, whose interrupts come so many instructions late in a lab.
    Skidding(u32),
    /// A lab with a PMU and the host's module.
    ModularHost,
    /// This machine if it has KVM, or else steady labs without PerfMonV2 and with it.
    Benchmark,
    /// This machine, whatever it is.
    Outside,
}

/// What a test needs beyond its suite's host.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Needs {
    /// Nothing.
    Nothing,
    /// Hardware counters.
    Counters,
    /// Hardware counters for the profiler, beside a guest that takes all that it can.
    SpareCounters,
    /// The modelled PMU's exactness, or a host whose settings may be changed.
    Lab,
    /// A host on which tallyvm gets to serve every RDPMC.
    ServedRdpmc,
    /// A lab that is such a host.
    Rdpmc,
    /// A KVM that makes RDPMC fault in a guest without a PMU.
    StrictKvm,
    /// QEMU, to start a lab of its own.
    Emulator,
    /// Hardware counters, and a stock kernel other than the default.
    OtherKernel,
}

static ANSWERS_RDPMC: LazyLock<bool> = LazyLock::new(|| answers_rdpmc().unwrap_or(false));

impl Needs {
    fn lack(self) -> Option<&'static str> {
        match self {
            Self::SpareCounters if host::has_module() => Some("needs a host without the module"),
            Self::OtherKernel if stock_kernels().len() < 2 => Some("needs both stock kernels"),
            Self::Counters | Self::SpareCounters | Self::OtherKernel if counters().is_err() => {
                Some("needs hardware counters")
            }
            Self::Lab | Self::Rdpmc if Flavour::current().is_none() => {
                Some("needs a lab: set TALLYVM_TEST_LAB")
            }
            Self::ServedRdpmc | Self::Rdpmc if !host::has_module() && *ANSWERS_RDPMC => {
                Some("needs Linux 6.9, or the host's module")
            }
            Self::StrictKvm if *ANSWERS_RDPMC => Some("needs Linux 6.9"),
            Self::Emulator if !uses_labs() => Some("needs QEMU: set TALLYVM_TEST_LAB"),
            _ => None,
        }
    }
}

type Slot = Option<Guest>;

/// A test, which fails by panicking.
pub struct Test {
    name: String,
    needs: Needs,
    body: Box<dyn FnOnce(&mut Slot) + Send>,
}

impl Test {
    /// A test that has the host to itself.
    pub fn new(name: &str, needs: Needs, body: impl FnOnce() + Send + 'static) -> Self {
        let body = Box::new(move |slot: &mut Slot| {
            *slot = None;
            body();
        });
        Self {
            name: name.into(),
            needs,
            body,
        }
    }

    /// A test in a guest that was booted with `options`. Since a boot is slow, tests that
    /// follow one another with the same options share their guest.
    pub fn in_guest(name: &str, needs: Needs, options: &str, body: fn(&mut Guest)) -> Self {
        let options = options.to_owned();
        let body = Box::new(move |slot: &mut Slot| {
            let booted = slot.take().filter(|guest| guest.options() == options);
            let mut guest = booted.unwrap_or_else(|| Guest::boot(&options));
            body(&mut guest);
            *slot = Some(guest);
        });
        Self {
            name: name.into(),
            needs,
            body,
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

fn uses_labs() -> bool {
    env::var_os(FORCE_LAB).is_some() || matches!(kvm(), Kvm::Absent(_))
}

/// The labs in which a suite is to run, as commands that lack only the suite.
fn labs(place: Place) -> Vec<Command> {
    let lab = |flavour, host: Option<&str>| {
        let mut command = Command::new(host::binary());
        command.args(["lab", "--timeout", "70m"]);
        command.args((flavour == Flavour::Pmu).then_some("--pmu"));
        let versions = Vec::from_iter(stock_kernels().iter().map(|(version, _)| *version));
        command.env(kernels::VERSIONS, versions.join(","));
        if let Some(host) = host {
            let version = host.trim_end_matches("+kmod");
            let known = stock_kernels().iter().find(|(known, _)| *known == version);
            let (_, kernel) = known.unwrap_or_else(|| panic!("{LAB_HOST}={host} names no kernel"));
            command.arg("--kernel").arg(kernel.image());
            command.args((host != version).then_some("--host-kmod"));
        }
        command
    };
    let chosen = env::var(LAB_HOST).ok();
    match place {
        Place::Outside => Vec::new(),
        Place::Kvm(flavour) => vec![lab(flavour, chosen.as_deref())],
        Place::Skidding(skid) => {
            let mut command = lab(Flavour::Pmu, chosen.as_deref());
            command.env("TALLYVM_LAB_SKID", skid.to_string());
            vec![command]
        }
        Place::Benchmark => [None, Some("--perfmon-v2")]
            .map(|option| {
                let mut command = lab(Flavour::Pmu, None);
                command
                    .args(["--steady", "--host-kmod", "--share", BENCH_FOLDER])
                    .args(option);
                command
            })
            .into(),
        Place::ModularHost => {
            let version = chosen
                .as_deref()
                .unwrap_or_else(|| stock_kernels()[0].0)
                .trim_end_matches("+kmod");
            vec![lab(Flavour::Pmu, Some(&format!("{version}+kmod")))]
        }
    }
}

/// Gives the status, if it is a failure.
fn run_in(mut lab: Command) -> Option<ExitStatus> {
    lab.arg("--").arg(env::current_exe().unwrap());
    let status = lab.args(env::args_os().skip(1)).status();
    Some(status.expect("cannot start a lab")).filter(|status| !status.success())
}

/// A suite's `main`. If it needs a lab, it starts itself again inside one.
pub fn run_suite(place: Place, tests: fn() -> Vec<Test>) -> ExitCode {
    // Listing the tests fetches their kernels, which a lab could not: it has no network.
    let tests = tests();
    let mut arguments = Arguments::from_args();
    if matches!(place, Place::Benchmark) {
        std::fs::create_dir_all(BENCH_FOLDER).unwrap();
    }
    if Flavour::current().is_none() && uses_labs() && !arguments.list {
        let labs = labs(place);
        if !labs.is_empty() {
            let failures = labs.into_iter().filter_map(run_in).count();
            return ExitCode::from(u8::from(failures > 0));
        }
    }
    // The suites are written for a host that has all its counters to give.
    let is_ordinary = matches!(place, Place::Kvm(_)) && Flavour::current().is_some();
    let _all = (is_ordinary && host::has_module()).then(|| host::Setting::reservation(6));

    arguments.test_threads = Some(1);
    let slot = Arc::new(Mutex::new(None));
    let trial = |Test { name, needs, body }| {
        let slot = slot.clone();
        let name = needs
            .lack()
            .map_or(name.clone(), |lack| format!("{name} ({lack})"));
        let run = move || {
            body(&mut slot.lock().unwrap_or_else(PoisonError::into_inner));
            Ok(())
        };
        Trial::test(name, run).with_ignored_flag(needs.lack().is_some())
    };
    libtest_mimic::run(&arguments, tests.into_iter().map(trial).collect()).exit_code()
}

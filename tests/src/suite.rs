//! Runs a suite on the right host, and shows what cannot run there as skipped, with the reason.

use std::env;
use std::os::unix::process::CommandExt;
use std::process::{Command, ExitCode};
use std::sync::{Arc, Mutex, PoisonError};

use libtest_mimic::{Arguments, Trial};
use tallyvm_images::lab::Flavour;
use tallyvm_machine::host::{Kvm, counters, kvm};

use crate::{Guest, host};

/// Set this to use labs even where KVM is usable.
const FORCE_LAB: &str = "TALLYVM_TEST_LAB";

/// The host that a suite is written for.
#[derive(Clone, Copy)]
pub enum Place {
    /// A KVM host: this machine if it is one, or else this flavour of lab.
    Kvm(Flavour),
    /// The same with a PMU, whose interrupts come so many instructions late in a lab.
    Skidding(u32),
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
    /// The modelled PMU's exactness, or a host whose settings may be changed.
    Lab,
    /// QEMU, to start a lab of its own.
    Emulator,
}

impl Needs {
    fn lack(self) -> Option<&'static str> {
        match self {
            Self::Counters if counters().is_err() => Some("needs hardware counters"),
            Self::Lab if Flavour::current().is_none() => Some("needs a lab: set TALLYVM_TEST_LAB"),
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

fn uses_labs() -> bool {
    env::var_os(FORCE_LAB).is_some() || matches!(kvm(), Kvm::Absent(_))
}

/// A suite's `main`. If it needs a lab, it starts itself again inside one.
pub fn run_suite(place: Place, tests: fn() -> Vec<Test>) -> ExitCode {
    // Listing the tests fetches their kernels, which a lab could not: it has no network.
    let tests = tests();
    let mut arguments = Arguments::from_args();
    let lab = match place {
        Place::Kvm(flavour) => Some((flavour, None)),
        Place::Skidding(skid) => Some((Flavour::Pmu, Some(skid))),
        Place::Outside => None,
    };
    if let Some((flavour, skid)) = lab
        && Flavour::current().is_none()
        && uses_labs()
        && !arguments.list
    {
        let error = Command::new(host::binary())
            .envs(skid.map(|skid| ("TALLYVM_LAB_SKID", skid.to_string())))
            .arg("lab")
            .args((flavour == Flavour::Pmu).then_some("--pmu"))
            .args(["--timeout", "70m", "--"])
            .arg(env::current_exe().unwrap())
            .args(env::args_os().skip(1))
            .exec();
        panic!("cannot start a lab: {error}");
    }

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

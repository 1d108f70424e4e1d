//! The hosts that a lab can stand for, and how to start one.

use std::process::Command;
use std::{env, fmt};

use tallyvm_machine::host::{Kvm, kvm};

use crate::{host, kernel, kernels, stock_kernels};

/// Set this to use labs even where KVM is usable.
const FORCE: &str = "TALLYVM_TEST_LAB";
/// Words that change the host of every lab.
pub(crate) const CHANGES: &str = "TALLYVM_TEST_HOST";
/// What `skid` alone means, in instructions.
const USUAL_SKID: u32 = 200;

/// Whether suites that need KVM run in labs, rather than on this machine.
pub fn uses_labs() -> bool {
    env::var_os(FORCE).or(env::var_os(CHANGES)).is_some() || matches!(kvm(), Kvm::Absent(_))
}

/// An emulated host. It is written as words joined by `+`, such as `6.1+kmod` or
/// `intel=tiger-lake+skid+watchdog`, each of which changes `pmu`: an AMD CPU with a PMU, under the
/// default kernel. `docs/testing.md` lists the words.
#[derive(Clone, Debug, Default)]
pub struct Lab {
    words: Vec<String>,
    kernel: Option<String>,
    /// The option that selects an Intel CPU.
    intel: Option<String>,
    lacks_pmu: bool,
    has_perfmon_v2: bool,
    has_module: bool,
    has_watchdog: bool,
    is_steady: bool,
    skid: Option<u32>,
    signature: Option<String>,
    fault: Option<String>,
}

impl Lab {
    /// Panics on a word that it does not know.
    pub fn new(words: &str) -> Self {
        Self::default().with(words)
    }

    /// This host, changed by more words.
    fn with(mut self, words: &str) -> Self {
        for word in words.split('+') {
            match word
                .split_once('=')
                .map_or((word, None), |(key, value)| (key, Some(value)))
            {
                ("plain", None) => self.lacks_pmu = true,
                ("pmu", None) => self.lacks_pmu = false,
                ("intel", _) => self.intel = Some(format!("--{word}")),
                ("perfmon-v2", None) => self.has_perfmon_v2 = true,
                ("kmod", None) => self.has_module = true,
                ("watchdog", None) => self.has_watchdog = true,
                ("steady", None) => self.is_steady = true,
                ("skid", None) => self.skid = Some(USUAL_SKID),
                ("skid", Some(skid)) => self.skid = Some(skid.parse().expect(word)),
                ("signature", Some(signature)) => self.signature = Some(signature.into()),
                ("fault", Some(fault)) => self.fault = Some(fault.into()),
                _ if word.starts_with(char::is_numeric) => self.kernel = Some(word.into()),
                _ => panic!("a host has no `{word}`; see docs/testing.md"),
            }
            self.words.push(word.into());
        }
        self
    }

    /// This host, changed by `TALLYVM_TEST_HOST`.
    pub fn as_chosen(self) -> Self {
        match env::var(CHANGES) {
            Ok(words) => self.with(&words),
            Err(_) => self,
        }
    }

    /// Why it cannot be started on this machine.
    pub fn lack(&self) -> Option<String> {
        kernel(self.kernel.as_ref()?).err().map(String::from)
    }

    /// The command that runs `script` in this lab, which can also write to `shares`.
    pub fn command(&self, shares: &[&str], script: &str) -> Command {
        let mut command = Command::new(host::binary());
        command.args(["lab", "--timeout", "70m"]).args(&self.intel);
        for (is_wanted, option) in [
            (!self.lacks_pmu, "--pmu"),
            (self.has_perfmon_v2, "--perfmon-v2"),
            (self.has_module, "--host-kmod"),
            (self.is_steady, "--steady"),
        ] {
            command.args(is_wanted.then_some(option));
        }
        if let Some(version) = &self.kernel {
            let kernel = kernel(version).unwrap();
            command.arg("--kernel").arg(kernel.image());
        }
        command.args(shares.iter().flat_map(|folder| ["--share", folder]));

        let versions = Vec::from_iter(stock_kernels().iter().map(|(version, _)| *version));
        for (name, value) in [
            (kernels::VERSIONS, Some(versions.join(","))),
            ("TALLYVM_LAB_SKID", self.skid.map(|skid| skid.to_string())),
            ("TALLYVM_LAB_SIGNATURE", self.signature.clone()),
            ("TALLYVM_LAB_FAULT", self.fault.clone()),
        ] {
            command.envs(value.map(|value| (name, value)));
        }
        let prologue = match self.has_watchdog {
            true => "echo 1 > /proc/sys/kernel/nmi_watchdog || exit\n",
            false => "",
        };
        // One stream keeps the output in order.
        let script = format!("exec 2>&1\n{prologue}{script}");
        command.args(["--", "sh", "-c", &script]);
        command
    }
}

impl fmt::Display for Lab {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&self.words.join("+"))
    }
}

/// These words, as a command for the shell.
pub fn quote(words: impl IntoIterator<Item = impl AsRef<str>>) -> String {
    let quote = |word: &str| format!("'{}'", word.replace('\'', r"'\''"));
    Vec::from_iter(words.into_iter().map(|word| quote(word.as_ref()))).join(" ")
}

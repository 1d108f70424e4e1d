//! One job: some tests on one host.

use std::fs::{self, File};
use std::path::Path;
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use clap::Parser;
use nix::sys::wait::{Id, WaitPidFlag, waitid};
use nix::unistd::Pid;
use tallyvm_tests::lab::{Lab, quote};
use tallyvm_tests::{Outcome, Selection, Verdict};

use crate::suites::Suites;

/// The host of a job that runs on this machine itself.
pub(crate) const OUTSIDE: &str = "outside";

/// Starts each part's output in a job's log.
const HEADING: &str = "suite: ";

/// A row of a table.
pub(crate) struct Job {
    pub(crate) name: &'static str,
    host: &'static str,
    pub(crate) minutes: u32,
    parts: &'static [&'static str],
}

impl Job {
    pub(crate) const fn new(
        name: &'static str,
        host: &'static str,
        minutes: u32,
        parts: &'static [&'static str],
    ) -> Self {
        Self {
            name,
            host,
            minutes,
            parts,
        }
    }

    pub(crate) fn parts(&self) -> impl Iterator<Item = Part> {
        self.parts.iter().map(|words| Part(words))
    }

    pub(crate) fn plan(&self) -> Plan {
        Plan {
            name: self.name,
            lab: (self.host != OUTSIDE).then(|| Lab::new(self.host).as_chosen()),
            parts: self.parts().collect(),
        }
    }
}

/// A suite's name and its arguments.
#[derive(Clone, Copy)]
pub(crate) struct Part(pub(crate) &'static str);

impl Part {
    pub(crate) fn suite(self) -> &'static str {
        self.0.split(' ').next().unwrap()
    }

    /// The tests that it chooses. Each of its filters must find one.
    pub(crate) fn tests(self, suites: &Suites) -> Vec<&str> {
        let selection = Selection::parse_from(self.0.split(' '));
        let all = suites[self.suite()].tests.iter().map(String::as_str);
        let tests = Vec::from_iter(all.filter(|name| selection.has(name)));
        for filter in &selection.filters {
            let is_used = tests.iter().any(|name| selection.matches(filter, name));
            assert!(is_used, "{} has no test like {filter}", self.suite());
        }
        tests
    }

    fn script(self, suites: &Suites) -> String {
        let executable = &*suites[self.suite()].executable;
        let command = quote([executable].into_iter().chain(self.0.split(' ').skip(1)));
        format!("echo {HEADING}{}; {command} || status=1\n", self.suite())
    }
}

/// A job, as it is to be run on this machine.
pub(crate) struct Plan {
    pub(crate) name: &'static str,
    pub(crate) lab: Option<Lab>,
    pub(crate) parts: Vec<Part>,
}

/// What came of a job.
#[derive(Default)]
pub(crate) struct Report {
    pub(crate) log: String,
    /// Each name has its suite in front.
    pub(crate) outcomes: Vec<Outcome>,
    /// What went wrong, other than a test that failed.
    pub(crate) error: Option<String>,
    pub(crate) elapsed: Duration,
    pub(crate) cpu_time: Duration,
}

impl Plan {
    pub(crate) fn host(&self) -> String {
        self.lab.as_ref().map_or(OUTSIDE.into(), Lab::to_string)
    }

    fn tests(&self, suites: &Suites) -> Vec<String> {
        let tests = |part: &Part| {
            let suite = part.suite();
            (part.tests(suites).into_iter()).map(move |test| format!("{suite} {test}"))
        };
        self.parts.iter().flat_map(tests).collect()
    }

    fn command(&self, suites: &Suites) -> Command {
        let parts = String::from_iter(self.parts.iter().map(|part| part.script(suites)));
        let script = format!("status=0\n{parts}exit $status");
        match &self.lab {
            Some(lab) => lab.command(&[], &script),
            None => tallyvm_tests::host::shell(&script),
        }
    }

    /// Its output goes to `log` as it comes.
    pub(crate) fn run(&self, suites: &Suites, log: &Path) -> Report {
        let tests = self.tests(suites);
        if let Some(reason) = self.lab.as_ref().and_then(Lab::lack) {
            let ignored = |name| Outcome {
                name,
                verdict: Verdict::Ignored(reason.clone()),
            };
            let outcomes = Vec::from_iter(tests.into_iter().map(ignored));
            return Report {
                log: outcomes.iter().map(|it| format!("{it}\n")).collect(),
                outcomes,
                ..Report::default()
            };
        }
        let (start, file) = (Instant::now(), File::create(log).unwrap());
        let mut process = (self.command(suites).stdin(Stdio::null()))
            .stdout(file.try_clone().unwrap())
            .stderr(file)
            .spawn()
            .unwrap();
        let cpu_time = cpu_time_at_exit(process.id());
        let status = process.wait().unwrap();

        let log = String::from_utf8_lossy(&fs::read(log).unwrap()).into_owned();
        let outcomes = outcomes(&log);
        let has_failure = (outcomes.iter()).any(|it| matches!(it.verdict, Verdict::Failed(_)));
        let is_missing = |name: &&String| !outcomes.iter().any(|it| it.name == **name);
        let error = match Vec::from_iter(tests.iter().filter(is_missing))[..] {
            [first, ref others @ ..] => Some(format!(
                "no result from {first}, nor from {} later tests ({status})",
                others.len()
            )),
            [] => (!status.success() && !has_failure).then(|| status.to_string()),
        };
        Report {
            log,
            outcomes,
            error,
            elapsed: start.elapsed(),
            cpu_time,
        }
    }
}

fn outcomes(log: &str) -> Vec<Outcome> {
    let mut suite = "";
    let outcome = |line| {
        suite = str::strip_prefix(line, HEADING).unwrap_or(suite);
        let Outcome { name, verdict } = Outcome::parse(line)?;
        let name = format!("{suite} {name}");
        Some(Outcome { name, verdict })
    };
    log.lines().filter_map(outcome).collect()
}

/// Waits for a child's end without reaping it, and gives its own and its children's CPU time.
fn cpu_time_at_exit(pid: u32) -> Duration {
    const TICK: Duration = Duration::from_millis(10);
    let flags = WaitPidFlag::WEXITED | WaitPidFlag::WNOWAIT;
    waitid(Id::Pid(Pid::from_raw(pid as i32)), flags).unwrap();
    let stat = fs::read_to_string(format!("/proc/{pid}/stat")).unwrap();
    // utime, stime, cutime and cstime.
    let fields = stat
        .rsplit_once(") ")
        .unwrap()
        .1
        .split(' ')
        .skip(11)
        .take(4);
    TICK * fields.map(|ticks| ticks.parse::<u32>().unwrap()).sum()
}

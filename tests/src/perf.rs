//! Runs the real `perf`, and reads what it prints.

use crate::{Guest, host};

/// `perf record`, less the chores that take long under emulation.
pub const RECORD: &str = "perf record --quiet --no-buildid --no-bpf-event -o /tmp/perf.data";

fn stat_command(events: &str, command: &str) -> String {
    format!("perf stat -x, -e '{events}' {command}")
}

/// The first column of each line, which is `None` where perf has no count.
fn parse_counts(text: &str) -> Vec<Option<u64>> {
    text.lines()
        .map(|line| line.split(',').next()?.parse().ok())
        .collect()
}

/// `perf stat` in a guest.
pub fn try_stat(guest: &mut Guest, events: &str, command: &str) -> Vec<Option<u64>> {
    parse_counts(&guest.sh(&stat_command(events, command)))
}

/// `perf stat` in a guest, of events that must all be counted.
pub fn stat(guest: &mut Guest, events: &str, command: &str) -> Vec<u64> {
    let text = guest.sh(&stat_command(events, command));
    parse_counts(&text)
        .into_iter()
        .collect::<Option<_>>()
        .expect(&text)
}

/// `perf stat` on the host.
pub fn host_stat(events: &str, command: &str) -> Vec<u64> {
    let text = host::sh(&stat_command(events, command));
    parse_counts(&text)
        .into_iter()
        .collect::<Option<_>>()
        .expect(&text)
}

/// `perf stat` on these processes of the host, for as long as `work` takes.
pub fn host_stat_around(events: &str, processes: &[u32], work: impl FnOnce()) -> Vec<u64> {
    let processes: Vec<_> = processes.iter().map(u32::to_string).collect();
    // Not by stderr, where perf warns if a thread ends while it attaches.
    let options = format!("--log-fd 1 -p {} -- sh -c 'echo; cat'", processes.join(","));
    let script = format!("exec {}", stat_command(events, &options));
    let perf = host::start_and_hold(&script);
    work();
    let text = String::from_utf8(perf.wait_with_output().unwrap().stdout).unwrap();
    (parse_counts(&text).into_iter().collect::<Option<_>>()).expect(&text)
}

/// The samples of a recording, by function.
#[derive(Debug)]
pub struct Profile(Vec<(String, u64)>);

impl Profile {
    /// Reads the guest's last recording. The kernel's functions get no names, which take seconds.
    pub fn read(guest: &mut Guest) -> Self {
        let report = guest.sh(
            "perf report -i /tmp/perf.data --kallsyms /dev/null --stdio -q -t '|' -F sample,symbol",
        );
        let row = |line: &str| {
            let (samples, symbol) = line.split_once('|')?;
            Some((
                symbol.split_whitespace().last()?.into(),
                samples.trim().parse().ok()?,
            ))
        };
        Self(report.lines().filter_map(row).collect())
    }

    /// All samples.
    pub fn total(&self) -> u64 {
        self.0.iter().map(|(_, samples)| samples).sum()
    }

    /// The samples in one function.
    pub fn of(&self, function: &str) -> u64 {
        self.0
            .iter()
            .filter(|(name, _)| name == function)
            .map(|(_, samples)| samples)
            .sum()
    }

    /// Asserts that `split`'s functions have 75% and 25% of all samples, within so many points.
    pub fn assert_split(&self, points: f64) {
        for (function, expected) in [("heavy", 75.0), ("light", 25.0)] {
            let share = 100.0 * self.of(function) as f64 / self.total() as f64;
            assert!(
                (share - expected).abs() <= points,
                "{function} has {share}%: {self:?}"
            );
        }
    }
}

/// Asserts that `measured` is within `percent` of `truth`.
#[track_caller]
pub fn assert_near(measured: u64, truth: u64, percent: u64) {
    let error = measured.abs_diff(truth) * 100;
    assert!(
        error <= truth * percent,
        "{measured} is not within {percent}% of {truth}"
    );
}

//! What is printed once all jobs have ended.

use std::time::Duration;

use tallyvm_tests::Verdict;

use crate::job::{Plan, Report};

const SLOWEST_SHOWN: usize = 15;

/// Minutes and seconds.
pub(crate) fn clock(time: Duration) -> String {
    format!("{}:{:02}", time.as_secs() / 60, time.as_secs() % 60)
}

/// Prints the times and then the failures. Returns whether there were none.
pub(crate) fn print(jobs: &[(&Plan, Report)], elapsed: Duration) -> bool {
    let row = |[job, host, time, cpu, passed, failed, ignored]: [&str; 7]| {
        println!("{job:16} {host:32} {time:>6} {cpu:>6} {passed:>6} {failed:>6} {ignored:>7}");
    };
    let (mut times, mut failures) = (Vec::new(), Vec::new());
    row(["JOB", "HOST", "TIME", "CPU", "PASSED", "FAILED", "IGNORED"]);
    for (plan, report) in jobs {
        let mut counts = [0; 3];
        for outcome in &report.outcomes {
            let name = format!("{}: {}", plan.name, outcome.name);
            match outcome.verdict {
                Verdict::Passed(seconds) => {
                    counts[0] += 1;
                    times.push((seconds, name));
                }
                Verdict::Failed(_) => {
                    counts[1] += 1;
                    failures.push(name);
                }
                Verdict::Ignored(_) => counts[2] += 1,
            }
        }
        failures.extend((report.error.iter()).map(|error| format!("{}: {error}", plan.name)));
        let [time, cpu] = [report.elapsed, report.cpu_time].map(clock);
        let [passed, failed, ignored] = counts.map(|count| count.to_string());
        row([
            plan.name,
            &plan.host(),
            &time,
            &cpu,
            &passed,
            &failed,
            &ignored,
        ]);
    }
    let cpu_time = jobs.iter().map(|(_, report)| report.cpu_time).sum();
    row(["all", "", &clock(elapsed), &clock(cpu_time), "", "", ""]);

    println!("\nThe slowest tests, each with the boot of a guest that it was the first to use:");
    times.sort_by(|one, other| other.0.total_cmp(&one.0));
    for (seconds, name) in times.iter().take(SLOWEST_SHOWN) {
        println!("{seconds:6.1}s {name}");
    }

    println!("\nFailures: {}", failures.len());
    for failure in &failures {
        println!("  {failure}");
    }
    failures.is_empty()
}

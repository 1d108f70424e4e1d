//! Runs tallyvm's profiler, and reads what it writes.

use std::fs::File;
use std::io::{BufRead, BufReader, Read};
use std::path::{Path, PathBuf};
use std::process::{Child, ChildStderr, Stdio};
use std::time::Duration;

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use serde_json::Value;
use tempfile::TempDir;
use vpmu_profile::{Hot, Live};

use crate::host;

/// The fewest samples that a share is taken of.
const ENOUGH: u64 = 100;

/// A `tallyvm record`, `stat` or `trace` in the background. It is killed when dropped.
pub struct Watcher {
    process: Child,
    stderr: BufReader<ChildStderr>,
    said: String,
    scratch: TempDir,
}

impl Watcher {
    /// Starts `tallyvm record` with these words, and returns once it samples.
    pub fn record(words: &str) -> Self {
        Self::start(&format!("record {words} -o recording"))
    }

    /// Starts `tallyvm` with these words, and returns once it has attached.
    pub fn start(words: &str) -> Self {
        let scratch = tempfile::tempdir().unwrap();
        let mut process = host::shell(&format!("exec tallyvm {words} > stdout"))
            .current_dir(&scratch)
            .stderr(Stdio::piped())
            .spawn()
            .unwrap();
        let mut stderr = BufReader::new(process.stderr.take().unwrap());
        let mut said = String::new();
        while !said.contains("until Ctrl-C") {
            assert_ne!(stderr.read_line(&mut said).unwrap(), 0, "{words}\n{said}");
        }
        Self {
            process,
            stderr,
            said,
            scratch,
        }
    }

    /// Where [`record`](Self::record) writes.
    pub fn file(&self) -> PathBuf {
        self.scratch.path().join("recording")
    }

    /// Sends it a signal.
    pub fn signal(&self, signal: Signal) {
        kill(Pid::from_raw(self.process.id() as i32), signal).unwrap();
    }

    /// Waits for its end, and gives its exit status and its messages.
    pub fn wait(&mut self) -> (Option<i32>, &str) {
        self.stderr.read_to_string(&mut self.said).unwrap();
        (self.process.wait().unwrap().code(), &self.said)
    }

    /// Twice, as `timeout` does.
    fn interrupt(&mut self) {
        self.signal(Signal::SIGINT);
        std::thread::sleep(Duration::from_millis(1));
        self.signal(Signal::SIGINT);
        let (status, said) = self.wait();
        assert_eq!(status, Some(0), "{said}");
    }

    /// Waits until its recording has enough samples of some kind to tell their shares.
    pub fn wait_for(&self, kind: impl Fn(&Hot) -> bool) {
        wait_for_samples(&self.file(), kind);
    }

    /// Ends a recorder as Ctrl-C does.
    pub fn stacks(&mut self) -> Stacks {
        self.interrupt();
        Stacks::read(&self.file())
    }

    /// Runs `tallyvm report` on its recording, with these words.
    pub fn report(&self, words: &str) -> String {
        host::sh(&format!("tallyvm report {} {words}", self.file().display()))
    }

    /// Ends `stat --json` as Ctrl-C does.
    pub fn json(&mut self) -> Value {
        serde_json::from_str(&self.text()).unwrap()
    }

    /// Ends it as Ctrl-C does, and gives its output.
    pub fn text(&mut self) -> String {
        self.interrupt();
        std::fs::read_to_string(self.scratch.path().join("stdout")).unwrap()
    }
}

impl Drop for Watcher {
    fn drop(&mut self) {
        let _ = self.process.kill();
        let _ = self.process.wait();
    }
}

/// Waits until a recording has enough samples of some kind. It reads each byte once, since a whole
/// report is slow under emulation.
pub fn wait_for_samples(recording: &Path, kind: impl Fn(&Hot) -> bool) {
    let mut file = File::open(recording).unwrap();
    let (mut live, mut samples) = (Live::default(), 0);
    host::wait_for("samples", || {
        let mut bytes = Vec::new();
        file.read_to_end(&mut bytes).unwrap();
        live.feed(&bytes).unwrap();
        let new = live.take_hottest().into_iter().filter(&kind);
        samples += new.map(|hot| hot.samples).sum::<u64>();
        samples >= 2 * ENOUGH
    });
}

/// Folded stacks, each with a `;` at both ends, and their samples.
#[derive(Clone)]
pub struct Stacks(Vec<(String, u64)>);

impl Stacks {
    /// Has `tallyvm report` fold a recording.
    pub fn read(file: &Path) -> Self {
        Self::read_with(file, "")
    }

    /// The same with further options.
    pub fn read_with(file: &Path, options: &str) -> Self {
        let folded = host::sh(&format!(
            "tallyvm report '{}' {options} --format folded 2>/dev/null",
            file.display()
        ));
        let line = |line: &str| {
            let (stack, samples) = line.rsplit_once(' ').expect(line);
            (format!(";{stack};"), samples.parse().expect(line))
        };
        let mut stacks: Vec<(String, u64)> = folded.lines().map(line).collect();
        stacks.sort_by_key(|(_, samples)| std::cmp::Reverse(*samples));
        Self(stacks)
    }

    /// Those for which `test` holds.
    pub fn such_that(&self, test: impl Fn(&str) -> bool) -> Self {
        Self(
            self.0
                .iter()
                .filter(|(stack, _)| test(stack))
                .cloned()
                .collect(),
        )
    }

    /// Those that contain `text`.
    pub fn with(&self, text: &str) -> Self {
        self.such_that(|stack| stack.contains(text))
    }

    /// Their samples.
    pub fn total(&self) -> u64 {
        self.0.iter().map(|(_, samples)| samples).sum()
    }

    /// The percentage of the samples that are in `part`. There must be enough to tell.
    #[track_caller]
    pub fn percent(&self, part: &Self) -> f64 {
        assert!(self.total() >= ENOUGH, "too few samples:\n{self:?}");
        100.0 * part.total() as f64 / self.total() as f64
    }

    /// Asserts that at least `percent` of the samples contain `text`.
    #[track_caller]
    pub fn assert_most_have(&self, text: &str, percent: f64) {
        let share = self.percent(&self.with(text));
        println!("{share:.1}% of {} samples have {text}", self.total());
        let others = self.such_that(|stack| !stack.contains(text));
        assert!(share >= percent, "the others are:\n{others:?}");
    }
}

impl std::fmt::Debug for Stacks {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let mut hottest = self.0.iter().take(8);
        hottest.try_for_each(|(stack, samples)| writeln!(f, "{samples} {stack}"))
    }
}

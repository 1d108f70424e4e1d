//! The audit log: a line of JSON for each denial, change of policy, and look into a guest.

use std::collections::HashMap;
use std::fs::File;
use std::io::{self, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::path::PathBuf;
use std::time::{Duration, Instant, SystemTime};

use serde::Serialize;

const VERSION: u32 = 1;
const LONGEST_TEXT: usize = 400;
/// So that nobody can fill the disk. Each user has its own, so none can hide another's lines.
const LINES_PER_MINUTE: u32 = 600;
const MINUTE: Duration = Duration::from_secs(60);

pub(crate) struct Entry<'a> {
    pub(crate) event: &'a str,
    pub(crate) uid: u32,
    pub(crate) tenant: Option<&'a str>,
    pub(crate) vm: Option<&'a str>,
    pub(crate) detail: &'a str,
}

#[derive(Serialize)]
struct Line<'a> {
    version: u32,
    time: String,
    event: &'a str,
    uid: u32,
    tenant: Option<String>,
    vm: Option<String>,
    detail: String,
}

pub(crate) struct Audit {
    path: PathBuf,
    file: File,
    minute_began: Instant,
    /// In this minute, by user and by whether they are denials, which a guest can cause at will.
    lines: HashMap<(u32, bool), u32>,
    has_failed: bool,
}

impl Audit {
    pub(crate) fn open(path: PathBuf) -> io::Result<Self> {
        Ok(Self {
            file: File::options()
                .append(true)
                .create(true)
                .mode(0o640)
                .open(&path)?,
            minute_began: Instant::now(),
            lines: HashMap::new(),
            has_failed: false,
            path,
        })
    }

    /// For whoever has moved the file away.
    pub(crate) fn reopen(&mut self) {
        match Self::open(self.path.clone()) {
            Ok(new) => self.file = new.file,
            Err(error) => log::error!("cannot reopen {}: {error}", self.path.display()),
        }
    }

    pub(crate) fn record(&mut self, entry: Entry) {
        let lines = self
            .lines
            .entry((entry.uid, entry.event == "denied"))
            .or_default();
        *lines = lines.saturating_add(1);
        if *lines <= LINES_PER_MINUTE {
            self.write(entry);
        }
    }

    /// Once a minute, says how many lines were left out.
    pub(crate) fn tend(&mut self, is_last: bool) {
        if self.minute_began.elapsed() < MINUTE && !is_last {
            return;
        }
        self.minute_began = Instant::now();
        for ((uid, _), lines) in std::mem::take(&mut self.lines) {
            if let left_out @ 1.. = lines.saturating_sub(LINES_PER_MINUTE) {
                self.write(Entry {
                    event: "suppressed",
                    tenant: None,
                    vm: None,
                    detail: &format!("{left_out} lines"),
                    uid,
                });
            }
        }
    }

    fn write(&mut self, entry: Entry) {
        let line = Line {
            version: VERSION,
            time: humantime::format_rfc3339_millis(SystemTime::now()).to_string(),
            event: entry.event,
            uid: entry.uid,
            tenant: entry.tenant.map(printable),
            vm: entry.vm.map(printable),
            detail: printable(entry.detail),
        };
        let text = serde_json::to_string(&line).expect("it has only strings and numbers") + "\n";
        let outcome = self.file.metadata().and_then(|before| {
            // A full disk may take part of the line, which would spoil the next one too.
            (self.file.write_all(text.as_bytes()))
                .inspect_err(|_| _ = self.file.set_len(before.len()))
        });
        if let (false, Err(error)) = (
            std::mem::replace(&mut self.has_failed, outcome.is_err()),
            outcome,
        ) {
            log::error!("lines of {} are being lost: {error}", self.path.display());
        }
    }
}

fn printable(text: &str) -> String {
    let spell = |c: char| match c {
        ' '..='~' => c.to_string(),
        _ => c.escape_default().to_string(),
    };
    text.chars().take(LONGEST_TEXT).map(spell).collect()
}

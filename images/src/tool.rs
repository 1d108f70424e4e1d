//! Running other programs, quietly unless they fail.

use std::collections::VecDeque;
use std::env;
use std::io::{self, BufRead, BufReader};
use std::path::PathBuf;
use std::process::{Command, ExitStatus, Stdio};

use nix::sys::signal::Signal;

use crate::sys;

/// How many of a failed program's last lines are shown.
const TAIL: usize = 20;

/// A program did not do its job.
#[derive(Debug, thiserror::Error)]
#[allow(missing_docs)]
pub enum Error {
    #[error("cannot run {0}")]
    Spawn(String, #[source] io::Error),
    #[error("{program} failed ({status}):\n  {tail}")]
    Failed {
        program: String,
        status: ExitStatus,
        tail: String,
    },
}

/// Where `program` is on the `PATH`.
pub(crate) fn find(program: &str) -> Option<PathBuf> {
    env::split_paths(&env::var_os("PATH")?)
        .map(|folder| folder.join(program))
        .find(|path| path.is_file())
}

/// Runs `command`, and returns its stdout and stderr together.
pub(crate) fn run(command: &mut Command) -> Result<String, Error> {
    let mut output = String::new();
    watch(command, |line| output.extend([line, "\n"]))?;
    Ok(output)
}

/// Runs `command`, showing `observe` each line of its stdout and stderr.
pub(crate) fn watch(command: &mut Command, mut observe: impl FnMut(&str)) -> Result<(), Error> {
    let program = command.get_program().display().to_string();
    let broken = |error| Error::Spawn(program.clone(), error);
    log::debug!("running {command:?}");

    let (output, writer) = io::pipe().map_err(broken)?;
    command.env("LC_ALL", "C").stdin(Stdio::null());
    command
        .stdout(writer.try_clone().map_err(broken)?)
        .stderr(writer);
    // Not SIGKILL: apt and ninja have children of their own to stop.
    sys::die_with_thread(command, Signal::SIGTERM);
    let mut child = command.spawn().map_err(broken)?;
    // Our copies of the pipe would keep it open.
    command.stdout(Stdio::null()).stderr(Stdio::null());

    let mut tail = VecDeque::new();
    for line in BufReader::new(output).split(b'\n').map_while(Result::ok) {
        let line = String::from_utf8_lossy(&line).into_owned();
        observe(&line);
        if tail.len() == TAIL {
            tail.pop_front();
        }
        tail.push_back(line);
    }
    match child.wait().map_err(broken)? {
        status if status.success() => Ok(()),
        status => Err(Error::Failed {
            program,
            status,
            tail: Vec::from(tail).join("\n  "),
        }),
    }
}

//! Builds the suites, and asks them for their tests.

use std::collections::{BTreeMap, BTreeSet};
use std::process::{Command, Stdio};

use serde_json::Value;

pub(crate) struct Suite {
    pub(crate) executable: String,
    pub(crate) tests: Vec<String>,
}

/// By name.
pub(crate) type Suites = BTreeMap<String, Suite>;

fn stdout_of(command: &mut Command) -> String {
    let output = command.stderr(Stdio::inherit()).output().unwrap();
    assert!(output.status.success(), "{command:?} failed");
    String::from_utf8(output.stdout).unwrap()
}

/// A suite that lists its tests also fetches what they need, which it could not do in a lab.
pub(crate) fn build(names: &BTreeSet<&str>) -> Suites {
    // With `--workspace` the dependencies have the unit tests' features, and so are built once.
    let messages = stdout_of(
        Command::new(env!("CARGO"))
            .args(["test", "--locked", "--workspace", "--no-run", "--quiet"])
            .arg("--message-format=json-render-diagnostics")
            .args(names.iter().flat_map(|name| ["--test", name])),
    );
    let suite = |line| {
        let message: Value = serde_json::from_str(line).unwrap();
        let target = &message["target"];
        let name = (target["name"].as_str()).filter(|_| target["kind"][0] == "test")?;
        let executable = message["executable"].as_str()?.to_owned();
        let tests = stdout_of(Command::new(&executable).arg("--list"));
        let tests = tests.lines().map(String::from).collect();
        Some((name.to_owned(), Suite { executable, tests }))
    };
    messages.lines().filter_map(suite).collect()
}

//! The line that a suite prints for each test, which is also how results leave a lab.

use std::fmt;

/// How a test ended.
#[derive(Clone, Debug, PartialEq)]
pub enum Verdict {
    /// It passed, in so many seconds.
    Passed(f64),
    /// It failed, after so many seconds.
    Failed(f64),
    /// It cannot run here, for this reason.
    Ignored(String),
}

/// A test and its verdict.
#[derive(Clone, Debug, PartialEq)]
pub struct Outcome {
    /// The test's name within its suite.
    pub name: String,
    /// How it ended.
    pub verdict: Verdict,
}

impl Outcome {
    /// Reads a line that [`Display`](fmt::Display) wrote.
    pub fn parse(line: &str) -> Option<Self> {
        let (word, rest) = line.strip_prefix("test ")?.split_once(' ')?;
        let (first, second) = rest.trim_start().split_once(' ')?;
        let seconds = || first.strip_suffix('s')?.parse().ok();
        let (name, verdict) = match word {
            "ok" => (second, Verdict::Passed(seconds()?)),
            "FAILED" => (second, Verdict::Failed(seconds()?)),
            "ignored" => (first.strip_suffix(':')?, Verdict::Ignored(second.into())),
            _ => return None,
        };
        let name = name.into();
        Some(Self { name, verdict })
    }
}

impl fmt::Display for Outcome {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let name = &self.name;
        match &self.verdict {
            Verdict::Passed(seconds) => write!(f, "test ok     {seconds:6.1}s {name}"),
            Verdict::Failed(seconds) => write!(f, "test FAILED {seconds:6.1}s {name}"),
            Verdict::Ignored(reason) => write!(f, "test ignored        {name}: {reason}"),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn lines_are_read_back() {
        for verdict in [
            Verdict::Passed(0.5),
            Verdict::Failed(12345.5),
            Verdict::Ignored("needs a lab: set it".into()),
        ] {
            let name = "amd::6.1::counts".into();
            let outcome = Outcome { name, verdict };
            assert_eq!(Outcome::parse(&outcome.to_string()), Some(outcome));
        }
        assert_eq!(Outcome::parse("test ok so far"), None);
    }
}

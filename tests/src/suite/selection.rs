//! Which of a suite's tests to run.

/// A choice of tests by name, as `cargo test` takes it.
#[derive(clap::Parser)]
pub struct Selection {
    /// Run only tests whose names contain one of these
    pub filters: Vec<String>,
    /// Leave out tests whose names contain this
    #[arg(long, value_name = "FILTER")]
    pub skip: Vec<String>,
    /// Match whole names
    #[arg(long)]
    exact: bool,
    /// Print the names, and run nothing
    #[arg(long)]
    pub(super) list: bool,
    /// Output is never captured
    #[arg(long, hide = true)]
    nocapture: bool,
}

impl Selection {
    /// Whether one filter matches the test.
    pub fn matches(&self, filter: &str, name: &str) -> bool {
        name == filter || !self.exact && name.contains(filter)
    }

    /// Whether the test is chosen.
    pub fn has(&self, name: &str) -> bool {
        let any = |filters: &[String]| filters.iter().any(|filter| self.matches(filter, name));
        (self.filters.is_empty() || any(&self.filters)) && !any(&self.skip)
    }
}

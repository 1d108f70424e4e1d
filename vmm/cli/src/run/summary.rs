//! How a VM ended, as an exit status and as the file that `--summary` names.

use serde::{Deserialize, Serialize};
use tallyvm_images::session::Outcome;
use tallyvm_machine::{LossReport, VpmuStatus};

use crate::OWN_FAILURE;

const VERSION: u32 = 1;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub(super) enum Reason {
    /// The command exited, or a bare-metal guest wrote its status.
    Exited,
    /// A signal killed the command.
    Signalled,
    CannotRun,
    PowerOff,
    Reset,
    Timeout,
    /// By `tallyvm stop`.
    Stopped,
    /// A signal to tallyvm ended the VM.
    Interrupted,
    Panic,
    TripleFault,
    /// The guest shut down before its command had ended.
    Vanished,
    CounterLoss,
    /// tallyvm itself failed.
    Error,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct Ending {
    pub(super) reason: Reason,
    /// What tallyvm exits with.
    pub(super) status: u8,
}

impl Ending {
    pub(super) fn new(reason: Reason, status: u8) -> Self {
        Self { reason, status }
    }

    pub(super) fn failure(reason: Reason) -> Self {
        Self::new(reason, OWN_FAILURE)
    }

    /// Whether the guest, or its command, ran to an end of its own.
    pub(super) fn has_run(self) -> bool {
        use Reason::{Exited, PowerOff, Reset, Signalled};
        matches!(self.reason, Exited | Signalled | PowerOff | Reset)
    }

    /// The ending that a session's outcome stands for. It tells the user of any that is news.
    pub(super) fn announce(outcome: &Outcome) -> Self {
        let reason = match outcome {
            Outcome::Exited(_) => Reason::Exited,
            Outcome::Signalled(_) => Reason::Signalled,
            Outcome::Interrupted(_) => Reason::Interrupted,
            Outcome::Vanished => Reason::Vanished,
            Outcome::CannotRun { message, .. } => {
                log::error!("{message}");
                Reason::CannotRun
            }
            Outcome::SetupFailed(why) => {
                log::error!("the guest could not be set up: {why}");
                Reason::Error
            }
            Outcome::TimedOut => {
                log::error!("the VM ran out of time (--timeout)");
                Reason::Timeout
            }
            Outcome::Cancelled => {
                log::info!("the VM was ended by `tallyvm stop` or its API");
                Reason::Stopped
            }
        };
        Self::new(reason, outcome.exit_code())
    }
}

/// The summary file. Fields may be added; any other change needs a new [`VERSION`].
#[derive(Serialize, Deserialize)]
pub(super) struct Summary {
    version: u32,
    name: String,
    emulated: bool,
    model: Option<String>,
    source: Option<String>,
    counters: u8,
    interrupts: u64,
    dropped_branches: u64,
    estimated: bool,
    pub(super) losses: Vec<LossReport>,
    /// Whether the figures are from some time before the end, since the VM's lab has died.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub(super) partial: bool,
    pub(super) exit: Ending,
}

impl Summary {
    pub(super) fn new(
        name: String,
        emulated: bool,
        vpmu: Option<&VpmuStatus>,
        exit: Ending,
    ) -> Self {
        Self {
            version: VERSION,
            name,
            emulated,
            model: vpmu.map(|vpmu| vpmu.model.clone()),
            source: vpmu.map(|vpmu| vpmu.source.clone()),
            counters: vpmu.map_or(0, |vpmu| vpmu.counters),
            interrupts: vpmu.map_or(0, |vpmu| vpmu.interrupts),
            dropped_branches: vpmu.map_or(0, |vpmu| vpmu.dropped_branches),
            estimated: vpmu.is_some_and(|vpmu| vpmu.estimated),
            losses: vpmu.map(|vpmu| vpmu.losses.clone()).unwrap_or_default(),
            partial: false,
            exit,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_format_is_that_of_the_fixture() {
        let vpmu = VpmuStatus {
            model: "amd".into(),
            source: "hardware".into(),
            reserved: None,
            counters: 6,
            estimated: true,
            interrupts: 1200,
            dropped_branches: 0,
            losses: vec![LossReport {
                kind: "throttled".into(),
                event: Some("cycles".into()),
                count: 3,
                message: "the host throttled sampling".into(),
            }],
        };
        let exit = Ending::failure(Reason::CounterLoss);
        let summary = Summary::new("build".into(), false, Some(&vpmu), exit);
        let fixture = include_str!("../../fixtures/summary-v1.json");
        assert_eq!(crate::text::json(&summary).unwrap(), fixture);
    }
}

//! The events that `count` has.

use std::fmt;

use clap::ValueEnum;
use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, ValueEnum, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub(super) enum Event {
    #[value(alias = "instructions:u")]
    Instructions,
    /// Near jumps, calls and returns, taken or not
    #[value(alias = "branches:u", alias = "branch-instructions")]
    Branches,
    ConditionalBranches,
    TakenBranches,
    Calls,
    Returns,
}

impl Event {
    /// Its count in a block of a [`Tally`](tallyvm_machine::Tally).
    pub(super) fn count_in(self, block: [u64; 6]) -> u64 {
        let [instructions, not_taken, conditional, jumps, calls, returns] = block;
        let taken = conditional + jumps + calls + returns;
        match self {
            Self::Instructions => instructions,
            Self::Branches => not_taken + taken,
            Self::ConditionalBranches => not_taken + conditional,
            Self::TakenBranches => taken,
            Self::Calls => calls,
            Self::Returns => returns,
        }
    }
}

impl fmt::Display for Event {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        (self.to_possible_value().iter()).try_for_each(|value| f.write_str(value.get_name()))
    }
}

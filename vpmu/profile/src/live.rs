//! Follows a recording as it is written, for a live view.

use std::cmp::Reverse;
use std::collections::{BTreeMap, HashMap};

use crate::catalog::{Catalog, UNKNOWN};
use crate::recording::Decoder;
use crate::recording::wire::Record;
use crate::{Error, State};

/// Counts a recording's samples by their innermost function.
#[derive(Default)]
pub struct Live {
    decoder: Decoder,
    catalog: Catalog,
    /// Each stack's innermost frame.
    leaves: Vec<Option<u32>>,
    /// By source, state, process name and leaf.
    counts: HashMap<(u32, State, u32, Option<u32>), u64>,
}

/// A function in which samples fell. Its text is inert.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Hot {
    /// The VM, or `-` for the host.
    pub vm: String,
    /// The samples' state.
    pub state: State,
    /// The process's name.
    pub comm: String,
    /// The function's name.
    pub function: String,
    /// How many there were.
    pub samples: u64,
}

impl Live {
    /// Takes the next piece of the recording, of any size.
    pub fn feed(&mut self, bytes: &[u8]) -> Result<(), Error> {
        self.decoder.feed(bytes, |record| match record {
            Record::Stack(frames) => self.leaves.push(frames.last().copied()),
            Record::Sample(_, site) => {
                let key = (
                    site.source,
                    site.state,
                    site.comm,
                    self.leaves[site.stack as usize],
                );
                *self.counts.entry(key).or_default() += 1;
            }
            other => self.catalog.define(other),
        })
    }

    /// The functions sampled since the last call, hottest first.
    pub fn take_hottest(&mut self) -> Vec<Hot> {
        let catalog = &self.catalog;
        let mut by_name = BTreeMap::<_, u64>::new();
        for ((source, state, comm, leaf), samples) in self.counts.drain() {
            let leaf = leaf.map(|frame| &catalog.frames[frame as usize]);
            let function = leaf.map_or(UNKNOWN.into(), |frame| catalog.function(frame));
            let key = (
                catalog.vm(source, state),
                state,
                catalog.text(comm),
                function,
            );
            *by_name.entry(key).or_default() += samples;
        }
        let mut hottest: Vec<_> = (by_name.into_iter())
            .map(|((vm, state, comm, function), samples)| Hot {
                vm: vm.into(),
                state,
                comm: comm.into(),
                function: function.into(),
                samples,
            })
            .collect();
        hottest.sort_by_key(|hot| Reverse(hot.samples));
        hottest
    }
}

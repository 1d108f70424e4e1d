//! Follows a recording as it is written, for a live view.

use std::collections::{BTreeMap, HashMap};

use crate::catalog::{Catalog, UNKNOWN};
use crate::recording::Decoder;
use crate::recording::wire::{Frame, Record, Timed};
use crate::{Error, State};

/// Counts a recording's samples by their innermost function.
#[derive(Default)]
pub struct Live {
    decoder: Decoder,
    catalog: Catalog,
    /// Each stack's innermost frame.
    leaves: Vec<Option<u32>>,
    /// How many samples there are, and their weight.
    counts: HashMap<Key, (u64, u64)>,
}

#[derive(PartialEq, Eq, Hash)]
struct Key {
    source: u32,
    state: State,
    comm: u32,
    is_host: bool,
    leaf: Option<u32>,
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
            Record::Sample(Timed { site, weight, .. }) => {
                let key = Key {
                    source: site.source,
                    state: site.state,
                    comm: site.comm,
                    is_host: site.is_host,
                    leaf: self.leaves[site.stack as usize],
                };
                let (samples, sum) = self.counts.entry(key).or_default();
                *samples += 1;
                *sum = sum.saturating_add(weight.max(1));
            }
            other => self.catalog.define(other),
        })
    }

    /// The functions sampled since the last call, hottest first.
    pub fn take_hottest(&mut self) -> Vec<Hot> {
        self.take_shares().into_iter().map(|(hot, _)| hot).collect()
    }

    /// The same, each with its share of all. Samples weigh as much as their periods.
    pub fn take_shares(&mut self) -> Vec<(Hot, f64)> {
        let catalog = &self.catalog;
        let innermost = |number: u32| {
            let frame = catalog.frames[number as usize];
            let inlined = catalog
                .positions
                .get(&number)
                .and_then(|all| all.get(1..)?.last());
            let name = inlined.map_or(frame.name, |position| position.function);
            catalog.function(&Frame { name, ..frame })
        };
        let mut by_name = BTreeMap::<_, (u64, f64)>::new();
        for (key, (samples, weight)) in self.counts.drain() {
            let names = (
                catalog.vm(key.source, key.state),
                key.state,
                catalog.process(key.comm, key.state, key.is_host),
                key.leaf.map_or(UNKNOWN.into(), innermost),
            );
            let sums = by_name.entry(names).or_default();
            *sums = (sums.0 + samples, sums.1 + weight as f64);
        }
        let all: f64 = by_name.values().map(|(_, weight)| weight).sum();
        let mut hottest = Vec::from_iter(by_name.into_iter().map(
            |((vm, state, comm, function), (samples, weight))| {
                let hot = Hot {
                    vm: vm.into(),
                    state,
                    comm: comm.into(),
                    function: function.into(),
                    samples,
                };
                (hot, weight / all)
            },
        ));
        hottest.sort_by(|one, other| other.1.total_cmp(&one.1));
        hottest
    }
}

//! A session's branch trace.

use std::io;
use std::ops::Range;
use std::os::fd::AsFd;

use crate::sys::{self, MARK_ARRIVES, MARK_DEPARTS};
use crate::{Rings, Session};

/// What a trace holds.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[expect(missing_docs, reason = "the times are by CLOCK_MONOTONIC")]
pub enum Record {
    /// A branch that was taken.
    Branch { from: u64, to: u64 },
    /// The session has come onto a CPU.
    Arrives { cpu: u32, time_ns: u64 },
    /// It has left that.
    Departs { cpu: u32, time_ns: u64 },
}

/// What becomes of a full trace.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum WhenFull {
    /// New records take the place of the oldest.
    Overwrite,
    /// They are dropped. The session is ready to be read when so many are waiting.
    Drop {
        /// From 1 to the capacity.
        threshold: u32,
    },
}

/// What a trace has come to.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct TraceStatus {
    /// The records that it holds.
    pub indices: Range<u64>,
    /// How many it has had no room for.
    pub dropped: u64,
}

impl Session {
    /// Gives a stopped session its one trace. The capacity is a power of two, from 256.
    pub fn configure_trace(
        &self,
        rings: Rings,
        capacity: u32,
        when_full: WhenFull,
    ) -> io::Result<()> {
        let threshold = match when_full {
            WhenFull::Overwrite => 0,
            WhenFull::Drop { threshold } => threshold.max(1),
        };
        let fill = |call: &mut sys::TraceConfigure| {
            (call.rings, call.capacity, call.threshold) = (rings.bits(), capacity, threshold)
        };
        sys::call(self.as_fd(), fill).map(drop)
    }

    /// What the trace holds now.
    pub fn trace_status(&self) -> io::Result<TraceStatus> {
        let sys::TraceStatus {
            first,
            end,
            dropped,
        } = sys::call(self.as_fd(), |_| ())?;
        Ok(TraceStatus {
            indices: first..end,
            dropped,
        })
    }

    /// Up to 64 records, from this index on.
    pub fn read_trace(&self, index: u64) -> io::Result<Vec<Record>> {
        let read = sys::call(self.as_fd(), |call: &mut sys::TraceRead| call.index = index)?;
        Ok(records(&read.records, read.count))
    }

    /// Takes up to 64 of the oldest records out.
    pub fn drain_trace(&self) -> io::Result<Vec<Record>> {
        let read: sys::TraceDrain = sys::call(self.as_fd(), |_| ())?;
        Ok(records(&read.records, read.count))
    }

    /// Discards the records before this index, or all with `u64::MAX`.
    pub fn clear_trace(&self, end: u64) -> io::Result<()> {
        sys::call(self.as_fd(), |call: &mut sys::TraceClear| call.end = end).map(drop)
    }
}

fn records(raw: &[[u64; 2]], count: u32) -> Vec<Record> {
    let record = |&[from, to]: &[u64; 2]| match (from >> 32 << 32, from as u32) {
        (MARK_ARRIVES, cpu) => Record::Arrives { cpu, time_ns: to },
        (MARK_DEPARTS, cpu) => Record::Departs { cpu, time_ns: to },
        _ => Record::Branch { from, to },
    };
    raw.iter().take(count as usize).map(record).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_kernels_address_is_no_mark() {
        let (from, to) = (u64::MAX << 31, 5);
        let raw = [[MARK_ARRIVES | 3, 9], [from, to], [MARK_DEPARTS, 0]];
        assert_eq!(
            records(&raw, 2),
            [
                Record::Arrives { cpu: 3, time_ns: 9 },
                Record::Branch { from, to }
            ]
        );
    }
}

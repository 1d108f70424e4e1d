//! What a disk or a network card has moved.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use serde::{Deserialize, Serialize};

/// A device's running totals in one direction.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Flow {
    /// Requests, or packets.
    pub count: u64,
    /// Their data.
    pub bytes: u64,
    /// Further ones that failed, or were dropped.
    pub failures: u64,
}

/// A device's running totals.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Traffic {
    /// What the guest has read or received.
    pub to_guest: Flow,
    /// What it has written or sent.
    pub from_guest: Flow,
}

#[derive(Default)]
pub(crate) struct FlowCounter([AtomicU64; 3]);

impl FlowCounter {
    /// `None` is a failure.
    pub(super) fn add(&self, length: Option<usize>) {
        let [count, bytes, failures] = &self.0;
        length.map_or(failures, |_| count).fetch_add(1, Relaxed);
        bytes.fetch_add(length.unwrap_or(0) as u64, Relaxed);
    }

    fn read(&self) -> Flow {
        let [count, bytes, failures] = self.0.each_ref().map(|total| total.load(Relaxed));
        Flow {
            count,
            bytes,
            failures,
        }
    }
}

/// It is read without the device's lock, which a snapshot or a slow disk holds for long.
#[derive(Default)]
pub(crate) struct TrafficCounter {
    pub(super) to_guest: FlowCounter,
    pub(super) from_guest: FlowCounter,
}

impl TrafficCounter {
    pub(crate) fn read(&self) -> Traffic {
        Traffic {
            to_guest: self.to_guest.read(),
            from_guest: self.from_guest.read(),
        }
    }
}

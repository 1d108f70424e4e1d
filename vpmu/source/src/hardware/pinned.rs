//! A pinned, guest-only perf event on the calling thread.

use std::io;
use std::os::fd::OwnedFd;

use nix::sys::signal::Signal;
use vpmu_core::{NO_ALARM, Rings};
use vpmu_perf::{Event, Ring, Scope, abi};

/// The width of the narrowest counters. Above the width the page's offset is of no use: the
/// kernel takes it sometimes from a sign-extended counter, and sometimes from a bare one.
pub(super) const TRUE_BITS: u32 = 40;

/// An event as `perf_event_attr` names it.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct Encoding {
    pub(crate) kind: u32,
    pub(crate) config: u64,
}

pub(super) struct PerfEvent {
    event: Event,
    ring: Option<Ring>,
    period: u64,
}

fn attributes(encoding: Encoding, rings: Rings) -> abi::perf_event_attr {
    let mut attr = vpmu_perf::attributes(encoding.kind, encoding.config);
    // Only a sampling event can be given a period later.
    attr.__bindgen_anon_1.sample_period = NO_ALARM;
    // Pinned, it either counts all the time or says that it has stopped.
    attr.set_pinned(1);
    attr.set_exclude_host(1);
    attr.set_exclude_user((!rings.contains(Rings::USER)).into());
    attr.set_exclude_kernel((!rings.contains(Rings::KERNEL)).into());
    attr
}

/// Of an event that has the [`attributes`] here.
impl From<OwnedFd> for PerfEvent {
    fn from(fd: OwnedFd) -> Self {
        Self {
            event: fd.into(),
            ring: None,
            period: NO_ALARM,
        }
    }
}

impl PerfEvent {
    pub(super) fn open(encoding: Encoding, rings: Rings) -> io::Result<Self> {
        let event = Event::open(attributes(encoding, rings), Scope::Caller)?;
        Ok(OwnedFd::from(event).into())
    }

    pub(super) fn open_stopped(
        encoding: Encoding,
        rings: Rings,
        scope: Scope,
    ) -> io::Result<OwnedFd> {
        let mut attr = attributes(encoding, rings);
        attr.set_disabled(1);
        Event::open(attr, scope).map(Into::into)
    }

    pub(super) fn set_enabled(&self, enabled: bool) -> io::Result<()> {
        self.event.set_enabled(enabled)
    }

    /// Gives its locked memory back.
    pub(super) fn unmap(&mut self) {
        self.ring = None;
    }

    /// Maps the event, and has each overflow send `signal` to the calling thread.
    pub(super) fn watch(&mut self, signal: Signal) -> io::Result<()> {
        if self.ring.is_none() {
            self.event.signal(nix::unistd::gettid(), signal)?;
            self.ring = Some(Ring::new(&self.event, 1)?);
        }
        Ok(())
    }

    /// Makes the event overflow `events` from now, and as often from then on.
    pub(super) fn set_period(&mut self, events: u64) -> io::Result<()> {
        self.event.set_period(events).map(|()| self.period = events)
    }

    pub(super) fn period(&self) -> u64 {
        self.period
    }

    pub(super) fn is_on_a_counter(&self) -> bool {
        self.event.read::<1>().is_some()
    }

    /// The count, right in its low [`TRUE_BITS`]; `None` once the event has lost its counter.
    #[inline]
    pub(super) fn count(&self) -> Option<u64> {
        let live = self.ring.as_ref().and_then(Ring::live_count);
        live.or_else(|| self.ask_for_count())
    }

    #[cold]
    fn ask_for_count(&self) -> Option<u64> {
        self.event.read().map(|[count]| count)
    }

    /// The count when the event last left its counter.
    pub(super) fn last_count(&self) -> u64 {
        self.ring.as_ref().map_or(0, Ring::last_count)
    }

    /// Whether the kernel has throttled the event since the last call.
    #[inline]
    pub(super) fn was_throttled(&mut self) -> bool {
        let ring = self.ring.as_mut();
        ring.is_some_and(|ring| !ring.is_empty() && drain_for_throttling(ring))
    }
}

#[cold]
fn drain_for_throttling(ring: &mut Ring) -> bool {
    let mut throttled = false;
    ring.drain(|header, _| throttled |= header.type_ == abi::PERF_RECORD_THROTTLE);
    throttled
}

//! The host's module: reserved counters, the guest's own time, and switch records.

mod reserved;
mod switches;
mod sys;

use std::fs::File;
use std::io;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use vpmu_core::Rings;

pub use reserved::Reserved;
pub use switches::{Switch, SwitchKind, SwitchRing};

use crate::hardware::{Encoding, HostPmu};
use sys::Mapping;

/// A session with the host's module, to which no thread is attached yet.
pub struct HostModule(File);

impl HostModule {
    /// The device.
    pub const PATH: &str = "/dev/vpmu-host";

    /// Fails with [`io::ErrorKind::NotFound`] if the module is not loaded.
    pub fn open() -> io::Result<Self> {
        let device = File::options().read(true).write(true).open(Self::PATH);
        device.map(Self)
    }

    /// The host's PMU, if it has one. `perf_event_paranoid` has no say in this.
    pub fn pmu(&self) -> Option<HostPmu> {
        HostPmu::with_events(|encoding| {
            let event = guest_event(encoding, Rings::all());
            sys::call(&self.0, |probe: &mut sys::Probe| probe.event = event).is_ok()
        })
    }

    /// Has the module follow the calling thread.
    pub fn attach(self) -> io::Result<Attachment> {
        self.attach_with_ring(0)
    }

    fn attach_with_ring(self, records: u32) -> io::Result<Attachment> {
        Ok(Attachment {
            mapping: Mapping::attach(&self.0, records)?,
            device: self.0,
        })
    }
}

/// A thread that the module follows. Dropping it gives its counters back.
pub struct Attachment {
    device: File,
    mapping: Mapping,
}

impl Attachment {
    /// Reserves up to `wanted` counters on every CPU, and says how many it has. Only the attached
    /// thread may do that.
    pub fn reserve(&self, wanted: u8) -> u8 {
        let fill = |reserve: &mut sys::Reserve| reserve.wanted = wanted.into();
        sys::call(&self.device, fill).map_or(0, |reserve| reserve.counters as u8)
    }

    /// How long the thread has been in its guest.
    pub fn guest_time(&self) -> Duration {
        Duration::from_nanos(self.mapping.page().state_ns[sys::GUEST].load(Relaxed))
    }

    /// How long it has been on a CPU outside its guest, as of its last entry or switch.
    pub fn hypervisor_time(&self) -> Duration {
        Duration::from_nanos(self.mapping.page().state_ns[sys::HYPERVISOR].load(Relaxed))
    }

    /// How many exits it has had.
    pub fn exits(&self) -> u64 {
        self.mapping.page().exits.load(Relaxed)
    }

    /// How many alarms have gone off. One that does so just as `KVM_RUN` returns for another
    /// reason shows only here.
    pub fn overflows(&self) -> u64 {
        self.mapping.page().overflows.load(Relaxed)
    }
}

fn guest_event(Encoding { kind, config }: Encoding, rings: Rings) -> sys::Event {
    sys::Event {
        kind,
        config,
        rings: rings.bits().into(),
        state: sys::GUEST as u16,
    }
}

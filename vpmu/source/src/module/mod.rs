//! The host's module: reserved counters, the guest's own time, and switch records.

mod plan;
mod reserved;
mod switches;
mod sys;
mod totals;

use std::fs::File;
use std::io;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use nix::errno::Errno;
use vpmu_core::{Architectural, EventKind, Rings};

pub use plan::{ServeError, SharedPlan};
pub use reserved::Reserved;
pub use switches::{Switch, SwitchKind, SwitchRing};
pub use totals::SwitchCounter;

use crate::hardware::{Encoding, HostPmu, encoding};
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

    /// Whether a guest's counter goes on outside the guest. The attached thread must ask, with a
    /// counter reserved and none in use.
    pub fn counts_outside_guest(&self) -> bool {
        let instructions = encoding(EventKind::Architectural(Architectural::Instructions));
        let _ = self.program(0, guest_event(instructions, Rings::all()));
        // The module publishes the count when the thread leaves its CPU.
        std::thread::sleep(Duration::from_millis(1));
        let count = self.mapping.page().counters[0].count.load(Relaxed);
        let _ = self.program(0, sys::Event::default());
        count > 0
    }

    /// Starts a counter from zero or, with the default event, stops it.
    fn program(&self, counter: u32, event: sys::Event) -> Result<(), Errno> {
        let fill = |program: &mut sys::Program| (program.counter, program.event) = (counter, event);
        sys::call(&self.device, fill).map(drop)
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

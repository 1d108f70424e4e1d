//! Chooses where a VM's counts come from, and opens that source for each vCPU.

use std::io::ErrorKind;
use std::rc::Rc;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use kvm_ioctls::Kvm;
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use vpmu_core::{Allowance, Architectural, Event, EventKind, Meter, Refusal, Source, Vendor};
use vpmu_lease::{Events, Lease, Tier};
use vpmu_source::{
    Attachment, Borrowed, Clock, Exact, Hardware, HostModule, HostPmu, Obstacle, Reserved,
    host_vendor,
};

use crate::error::{Context, Error, Result};
use crate::fast_path::{FastPath, test_fast_path};
use crate::host::{self, lock};
use crate::kick::KICK;
use crate::options::SourceKind;
use crate::vcpu::Vcpu;

/// For a source that has no counters to run short of.
const SOFTWARE_COUNTERS: u8 = 6;
/// The fewest general counters that an Intel core has, and so what tools expect.
const USUAL_COUNTERS: u8 = 4;

pub(crate) enum Backend {
    Perf(HostPmu),
    /// Perf events that the broker opens, of which so many were free.
    Borrowed {
        pmu: HostPmu,
        free: u8,
    },
    Reserved {
        pmu: HostPmu,
        counters: u8,
        /// They hold the counters, and the fast path's hooks, until a vCPU does.
        holders: Mutex<Vec<Attachment>>,
    },
    Clock {
        has_module: bool,
    },
    Exact {
        has_module: bool,
    },
}

impl Backend {
    /// The module is asked for `wanted` counters.
    pub(crate) fn choose(
        asked: Option<SourceKind>,
        wanted: u8,
        lease: Option<&Lease>,
    ) -> Result<Self, Error> {
        let module = HostModule::open()
            .inspect_err(|error| log::debug!("doing without {}: {error}", HostModule::PATH));
        let is_denied =
            (module.as_ref()).is_err_and(|error| error.kind() == ErrorKind::PermissionDenied);
        let module = module.ok();
        let pmu = module.as_ref().and_then(HostModule::pmu);
        let holder = module.and_then(|module| {
            let complain = |error: &_| log::warn!("doing without the host's module: {error}");
            module.attach().inspect_err(complain).ok()
        });
        let has_module = holder.is_some();
        match asked {
            Some(SourceKind::Exact) => return Ok(Self::Exact { has_module }),
            Some(SourceKind::Clock) => return Ok(Self::Clock { has_module }),
            Some(SourceKind::Hardware) | None => {}
        }
        let probed = if let (Some(pmu), Some(holder)) = (pmu, holder)
            && let counters @ 1.. = holder.reserve(wanted)
        {
            if !holder.counts_outside_guest() {
                return Ok(Self::Reserved {
                    pmu,
                    counters,
                    holders: Mutex::new(vec![holder]),
                });
            }
            Err(Obstacle::CountsOutsideGuests.into())
        } else {
            HostPmu::probe()
        };
        match probed {
            Ok(pmu) => {
                if pmu.cpus().is_some() {
                    log::info!(
                        "this host's CPU is hybrid, so the vCPUs are pinned to its performance cores"
                    );
                }
                Ok(Self::Perf(pmu))
            }
            Err(why @ (vpmu_source::Error::Paranoid(_) | vpmu_source::Error::Refused(_)))
                if why.obstacle().is_none()
                    && let Some(borrowed) = lease.and_then(Self::borrow_from) =>
            {
                Ok(borrowed)
            }
            Err(why) if asked.is_some() => Err(Error::NoHardware(why)),
            Err(why) => {
                log::warn!(
                    "using source=clock, which has cycles only, estimated from run time: {why}"
                );
                if is_denied && why.obstacle() != Some(Obstacle::CountsOutsideGuests) {
                    log::warn!(
                        "the host's module would do instead; `tallyvm doctor` says how to get access to it"
                    );
                }
                Ok(Self::Clock { has_module })
            }
        }
    }

    fn borrow_from(lease: &Lease) -> Option<Self> {
        let probe = lease.probe(host::vendor());
        let (events, free) = probe.inspect_err(|error| log::debug!("{error}")).ok()?;
        HostPmu::described(&events).map(|pmu| Self::Borrowed { pmu, free })
    }

    pub(crate) fn kind(&self) -> SourceKind {
        match self {
            Self::Perf(_) | Self::Borrowed { .. } | Self::Reserved { .. } => SourceKind::Hardware,
            Self::Clock { .. } => SourceKind::Clock,
            Self::Exact { .. } => SourceKind::Exact,
        }
    }

    /// How many counters the module holds for us, if it is in use.
    pub(crate) fn reserved(&self) -> Option<u8> {
        match *self {
            Self::Reserved { counters, .. } => Some(counters),
            Self::Clock { has_module } | Self::Exact { has_module } => has_module.then_some(0),
            Self::Perf(_) | Self::Borrowed { .. } => None,
        }
    }

    /// Whether the guest is to see the event.
    pub(crate) fn shows(&self, kind: EventKind) -> bool {
        match self {
            Self::Perf(pmu) | Self::Borrowed { pmu, .. } | Self::Reserved { pmu, .. } => {
                pmu.can_count(kind)
            }
            Self::Clock { .. } => Clock::can_count(kind),
            // Many tools give up if they cannot open cycles. Starting them reports the loss.
            Self::Exact { .. } => {
                Exact::can_count(kind) || kind == EventKind::Architectural(Architectural::Cycles)
            }
        }
    }

    /// How many general counters can run at once, beside up to so many fixed ones.
    pub(crate) fn general_counters(&self, fixed: u8) -> u8 {
        // The guest's fixed counters take general ones of a host that has none.
        let lent = if host_vendor() == Some(Vendor::Intel) {
            0
        } else {
            fixed
        };
        match self {
            Self::Perf(pmu) => pmu.free_counters().saturating_sub(lent),
            Self::Borrowed { free, .. } => free.saturating_sub(lent),
            // A general counter can do what a fixed one does, so the fixed ones give way.
            Self::Reserved { counters, .. } => {
                (counters.saturating_sub(fixed)).max(counters.saturating_sub(1).min(USUAL_COUNTERS))
            }
            Self::Clock { .. } | Self::Exact { .. } => SOFTWARE_COUNTERS,
        }
    }

    /// Whether the module can serve PMU accesses.
    pub(crate) fn has_fast_path(&self, kvm: &Kvm) -> bool {
        let Self::Reserved { holders, .. } = self else {
            return false;
        };
        test_fast_path(kvm)
            .map(|holder| lock(holders).push(holder))
            .inspect_err(|why| log::info!("doing without the host module's fast path: {why}"))
            .is_ok()
    }

    /// Must be called on the vCPU's own thread.
    pub(crate) fn open(
        &self,
        vcpu: &dyn Vcpu,
        lease: Option<&Arc<Lease>>,
        has_fast_path: bool,
    ) -> Result<(Box<dyn Source>, Option<FastPath>)> {
        let mut fast_path = None;
        let attach = || {
            let attachment = HostModule::open().and_then(HostModule::attach);
            (attachment.map(Rc::new)).context(
                "attach a vCPU to the host's module; if locked memory is short, raise `ulimit -l`",
            )
        };
        if let Self::Perf(pmu) | Self::Borrowed { pmu, .. } = self {
            pmu.pin_thread()
                .context("pin a vCPU to the performance cores")?;
        }
        let source: Box<dyn Source> = match self {
            Self::Perf(pmu) => Box::new(Hardware::new(pmu.clone(), KICK)),
            Self::Borrowed { pmu, .. } => {
                let lease = lease.ok_or(Error::Quota("there is no broker".into()))?;
                Box::new(borrow(pmu, lease.clone())?)
            }
            Self::Reserved {
                pmu,
                counters,
                holders,
            } => {
                let thread = attach()?;
                if has_fast_path {
                    let (plan, planner) = thread.serve().context("start the module's fast path")?;
                    fast_path = Some(FastPath { plan, planner });
                }
                let source = Reserved::new(thread, *counters, Hardware::new(pmu.clone(), KICK));
                let holders = std::mem::take(&mut *lock(holders));
                // Closing one waits for the kernel's readers, which the boot need not.
                std::thread::spawn(move || drop(holders));
                Box::new(source)
            }
            Self::Clock { has_module } => {
                let tsc_khz = vcpu.tsc_khz()?;
                let source = Clock::new(tsc_khz, KICK).context("create the clock source")?;
                if *has_module {
                    source.count_guest_time_of(attach()?);
                }
                Box::new(source)
            }
            Self::Exact { has_module } => Box::new(AttachedExact {
                has_skylakes_events: vpmu_core::is_before_ice_lake(vcpu.signature()?),
                _module: has_module.then(attach).transpose()?,
            }),
        };
        Ok((source, fast_path))
    }
}

/// The exact source. On a thread that is attached to the host's module, RDPMC always faults.
struct AttachedExact {
    has_skylakes_events: bool,
    _module: Option<Rc<Attachment>>,
}

impl Source for AttachedExact {
    fn open(&mut self, event: Event) -> Result<Box<dyn Meter>, Refusal> {
        // From Ice Lake on this is the taken conditional branches, and no longer all of them.
        const CONDITIONAL: EventKind = EventKind::Raw {
            vendor: Vendor::Intel,
            config: 0x01c4,
        };
        match event.kind {
            CONDITIONAL if !self.has_skylakes_events => Err(Refusal::Unsupported),
            _ => Exact.open(event),
        }
    }

    fn is_exact(&self) -> bool {
        true
    }

    fn run_time(&mut self) -> Duration {
        Exact.run_time()
    }
}

/// Waits for the broker to lend the likely events, so that the guest's first count is complete.
fn borrow(pmu: &HostPmu, lease: Arc<Lease>) -> Result<Borrowed> {
    // Each event is a descriptor.
    let raise = |(_, most)| setrlimit(Resource::RLIMIT_NOFILE, most, most);
    getrlimit(Resource::RLIMIT_NOFILE)
        .and_then(raise)
        .context("raise the limit on open files")?;
    let allowance = lease.terms().allowance(host::vendor());
    let thread = nix::unistd::gettid().as_raw();
    let source = Borrowed::new(pmu.clone(), KICK, move |request| {
        lease.open(thread, request.event, |outcome| {
            request.fill(outcome.map_err(|error| match error {
                vpmu_lease::Error::Refused(_) => Refusal::Unsupported,
                _ => Refusal::Busy,
            }))
        })
    });
    source.order(&likely_events(&allowance));
    source.wait();
    Ok(source)
}

/// The events that are worth borrowing before the guest asks for them.
pub(crate) fn likely_events(allowance: &Allowance) -> Vec<EventKind> {
    if let Some(allowed) = &allowance.events {
        return allowed.to_vec();
    }
    let standard = Events::Tier(Tier::Standard)
        .resolve(host::vendor())
        .unwrap_or_default();
    let named =
        EventKind::named(host::vendor()).filter(|kind| !matches!(kind, EventKind::Cache(_)));
    named.chain(standard.iter().copied()).collect()
}

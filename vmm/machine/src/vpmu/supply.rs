//! Chooses where a VM's counts come from, and opens that source for each vCPU.

use std::io::ErrorKind;
use std::rc::Rc;
use std::sync::{Arc, Mutex};

use kvm_ioctls::VcpuFd;
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use vpmu_core::{Allowance, EventKind, Refusal, Source, Vendor};
use vpmu_lease::{Events, Lease, Tier};
use vpmu_source::{
    Attachment, Borrowed, Clock, Exact, Hardware, HostModule, HostPmu, Reserved, host_vendor,
};

use super::{Error, SourceKind};
use crate::devices::lock;
use crate::error::{Context, Result};
use crate::tenancy::{self, Tenancy};
use crate::vcpu::kick::KICK;

/// For a source that has no counters to run short of.
const SOFTWARE_COUNTERS: u8 = 6;
/// The fewest general counters that an Intel core has, and so what tools expect.
const USUAL_COUNTERS: u8 = 4;

pub(super) enum Supply {
    Perf(HostPmu),
    /// Perf events that the broker opens, of which so many were free.
    Borrowed {
        pmu: HostPmu,
        free: u8,
    },
    Reserved {
        pmu: HostPmu,
        counters: u8,
        /// Holds them until a vCPU does.
        holder: Mutex<Option<Attachment>>,
    },
    Clock {
        has_module: bool,
    },
    Exact {
        has_module: bool,
    },
}

/// One vCPU's source, and what else its run loop needs of it.
pub(super) struct Opened {
    pub(super) source: Box<dyn Source>,
    pub(super) clock: Option<Clock>,
    pub(super) module: Option<Rc<Attachment>>,
    pub(super) borrowed: Option<Borrowed>,
}

impl Supply {
    /// The module is asked for `wanted` counters.
    pub(super) fn choose(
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
                let holder = Mutex::new(Some(holder));
                return Ok(Self::Reserved {
                    pmu,
                    counters,
                    holder,
                });
            }
            Err(vpmu_source::Error::CountsOutsideGuests)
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
            Err(vpmu_source::Error::Paranoid(_) | vpmu_source::Error::Refused(_))
                if let Some(borrowed) = lease.and_then(Self::borrow_from) =>
            {
                Ok(borrowed)
            }
            Err(why) if asked.is_some() => Err(Error::NoHardware(why)),
            Err(why) => {
                log::warn!(
                    "using source=clock, which has cycles only, estimated from run time: {why}"
                );
                if is_denied && !matches!(why, vpmu_source::Error::CountsOutsideGuests) {
                    log::warn!(
                        "the host's module would do instead; `tallyvm doctor` says how to get access to it"
                    );
                }
                Ok(Self::Clock { has_module })
            }
        }
    }

    fn borrow_from(lease: &Lease) -> Option<Self> {
        let probe = lease.probe(tenancy::vendor());
        let (events, free) = probe.inspect_err(|error| log::debug!("{error}")).ok()?;
        HostPmu::described(&events).map(|pmu| Self::Borrowed { pmu, free })
    }

    pub(super) fn kind(&self) -> SourceKind {
        match self {
            Self::Perf(_) | Self::Borrowed { .. } | Self::Reserved { .. } => SourceKind::Hardware,
            Self::Clock { .. } => SourceKind::Clock,
            Self::Exact { .. } => SourceKind::Exact,
        }
    }

    /// How many counters the module holds for us, if it is in use.
    pub(super) fn reserved(&self) -> Option<u8> {
        match *self {
            Self::Reserved { counters, .. } => Some(counters),
            Self::Clock { has_module } | Self::Exact { has_module } => has_module.then_some(0),
            Self::Perf(_) | Self::Borrowed { .. } => None,
        }
    }

    pub(super) fn can_count(&self, kind: EventKind) -> bool {
        match self {
            Self::Perf(pmu) | Self::Borrowed { pmu, .. } | Self::Reserved { pmu, .. } => {
                pmu.can_count(kind)
            }
            Self::Clock { .. } => Clock::can_count(kind),
            Self::Exact { .. } => Exact::can_count(kind),
        }
    }

    /// How many general counters can run at once, beside up to so many fixed ones.
    pub(super) fn general_counters(&self, fixed: u8) -> u8 {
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

    /// Must be called on the vCPU's own thread.
    pub(super) fn open(&self, vcpu: &VcpuFd, tenancy: Option<&Tenancy>) -> Result<Opened> {
        let attach = || {
            let attachment = HostModule::open().and_then(HostModule::attach);
            (attachment.map(Rc::new)).to(
                "attach a vCPU to the host's module; if locked memory is short, raise `ulimit -l`",
            )
        };
        if let Self::Perf(pmu) | Self::Borrowed { pmu, .. } = self {
            pmu.pin_thread().to("pin a vCPU to the performance cores")?;
        }
        let (mut clock, mut module, mut borrowed) = (None, None, None);
        let source: Box<dyn Source> = match self {
            Self::Perf(pmu) => Box::new(Hardware::new(pmu.clone(), KICK)),
            Self::Borrowed { pmu, .. } => {
                let lease = tenancy
                    .ok_or(Error::Quota("there is no broker".into()))?
                    .lease
                    .clone();
                Box::new(borrowed.insert(borrow(pmu, lease)?).clone())
            }
            Self::Reserved {
                pmu,
                counters,
                holder,
            } => {
                let thread = module.insert(attach()?).clone();
                let source = Reserved::new(thread, *counters, Hardware::new(pmu.clone(), KICK));
                let holder = lock(holder).take();
                // Closing it waits for the kernel's readers, which the boot need not.
                std::thread::spawn(move || drop(holder));
                Box::new(source)
            }
            Self::Clock { has_module } => {
                let tsc_khz = vcpu.get_tsc_khz().to("read the TSC's frequency")?;
                let source = Clock::new(tsc_khz, KICK).to("create the clock source")?;
                if *has_module {
                    source.count_guest_time_of(attach()?);
                }
                Box::new(clock.insert(source).clone())
            }
            Self::Exact { has_module } => {
                module = has_module.then(attach).transpose()?;
                Box::new(Exact)
            }
        };
        Ok(Opened {
            source,
            clock,
            module,
            borrowed,
        })
    }
}

/// The stock is there when this returns, so that the guest's first count is whole.
fn borrow(pmu: &HostPmu, lease: Arc<Lease>) -> Result<Borrowed> {
    // Each event is a descriptor.
    let raise = |(_, most)| setrlimit(Resource::RLIMIT_NOFILE, most, most);
    getrlimit(Resource::RLIMIT_NOFILE)
        .and_then(raise)
        .to("raise the limit on open files")?;
    let allowance = lease.terms().allowance(tenancy::vendor());
    let thread = nix::unistd::gettid().as_raw();
    let source = Borrowed::new(pmu.clone(), KICK, move |order| {
        lease.open(thread, order.event, |outcome| {
            order.fill(outcome.map_err(|error| match error {
                vpmu_lease::Error::Refused(_) => Refusal::Unsupported,
                _ => Refusal::Busy,
            }))
        })
    });
    source.order(&likely_events(&allowance));
    source.wait();
    Ok(source)
}

/// What is worth borrowing ahead.
pub(super) fn likely_events(allowance: &Allowance) -> Vec<EventKind> {
    if let Some(allowed) = &allowance.events {
        return allowed.to_vec();
    }
    let standard = Events::Tier(Tier::Standard)
        .resolve(tenancy::vendor())
        .unwrap_or_default();
    let named =
        EventKind::named(tenancy::vendor()).filter(|kind| !matches!(kind, EventKind::Cache(_)));
    named.chain(standard.iter().copied()).collect()
}

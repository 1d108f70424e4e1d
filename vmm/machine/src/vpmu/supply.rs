//! Chooses where a VM's counts come from, and opens that source for each vCPU.

use std::rc::Rc;
use std::sync::Mutex;

use kvm_ioctls::VcpuFd;
use nix::sched::{CpuSet, sched_setaffinity};
use nix::unistd::Pid;
use vpmu_core::{EventKind, Source, Vendor};
use vpmu_source::{Attachment, Clock, Exact, Hardware, HostModule, HostPmu, Reserved, host_vendor};

use super::{Error, SourceKind};
use crate::devices::lock;
use crate::error::{Context, Result};
use crate::vcpu::kick::KICK;

/// For a source that has no counters to run short of.
const SOFTWARE_COUNTERS: u8 = 6;

pub(super) enum Supply {
    Perf(HostPmu),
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
}

impl Supply {
    /// The module is asked for `wanted` counters.
    pub(super) fn choose(asked: Option<SourceKind>, wanted: u8) -> Result<Self, Error> {
        let module = HostModule::open()
            .inspect_err(|error| log::debug!("doing without {}: {error}", HostModule::PATH))
            .ok();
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
        if let (Some(pmu), Some(holder)) = (pmu, holder)
            && let counters @ 1.. = holder.reserve(wanted)
        {
            let holder = Mutex::new(Some(holder));
            return Ok(Self::Reserved {
                pmu,
                counters,
                holder,
            });
        }
        match HostPmu::probe() {
            Ok(pmu) => {
                if pmu.cpus().is_some() {
                    log::info!(
                        "this host's CPU is hybrid, so the vCPUs are pinned to its performance cores"
                    );
                }
                Ok(Self::Perf(pmu))
            }
            Err(why) if asked.is_some() => Err(Error::NoHardware(why)),
            Err(why) => {
                log::warn!(
                    "using source=clock, which has cycles only, estimated from run time: {why}"
                );
                Ok(Self::Clock { has_module })
            }
        }
    }

    pub(super) fn kind(&self) -> SourceKind {
        match self {
            Self::Perf(_) | Self::Reserved { .. } => SourceKind::Hardware,
            Self::Clock { .. } => SourceKind::Clock,
            Self::Exact { .. } => SourceKind::Exact,
        }
    }

    /// How many counters the module holds for us, if it is in use.
    pub(super) fn reserved(&self) -> Option<u8> {
        match *self {
            Self::Reserved { counters, .. } => Some(counters),
            Self::Clock { has_module } | Self::Exact { has_module } => has_module.then_some(0),
            Self::Perf(_) => None,
        }
    }

    pub(super) fn can_count(&self, kind: EventKind) -> bool {
        match self {
            Self::Perf(pmu) | Self::Reserved { pmu, .. } => pmu.can_count(kind),
            Self::Clock { .. } => Clock::can_count(kind),
            Self::Exact { .. } => Exact::can_count(kind),
        }
    }

    /// How many general counters can run at once, beside so many fixed ones.
    pub(super) fn general_counters(&self, fixed: u8) -> u8 {
        match self {
            Self::Perf(pmu) if host_vendor() == Some(Vendor::Intel) => pmu.free_counters(),
            // The guest's fixed counters take general ones of the host's.
            Self::Perf(pmu) => pmu.free_counters().saturating_sub(fixed),
            Self::Reserved { counters, .. } => counters.saturating_sub(fixed),
            Self::Clock { .. } | Self::Exact { .. } => SOFTWARE_COUNTERS,
        }
    }

    /// Must be called on the vCPU's own thread.
    pub(super) fn open(&self, vcpu: &VcpuFd) -> Result<Opened> {
        let attach = || {
            let attachment = HostModule::open().and_then(HostModule::attach);
            (attachment.map(Rc::new)).to(
                "attach a vCPU to the host's module; if locked memory is short, raise `ulimit -l`",
            )
        };
        let (mut clock, mut module) = (None, None);
        let source: Box<dyn Source> = match self {
            Self::Perf(pmu) => {
                (pmu.cpus().map_or(Ok(()), keep_to)).to("pin a vCPU to the performance cores")?;
                Box::new(Hardware::new(pmu.clone(), KICK))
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
        })
    }
}

fn keep_to(cpus: &[usize]) -> nix::Result<()> {
    let this_thread = Pid::from_raw(0);
    let allowed = nix::sched::sched_getaffinity(this_thread)?;
    let mut kept = CpuSet::new();
    for &cpu in cpus.iter().filter(|&&cpu| allowed.is_set(cpu) == Ok(true)) {
        kept.set(cpu)?;
    }
    sched_setaffinity(this_thread, &kept)
}

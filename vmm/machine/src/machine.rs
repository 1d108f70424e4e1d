//! Builds a machine from its parts, runs it, and ends it.

use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::{Arc, Mutex, mpsc};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use event_manager::{EventManager, MutEventSubscriber, SubscriberOps};
use kvm_bindings::{KVM_CAP_PMU_CAPABILITY, KVM_PMU_CAP_DISABLE, kvm_enable_cap};
use kvm_ioctls::{Kvm, VcpuFd, VmFd};
use tallyvm_jail::Role;
use tallyvm_virtio::Device;
use vmm_sys_util::signal::Killable;
use vpmu_core::Cpuid;

use crate::board::{Board, PowerOn};
use crate::boot::Boot;
use crate::config::{Config, Exit, MAX_CPUS};
use crate::devices::pci::PciBus;
use crate::devices::platform::Platform;
use crate::devices::serial::Serial;
use crate::devices::virtio::{Block, Devices};
use crate::devices::{Bus, chipset, lock};
use crate::ending::Ending;
use crate::error::{Context, Error, Result};
use crate::handle::Handle;
use crate::snapshot::Snapshot;
use crate::tenancy::Tenancy;
use crate::vcpu::orders::{self, Inbox};
use crate::vcpu::{self, kick};
use crate::vpmu::{self, Model, Native, VpmuOptions};
use crate::{cpuid, host, memory, pti};

/// How long to wait for its threads. A vCPU may be stuck writing to a console that nobody reads.
const STOP_PATIENCE: Duration = Duration::from_secs(2);
const MSR_MICROCODE_REVISION: u32 = 0x8b;

/// A machine that is ready to run.
pub struct Machine {
    board: Arc<Board>,
    handle: Handle,
    vcpus: Vec<(VcpuFd, Inbox)>,
    subscribers: Vec<Box<dyn MutEventSubscriber + Send>>,
    snapshot: Option<Arc<Snapshot>>,
}

/// The vCPUs, and whichever vPMU they have.
struct Processors {
    vcpus: Vec<VcpuFd>,
    cpuid: Cpuid,
    vpmu: Option<Arc<vpmu::Shared>>,
    native: Option<Arc<Native>>,
}

impl Processors {
    fn new(config: &Config, is_linux: bool, kvm: &Kvm, vm: &Arc<VmFd>) -> Result<Self> {
        let (lease, snapshot) = (config.lease.as_deref(), config.snapshot.as_deref());
        let native = config
            .vpmu
            .as_ref()
            .filter(|options| options.model == Some(Model::Native));
        let mut cpuid = cpuid::supported(kvm, native.is_some())?;
        let (vpmu, native) = match (&config.vpmu, native) {
            (_, Some(options)) => (
                None,
                Some(Native::attach(options, lease, kvm, vm, &mut cpuid)?),
            ),
            (options, None) => {
                disable_kvms_pmu(vm)?;
                let known = snapshot.and_then(Snapshot::layout);
                let attach = |options: &VpmuOptions| {
                    // A restored guest has its model number already, and the features with it.
                    let options = VpmuOptions {
                        keeps_cpu: options.keeps_cpu || snapshot.is_some(),
                        ..options.clone()
                    };
                    vpmu::Shared::attach(&options, known, lease, is_linux, vm, &mut cpuid)
                };
                (options.as_ref().map(attach).transpose()?.flatten(), None)
            }
        };
        // Our own init keeps user mode from using it.
        if vpmu.as_ref().is_some_and(|vpmu| vpmu.misses_rdpmc) && config.session.is_none() {
            log::warn!(
                "RDPMC reads zero in {}, since this host's KVM answers it; load the host's module, \
                 or upgrade the host to Linux 6.9",
                if is_linux { "user mode" } else { "this guest" }
            );
        }
        if let Some(snapshot) = snapshot {
            cpuid = snapshot.cpuid_within(&cpuid)?;
        }
        // With KVM's made-up revision, Linux would work round errata that the host has mended.
        let microcode = vcpu::feature_msr(kvm, MSR_MICROCODE_REVISION)?;
        let create = |id| {
            let vcpu = vcpu::create(vm, id, &cpuid::for_vcpu(&cpuid, id, config.cpus)?)?;
            if microcode != 0 {
                vcpu::set_msr(&vcpu, MSR_MICROCODE_REVISION, microcode)?;
            }
            vpmu.iter().try_for_each(|vpmu| vpmu.prepare(&vcpu))?;
            native.iter().try_for_each(|native| native.prepare(&vcpu))?;
            Ok(vcpu)
        };
        Ok(Self {
            vcpus: (0..config.cpus).map(create).collect::<Result<_>>()?,
            cpuid,
            vpmu,
            native,
        })
    }
}

impl Machine {
    /// Builds the machine, and loads its kernel or its snapshot.
    pub fn new(mut config: Config) -> Result<Self> {
        Error::check_range("vCPUs", config.cpus.into(), 1..=MAX_CPUS.into())?;
        let boot = Boot::open(&config.kernel, config.initrd.as_deref(), &config.cmdline)?;
        let is_linux = boot.kernel.kind().is_linux();
        let kvm = host::open_kvm()?;
        let memory = memory::allocate(config.memory)?;
        let entry = boot.load(&memory, config.cpus)?;

        let vm = Arc::new(kvm.create_vm().to("create a VM")?);
        memory::register(&vm, &memory)?;
        chipset::add(&vm, is_linux)?;
        let Processors {
            vcpus,
            cpuid,
            vpmu,
            native,
        } = Processors::new(&config, is_linux, &kvm, &vm)?;
        entry.enter(&vcpus[0])?;
        let asks_for_bts = (config.vpmu.as_ref()).is_some_and(|options| options.bts == Some(true));
        let is_intel = vpmu.as_ref().is_some_and(|vpmu| vpmu.layout().is_some());
        if asks_for_bts && is_intel && is_linux && pti::is_expected(&config.cmdline, &vcpus[0])? {
            log::warn!("{}", pti::NO_BTS);
        }

        let ending = Ending::new()?;
        let is_tied_to_host = config.session.is_some() || !config.shares.is_empty();
        let devices = Devices::new(&mut config, &memory, &ending)?;
        let bus = Bus {
            serial: Serial::new(&vm, config.console)?,
            platform: Mutex::new(Platform::new(config.cpus, memory::size(&memory))),
            pci: Mutex::new(PciBus::new(devices.all, &vm, &memory)?),
        };
        let msrs = vcpu::state::msr_list(&kvm)?;
        let power_on = || -> Result<_> {
            let msrs = vcpu::state::without_features(&kvm, &msrs)?;
            let save = |vcpu| vcpu::state::State::save(vcpu, &msrs);
            Ok(PowerOn {
                vcpus: vcpus.iter().map(save).collect::<Result<_>>()?,
                chipset: chipset::State::save(&vm)?,
                bus: bus.save(),
            })
        };

        let (mailboxes, inboxes): (Vec<_>, Vec<_>) =
            vcpus.iter().map(|_| orders::mailbox()).unzip();
        // The lease may kick a vCPU at any time.
        kick::install_handler()?;
        let mut board = Board {
            power_on: config.on_reset.is_some().then(power_on).transpose()?,
            tenancy: (config.lease).map(|lease| Tenancy::new(lease, &mailboxes, native.clone())),
            tsc_khz: vcpus[0].get_tsc_khz().unwrap_or(0),
            feeds: Arc::default(),
            traces: Arc::default(),
            hooks: Arc::default(),
            disks: devices.disks,
            nets: devices.nets,
            on_reset: config.on_reset,
            is_jailed: config.is_jailed,
            is_linux,
            is_tied_to_host,
            boot,
            cpuid,
            msrs,
            vm,
            memory,
            bus,
            vpmu,
            ending,
        };
        if let Some(snapshot) = &config.snapshot {
            snapshot.restore(&mut board, &vcpus)?;
        }
        if let Some(input) = config.console_input {
            Arc::clone(&board.bus.serial).feed(input.into(), is_linux)?;
        }
        let board = Arc::new(board);
        let handle = Handle {
            ending: board.ending.clone(),
            vpmu: board.vpmu.clone(),
            vcpus: mailboxes,
            board: Arc::downgrade(&board),
            freezer: Arc::default(),
            feeds: board.feeds.clone(),
            traces: board.traces.clone(),
            hooks: board.hooks.clone(),
            tenancy: board.tenancy.clone(),
            native,
            is_linux,
        };
        Ok(Self {
            board,
            handle,
            vcpus: vcpus.into_iter().zip(inboxes).collect(),
            subscribers: devices.subscribers,
            snapshot: config.snapshot,
        })
    }

    /// A handle for other threads.
    pub fn handle(&self) -> Handle {
        self.handle.clone()
    }

    /// Runs the guest until it ends or is stopped. The calling thread becomes its event loop.
    pub fn run(self) -> Result<Exit> {
        let (board, ending) = (&self.board, &self.board.ending);
        let mut events = EventManager::new().to("create the event loop")?;
        for subscriber in self.subscribers {
            events.add_subscriber(subscriber);
        }
        board.jail(Role::Vmm)?;

        // Nothing is sent: the channel closes when the last thread ends.
        let (alive, all_ended) = mpsc::channel::<()>();
        for (id, disk) in board.disks.iter().cloned().enumerate() {
            spawn(format!("disk{id}"), board, &alive, move |board| {
                board.jail(Role::Disk)?;
                Block::work(&disk, &board.ending);
                Ok(None)
            });
        }
        let start_vcpu = |(id, (vcpu, inbox))| {
            let snapshot = self.snapshot.clone();
            spawn(format!("vcpu{id}"), board, &alive, move |board| {
                let saved = snapshot.as_ref().and_then(|snapshot| snapshot.pmu(id));
                vcpu::run(id, vcpu, inbox, saved, board)
            })
        };
        let vcpus = Vec::from_iter((0..).zip(self.vcpus).filter_map(start_vcpu));
        drop(alive);

        let mut outcome = board.jail(Role::EventLoop);
        while outcome.is_ok() && !ending.is_reached() {
            outcome = events.run().map(drop).to("wait for events");
        }
        ending.reach(outcome.map(|()| Exit::Stopped));
        for thread in &vcpus {
            // It fails for a thread that has ended already.
            let _ = thread.kill(kick::KICK as libc::c_int);
        }
        board.disks.iter().for_each(|disk| lock(disk).notify(0));
        let _ = all_ended.recv_timeout(STOP_PATIENCE);
        ending.take()
    }
}

/// Starts a thread, and sees to it that the machine ends with it, unless it returns no exit.
fn spawn(
    name: String,
    board: &Arc<Board>,
    alive: &mpsc::Sender<()>,
    work: impl FnOnce(&Board) -> Result<Option<Exit>> + Send + 'static,
) -> Option<JoinHandle<()>> {
    let (ending, board, alive) = (&board.ending, board.clone(), alive.clone());
    let thread = thread::Builder::new().name(name).spawn(move || {
        let _alive = alive;
        match catch_unwind(AssertUnwindSafe(|| work(&board))).map(Result::transpose) {
            Ok(Some(outcome)) => board.ending.reach(outcome),
            Ok(None) => {}
            Err(panic) => {
                board
                    .ending
                    .reach(Err(Error::refused("go on after a bug in tallyvm")));
                resume_unwind(panic);
            }
        }
    });
    thread
        .to("start a thread")
        .map_err(|error| ending.reach(Err(error)))
        .ok()
}

/// Left on, KVM's own PMU would answer RDPMC from counters that nobody programs.
pub(crate) fn disable_kvms_pmu(vm: &VmFd) -> Result<()> {
    if vm.check_extension_raw(KVM_CAP_PMU_CAPABILITY.into()) as u32 & KVM_PMU_CAP_DISABLE != 0 {
        enable_cap(vm, KVM_CAP_PMU_CAPABILITY, KVM_PMU_CAP_DISABLE).to("turn KVM's own PMU off")?;
    }
    Ok(())
}

pub(crate) fn enable_cap(vm: &VmFd, cap: u32, argument: u32) -> Result<(), kvm_ioctls::Error> {
    vm.enable_cap(&kvm_enable_cap {
        cap,
        args: [argument.into(), 0, 0, 0],
        ..Default::default()
    })
}

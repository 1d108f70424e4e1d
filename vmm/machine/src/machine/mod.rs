//! Builds a machine from its parts, runs it, and ends it.

mod devices;

use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::{Arc, Mutex, mpsc};
use std::thread;
use std::time::Duration;

use event_manager::{EventManager, MutEventSubscriber, SubscriberOps};
use kvm_ioctls::{Kvm, VcpuFd, VmFd};
use tallyvm_jail::Role;
use tallyvm_virtio::Device;
use vpmu_core::Cpuid;
use vpmu_kvm::{Options, VmConfig, VmPmu, msr};

use crate::board::{Board, PowerOn};
use crate::boot::Boot;
use crate::config::{Config, Extras};
use crate::cpuid::{self, MAX_CPUS};
use crate::devices::pci::PciBus;
use crate::devices::platform::Platform;
use crate::devices::serial::Serial;
use crate::devices::virtio::Block;
use crate::devices::{Bus, chipset};
use crate::ending::{Ending, Exit};
use crate::error::{Context, Error, Result};
use crate::fixed_cpu;
use crate::handle::Handle;
use crate::requests::{self, Inbox, Mailbox};
use crate::snapshot::Snapshot;
use crate::sync::lock;
use crate::{host, memory, pti, vcpu, vcpu_state};
use devices::Devices;

/// How long to wait for its threads. A vCPU may be stuck writing to a console that nobody reads.
const STOP_TIMEOUT: Duration = Duration::from_secs(2);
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
    pmu: VmPmu,
}

impl Processors {
    fn new(
        config: &Config,
        Extras {
            vpmu,
            has_fixed_cpu,
        }: Extras,
        is_linux: bool,
        kvm: &Kvm,
        vm: &Arc<VmFd>,
    ) -> Result<Self> {
        let snapshot = config.snapshot.as_deref();
        let mut wanted = VmConfig::new(config.cpus, vpmu);
        wanted.is_linux = is_linux;
        wanted.lease = config.lease.clone();
        wanted.code_cache = (snapshot.is_none_or(Snapshot::can_have_code_cache))
            .then(|| memory::code_cache(config.memory));
        wanted.layout = snapshot.and_then(Snapshot::layout);
        // A restored guest has its model number already, and the features with it.
        if let (Some(options), Some(_)) = (&mut wanted.options, snapshot) {
            options.keeps_cpu = true;
        }
        let mut cpuid = cpuid::supported(kvm)?;
        if has_fixed_cpu {
            fixed_cpu::apply(&mut cpuid);
        }
        let pmu = VmPmu::attach(kvm, vm, &mut cpuid, wanted)?;
        // Our own init keeps user mode from using it.
        if pmu.misses_rdpmc() && config.session.is_none() {
            log::warn!(
                "RDPMC reads zero in {}, since this host's KVM answers it; load the host's module, \
                 or upgrade the host to Linux 6.9",
                if is_linux { "user mode" } else { "this guest" }
            );
        }
        if let Some(snapshot) = snapshot {
            cpuid = snapshot.cpuid_within(&cpuid)?;
        }
        // With KVM's made-up revision, Linux would work round errata that the host has fixed.
        let microcode = msr::feature(kvm, MSR_MICROCODE_REVISION)?;
        let create = |id| {
            let vcpu = vcpu::create(vm, id, &cpuid::for_vcpu(&cpuid, id, config.cpus)?, &pmu)?;
            if microcode != 0 {
                msr::set(&vcpu, MSR_MICROCODE_REVISION, microcode)?;
            }
            pmu.prepare(&vcpu)?;
            Ok(vcpu)
        };
        Ok(Self {
            vcpus: (0..config.cpus).map(create).collect::<Result<_>>()?,
            cpuid,
            pmu,
        })
    }
}

impl Machine {
    /// Builds the machine, and loads its kernel or its snapshot.
    pub fn new(config: Config) -> Result<Self> {
        let vpmu = config.vpmu.as_ref().map(Options::from);
        Self::with_extras(
            config,
            Extras {
                vpmu,
                ..Extras::default()
            },
        )
    }

    /// The same, with the settings that a [`Config`] cannot hold.
    pub fn with_extras(mut config: Config, extras: Extras) -> Result<Self> {
        Error::check_range("vCPUs", config.cpus.into(), 1..=MAX_CPUS.into())?;
        let boot = Boot::open(&config.kernel, config.initrd.as_deref(), &config.cmdline)?;
        let is_linux = boot.kernel.kind().is_linux();
        let kvm = host::open_kvm()?;
        let memory = memory::allocate(config.memory)?;
        let entry = boot.load(&memory, config.cpus)?;

        let vm = Arc::new(kvm.create_vm().context("create a VM")?);
        memory::register(&vm, &memory)?;
        chipset::add(&vm, is_linux)?;
        let asks_for_bts = (extras.vpmu.as_ref()).is_some_and(|options| options.bts == Some(true));
        let Processors { vcpus, cpuid, pmu } =
            Processors::new(&config, extras, is_linux, &kvm, &vm)?;
        entry.enter(&vcpus[0])?;
        let is_intel = pmu.layout().is_some();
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
        let msrs = vcpu_state::msr_list(&kvm)?;
        let power_on = || -> Result<_> {
            let msrs = vcpu_state::without_features(&kvm, &msrs)?;
            let save = |vcpu| vcpu_state::State::save(vcpu, &msrs);
            Ok(PowerOn {
                vcpus: vcpus.iter().map(save).collect::<Result<_>>()?,
                chipset: chipset::State::save(&vm)?,
                bus: bus.save(),
            })
        };

        let (mailboxes, inboxes): (Vec<_>, Vec<_>) =
            vcpus.iter().map(|_| requests::mailbox()).unzip();
        let mut board = Board {
            power_on: config.on_reset.is_some().then(power_on).transpose()?,
            pmu: Arc::new(pmu),
            tsc_khz: vcpus[0].get_tsc_khz().unwrap_or(0),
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
            ending,
        };
        if let Some(snapshot) = &config.snapshot {
            snapshot.restore(&mut board, &vcpus)?;
        }
        if let Some(input) = config.console_input {
            Arc::clone(&board.bus.serial).feed(input.into(), is_linux)?;
        }
        let board = Arc::new(board);
        let disks = board.disks.iter().map(|disk| lock(disk));
        let users_disks = disks.filter(|block| block.disk.own_serial.is_none());
        let handle = Handle {
            ending: board.ending.clone(),
            pmu: board.pmu.clone(),
            vcpus: mailboxes,
            board: Arc::downgrade(&board),
            freezer: Arc::default(),
            feeds: Arc::default(),
            traces: Arc::default(),
            is_paused: Arc::default(),
            disks: users_disks.map(|block| block.traffic.clone()).collect(),
            nets: (board.nets.iter().map(|net| lock(net).traffic.clone())).collect(),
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
        let mut events = EventManager::new().context("create the event loop")?;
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
        for (id, (vcpu, inbox)) in (0..).zip(self.vcpus) {
            let snapshot = self.snapshot.clone();
            spawn(format!("vcpu{id}"), board, &alive, move |board| {
                let saved = snapshot.as_ref().and_then(|snapshot| snapshot.pmu(id));
                vcpu::run(id, vcpu, inbox, saved, board)
            });
        }
        drop(alive);

        let mut outcome = board.jail(Role::EventLoop);
        while outcome.is_ok() && !ending.is_reached() {
            outcome = events.run().map(drop).context("wait for events");
        }
        ending.reach(outcome.map(|()| Exit::Stopped));
        self.handle.vcpus.iter().for_each(Mailbox::kick);
        board.disks.iter().for_each(|disk| lock(disk).notify(0));
        let _ = all_ended.recv_timeout(STOP_TIMEOUT);
        ending.take()
    }
}

/// Starts a thread, and sees to it that the machine ends with it, unless it returns no exit.
fn spawn(
    name: String,
    board: &Arc<Board>,
    alive: &mpsc::Sender<()>,
    work: impl FnOnce(&Board) -> Result<Option<Exit>> + Send + 'static,
) {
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
    if let Err(error) = thread.context("start a thread") {
        ending.reach(Err(error));
    }
}

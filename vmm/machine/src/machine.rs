//! Builds a machine from its parts, runs it, and ends it.

use std::os::unix::net::UnixStream;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::{Arc, Mutex, Weak, mpsc};
use std::thread;
use std::time::Duration;

use event_manager::{EventManager, MutEventSubscriber, SubscriberOps};
use kvm_bindings::{KVM_CAP_PMU_CAPABILITY, KVM_PIT_SPEAKER_DUMMY, KVM_PMU_CAP_DISABLE};
use kvm_bindings::{kvm_enable_cap, kvm_pit_config};
use kvm_ioctls::{VcpuFd, VmFd};
use vm_memory::GuestMemoryMmap;
use vmm_sys_util::signal::Killable;
use vpmu_capture::SwitchMeter;
use vpmu_lease::Introspect;
use vpmu_lease::protocol::NoticeKind;

use crate::boot::{self, Kernel};
use crate::config::{Config, Exit, MAX_CPUS, Share};
use crate::devices::pci::{self, PciBus};
use crate::devices::platform::Platform;
use crate::devices::serial::Serial;
use crate::devices::virtio::{Console, Device, FileSystem};
use crate::devices::{Bus, lock};
use crate::ending::{Ending, ServerWatch};
use crate::error::{Context, Error, Result};
use crate::feed::{Feed, Feeds};
use crate::follow::{LastBranch, Trace, Traces};
use crate::memory::Memory;
use crate::patch::Hooks;
use crate::tenancy::{self, LeaseStatus, Tenancy};
use crate::vcpu::orders::{self, Inbox, Mailbox, Order};
use crate::vcpu::stats::VcpuStats;
use crate::vcpu::{self, Board, kick};
use crate::vpmu::{self, Model, Native, VpmuStatus};
use crate::{cpuid, host, memory};

/// How long to wait for vCPU threads. One may be stuck writing to a console that nobody reads.
const STOP_PATIENCE: Duration = Duration::from_secs(2);

/// Watches and stops a machine from any thread. It stays valid after the machine's end.
#[derive(Clone)]
pub struct Handle {
    ending: Arc<Ending>,
    vpmu: Option<Arc<vpmu::Shared>>,
    native: Option<Arc<Native>>,
    vcpus: Vec<Mailbox>,
    memory: Weak<GuestMemoryMmap>,
    feeds: Arc<Feeds>,
    traces: Arc<Traces>,
    hooks: Arc<Hooks>,
    tenancy: Option<Tenancy>,
    is_linux: bool,
}

impl Handle {
    /// Ends the machine at once, as pulling its plug would.
    pub fn stop(&self) {
        self.ending.reach(Ok(Exit::Stopped));
    }

    /// Keeps the vCPUs out of the guest. Before [`Machine::run`], from its first instruction.
    pub fn pause(&self) {
        self.vcpus.iter().for_each(|vcpu| vcpu.send(Order::Pause));
    }

    /// Undoes [`pause`](Self::pause).
    pub fn resume(&self) {
        self.vcpus.iter().for_each(|vcpu| vcpu.send(Order::Resume));
    }

    /// Stops each vCPU in turn, for as long as it takes to read its statistics.
    pub fn vcpu_stats(&self) -> Result<Vec<VcpuStats>> {
        self.vcpus
            .iter()
            .map(|vcpu| vcpu.ask(Order::ReadStats))
            .collect()
    }

    /// Has the host's module record each vCPU's switches, for as long as its meter lives.
    pub fn switches(&self) -> Result<Vec<SwitchMeter>> {
        let meter = |vcpu: &Mailbox| vcpu.ask(Order::RecordSwitches).map(SwitchMeter::new);
        self.vcpus.iter().map(meter).collect()
    }

    /// Stops each vCPU in turn, to attach a profiler's feed to it.
    pub fn feed(&self) -> Result<Feed> {
        let memory = self.memory.upgrade().ok_or(Error::Unresponsive)?;
        self.feeds.open(&self.vcpus, &memory, self.tenancy.clone())
    }

    /// Follows every vCPU, or only the user mode of one process, and gives their branches.
    pub fn trace(&self, pid: Option<u32>) -> Result<Trace> {
        self.may_trace()?;
        let memory = self.memory.upgrade().ok_or(Error::Unresponsive)?;
        let linux = self.is_linux.then(|| self.feeds.inspector());
        self.traces.open(&self.vcpus, memory, linux, pid)
    }

    /// Whether the tenant's quota lets the host trace the guest. That can change during a trace.
    pub fn may_trace(&self) -> Result<()> {
        match tenancy::introspect(self.tenancy.as_ref()) {
            Introspect::Full => Ok(()),
            depth => Err(Error::Private(depth)),
        }
    }

    /// Puts a look into the guest, or its refusal, in the broker's audit log.
    pub fn audit(&self, kind: NoticeKind, detail: String) {
        match (&self.tenancy, kind) {
            (Some(tenancy), NoticeKind::Denied) => tenancy.refuse_profiler(detail),
            (Some(tenancy), kind) => tenancy.lease.notice(kind, detail),
            (None, _) => {}
        }
    }

    /// The state of its lease.
    pub fn lease(&self) -> Option<LeaseStatus> {
        self.tenancy.as_ref().map(Tenancy::status)
    }

    /// Each vCPU's last branches, once a machine has ended during a trace of the host's or its own.
    pub fn last_branches(&self) -> Vec<LastBranch> {
        let mut branches = lock(&self.traces.last_branches).clone();
        branches.sort_by_key(|last| last.vcpu);
        branches
    }

    /// How the vPMU has fared so far.
    pub fn vpmu(&self) -> Option<VpmuStatus> {
        let ours = self.vpmu.as_ref().map(|vpmu| vpmu.status());
        ours.or_else(|| self.native.as_ref().map(|native| native.status()))
    }

    /// Whether RDPMC works in the guest's user mode. That is known once its PMU driver is up.
    pub fn serves_user_rdpmc(&self) -> bool {
        // While a handler is being stepped, other vCPUs' faults are not caught.
        let is_hooked = self
            .hooks
            .for_rdpmc()
            .is_some_and(|hook| hook.prologue().is_some());
        self.native.is_some()
            || is_hooked && self.vpmu.as_ref().is_some_and(|vpmu| !vpmu.misses_rdpmc)
    }
}

/// A machine that is ready to run.
pub struct Machine {
    board: Arc<Board>,
    handle: Handle,
    vcpus: Vec<(VcpuFd, Inbox)>,
    subscribers: Vec<Box<dyn MutEventSubscriber + Send>>,
}

impl Machine {
    /// Builds the machine and loads its kernel.
    pub fn new(config: Config) -> Result<Self> {
        Error::check_range("vCPUs", config.cpus.into(), 1..=MAX_CPUS.into())?;
        Error::check_range(
            "shares",
            config.shares.len() as u64,
            0..=pci::MAX_DEVICES - 1,
        )?;
        let kernel = Kernel::open(&config.kernel)?;
        let is_linux = kernel.kind().is_linux();
        let kvm = host::open_kvm()?;
        let memory = memory::allocate(config.memory)?;
        let initrd = config.initrd.as_deref();
        let entry = boot::load(&memory, &kernel, initrd, &config.cmdline, config.cpus)?;

        let vm = Arc::new(kvm.create_vm().to("create a VM")?);
        memory::register(&vm, &memory)?;
        add_chipset(&vm, is_linux)?;
        let (native, ours) = match &config.vpmu {
            Some(options) if options.model == Some(Model::Native) => (Some(options), None),
            options => (None, options.as_ref()),
        };
        let mut cpuid = cpuid::supported(&kvm, native.is_some())?;
        let native = native
            .map(|options| Native::attach(options, config.lease.as_deref(), &kvm, &vm, &mut cpuid))
            .transpose()?;
        if native.is_none() {
            disable_kvms_pmu(&vm)?;
        }
        let vpmu = ours
            .map(|options| {
                vpmu::Shared::attach(options, config.lease.as_deref(), is_linux, &vm, &mut cpuid)
            })
            .transpose()?
            .flatten();
        // Our own init keeps user mode from using it.
        if vpmu.as_ref().is_some_and(|vpmu| vpmu.misses_rdpmc) && config.session.is_none() {
            log::warn!(
                "RDPMC reads zero in {}, since this host's KVM answers it; load the host's module, \
                 or upgrade the host to Linux 6.9",
                if is_linux { "user mode" } else { "this guest" }
            );
        }
        let vcpus = (0..config.cpus)
            .map(|id| vcpu::create(&vm, id, &cpuid::for_vcpu(&cpuid, id, config.cpus)?))
            .collect::<Result<Vec<_>>>()?;
        if let Some(native) = &native {
            vcpus.iter().try_for_each(|vcpu| native.prepare(vcpu))?;
        }
        entry.enter(&vcpus[0])?;

        let serial = Serial::new(&vm, config.console)?;
        if let Some(input) = config.console_input {
            Arc::clone(&serial).feed(input.into(), is_linux)?;
        }
        let ending = Ending::new()?;
        let mut devices = Devices::default();
        devices.subscribers.push(Box::new(ending.clone()));
        if let Some(socket) = config.session {
            devices.add_console(socket, &memory)?;
        }
        for share in config.shares {
            devices.add_share(share, &memory, &ending)?;
        }
        let ram = memory::ram(&memory).map(|ram| ram.end - ram.start).sum();
        let bus = Bus {
            serial,
            platform: Mutex::new(Platform::new(config.cpus, ram)),
            pci: Mutex::new(PciBus::new(devices.virtio, &vm, &memory)?),
        };

        let (mailboxes, inboxes): (Vec<_>, Vec<_>) =
            vcpus.iter().map(|_| orders::mailbox()).unzip();
        // The lease may kick a vCPU at any time.
        kick::install_handler()?;
        let handle = Handle {
            tenancy: config
                .lease
                .map(|lease| Tenancy::new(lease, &mailboxes, native.clone())),
            native,
            ending: ending.clone(),
            vpmu: vpmu.clone(),
            vcpus: mailboxes,
            memory: Arc::downgrade(&memory),
            feeds: Arc::default(),
            traces: Arc::default(),
            hooks: Arc::default(),
            is_linux,
        };
        let board = Arc::new(Board {
            tenancy: handle.tenancy.clone(),
            feeds: handle.feeds.clone(),
            traces: handle.traces.clone(),
            hooks: handle.hooks.clone(),
            is_linux,
            vm,
            memory,
            bus,
            vpmu,
            ending,
        });
        Ok(Self {
            board,
            handle,
            vcpus: vcpus.into_iter().zip(inboxes).collect(),
            subscribers: devices.subscribers,
        })
    }

    /// A handle for other threads.
    pub fn handle(&self) -> Handle {
        self.handle.clone()
    }

    /// Runs the guest until it ends or is stopped.
    pub fn run(self) -> Result<Exit> {
        let ending = self.board.ending.clone();
        let mut events = EventManager::new().to("create the event loop")?;
        for subscriber in self.subscribers {
            events.add_subscriber(subscriber);
        }

        // Nothing is sent: the channel closes when the last thread ends.
        let (alive, all_ended) = mpsc::channel::<()>();
        let mut threads = Vec::new();
        for (id, (vcpu, inbox)) in self.vcpus.into_iter().enumerate() {
            let (board, alive) = (self.board.clone(), alive.clone());
            let thread = thread::Builder::new()
                .name(format!("vcpu{id}"))
                .spawn(move || {
                    let _alive = alive;
                    run_vcpu(id as u16, vcpu, inbox, &board);
                });
            match thread.to("start a vCPU thread") {
                Ok(thread) => threads.push(thread),
                Err(error) => ending.reach(Err(error)),
            }
        }
        drop(alive);

        while !ending.is_reached() {
            if let Err(error) = events.run().to("wait for events") {
                ending.reach(Err(error));
            }
        }
        for thread in &threads {
            // It fails for a thread that has ended already.
            let _ = thread.kill(kick::KICK as libc::c_int);
        }
        let _ = all_ended.recv_timeout(STOP_PATIENCE);
        ending.take()
    }
}

/// The virtio devices, and whatever waits in the event loop.
#[derive(Default)]
struct Devices {
    virtio: Vec<Arc<Mutex<dyn Device>>>,
    subscribers: Vec<Box<dyn MutEventSubscriber + Send>>,
}

impl Devices {
    fn add_console(&mut self, socket: UnixStream, memory: &Memory) -> Result<()> {
        let console = Arc::new(Mutex::new(Console::new(socket, memory.clone())?));
        self.virtio.push(console.clone());
        self.subscribers.push(Box::new(console));
        Ok(())
    }

    fn add_share(&mut self, share: Share, memory: &Memory, ending: &Arc<Ending>) -> Result<()> {
        let socket = share.backend.try_clone().to("watch a file server")?;
        let device = FileSystem::new(&share.tag, share.backend, memory.clone())?;
        self.virtio.push(Arc::new(Mutex::new(device)));
        let (tag, ending) = (share.tag, ending.clone());
        self.subscribers.push(Box::new(ServerWatch {
            tag,
            socket,
            ending,
        }));
        Ok(())
    }
}

/// Sees to it that the machine ends with its vCPU, however that ends.
fn run_vcpu(id: u16, vcpu: VcpuFd, inbox: Inbox, board: &Board) {
    match catch_unwind(AssertUnwindSafe(|| vcpu::run(id, vcpu, inbox, board)))
        .map(Result::transpose)
    {
        Ok(Some(outcome)) => board.ending.reach(outcome),
        Ok(None) => {}
        Err(panic) => {
            board
                .ending
                .reach(Err(Error::refused("go on after a bug in tallyvm")));
            resume_unwind(panic);
        }
    }
}

/// The parts that KVM emulates. They must precede the vCPUs.
fn add_chipset(vm: &VmFd, is_linux: bool) -> Result<()> {
    vm.create_irq_chip()
        .to("create the interrupt controllers")?;
    // Linux learns from ACPI that there is no PIT, and it takes KVM long to tear one down.
    if !is_linux {
        let pit = kvm_pit_config {
            flags: KVM_PIT_SPEAKER_DUMMY,
            ..Default::default()
        };
        vm.create_pit2(pit).to("create the interval timer")?;
    }
    Ok(())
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

//! Runs the guest on this machine's KVM.

mod files;
mod on_console;

use std::fs::File;
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::sync::Arc;
use std::sync::mpsc::{self, Receiver, Sender};
use std::time::Duration;
use std::{iter, thread};

use tallyvm_images::init;
use tallyvm_images::session::{self, Outcome, Plan, Session, Setup};
use tallyvm_machine::control::{Answer, AnyRequest, Client};
use tallyvm_machine::{
    Config, Exit, Extras, Handle, LastBranch, Machine, OnLoss, Share, Tap, UserNet,
};
use tallyvm_share::{Export, Server};
use vpmu_lease::Lease;

use super::Outputs;
use super::console::{Console, Outlets, Tail};
use super::counting::Counting;
use super::guest::{Guest, Kind};
use super::operating::{Operated, Workload};
use super::passt::{self, Passt};
use super::profiling::{OwnRecording, Profiled};
use super::summary::{Ending, Reason, Summary};
use super::supervisor::{Observed, Running, Supervisor};
use super::tenancy::await_relay;
use crate::condition::Surroundings;
use crate::profiler::{Profiler, Recording};
use crate::{logger, trace};

/// How long a stopped machine may take to wind down. A console that nobody reads never does.
const WIND_DOWN: Duration = Duration::from_secs(3);
const TIME_FOR_THE_RELAY: Duration = Duration::from_secs(60);

enum Event {
    /// The machine has stopped, and its console is written out.
    Ended(End),
    /// The guest has reset a machine that reboots.
    Reset,
    /// It ends like this instead.
    NotRebooted(Result<Exit, tallyvm_machine::Error>),
    /// Something outside wants it stopped.
    Interrupt(Outcome),
}

struct End {
    exit: Result<Exit, tallyvm_machine::Error>,
    tail: Tail,
    last_branches: Vec<LastBranch>,
}

pub(super) fn run(
    guest: &Guest,
    supervisor: &Supervisor,
    Outputs {
        console,
        tally,
        recording,
    }: Outputs,
    lease: Option<Arc<Lease>>,
) -> anyhow::Result<Summary> {
    let args = guest.args;
    let vpmu = guest.vpmu()?;
    let (_passt, taps) = connect_networks(guest)?;
    let must_be_lossless = vpmu
        .as_ref()
        .is_some_and(|vpmu| vpmu.on_loss == OnLoss::Fail);
    let files = guest.boot_files(supervisor.is_emulated())?;
    let profiler = Arc::new(Profiler::spawn(supervisor.name(), !args.no_jail)?);
    let (_servers, shares) = serve_exports(guest)?;
    let (events, inbox) = mpsc::channel();
    let console = Console::start(console_outlets(guest, console, events.clone())?);
    let config = Config {
        cpus: args.cpus,
        memory: args.memory,
        kernel: files.kernel,
        initrd: files.initrd,
        cmdline: guest.cmdline(),
        console: Box::new(console.clone()),
        console_input: None,
        session: None,
        shares,
        disks: guest.disks.iter().cloned().chain(files.modules).collect(),
        taps,
        vpmu: None,
        lease,
        snapshot: guest.snapshot.clone(),
        on_reset: None,
        is_jailed: !args.no_jail,
    };
    log::debug!(
        "booting {} with: {}",
        config.kernel.display(),
        config.cmdline
    );

    let run = Run {
        guest,
        supervisor,
        vpmu,
        profiler,
        console,
        events,
        inbox,
    };
    let ending = match &guest.kind {
        Kind::Session(plan) => {
            let mut setup = guest.setup.clone();
            setup.modules = files.modules_folder.map(Into::into);
            setup.network = guest.user_net().map(passt::settings).transpose()?;
            run.command(config, (plan, setup), recording, tally)?
        }
        Kind::Disk | Kind::OwnInitrd | Kind::BareMetal => run.on_console(config, recording)?,
    };

    let mut summary = supervisor.summarise(ending);
    if must_be_lossless && !summary.losses.is_empty() {
        log::error!("counts were lost, and --vpmu has on-loss=fail");
        summary.exit = Ending::failure(Reason::CounterLoss);
    }
    Ok(summary)
}

fn connect_networks(guest: &Guest) -> anyhow::Result<(Option<Passt>, Vec<Tap>)> {
    let (mut process, mut taps) = (None, Vec::new());
    for net in &guest.nets {
        if !net.is_user() {
            taps.push(Tap::open(&net.tap, net.mac)?);
            continue;
        }
        let socket;
        (process, socket) = match &guest.args.net_relay {
            Some(relay) => (None, await_relay(relay, TIME_FOR_THE_RELAY)?),
            None => Passt::start(net).map(|(passt, socket)| (Some(passt), socket))?,
        };
        let network = UserNet::new(socket, net.loopback.clone());
        taps.push(Tap::user(network, passt::mac_of(net)));
    }
    Ok((process, taps))
}

fn serve_exports(guest: &Guest) -> Result<(Vec<Server>, Vec<Share>), tallyvm_share::Error> {
    let served = guest.exports.iter().map(|export| {
        let (path, writable) = (export.path.clone(), export.writable);
        let (server, backend) = Server::spawn(&Export {
            path,
            writable,
            is_jailed: !guest.args.no_jail,
        })?;
        let tag = export.tag.clone();
        Ok((server, Share { tag, backend }))
    });
    served.collect()
}

fn console_outlets(
    guest: &Guest,
    file: Option<File>,
    events: Sender<Event>,
) -> io::Result<Outlets> {
    let to_stdout = file.is_none() && !matches!(guest.kind, Kind::Session(_));
    let on_failure = move |error: io::Error| {
        if to_stdout && error.kind() == io::ErrorKind::BrokenPipe {
            // End as any other program would before `| head`.
            let _ = events.send(Event::Interrupt(Outcome::Interrupted(libc::SIGPIPE)));
        } else {
            log::warn!("the rest of the guest's console is lost: {error}");
        }
    };
    Ok(Outlets {
        file: if to_stdout {
            Some(duplicate(io::stdout())?.into())
        } else {
            file
        },
        on_failure: Box::new(on_failure),
        echo: guest.args.verbose && !to_stdout,
    })
}

fn duplicate(stream: impl AsFd) -> io::Result<OwnedFd> {
    stream.as_fd().try_clone_to_owned()
}

/// What the two ways of running a machine have in common.
struct Run<'a> {
    guest: &'a Guest<'a>,
    supervisor: &'a Supervisor,
    vpmu: Option<vpmu_kvm::Options>,
    profiler: Arc<Profiler>,
    console: Console,
    events: Sender<Event>,
    inbox: Receiver<Event>,
}

impl Run<'_> {
    /// Has our init run a command. The session has the terminal, the signals and the timeout.
    fn command(
        &self,
        mut config: Config,
        (plan, setup): (&Plan, Setup),
        recording: Option<OwnRecording>,
        tally: Option<File>,
    ) -> anyhow::Result<Ending> {
        let (port, guests_end) = UnixStream::pair()?;
        config.session = Some(guests_end);
        let (machine, profiled) = self.build(config)?;
        let handle = machine.handle();
        let mut session = Session::new(port)?;
        if let Some(timeout) = self.guest.args.timeout {
            session.set_timeout(timeout);
        }
        session.set_setup(setup);
        let surroundings = Surroundings {
            user: plan.user.clone(),
            is_on_disk: plan.is_on_disk,
        };
        self.supervisor.attach(WithSession {
            vm: self.operated(profiled, Workload::Command(session.handle(), surroundings)),
            session: session.handle(),
        });

        let session_handle = session.handle();
        self.launch(machine, move || session_handle.guest_stopped())?;
        // The kernel's boot is not what the user wants to see.
        let (mut started, canceller) = (Ok((None, None)), session.handle());
        let outcome = session.run(plan.clone(), || {
            let count = |file| Counting::start(&handle, file, self.guest.args.count_paths);
            let start = || anyhow::Ok((self.record(recording)?, tally.map(count).transpose()?));
            started = start().inspect_err(|_| canceller.cancel());
            handle.serves_user_rdpmc()
        });
        let end = self.wind_down(&handle);
        let (recording, counting) = started?;
        drop(recording);
        if let (Some(counting), Ok(Outcome::Exited(_) | Outcome::Signalled(_))) =
            (counting, &outcome)
        {
            counting.finish(&handle)?;
        }
        match (outcome, end) {
            (Ok(Outcome::Vanished), Some(end)) => self.judge(end),
            // A guest that dies in mid-message breaks the protocol, but that is not the news.
            (Err(_), Some(end)) if !matches!(end.exit, Ok(Exit::Stopped)) => self.judge(end),
            (outcome, _) => Ok(Ending::announce(&outcome?)),
        }
    }

    fn build(&self, config: Config) -> anyhow::Result<(Machine, Profiled)> {
        let text =
            |path: &Path| std::path::absolute(path).map(|path| path.to_string_lossy().into_owned());
        let folders = self.guest.exports.iter().map(|export| text(&export.path));
        let (folders, kernel) = (folders.collect::<io::Result<_>>()?, text(&config.kernel)?);
        tallyvm_machine::map_large_blocks();
        let mut extras = Extras::default();
        extras.vpmu = self.vpmu.clone();
        extras.has_fixed_cpu = self.guest.args.count_into.is_some();
        let machine = Machine::with_extras(config, extras)?;
        files::confine(self.guest.args)?;
        let profiled = Profiled {
            profiler: self.profiler.clone(),
            machine: machine.handle(),
            counters: Default::default(),
            folders,
            kernel,
            is_bare_metal: matches!(self.guest.kind, Kind::BareMetal),
        };
        Ok((machine, profiled))
    }

    fn operated(&self, profiled: Profiled, workload: Workload) -> Operated {
        Operated {
            console: self.console.clone(),
            profiled,
            workload,
        }
    }

    fn record(&self, recording: Option<OwnRecording>) -> anyhow::Result<Option<Recording>> {
        recording.map(|own| own.start(&self.profiler)).transpose()
    }

    /// Runs the machine on a thread of its own, which calls `on_end` and sends [`Event::Ended`].
    fn launch(&self, machine: Machine, on_end: impl FnOnce() + Send + 'static) -> io::Result<()> {
        let (console, events) = (self.console.clone(), self.events.clone());
        let run = move || {
            let handle = machine.handle();
            let exit = machine.run();
            on_end();
            let tail = console.drain();
            let _ = events.send(Event::Ended(End {
                last_branches: handle.last_branches(),
                exit,
                tail,
            }));
        };
        thread::Builder::new()
            .name("machine".into())
            .spawn(run)
            .map(drop)
    }

    fn wind_down(&self, machine: &Handle) -> Option<End> {
        machine.stop();
        iter::from_fn(|| self.inbox.recv_timeout(WIND_DOWN).ok()).find_map(|event| match event {
            Event::Ended(end) => Some(end),
            Event::Reset | Event::NotRebooted(_) | Event::Interrupt(_) => None,
        })
    }

    /// What it means that the machine ended by itself.
    fn judge(
        &self,
        End {
            exit,
            tail,
            last_branches,
        }: End,
    ) -> anyhow::Result<Ending> {
        let has_command = matches!(self.guest.kind, Kind::Session(_));
        let panic = tail
            .panic
            .filter(|_| !matches!(self.guest.kind, Kind::BareMetal));
        let complaint_of_init = tail
            .lines
            .iter()
            .find_map(|line| line.strip_prefix(init::COMPLAINT));
        let (reason, complaint) = match (exit?, panic) {
            (Exit::CounterLoss, _) => return Ok(Ending::failure(Reason::CounterLoss)),
            (Exit::Reset | Exit::TripleFault, Some(line)) => {
                (Reason::Panic, format!("the guest panicked: {line}"))
            }
            (Exit::TripleFault, None) => (
                Reason::TripleFault,
                "the guest crashed with a triple fault".into(),
            ),
            (Exit::PowerOff, _)
                if matches!(self.guest.kind, Kind::Disk)
                    && let Some(line) = complaint_of_init =>
            {
                (
                    Reason::Error,
                    format!("the guest could not be set up: {line}"),
                )
            }
            _ if has_command => (
                Reason::Vanished,
                "the guest shut down before the command ended".into(),
            ),
            (Exit::Code(status), _) => return Ok(Ending::new(Reason::Exited, status)),
            (Exit::PowerOff, _) => return Ok(Ending::new(Reason::PowerOff, 0)),
            (Exit::Reset, None) => return Ok(Ending::new(Reason::Reset, 0)),
            (Exit::Stopped, _) => return Ok(Ending::announce(&Outcome::Cancelled)),
        };
        if has_command && !self.guest.args.verbose && !tail.lines.is_empty() {
            log::error!("the guest's console ends with:");
            for line in &tail.lines {
                logger::write_lines(&format!("  {line}\n"));
            }
        }
        if !last_branches.is_empty() {
            log::error!("it was being traced, and its last branches were:");
            let is_bare_metal = matches!(self.guest.kind, Kind::BareMetal);
            let bare_kernel = self.guest.args.kernel.clone().filter(|_| is_bare_metal);
            let namer = self.profiler.namer(Vec::new(), bare_kernel).ok();
            for line in trace::last_branches(&last_branches, namer) {
                logger::write_lines(&format!("  {line}\n"));
            }
        }
        log::error!("{complaint}");
        Ok(Ending::failure(reason))
    }
}

struct WithSession {
    vm: Operated,
    session: session::Handle,
}

impl Running for WithSession {
    fn observe(&self) -> Observed {
        self.vm.profiled.observe()
    }

    fn is_ready(&self) -> bool {
        self.vm.is_ready()
    }

    fn answer(&self, request: AnyRequest, client: Client) -> anyhow::Result<Answer> {
        self.vm.answer(request, client)
    }

    fn stop(&self) {
        self.session.cancel();
    }

    /// A paused command could not hear of it.
    fn signal(&self, _number: i32) {
        self.vm.machine().resume();
    }
}

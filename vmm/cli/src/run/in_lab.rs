//! Runs the guest on an emulated host: boots a lab, and has the same `tallyvm run` done in it.
//!
//! The lab's session carries the streams, the terminal, signals and the exit status. The summary,
//! the console and the recording come back through a shared scratch folder, since the user's own
//! paths may be pipes or devices that no lab can see. Control requests go in through the session's
//! tunnel.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::fs::{self, File};
use std::io::{self, Seek};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::Duration;
use std::{env, thread};

use anyhow::Context;
use nix::fcntl::{FallocateFlags, fallocate};
use tallyvm_images::Cache;
use tallyvm_images::lab::{Config, Flavour, Lab};
use tallyvm_images::layout::Share;
use tallyvm_images::session::{self, Outcome, Plan, User, splice};

use tallyvm_machine::control::{
    self, Answer, AnyRequest, Claim, Client, ExtraRequest, Name, Request, Response,
};

use super::guest::{Guest, Kind};
use super::operating::NOT_STARTED;
use super::passt::{self, Passt};
use super::summary::{Ending, Summary};
use super::supervisor::{Observed, Running, Supervisor};
use super::tenancy::{Broker, RELAY};
use super::{Outputs, TIME_TO_SHUT_DOWN};
use crate::condition::{self, Condition};
use crate::record::Destination;
use crate::units::{GIB, format_size};
use crate::vms;

/// Where the lab sees the scratch folder, where its VM waits for passt, and what is in that folder.
const SCRATCH: &str = "/run/lab/scratch";
const NET_RELAY: &str = "/dev/shm/network";
const SUMMARY: &str = "summary";
const CONSOLE: &str = "console";
const RECORDING: &str = "recording";
const TALLY: &str = "tally";

/// What the lab needs for itself, mostly as page cache for the files that it passes on.
const LAB_MEMORY: u64 = GIB;
/// The tallyvm inside keeps `--timeout`. This much later, the lab is taken for hung.
const LAB_TIME: Duration = Duration::from_secs(120);
/// Less than `ps` and `stop` allow us.
const TIME_TO_ANSWER: Duration = Duration::from_secs(4);
const BETWEEN_LOOKS: Duration = Duration::from_millis(500);
const TIME_TO_STOP: Duration = Duration::from_secs(15);
/// A tallyvm that has no VM yet exits without an answer.
const TIME_TO_EXIT: Duration = Duration::from_secs(1);

pub(super) fn run(
    guest: &Guest,
    supervisor: &Arc<Supervisor>,
    outputs: Outputs,
    broker: Option<&Broker>,
    claim: &Claim,
    because: &str,
) -> anyhow::Result<Summary> {
    let cache = Cache::open()?;
    // The lab has no network, and is slow to build anything.
    if !guest.args.kernel_from_disk {
        guest.boot_files(true)?;
    }
    let (_passt, network) = guest.user_net().map(Passt::start).transpose()?.unzip();

    let (flavour, counts) = if Flavour::Pmu.is_built(&cache) {
        (
            Flavour::Pmu,
            "instructions and branches are true, cycles are modelled",
        )
    } else {
        (
            Flavour::Plain,
            "it has no PMU until `tallyvm lab --pmu -- true` builds one",
        )
    };
    log::info!("{because}: running in a lab, whose CPU is emulated; {counts}");

    let scratch = claim.scratch_folder()?;
    let lab = Lab::boot(&cache, &lab_config(guest, flavour, &scratch)?)?;
    let plan = lab_plan(&lab, guest, claim.name(), broker.is_some())?;
    broker.inspect(|broker| broker.relay_to(lab.handle()));
    if let Some(network) = network {
        let lab = lab.handle();
        thread::spawn(move || {
            loop {
                match lab.connect(NET_RELAY.as_ref()) {
                    Ok(vm) => return passt::relay(&vm, &network),
                    Err(_) => thread::sleep(BETWEEN_LOOKS),
                }
            }
        });
    }
    supervisor.attach(Proxy {
        lab: lab.handle(),
        socket: control::default_socket_path(claim.name()),
        time_to_stop: TIME_TO_STOP + TIME_TO_SHUT_DOWN * guest.is_lasting().into(),
    });
    if guest.args.summary.is_some() {
        // So that the summary has the vPMU even if the lab dies.
        let supervisor = supervisor.clone();
        thread::spawn(move || {
            while !supervisor.observe().started {
                thread::sleep(BETWEEN_LOOKS);
            }
        });
    }
    let (mut destination, recording) = outputs
        .recording
        .map(|own| (own.destination, own.file))
        .unzip();
    destination.iter_mut().for_each(Destination::keep);
    let run = || following(&scratch, RECORDING, recording, || lab.run(plan));
    let run = || following(&scratch, TALLY, outputs.tally, run);
    let outcome = following(&scratch, CONSOLE, outputs.console, run)????;

    let written = fs::read(scratch.join(SUMMARY)).unwrap_or_default();
    let mut summary = serde_json::from_slice::<Summary>(&written).ok();
    if let Some(summary) = summary.take_if(|inner| outcome == Outcome::Exited(inner.exit.status)) {
        return Ok(summary);
    }
    // The tallyvm inside did not get to the end.
    let exit = match outcome {
        Outcome::Exited(status) => Ending::new(super::Reason::Error, status),
        outcome => Ending::announce(&outcome),
    };
    let mut summary = summary.unwrap_or_else(|| supervisor.summarise(exit));
    summary.exit = exit;
    Ok(summary)
}

fn lab_config(guest: &Guest, flavour: Flavour, scratch: &Path) -> io::Result<Config> {
    let args = guest.args;
    let mut config = Config::new(flavour);
    config.cpus = config.cpus.min(args.cpus.into());
    config.memory = args.memory + LAB_MEMORY;
    config.timeout = args.timeout.map(|timeout| timeout + LAB_TIME);

    let mut share = |host: &Path, at: &Path, writable| {
        let share = Share {
            host: host.into(),
            guest: Some(at.into()),
            writable,
        };
        if !config.shares.contains(&share) {
            config.shares.push(share);
        }
    };
    share(scratch, SCRATCH.as_ref(), true);
    for (index, Share { host, writable, .. }) in args.share.iter().enumerate() {
        share(host, &share_in_lab(index), *writable);
    }
    // The lab sees all of the host but these.
    let is_hidden = |folder: &&Path| folder.starts_with("/run") || folder.starts_with("/dev");
    let disks = guest
        .disks
        .iter()
        .map(|disk| (disk.path(), disk.keeps_writes()));
    let files = [&args.kernel, &args.initrd].into_iter().flatten();
    let mut folders = BTreeMap::<PathBuf, bool>::new();
    for (file, is_writable) in files.map(|file| (file.as_path(), false)).chain(disks) {
        if let Some(folder) = file
            .canonicalize()?
            .parent()
            .filter(|it| is_writable || is_hidden(it))
        {
            *folders.entry(folder.into()).or_default() |= is_writable;
        }
    }
    // A snapshot names its disks by their paths, so those are the same inside.
    for (folder, is_writable) in folders {
        share(&folder, &folder, is_writable);
    }
    Ok(config)
}

fn share_in_lab(index: usize) -> PathBuf {
    format!("/run/lab/share{index}").into()
}

/// Runs the inner tallyvm as the caller, and with the environment that the guest is to have.
fn lab_plan(lab: &Lab, guest: &Guest, name: &Name, has_broker: bool) -> anyhow::Result<Plan> {
    let tallyvm = env::current_exe().context("cannot find the running tallyvm; mount /proc")?;
    let mut command = vec![tallyvm.into(), "run".into()];
    if has_broker {
        command.extend(["--broker-relay", "--broker", RELAY].map(Into::into));
    }
    command.extend(inner_options(guest, name)?);

    let mut plan = lab.plan(command);
    plan.user = User::current();
    // Undo what the lab sets up for root, and keep the inner control socket off the host.
    for variable in ["PATH", "XDG_RUNTIME_DIR"] {
        plan.env.retain(|(name, _)| name != variable);
        plan.env
            .extend(env::var_os(variable).map(|value| (variable.into(), value)));
    }
    plan.env
        .retain(|(name, _)| name != control::RUNTIME_DIR_VARIABLE);
    Ok(plan)
}

/// The options that the tallyvm inside gets none or another value for, mostly because they are paths.
/// Any other is passed on as it was typed.
#[rustfmt::skip]
const REPLACED: [&str; 17] = [
    "api", "broker", "console", "count-into", "cpus", "detach", "disk", "initrd", "kernel",
    "lab", "memory", "name", "record", "record-through", "restore", "share", "summary",
];

fn inner_options(guest: &Guest, name: &Name) -> io::Result<Vec<OsString>> {
    let args = guest.args;
    let mut words = Vec::new();
    let mut option = |name: &str, value: OsString| {
        words.push(OsString::from_iter([format!("--{name}=").into(), value]));
    };
    option("lab", "never".into());
    option("name", name.to_string().into());
    if let Some(folder) = &args.restore {
        option("restore", folder.canonicalize()?.into());
    } else {
        option("cpus", args.cpus.to_string().into());
        option("memory", format_size(args.memory).into());
        for (name, file) in [("kernel", &args.kernel), ("initrd", &args.initrd)] {
            if let Some(file) = file {
                option(name, file.canonicalize()?.into());
            }
        }
    }
    for disk in &args.disk {
        option("disk", disk.spelled_out()?);
    }
    if guest.user_net().is_some() {
        option("net-relay", NET_RELAY.into());
    }
    option("summary", Path::new(SCRATCH).join(SUMMARY).into());
    if args.console.is_some() {
        option("console", Path::new(SCRATCH).join(CONSOLE).into());
    }
    if args.count_into.is_some() {
        option("count-into", Path::new(SCRATCH).join(TALLY).into());
    }
    if let Some(path) = &args.record {
        option("record", path.into());
        option("record-through", Path::new(SCRATCH).join(RECORDING).into());
    }
    for (index, share) in args.share.iter().enumerate() {
        let mut text = OsString::from(share_in_lab(index));
        if matches!(guest.kind, Kind::Session(_)) {
            text.push(":");
            text.push(
                share
                    .guest
                    .clone()
                    .map_or_else(|| share.host.canonicalize(), Ok)?,
            );
        }
        text.push(if share.writable { "" } else { ",ro" });
        option("share", text);
    }
    words.extend(args.as_typed(&REPLACED));
    words.push("--".into());
    words.extend(match &guest.kind {
        Kind::Session(plan) if args.detach => plan.command.clone(),
        _ => args.command.clone(),
    });
    Ok(words)
}

/// Copies whatever is added to a new file of this name into `to`, until `work` is done.
fn following<T>(
    folder: &Path,
    name: &str,
    to: Option<File>,
    work: impl FnOnce() -> T,
) -> io::Result<T> {
    let Some(mut to) = to else { return Ok(work()) };
    let mut from = File::create_new(folder.join(name))?;
    let (working, done) = mpsc::channel::<()>();
    let mut follow = move || -> io::Result<()> {
        loop {
            let wait = done.recv_timeout(Duration::from_millis(50));
            if io::copy(&mut from, &mut to)? > 0 {
                // The scratch folder is in memory, and a guest can write for ever.
                let punch =
                    FallocateFlags::FALLOC_FL_PUNCH_HOLE | FallocateFlags::FALLOC_FL_KEEP_SIZE;
                let copied = from.stream_position()?;
                let _ = fallocate(&from, punch, 0, copied as i64);
            }
            if wait == Err(RecvTimeoutError::Disconnected) {
                return Ok(());
            }
        }
    };
    Ok(thread::scope(|scope| {
        scope.spawn(move || {
            if let Err(error) = follow() {
                log::warn!("the rest of the {name} is lost: {error}");
            }
        });
        let _working = working;
        work()
    }))
}

/// The VM in the lab, as its control socket shows it.
struct Proxy {
    lab: session::Handle,
    socket: PathBuf,
    time_to_stop: Duration,
}

impl Proxy {
    fn ask(&self, request: &Request) -> Option<Response> {
        let stream = self.lab.connect(&self.socket).ok()?;
        control::exchange(&stream, request, TIME_TO_ANSWER).ok()
    }
}

impl Running for Proxy {
    fn observe(&self) -> Observed {
        match self.ask(&Request::Status) {
            Some(Response::Status(status)) => Observed {
                started: status.started,
                vpmu: status.vpmu,
                lease: status.lease,
            },
            _ => Observed::default(),
        }
    }

    fn is_ready(&self) -> bool {
        let ask = |inner| condition::ask(&inner, &ExtraRequest::Condition, TIME_TO_ANSWER).ok();
        let condition = self.lab.connect(&self.socket).ok().and_then(ask);
        let is_ready = condition.is_some_and(|it: Condition| it.is_ready);
        if !is_ready {
            // Each question takes time from the guest's boot.
            thread::sleep(BETWEEN_LOOKS);
        }
        is_ready
    }

    fn answer(&self, request: AnyRequest, _: Client) -> anyhow::Result<Answer> {
        use AnyRequest::{Basic, Extra};
        if matches!(
            request,
            Basic(Request::Vcpus | Request::Feed) | Extra(ExtraRequest::FeedWithWaits)
        ) {
            return Ok(Response::Elsewhere.into());
        }
        let inner = (self.lab.connect(&self.socket).ok()).context(NOT_STARTED)?;
        let response = control::exchange(&inner, &request, vms::TIMEOUT)?;
        Ok(Answer::with_stream(response, move |client| {
            splice(&client, &inner)
        }))
    }

    fn stop(&self) {
        // Given the chance, the tallyvm inside ends the VM in good order and writes its summary.
        let grace = match self.ask(&Request::Stop) {
            Some(Response::Done) => self.time_to_stop,
            _ => TIME_TO_EXIT,
        };
        let lab = self.lab.clone();
        thread::spawn(move || {
            thread::sleep(grace);
            lab.cancel();
        });
    }
}

#[cfg(test)]
mod tests {
    use std::io::Write;

    use super::super::args::{When, tests::parse};
    use super::*;

    #[test]
    fn the_inner_tallyvm_is_asked_for_the_same_guest() {
        let line = "--vpmu --cpus 3 --memory 1.5G --timeout 1.5m --user 7:8 --append -x --verbose \
                    --share /usr/../etc,ro --share /usr:/mnt --console c -- sh --lab";
        let outer = parse(line.split(' ')).unwrap();
        let words = inner_options(&Guest::check(&outer, None).unwrap(), &"a".parse().unwrap());
        let inner = parse(words.unwrap()).unwrap();

        assert!(inner.lab == When::Never && inner.vpmu.is_some() && inner.verbose);
        assert!(inner.console.unwrap().starts_with(SCRATCH));
        assert_eq!(
            (
                inner.cpus,
                inner.memory,
                inner.timeout,
                inner.append,
                inner.command
            ),
            (
                outer.cpus,
                outer.memory,
                outer.timeout,
                outer.append,
                outer.command
            )
        );
        assert_eq!(inner.user.unwrap(), outer.user.unwrap());
        let shares = ["/run/lab/share0:/etc,ro", "/run/lab/share1:/mnt"];
        assert_eq!(inner.share, shares.map(|share| share.parse().unwrap()));
    }

    #[test]
    fn a_followed_file_is_copied_to_its_last_byte() {
        let folder = tempfile::tempdir().unwrap();
        let (from, to) = (folder.path().join("from"), folder.path().join("to"));
        let write = || {
            let mut file = File::options().append(true).open(&from).unwrap();
            file.write_all(b"one ").unwrap();
            thread::sleep(Duration::from_millis(120));
            file.write_all(b"two").unwrap();
        };
        following(folder.path(), "from", File::create(&to).ok(), write).unwrap();
        assert_eq!(fs::read_to_string(to).unwrap(), "one two");
    }
}

//! The profiler process's own side: takes jobs from its VMM, each on a thread.

use std::env;
use std::fs::File;
use std::io::{self, IoSliceMut};
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd, RawFd};
use std::os::unix::net::UnixStream;
use std::process::ExitCode;
use std::sync::Arc;
use std::thread;

use anyhow::Context;
use nix::sys::socket::{ControlMessageOwned, MsgFlags, recvmsg};
use tallyvm_machine::control::{self, Name};
use vpmu_capture::{Namer, OWN_THREADS};

use super::{Job, NO_JAIL, PROGRAM_NAME, Question};
use crate::process::{fatal_signals, has_hung_up};
use crate::record::{self, Destination};
use crate::stat;

/// A longer name would not fit a message, nor be shown.
const LONGEST_NAME: usize = 4096;

/// Whether a VMM has started this process as its profiler, which must then call [`main`].
pub(crate) fn is_profiler() -> bool {
    env::args_os()
        .next()
        .is_some_and(|name| name == PROGRAM_NAME)
}

pub(crate) fn main() -> anyhow::Result<ExitCode> {
    let vm: Name = env::args().nth(1).unwrap_or_default().parse()?;
    // Threads inherit it, and recorders leave those that have it out of the hypervisor's share.
    nix::sys::prctl::set_name(&std::ffi::CString::new(OWN_THREADS)?)?;
    // It ends after its VMM, so that a recording is complete. Past `ulimit -f` a write is to fail.
    for signal in fatal_signals().into_iter().chain([libc::SIGXFSZ]) {
        signal_hook::flag::register(signal, Arc::default())?;
    }
    if !env::args().any(|word| word == NO_JAIL) {
        tallyvm_jail::enter_as_profiler()?;
    }
    thread::scope(|scope| {
        while let Some((socket, data)) = next_job() {
            let vm = vm.clone();
            // If that fails, the VMM finds the job's socket closed.
            let _ = thread::Builder::new().spawn_scoped(scope, move || {
                if let Err(error) = work(vm, &socket, data) {
                    let _ = control::send(&mut &socket, &Err::<(), _>(format!("{error:#}")));
                }
            });
        }
    });
    Ok(ExitCode::SUCCESS)
}

/// A job's socket, and any descriptor that comes with it. `None` once the VMM has ended.
#[allow(unsafe_code)]
fn next_job() -> Option<(UnixStream, Option<OwnedFd>)> {
    let (mut byte, mut space) = ([0], nix::cmsg_space!([RawFd; 2]));
    let mut data = [IoSliceMut::new(&mut byte)];
    let message = recvmsg::<()>(
        io::stdin().as_raw_fd(),
        &mut data,
        Some(&mut space),
        MsgFlags::empty(),
    );
    let ControlMessageOwned::ScmRights(descriptors) = message.ok()?.cmsgs().ok()?.next()? else {
        return None;
    };
    // SAFETY: the kernel has just made these descriptors, and nothing else owns them.
    let mut descriptors = descriptors
        .into_iter()
        .map(|fd| unsafe { OwnedFd::from_raw_fd(fd) });
    Some((descriptors.next()?.into(), descriptors.next()))
}

fn work(vm: Name, mut socket: &UnixStream, data: Option<OwnedFd>) -> anyhow::Result<()> {
    let job = control::receive(&mut socket)?;
    let data = data.context("the job has no descriptor");
    let mut started = move || control::send(&mut socket, &Ok::<(), String>(()));
    match job {
        Job::RecordToFile(path, wishes) => {
            let session = record::Session::of_vm(&vm, wishes, File::from(data?), record::warn)?;
            started()?;
            Destination::named(&path).announce(session.run(|| has_hung_up(socket)));
        }
        Job::Record(wishes) => {
            let out = UnixStream::from(data?);
            let session = record::Session::of_vm(&vm, wishes, out.try_clone()?, |_| ())?;
            started()?;
            // The client finds out from the recording.
            let _ = session.run(|| has_hung_up(&out));
        }
        Job::Count { events, host } => {
            let events: Result<_, String> = events.iter().map(|event| event.parse()).collect();
            stat::serve(vm, events.map_err(anyhow::Error::msg)?, host, data?.into())?;
            started()?;
        }
        Job::Name {
            folders,
            bare_kernel,
        } => {
            let mut namer = Namer::new(folders, bare_kernel.as_deref())?;
            started()?;
            while let Ok((address, mapping)) = control::receive::<Question>(&mut socket) {
                let name = namer.function(mapping.as_slice(), address);
                control::send(
                    &mut socket,
                    &name.map(|name| format!("{name:.LONGEST_NAME$}")),
                )?;
            }
        }
    }
    Ok(())
}

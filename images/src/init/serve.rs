//! Init's end of a session: the first, on the port, and those of `tallyvm exec`, in its tunnels.

use std::io::{self, BufReader, Read, Write};
use std::net::Shutdown;
use std::os::unix::net::UnixStream;
use std::sync::{Arc, Mutex, PoisonError};
use std::thread::{self, JoinHandle};

use nix::sys::signal::{self, Signal};
use nix::unistd::Pid;

use super::children::Children;
use super::command::{self, Remote, Running, Streams};
use super::{Error, Step, disk, system};
use crate::session::frame::{Finish, Frame, Launch, Message};
use crate::session::link::Link;
use crate::session::tunnel;

struct Session {
    link: Arc<Link>,
    children: Arc<Children>,
    /// While the command runs.
    remote: Mutex<Option<Remote>>,
}

/// Sets the guest up, runs its command, and returns when the host has had all the output.
/// If the host hangs up sooner, `on_hangup` must end the guest.
pub(super) fn first(
    port: std::fs::File,
    modules: Result<(), Error>,
    on_hangup: fn(Result<(), Error>),
) -> Result<(), Error> {
    let session = Session::new(port.try_clone().step("duplicate the port")?, Arc::default());
    let (launch, streams, listener) = session.greet(port, move |_, result| on_hangup(result))?;
    let run = || {
        modules?;
        system::prepare(&launch)?;
        session.run(&launch, streams, |running| {
            (session.children.reap_until(running.pid)).step("wait for the command")?;
            let _ = signal::kill(Pid::from_raw(-1), Signal::SIGKILL);
            system::sync(&launch.plan.mounts)?;
            if launch.plan.is_on_disk {
                disk::put_away();
            }
            running.wait()
        })
    };
    session.finish(run(), listener)
}

/// Runs a further command. Whatever that starts in the background stays.
fn further(socket: &UnixStream, children: Arc<Children>) -> Result<(), Error> {
    let copy = || socket.try_clone().step("duplicate a socket");
    let (session, closer) = (Session::new(copy()?, children), copy()?);
    let (launch, streams, listener) = session.greet(copy()?, move |session, _| {
        session.with_command(Remote::hang_up);
        // The command may ignore that, and must not keep the tunnel open.
        let _ = closer.shutdown(Shutdown::Both);
    })?;
    session.finish(session.run(&launch, streams, Running::wait), listener)
}

impl Session {
    fn new(port: impl Write + Send + 'static, children: Arc<Children>) -> Arc<Self> {
        Arc::new(Self {
            link: Link::new(port),
            remote: Mutex::default(),
            children,
        })
    }

    /// Gets the plan, and starts the thread that does as the host says until it hangs up.
    fn greet(
        self: &Arc<Self>,
        port: impl Read + Send + 'static,
        on_hangup: impl FnOnce(&Self, Result<(), Error>) + Send + 'static,
    ) -> Result<(Box<Launch>, Streams, JoinHandle<()>), Error> {
        let mut port = BufReader::with_capacity(1 << 16, port);
        // Writing waits for the host to connect, whereas reading would see the end of the file.
        self.tell(Message::Hello)?;
        let launch = match Frame::read(&mut port).step("read the plan")? {
            Frame::Message(Message::Launch(launch)) => launch,
            _ => return Err(io::ErrorKind::InvalidData).step("read the plan"),
        };
        let (streams, this) = (Streams::new(&self.link, &launch.wiring), self.clone());
        let listener = thread::spawn(move || {
            let result = this.link.receive(port, |message| this.obey(message));
            on_hangup(&this, result.step("read from the port"));
        });
        Ok((launch, streams, listener))
    }

    fn obey(&self, message: Message) {
        match message {
            Message::Ping => drop(self.tell(Message::Pong)),
            Message::Signal(signal) => self.with_command(|it| it.signal(signal)),
            Message::Resize(size) => self.with_command(|it| it.resize(size)),
            Message::Connect { stream, path } => {
                tunnel::serve(&self.link, stream, || UnixStream::connect(path))
            }
            Message::Exec(stream) => {
                let children = self.children.clone();
                tunnel::serve(&self.link, stream, || {
                    let (ours, hosts) = UnixStream::pair()?;
                    thread::Builder::new().spawn(move || {
                        let _ = (further(&ours, children), ours.shutdown(Shutdown::Both));
                    })?;
                    Ok(hosts)
                })
            }
            _ => {}
        }
    }

    fn run(
        &self,
        launch: &Launch,
        streams: Streams,
        wait: impl FnOnce(Running) -> Result<Finish, Error>,
    ) -> Result<Finish, Error> {
        let running = match command::spawn(launch, streams, &self.children)? {
            Ok(running) => running,
            Err(error) => {
                let errno = error.raw_os_error().unwrap_or(libc::EINVAL);
                return Ok(Finish::CannotRun { errno });
            }
        };
        self.set_command(Some(running.remote()));
        if self.tell(Message::Started).is_err() {
            self.with_command(Remote::hang_up);
        }
        let finish = wait(running);
        self.set_command(None);
        finish
    }

    fn finish(&self, result: Result<Finish, Error>, listener: JoinHandle<()>) -> Result<(), Error> {
        let finish = result.unwrap_or_else(|error| Finish::SetupFailed(error.to_string()));
        self.tell(Message::Finished(finish))?;
        // Leaving would discard the output that is still queued, so the host hangs up first.
        let _ = listener.join();
        Ok(())
    }

    fn set_command(&self, remote: Option<Remote>) {
        *self.remote.lock().unwrap_or_else(PoisonError::into_inner) = remote;
    }

    fn with_command(&self, act: impl FnOnce(&Remote)) {
        let remote = self.remote.lock().unwrap_or_else(PoisonError::into_inner);
        remote.as_ref().map(act);
    }

    fn tell(&self, message: Message) -> Result<(), Error> {
        (self.link.send(&Frame::Message(message))).step("write to the port")
    }
}

//! A lease's thread: takes new terms, reports usage, and reconnects.

use std::collections::VecDeque;
use std::io;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::sync::mpsc::{Receiver, Sender};
use std::time::{Duration, Instant};

use vmm_sys_util::epoll::{ControlOperation, Epoll, EpollEvent, EventSet};

use crate::lease::{Connector, Shared};
use crate::protocol::{Applicant, Ask, Notice, Reply, Request};
use crate::{Connection, Error, Terms, Usage};

const BETWEEN_REPORTS: Duration = Duration::from_millis(250);
/// A report with nothing in it still keeps the two clocks together.
const LONGEST_SILENCE: Duration = Duration::from_secs(30);
/// A refusal is not worth asking about as often as an absence.
const AFTER_REFUSAL: Duration = Duration::from_secs(5);
/// While the broker is down. Older ones are dropped.
const MOST_NOTICES: usize = 256;

const WOKEN: u64 = 0;
const SPOKEN_TO: u64 = 1;

type Answer = Result<(Reply, Option<OwnedFd>), Error>;

pub(crate) enum Task {
    Call(Request, Box<dyn FnOnce(Answer) + Send>),
    Notice(Notice),
    /// Answered by dropping it.
    End(Sender<()>),
}

pub(crate) struct LeaseClient {
    shared: Arc<Shared>,
    connector: Connector,
    applicant: Applicant,
    inbox: Receiver<Task>,
    link: Option<(Connection, Epoll)>,
    retry_at: Instant,
    /// How many counters the guest has been shown.
    size: u8,
    /// What the holder last heard of.
    told: Arc<Terms>,
    reported: (Usage, Instant),
    notices: VecDeque<Notice>,
}

impl LeaseClient {
    pub(crate) fn new(
        shared: Arc<Shared>,
        connector: Connector,
        applicant: Applicant,
        inbox: Receiver<Task>,
    ) -> Self {
        Self {
            link: None,
            retry_at: shared.epoch,
            size: 0,
            told: shared.terms(),
            reported: (Usage::default(), shared.epoch),
            notices: VecDeque::new(),
            shared,
            connector,
            applicant,
            inbox,
        }
    }

    pub(crate) fn connect(&mut self) -> Result<(), Error> {
        let mut connection = Connection::new((self.connector)()?)?;
        let mut reply = connection.call(&Request::Join(self.applicant.clone()))?;
        if self.size > 0 {
            reply = connection.call(&Request::Take(Ask {
                wanted: self.size,
                resumed: Some(self.shared.terms().counters),
                stamp: self.shared.epoch.elapsed(),
                ..Ask::default()
            }))?;
        }
        let Reply::Granted { terms, .. } = reply else {
            return Err(Error::Unexpected);
        };
        let epoll = Epoll::new()?;
        for (fd, token) in [
            (self.shared.wake.as_raw_fd(), WOKEN),
            (connection.as_fd().as_raw_fd(), SPOKEN_TO),
        ] {
            epoll.ctl(
                ControlOperation::Add,
                fd,
                EpollEvent::new(EventSet::IN, token),
            )?;
        }
        self.applicant.tenant = Some(terms.tenant.clone());
        self.link = Some((connection, epoll));
        self.shared.is_connected.store(true, Ordering::Relaxed);
        self.adopt(terms);
        Ok(())
    }

    pub(crate) fn run(mut self) {
        loop {
            let _ = self.shared.wake.read();
            while let Ok(task) = self.inbox.try_recv() {
                match task {
                    Task::Call(request, then) => then(self.call(request)),
                    Task::Notice(notice) => {
                        self.notices.push_back(notice);
                        self.notices
                            .drain(..self.notices.len().saturating_sub(MOST_NOTICES));
                    }
                    Task::End(_done) => {
                        let _ = self.speak(Duration::ZERO);
                        return self.hang_up();
                    }
                }
            }
            if self.link.is_none() {
                self.reconnect();
            } else if let Err(error) = self.speak(BETWEEN_REPORTS).and_then(|()| self.listen()) {
                self.lose(&error);
            }
            self.tell();
        }
    }

    fn reconnect(&mut self) {
        std::thread::sleep(BETWEEN_REPORTS);
        if Instant::now() < self.retry_at {
            return;
        }
        match self.connect() {
            Ok(()) => log::info!("the broker is back"),
            Err(Error::Refused(why)) => {
                self.retry_at = Instant::now() + AFTER_REFUSAL;
                self.adopt(Terms::none(&self.told.tenant, why));
            }
            Err(_) => {}
        }
    }

    fn lose(&mut self, why: &Error) {
        log::warn!("{why}; the VM goes on under its last limits");
        self.hang_up();
    }

    fn hang_up(&mut self) {
        self.link = None;
        self.shared.is_connected.store(false, Ordering::Relaxed);
    }

    fn connection(&mut self) -> Result<&mut Connection, Error> {
        let link = self.link.as_mut().map(|(connection, _)| connection);
        link.ok_or_else(|| io::Error::other("it is down").into())
    }

    fn call(&mut self, mut request: Request) -> Answer {
        if let Request::Take(ask) = &mut request {
            ask.stamp = self.shared.epoch.elapsed();
        }
        let mut exchange = || {
            self.connection()?.send(&request)?;
            loop {
                match self.connection()?.receive()? {
                    (Reply::Terms(terms), _) => self.adopt(terms),
                    answer => return Ok(answer),
                }
            }
        };
        match exchange() {
            Ok((Reply::Refused { reason }, _)) => Err(Error::Refused(reason)),
            Ok((reply, fd)) => {
                if let Reply::Granted { size, terms } = &reply {
                    self.size = *size;
                    self.adopt(terms.clone());
                }
                Ok((reply, fd))
            }
            Err(error) => {
                self.hang_up();
                Err(error)
            }
        }
    }

    /// Sends the notices, and a report if the last is `pause` old.
    fn speak(&mut self, pause: Duration) -> Result<(), Error> {
        while let Some(notice) = self.notices.front().cloned() {
            self.connection()?.send(&Request::Notice(notice))?;
            self.notices.pop_front();
        }
        let (before, at) = self.reported;
        let total = (self.shared.holder.get()).map_or(before, |holder| holder.usage());
        let pause = if total == before {
            LONGEST_SILENCE
        } else {
            pause
        };
        if at.elapsed() >= pause {
            let (stamp, usage) = (self.shared.epoch.elapsed(), total.since(before));
            self.connection()?.send(&Request::Report { stamp, usage })?;
            self.reported = (total, Instant::now());
        }
        Ok(())
    }

    fn listen(&mut self) -> Result<(), Error> {
        let Some((connection, epoll)) = &mut self.link else {
            return Ok(());
        };
        let mut events = [EpollEvent::default(); 2];
        // It fails if a signal comes.
        let ready = epoll.wait(BETWEEN_REPORTS.as_millis() as i32, &mut events);
        if events[..ready.unwrap_or(0)]
            .iter()
            .any(|event| event.data() == SPOKEN_TO)
        {
            match connection.receive()? {
                (Reply::Terms(terms), _) => self.adopt(terms),
                _ => return Err(Error::Unexpected),
            }
        }
        Ok(())
    }

    fn adopt(&mut self, terms: Terms) {
        *self.shared.stored() = Arc::new(terms);
        self.shared.generation.fetch_add(1, Ordering::Release);
        self.tell();
    }

    fn tell(&mut self) {
        let before = std::mem::replace(&mut self.told, self.shared.terms());
        if let Some(holder) = self.shared.holder.get().filter(|_| before != self.told) {
            holder.hear(&before, &self.told);
        }
    }
}

//! Byte streams over the one port, each with its own flow control. Both ends use this.
//!
//! A writer may be at most [`WINDOW`] bytes ahead of its reader. So the thread that reads the port
//! always has room for what arrives, and a stream that nobody reads holds up no other.

use std::collections::{BTreeMap, VecDeque};
use std::io::{self, Read, Write};
use std::sync::atomic::{AtomicU32, Ordering};
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use super::frame::{Frame, HEADER_SIZE, Message, StreamId, invalid};

const WINDOW: usize = 256 << 10;
/// The most data in a frame. With its header it fills one write to a virtio-console port.
const CHUNK: usize = (32 << 10) - HEADER_SIZE;

pub(crate) struct Link {
    port: Mutex<Box<dyn Write + Send>>,
    streams: Mutex<Streams>,
    changed: Condvar,
    next_tunnel: AtomicU32,
}

/// Only this end adds streams: what the peer says about any other is ignored.
#[derive(Default)]
struct Streams {
    inboxes: BTreeMap<StreamId, Inbox>,
    /// How much each writer may still send. A stream whose reader has closed it is absent.
    credits: BTreeMap<StreamId, usize>,
    hung_up: bool,
}

#[derive(Default)]
struct Inbox {
    bytes: VecDeque<u8>,
    ended: bool,
}

impl Link {
    pub(crate) fn new(port: impl Write + Send + 'static) -> Arc<Self> {
        Arc::new(Self {
            port: Mutex::new(Box::new(port)),
            streams: Mutex::default(),
            changed: Condvar::new(),
            next_tunnel: StreamId::FIRST_TUNNEL.0.into(),
        })
    }

    pub(crate) fn send(&self, frame: &Frame) -> io::Result<()> {
        let bytes = frame.encode()?;
        lock(&self.port).write_all(&bytes)
    }

    pub(crate) fn new_tunnel(&self) -> StreamId {
        StreamId(self.next_tunnel.fetch_add(1, Ordering::Relaxed))
    }

    /// Starts to accept `stream`. This must precede whatever makes the peer send it.
    pub(crate) fn reader(self: &Arc<Self>, stream: StreamId) -> Reader {
        lock(&self.streams).inboxes.insert(stream, Inbox::default());
        Reader {
            link: self.clone(),
            stream,
            consumed: 0,
        }
    }

    pub(crate) fn writer(self: &Arc<Self>, stream: StreamId) -> Writer {
        lock(&self.streams).credits.insert(stream, WINDOW);
        Writer {
            link: self.clone(),
            stream,
        }
    }

    /// Feeds the streams and `deliver` from `port` until the peer hangs up or breaks the protocol.
    pub(crate) fn receive(
        &self,
        mut port: impl Read,
        mut deliver: impl FnMut(Message),
    ) -> io::Result<()> {
        let error = loop {
            match Frame::read(&mut port).and_then(|frame| self.accept(frame)) {
                Ok(Some(message)) => deliver(message),
                Ok(None) => self.changed.notify_all(),
                Err(error) => break error,
            }
        };
        lock(&self.streams).hung_up = true;
        self.changed.notify_all();
        match error.kind() {
            io::ErrorKind::InvalidData => Err(error),
            _ => Ok(()),
        }
    }

    fn accept(&self, frame: Frame) -> io::Result<Option<Message>> {
        let mut streams = lock(&self.streams);
        match frame {
            Frame::Message(message) => return Ok(Some(message)),
            Frame::Data(stream, bytes) => {
                if let Some(inbox) = streams.inboxes.get_mut(&stream) {
                    if inbox.bytes.len() + bytes.len() > WINDOW {
                        return Err(invalid("a stream overran its window"));
                    }
                    inbox.bytes.extend(&bytes);
                }
            }
            Frame::End(stream) => {
                if let Some(inbox) = streams.inboxes.get_mut(&stream) {
                    inbox.ended = true;
                }
            }
            Frame::Credit(stream, bytes) => {
                if let Some(credit) = streams.credits.get_mut(&stream) {
                    *credit = WINDOW.min(*credit + bytes as usize);
                }
            }
            Frame::Close(stream) => drop(streams.credits.remove(&stream)),
        }
        Ok(None)
    }

    fn wait_while(
        &self,
        timeout: Duration,
        blocked: impl Fn(&Streams) -> bool,
    ) -> MutexGuard<'_, Streams> {
        let waiting = |streams: &mut Streams| !streams.hung_up && blocked(streams);
        let woken = (self.changed).wait_timeout_while(lock(&self.streams), timeout, waiting);
        woken.unwrap_or_else(PoisonError::into_inner).0
    }
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// The receiving end of a stream. Dropping it breaks the writer's pipe.
pub(crate) struct Reader {
    link: Arc<Link>,
    stream: StreamId,
    /// Bytes read and not yet credited to the writer.
    consumed: usize,
}

impl Reader {
    /// Waits for data or the end of the stream, and says whether either came.
    pub(crate) fn poll(&self, timeout: Duration) -> bool {
        let streams = self.link.wait_while(timeout, |all| self.is_dry(all));
        streams.hung_up || !self.is_dry(&streams)
    }

    fn is_dry(&self, streams: &Streams) -> bool {
        let inbox = streams.inboxes.get(&self.stream);
        inbox.is_some_and(|inbox| inbox.bytes.is_empty() && !inbox.ended)
    }
}

impl Read for Reader {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let mut streams = self.link.wait_while(Duration::MAX, |all| self.is_dry(all));
        let inbox = streams.inboxes.get_mut(&self.stream);
        let count = inbox.map_or(Ok(0), |inbox| inbox.bytes.read(buffer))?;
        drop(streams);

        self.consumed += count;
        if self.consumed >= WINDOW / 4 {
            // What has arrived stays readable after the peer has gone.
            let _ = (self.link).send(&Frame::Credit(self.stream, self.consumed as u32));
            self.consumed = 0;
        }
        Ok(count)
    }
}

impl Drop for Reader {
    fn drop(&mut self) {
        let inbox = lock(&self.link.streams).inboxes.remove(&self.stream);
        if inbox.is_some_and(|inbox| !inbox.ended) {
            let _ = self.link.send(&Frame::Close(self.stream));
        }
    }
}

/// The sending end of a stream. Dropping it is the reader's end of file.
pub(crate) struct Writer {
    link: Arc<Link>,
    stream: StreamId,
}

impl Write for Writer {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let spent = |streams: &Streams| streams.credits.get(&self.stream) == Some(&0);
        let mut streams = self.link.wait_while(Duration::MAX, spent);
        let open = !streams.hung_up;
        let credit = streams.credits.get_mut(&self.stream).filter(|_| open);
        let credit = credit.ok_or(io::ErrorKind::BrokenPipe)?;
        let count = bytes.len().min(*credit).min(CHUNK);
        *credit -= count;
        drop(streams);

        (self.link).send(&Frame::Data(self.stream, bytes[..count].into()))?;
        Ok(count)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

impl Drop for Writer {
    fn drop(&mut self) {
        lock(&self.link.streams).credits.remove(&self.stream);
        let _ = self.link.send(&Frame::End(self.stream));
    }
}

/// Copies until the end of `from`, a frame's worth at a time, then drops both ends.
pub(crate) fn pump(mut from: impl Read, mut to: impl Write) -> io::Result<()> {
    let mut buffer = vec![0; CHUNK];
    loop {
        match from.read(&mut buffer) {
            Ok(0) => return Ok(()),
            Ok(count) => to.write_all(&buffer[..count])?,
            Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
            Err(error) => return Err(error),
        }
    }
}

#[cfg(test)]
pub(super) mod tests {
    use std::os::unix::net::UnixStream;
    use std::sync::mpsc::{self, Receiver};
    use std::thread;

    use super::*;

    const A: StreamId = StreamId(1);
    const B: StreamId = StreamId(2);

    pub(in crate::session) fn attach(port: UnixStream) -> (Arc<Link>, Receiver<Message>) {
        let link = Link::new(port.try_clone().unwrap());
        let (sender, messages) = mpsc::channel();
        let listener = link.clone();
        thread::spawn(move || listener.receive(port, |message| drop(sender.send(message))));
        (link, messages)
    }

    fn pair() -> (Arc<Link>, Arc<Link>) {
        let (near, far) = UnixStream::pair().unwrap();
        (attach(near).0, attach(far).0)
    }

    #[test]
    fn an_unread_stream_holds_up_no_other() {
        let (near, far) = pair();
        let (unread, mut read) = (far.reader(A), far.reader(B));
        let (stalled, flowing) = (near.writer(A), near.writer(B));
        let stalled = thread::spawn(|| pump(io::repeat(0), stalled));

        let sent: Vec<u8> = (0..5 * WINDOW).map(|i| (i % 251) as u8).collect();
        let mut received = Vec::new();
        thread::scope(|scope| {
            scope.spawn(|| pump(&sent[..], flowing));
            read.read_to_end(&mut received).unwrap();
        });
        assert!(received == sent);

        drop(unread);
        let error = stalled.join().unwrap().unwrap_err();
        assert_eq!(error.kind(), io::ErrorKind::BrokenPipe);
    }

    #[test]
    fn a_peer_cannot_grow_our_memory() {
        let link = Link::new(io::sink());
        let _reader = link.reader(A);
        let flood = |stream| {
            Frame::Data(stream, vec![0; CHUNK])
                .encode()
                .unwrap()
                .repeat(20)
        };
        assert!(link.receive(&flood(B)[..], drop).is_ok());
        assert!(link.receive(&flood(A)[..], drop).is_err());
        let streams = lock(&link.streams);
        assert!(streams.inboxes.len() == 1 && streams.inboxes[&A].bytes.len() <= WINDOW);
    }

    #[test]
    fn data_outlives_the_peer() {
        let link = Link::new(io::sink());
        let reader = link.reader(A);
        let frame = Frame::Data(A, b"last words".into()).encode().unwrap();
        link.receive(&frame[..], drop).unwrap();
        assert_eq!(io::read_to_string(reader).unwrap(), "last words");
        assert!(link.writer(B).write(b"x").is_err());
    }
}

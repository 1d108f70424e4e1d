//! A virtio console with one named port, whose far end is a socket (virtio 1.2, section 5.3).

use std::collections::VecDeque;
use std::io::{self, ErrorKind, Read, Write};
use std::os::unix::net::UnixStream;

use event_manager::{EventOps, EventSet, Events, MutEventSubscriber};
use virtio_bindings::virtio_ids::VIRTIO_ID_CONSOLE;
use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes};

use crate::{ActiveQueue, Device, Memory};

const PORT_NAME: &[u8] = b"tallyvm.session";
const FEATURE_MULTIPORT: u64 = 1 << 1;
/// No columns or rows, and one port.
const CONFIG: [u8; 8] = [0, 0, 0, 0, 1, 0, 0, 0];
const CHUNK: usize = 32 << 10;

const DEVICE_READY: u16 = 0;
const DEVICE_ADD: u16 = 1;
const PORT_READY: u16 = 3;
const PORT_OPEN: u16 = 6;
const PORT_NAMED: u16 = 7;

#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Control {
    port: u32,
    event: u16,
    value: u16,
}

/// The queues, named from the guest's side, and the work that is under way on them.
struct Queues {
    receive: ActiveQueue,
    transmit: ActiveQueue,
    control_receive: ActiveQueue,
    control_transmit: ActiveQueue,
    /// How much of the first waiting transmit chain the socket has taken.
    sent: usize,
    /// The events still to be told to the guest.
    replies: VecDeque<u16>,
    /// Linux drops what arrives for a port that nobody has open.
    guest_listens: bool,
}

/// The session's port. It must also be in an event loop, to notice its socket.
pub struct Console {
    socket: UnixStream,
    memory: Memory,
    buffer: Vec<u8>,
    queues: Option<Queues>,
}

impl Console {
    /// A port whose far end is `socket`.
    pub fn new(socket: UnixStream, memory: Memory) -> io::Result<Self> {
        socket.set_nonblocking(true)?;
        Ok(Self {
            socket,
            memory,
            buffer: vec![0; CHUNK],
            queues: None,
        })
    }

    /// Moves all that can be moved without waiting.
    fn pump(&mut self) {
        let Self {
            socket,
            memory,
            buffer,
            queues: Some(queues),
        } = self
        else {
            return;
        };
        queues.converse(memory);
        queues.transmit(memory, socket, buffer);
        queues.receive.serve(memory, |chain| {
            if !queues.guest_listens {
                return None;
            }
            let Ok(mut writer) = chain.writer(memory) else {
                return Some(0);
            };
            let room = writer.available_bytes().min(CHUNK);
            let count = socket
                .read(&mut buffer[..room])
                .ok()
                .filter(|&count| count > 0)?;
            Some(writer.write(&buffer[..count]).unwrap_or(0))
        });
    }
}

impl Queues {
    /// Handles the control messages that announce, name and open the port.
    fn converse(&mut self, memory: &Memory) {
        self.control_transmit.serve(memory, |chain| {
            let mut message = Control::new_zeroed();
            let reader = chain.reader(memory).ok();
            if reader.is_some_and(|mut reader| reader.read_exact(message.as_mut_bytes()).is_ok()) {
                match message.event {
                    DEVICE_READY => self.replies = [DEVICE_ADD].into(),
                    PORT_READY => self.replies = [PORT_NAMED, PORT_OPEN].into(),
                    PORT_OPEN => self.guest_listens = message.value != 0,
                    _ => {}
                }
            }
            Some(0)
        });
        self.control_receive.serve(memory, |chain| {
            let event = self.replies.pop_front()?;
            let header = Control {
                port: 0,
                event,
                value: 1,
            };
            let name = if event == PORT_NAMED { PORT_NAME } else { &[] };
            let message = [header.as_bytes(), name].concat();
            let writer = chain.writer(memory).ok();
            Some(
                writer
                    .and_then(|mut writer| writer.write(&message).ok())
                    .unwrap_or(0),
            )
        });
    }

    fn transmit(&mut self, memory: &Memory, socket: &mut UnixStream, buffer: &mut [u8]) {
        self.transmit.serve(memory, |chain| {
            // A broken chain or a closed socket loses the data, as an unplugged line would.
            while let Ok(mut whole) = chain.clone().reader(memory)
                && let Ok(mut rest) = whole.split_at(self.sent)
                && let Ok(count @ 1..) = rest.read(buffer)
            {
                match socket.write(&buffer[..count]) {
                    Ok(written) => self.sent += written,
                    Err(error) if error.kind() == ErrorKind::WouldBlock => return None,
                    Err(_) => break,
                }
            }
            self.sent = 0;
            Some(0)
        });
    }
}

impl Device for Console {
    fn id(&self) -> u32 {
        VIRTIO_ID_CONSOLE
    }

    fn features(&self) -> u64 {
        FEATURE_MULTIPORT
    }

    fn queue_count(&self) -> u16 {
        4
    }

    fn config(&self) -> &[u8] {
        &CONFIG
    }

    fn activate(&mut self, _features: u64, queues: Vec<ActiveQueue>) -> io::Result<()> {
        self.queues = <[_; 4]>::try_from(queues).ok().map(
            |[receive, transmit, control_receive, control_transmit]| Queues {
                receive,
                transmit,
                control_receive,
                control_transmit,
                sent: 0,
                replies: VecDeque::new(),
                guest_listens: false,
            },
        );
        self.pump();
        Ok(())
    }

    fn notify(&mut self, _queue: u16) {
        self.pump();
    }

    fn reset(&mut self) {
        self.queues = None;
    }
}

impl MutEventSubscriber for Console {
    fn init(&mut self, ops: &mut EventOps) {
        // Edges are enough: when the queues are what holds us up, the guest notifies us.
        let changes = EventSet::IN | EventSet::OUT | EventSet::EDGE_TRIGGERED;
        ops.add(Events::new(&self.socket, changes))
            .expect("a new epoll instance takes a socket");
    }

    fn process(&mut self, _events: Events, _ops: &mut EventOps) {
        self.pump();
    }
}

//! The lab's virtio devices. Bochs sends us the accesses to them, and polls their interrupt lines.

use std::io::{self, Read, Write};
use std::ops::Range;
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::sync::{Arc, Mutex};
use std::thread;

use event_manager::{EventManager, EventOps, EventSet, Events, MutEventSubscriber, SubscriberOps};
use tallyvm_virtio::{Console, FileSystem, Memory};
use vmm_sys_util::eventfd::EventFd;
use zerocopy::{FromBytes, FromZeros, IntoBytes};

use super::mmio::Transport;
use crate::lab::emulator::Sockets;
use crate::sys;

/// The physical addresses of the devices. Bochs routes whole MiBs.
pub(super) const WINDOW: Range<u64> = 0xd000_0000..0xd010_0000;
pub(super) const SLOT_SIZE: u64 = 0x1000;
/// The I/O APIC's pins from here on are free. Devices take them in turn.
pub(super) const FIRST_IRQ: u32 = 16;
const IRQS: usize = 8;

/// Where the lab's kernel finds a device.
pub(super) struct Slot {
    pub(super) address: u64,
    pub(super) irq: u32,
}

/// Bochs's ends of the bus.
pub(super) struct Wires {
    pub(super) accesses: UnixStream,
    pub(super) irqs: Vec<OwnedFd>,
}

/// `BusAccess` in `tallyvm-board.cc`.
#[derive(FromBytes, IntoBytes)]
#[repr(C)]
struct Access {
    address: u64,
    value: u64,
    size: u32,
    is_write: u32,
}

pub(super) struct Bus {
    devices: Vec<Transport>,
    console: Arc<Mutex<Console>>,
    irqs: Vec<Arc<EventFd>>,
}

impl Bus {
    pub(super) fn new(sockets: Sockets, memory: &Memory) -> io::Result<Self> {
        let irqs = (0..IRQS).map(|_| tallyvm_virtio::doorbell().map(Arc::new));
        let irqs = irqs.collect::<io::Result<Vec<_>>>()?;
        let console = Arc::new(Mutex::new(Console::new(sockets.port, memory.clone())?));
        let mut devices = vec![Transport::new(console.clone(), memory, &irqs[0])];
        for (tag, server) in sockets.shares {
            let folder = Arc::new(Mutex::new(FileSystem::new(&tag, server, memory.clone())?));
            devices.push(Transport::new(folder, memory, &irqs[devices.len() % IRQS]));
        }
        if devices.len() as u64 > (WINDOW.end - WINDOW.start) / SLOT_SIZE {
            return Err(io::Error::other("there are too many shares"));
        }
        Ok(Self {
            devices,
            console,
            irqs,
        })
    }

    pub(super) fn slots(&self) -> impl Iterator<Item = Slot> {
        (0..self.devices.len()).map(|index| Slot {
            address: WINDOW.start + index as u64 * SLOT_SIZE,
            irq: FIRST_IRQ + (index % IRQS) as u32,
        })
    }

    /// Starts a thread that ends when [`Wires::accesses`] is closed, and closes the session's port.
    pub(super) fn serve(self) -> io::Result<Wires> {
        let (socket, accesses) = UnixStream::pair()?;
        let irqs = self.irqs.iter().map(|irq| sys::duplicate(irq));
        let irqs = irqs.collect::<io::Result<_>>()?;
        let server = Arc::new(Mutex::new(Server {
            devices: self.devices,
            is_open: true,
            socket,
        }));
        let mut events: EventManager<Arc<Mutex<dyn MutEventSubscriber + Send>>> =
            EventManager::new().map_err(io::Error::other)?;
        events.add_subscriber(self.console);
        events.add_subscriber(server.clone());
        thread::Builder::new().name("bus".into()).spawn(move || {
            while events.run().is_ok() && server.lock().is_ok_and(|server| server.is_open) {}
        })?;
        Ok(Wires { accesses, irqs })
    }
}

struct Server {
    devices: Vec<Transport>,
    socket: UnixStream,
    is_open: bool,
}

impl Server {
    fn answer(&mut self) -> io::Result<()> {
        let mut access = Access::new_zeroed();
        self.socket.read_exact(access.as_mut_bytes())?;
        let offset = access.address.wrapping_sub(WINDOW.start);
        let device = self.devices.get_mut((offset / SLOT_SIZE) as usize);
        let register = (offset % SLOT_SIZE) as u32;
        if access.is_write == 0 {
            let value = device.map_or(0, |device| device.read(register));
            return self.socket.write_all(&u64::from(value).to_ne_bytes());
        }
        if let Some(device) = device {
            device.write(register, access.value as u32);
        }
        Ok(())
    }
}

impl MutEventSubscriber for Server {
    fn init(&mut self, ops: &mut EventOps) {
        ops.add(Events::new(&self.socket, EventSet::IN))
            .expect("a new epoll instance takes a socket");
    }

    fn process(&mut self, _events: Events, _ops: &mut EventOps) {
        self.is_open = self.answer().is_ok();
    }
}

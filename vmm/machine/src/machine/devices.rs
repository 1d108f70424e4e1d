//! Makes the virtio devices that a machine is to have.

use std::mem::take;
use std::sync::{Arc, Mutex};

use event_manager::MutEventSubscriber;
use tallyvm_virtio::{Console, Device, FileSystem};

use crate::config::Config;
use crate::devices::pci::MAX_DEVICES;
use crate::devices::virtio::{Block, Net, Rng};
use crate::ending::{Ending, ServerWatch};
use crate::error::{Context, Error, Result};
use crate::memory::Memory;

#[derive(Default)]
pub(crate) struct Devices {
    /// In the order of their slots, which snapshots depend on.
    pub(crate) all: Vec<Arc<Mutex<dyn Device>>>,
    pub(crate) disks: Vec<Arc<Mutex<Block>>>,
    pub(crate) nets: Vec<Arc<Mutex<Net>>>,
    /// Whatever waits in the event loop.
    pub(crate) subscribers: Vec<Box<dyn MutEventSubscriber + Send>>,
}

impl Devices {
    /// Takes them out of `config`.
    pub(crate) fn new(config: &mut Config, memory: &Memory, ending: &Arc<Ending>) -> Result<Self> {
        let count = config.shares.len() + config.disks.len() + config.taps.len();
        Error::check_range("shares, disks and taps", count as u64, 0..=MAX_DEVICES - 1)?;

        let mut devices = Self::default();
        devices.subscribers.push(Box::new(ending.clone()));
        if let Some(socket) = config.session.take() {
            let console =
                Console::new(socket, memory.clone()).context("set up the session's socket")?;
            let console = devices.plug(console);
            devices.subscribers.push(Box::new(console));
        }
        for share in take(&mut config.shares) {
            let lengths = 1..=FileSystem::TAG_SIZE as u64;
            Error::check_range("bytes in a share's tag", share.tag.len() as u64, lengths)?;
            let socket = share.backend.try_clone().context("watch a file server")?;
            let folder = FileSystem::new(&share.tag, share.backend, memory.clone());
            devices.plug(folder.context("reach the file server")?);
            let (tag, ending) = (share.tag, ending.clone());
            devices.subscribers.push(Box::new(ServerWatch {
                tag,
                socket,
                ending,
            }));
        }
        for (index, disk) in take(&mut config.disks).into_iter().enumerate() {
            let block = devices.plug(Block::new(disk, index, memory.clone())?);
            devices.disks.push(block);
        }
        for tap in take(&mut config.taps) {
            let net = devices.plug(Net::new(tap, memory.clone())?);
            devices.subscribers.push(Box::new(net.clone()));
            devices.nets.push(net);
        }
        if devices.all.len() < MAX_DEVICES as usize {
            devices.plug(Rng::new(memory.clone())?);
        }
        Ok(devices)
    }

    fn plug<D: Device + 'static>(&mut self, device: D) -> Arc<Mutex<D>> {
        let device = Arc::new(Mutex::new(device));
        self.all.push(device.clone());
        device
    }
}

//! A frozen machine's side of a snapshot.

use std::fs::File;
use std::io::{self, Write};
use std::time::{Duration, Instant, SystemTime};

use serde::{Deserialize, Serialize};

use super::contents::{self, Fingerprint};
use super::state::{SavedDisk, State, seal};
use super::{INITRD, KERNEL, MEMORY, STATE, disk_name};
use crate::board::Board;
use crate::devices::chipset;
use crate::devices::virtio::{Backend, DiskAccess};
use crate::error::{Context, Result};
use crate::requests::{Mailbox, VcpuRequest};
use crate::sync::lock;
use crate::{control, host, memory};

/// A message of the control protocol.
#[derive(Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub(super) enum Piece {
    /// The next pieces are this file's, which has at least this size.
    File(String, u64),
    /// So many bytes follow, which go at this offset.
    Bytes {
        offset: u64,
        length: usize,
    },
    /// The VM is still at work.
    Wait,
    Failed(String),
    End,
}

const BETWEEN_WAITS: Duration = Duration::from_secs(5);

pub(super) struct Stream<'a, W>(pub(super) &'a mut W);

impl<W: Write> Stream<'_, W> {
    pub(super) fn tell(&mut self, piece: &Piece) -> io::Result<()> {
        control::send(self.0, piece).map_err(|error| match error {
            control::Error::Io(error) => error,
            other => io::Error::other(other),
        })
    }

    fn bytes(&mut self, offset: u64, parts: &[&[u8]]) -> io::Result<u64> {
        let length = parts.iter().map(|part| part.len()).sum();
        self.tell(&Piece::Bytes { offset, length })?;
        parts.iter().try_for_each(|part| self.0.write_all(part))?;
        Ok(offset + length as u64)
    }

    pub(super) fn copy(
        &mut self,
        name: &str,
        file: &dyn Backend,
        size: u64,
    ) -> io::Result<Fingerprint> {
        self.tell(&Piece::File(name.into(), size))?;
        self.read(file, size, |stream, offset, run| {
            stream.bytes(offset, &[run]).map(drop)
        })
    }

    fn copy_whole(&mut self, name: &str, file: &File) -> io::Result<Fingerprint> {
        self.copy(name, file, file.metadata()?.len())
    }

    /// Each run of pages goes after its offset and its length.
    fn pack(&mut self, name: &str, file: &File, size: u64) -> io::Result<Fingerprint> {
        self.tell(&Piece::File(name.into(), 0))?;
        let mut end = 0;
        self.read(file, size, |stream, offset, run| {
            let header = [offset, run.len() as u64].map(u64::to_le_bytes);
            stream
                .bytes(end, &[header.as_flattened(), run])
                .map(|next| end = next)
        })
    }

    /// Like [`contents::read`], while the client hears that we are alive.
    fn read(
        &mut self,
        file: &dyn Backend,
        size: u64,
        mut each: impl FnMut(&mut Self, u64, &[u8]) -> io::Result<()>,
    ) -> io::Result<Fingerprint> {
        let mut told_at = Instant::now();
        contents::read(file, size, |offset, run| match run {
            [] if told_at.elapsed() < BETWEEN_WAITS => Ok(()),
            [] => self.tell(&Piece::Wait).map(|()| told_at = Instant::now()),
            _ => each(self, offset, run),
        })
    }

    fn state(&mut self, state: &State) -> io::Result<()> {
        self.tell(&Piece::File(STATE.into(), 0))?;
        let bytes = seal(&serde_json::to_vec(state)?);
        let mut chunks = bytes.chunks(contents::LONGEST_RUN);
        chunks.try_fold(0, |offset, chunk| self.bytes(offset, &[chunk]))?;
        self.tell(&Piece::End)
    }
}

/// Calls `finally` after a whole snapshot, while the devices still stand.
pub(crate) fn send<W: Write>(
    vcpus: &[Mailbox],
    board: &Board,
    to: &mut W,
    copies_disks: bool,
    finally: impl FnOnce(&mut W),
) -> Result<()> {
    const SEND: &str = "send the snapshot to `tallyvm snapshot`";
    let mut stream = Stream(to);
    // The bus before its devices, as the vCPUs lock them. Only they change its registers.
    let bus = board.bus.save();
    let mut disks = Vec::from_iter(board.disks.iter().map(|disk| lock(disk)));
    let nets = Vec::from_iter(board.nets.iter().map(|net| lock(net)));

    let save = || -> Result<()> {
        disks.iter_mut().for_each(|disk| disk.serve());
        let vcpus = vcpus.iter().map(|vcpu| vcpu.ask(VcpuRequest::Save));
        let vcpus = vcpus.collect::<Result<_>>()?;
        let chipset = chipset::State::save(&board.vm)?;
        let taken_at = SystemTime::UNIX_EPOCH.elapsed().ok();

        let mut saved_disks = Vec::new();
        for (index, block) in disks.iter_mut().enumerate() {
            block.flush().context("flush a disk")?;
            let disk = &block.disk;
            let is_ephemeral = disk.options.access == DiskAccess::Ephemeral;
            let has_copy =
                disk.own_serial.is_some() || is_ephemeral || disk.is_writable() && copies_disks;
            let contents = match has_copy {
                true => stream.copy(&disk_name(index), &*disk.backend, disk.size),
                false => stream.read(&*disk.backend, disk.size, |_, _, _| Ok(())),
            };
            saved_disks.push(SavedDisk {
                path: disk.path.clone(),
                is_writable: disk.is_writable(),
                format: disk.options.format.unwrap_or_default(),
                allows_any_backing: disk.options.allows_any_backing,
                is_ephemeral,
                own_serial: disk.own_serial.clone(),
                contents: contents.context(SEND)?,
                has_copy,
            });
        }
        let (boot, memory_size) = (&board.boot, memory::size(&board.memory));
        let initrd = boot
            .initrd
            .as_ref()
            .map(|initrd| stream.copy_whole(INITRD, &initrd.file));
        let state = State {
            host_vendor: host::vendor(),
            cmdline: boot.cmdline.clone(),
            reboots: board.on_reset.is_some(),
            tenant: board
                .pmu
                .lease()
                .map(|lease| lease.tenant)
                .filter(|name| !name.is_empty()),
            vpmu: board.pmu.options().map(|options| options.to_string()),
            layout: board.pmu.layout(),
            initrd: initrd.transpose().context(SEND)?,
            kernel: stream.copy_whole(KERNEL, &boot.kernel.file).context(SEND)?,
            memory: stream
                .pack(MEMORY, memory::file(&board.memory), memory_size)
                .context(SEND)?,
            disks: saved_disks,
            taps: nets
                .iter()
                .map(|net| (net.tap.name.clone(), net.tap.mac))
                .collect(),
            tsc_khz: board.tsc_khz,
            cpuid: board.cpuid.clone(),
            hooks: board.pmu.save(),
            memory_size,
            taken_at,
            bus,
            chipset,
            vcpus,
        };
        stream.state(&state).context(SEND)
    };
    if let Err(error) = save() {
        let cause = std::error::Error::source(&error).map(|cause| format!(": {cause}"));
        let _ = stream.tell(&Piece::Failed(format!(
            "{error}{}",
            cause.unwrap_or_default()
        )));
        return Err(error);
    }
    finally(to);
    Ok(())
}

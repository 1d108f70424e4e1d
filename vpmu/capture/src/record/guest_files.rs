//! Opens the files that only a guest has, through its VMM: in its memory, or on its disks.

use std::cell::OnceCell;
use std::io::{self, Read, Seek, SeekFrom};
use std::net::Shutdown;
use std::os::unix::net::UnixStream;
use std::rc::Rc;
use std::time::Duration;

use vpmu_disk::{Device, FileSystem};
use vpmu_guest::files::{self, File, LONGEST_READ, Query, Reply};
use vpmu_profile::symbols::Contents;

/// The recording waits meanwhile.
const TIMEOUT: Duration = Duration::from_secs(5);
const MOST_DISKS: u32 = 32;

pub(super) struct GuestFiles {
    socket: Rc<UnixStream>,
    file_systems: OnceCell<Vec<FileSystem>>,
}

/// A file that is read through the VMM.
struct Remote {
    socket: Rc<UnixStream>,
    file: File,
    size: u64,
    position: u64,
}

fn ask(socket: &UnixStream, file: &File, offset: u64, length: u32) -> Reply {
    let query = Query {
        file: file.clone(),
        offset,
        length,
    };
    let reply: io::Result<Reply> =
        files::send(socket, &query).and_then(|()| files::receive(socket));
    // A late reply would be taken for the next query's.
    let reply = reply
        .inspect_err(|_| _ = socket.shutdown(Shutdown::Both))
        .ok()?;
    reply.filter(|part| part.bytes.len() <= length as usize)
}

impl GuestFiles {
    pub(super) fn new(socket: UnixStream) -> Option<Self> {
        socket.set_read_timeout(Some(TIMEOUT)).ok()?;
        socket.set_write_timeout(Some(TIMEOUT)).ok()?;
        Some(Self {
            socket: socket.into(),
            file_systems: OnceCell::new(),
        })
    }

    pub(super) fn read(&self, file: &File, offset: u64, length: u32) -> Reply {
        ask(&self.socket, file, offset, length)
    }

    fn remote(&self, file: File) -> Option<Remote> {
        Some(Remote {
            size: self.read(&file, 0, 0)?.size,
            socket: self.socket.clone(),
            position: 0,
            file,
        })
    }

    /// Only the pages that the guest has in its page cache can be read.
    pub(super) fn in_memory(&self, file: File) -> Option<Box<dyn Contents>> {
        Some(Box::new(self.remote(file)?))
    }

    /// The files at these paths, in any file system on the guest's disks.
    pub(super) fn on_disks(&self, paths: &[String]) -> Vec<Box<dyn Contents>> {
        let file_systems = self.file_systems.get_or_init(|| {
            let disks = (0..MOST_DISKS).map_while(|index| self.remote(File::Disk(index)));
            disks
                .flat_map(|disk| vpmu_disk::file_systems(Rc::new(disk)))
                .flatten()
                .collect()
        });
        let files = (file_systems.iter())
            .flat_map(|it| paths.iter().filter_map(|path| it.open(path.as_str()).ok()));
        files.map(|file| Box::new(file) as _).collect()
    }
}

impl Remote {
    fn read_at(&self, into: &mut [u8], offset: u64) -> io::Result<usize> {
        let length = into.len().min(LONGEST_READ as usize) as u32;
        let bytes = ask(&self.socket, &self.file, offset, length)
            .ok_or(io::ErrorKind::NotFound)?
            .bytes;
        into[..bytes.len()].copy_from_slice(&bytes);
        Ok(bytes.len())
    }
}

impl Device for Remote {
    fn read_exact_at(&self, bytes: &mut [u8], offset: u64) -> io::Result<()> {
        let is_whole = self.read_at(bytes, offset)? == bytes.len();
        is_whole
            .then_some(())
            .ok_or(io::ErrorKind::UnexpectedEof.into())
    }
}

impl Read for Remote {
    fn read(&mut self, into: &mut [u8]) -> io::Result<usize> {
        let length = self.read_at(into, self.position)?;
        self.position = self.position.saturating_add(length as u64);
        Ok(length)
    }
}

impl Seek for Remote {
    fn seek(&mut self, to: SeekFrom) -> io::Result<u64> {
        let position = match to {
            SeekFrom::Start(offset) => Some(offset),
            SeekFrom::End(offset) => self.size.checked_add_signed(offset),
            SeekFrom::Current(offset) => self.position.checked_add_signed(offset),
        };
        self.position = position.ok_or(io::ErrorKind::InvalidInput)?;
        Ok(self.position)
    }
}

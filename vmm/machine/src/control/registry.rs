//! Where VMs are found: a private folder per user, holding `NAME.lock` and `NAME.sock` per VM.
//!
//! A VM is alive while its lock is held, so one that was killed is gone at once, whatever files
//! it left. The next claim [`sweep`]s those away.
//!
//! The folder is `/run/tallyvm` for root and `/dev/shm/tallyvm-UID` for others. Unlike
//! `XDG_RUNTIME_DIR`, that is the same in a login, under `su` and in a cron job; unlike `/tmp`, it
//! is never part of what a guest sees of the host.

use std::fs::{self, DirBuilder, File, OpenOptions};
use std::os::fd::AsRawFd;
use std::os::unix::fs::{DirBuilderExt, FileTypeExt, MetadataExt, OpenOptionsExt};
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;
use std::{env, io};

use nix::fcntl::{FcntlArg, fcntl};
use nix::sys::socket::{self, AddressFamily, SockFlag, SockType, UnixAddr, sockopt};
use nix::unistd::{Pid, Uid, geteuid};

use super::{Error, Name, Request, Response, exchange};

/// The environment variable that names another parent for every user's runtime folder.
pub const RUNTIME_DIR_VARIABLE: &str = "TALLYVM_RUNTIME_DIR";

const ROOTS_FOLDER: &str = "/run/tallyvm";
const USERS_PARENT: &str = "/dev/shm";
const FOLDER_PREFIX: &str = "tallyvm-";
const LOCK: &str = ".lock";
const SOCKET: &str = ".sock";
const SCRATCH: &str = ".scratch";

fn chosen_parent() -> Option<PathBuf> {
    env::var_os(RUNTIME_DIR_VARIABLE)
        .filter(|value| !value.is_empty())
        .map(PathBuf::from)
}

fn folder_path(parent: Option<&Path>, user: Uid) -> PathBuf {
    if parent.is_none() && user.is_root() {
        return ROOTS_FOLDER.into();
    }
    let parent = parent.unwrap_or(Path::new(USERS_PARENT));
    parent.join(format!("{FOLDER_PREFIX}{user}"))
}

/// The folder that has this user's control sockets.
pub fn runtime_folder() -> PathBuf {
    folder_path(chosen_parent().as_deref(), geteuid())
}

/// Where this user's VM of that name listens when [`RUNTIME_DIR_VARIABLE`] is not set.
pub fn default_socket_path(name: &Name) -> PathBuf {
    folder_path(None, geteuid()).join(format!("{name}{SOCKET}"))
}

/// A path to an open file that is short enough for `sockaddr_un` and cannot be redirected.
fn path_of(file: &File) -> PathBuf {
    format!("/proc/self/fd/{}", file.as_raw_fd()).into()
}

fn whole_file_lock() -> libc::flock {
    libc::flock {
        l_type: libc::F_WRLCK as _,
        l_whence: libc::SEEK_SET as _,
        l_start: 0,
        l_len: 0,
        l_pid: 0,
    }
}

/// Tests the lock without taking it, which would make a free name look used for a moment.
fn is_held(file: &File) -> bool {
    let mut lock = whole_file_lock();
    fcntl(file, FcntlArg::F_OFD_GETLK(&mut lock)).is_ok() && lock.l_type != libc::F_UNLCK as i16
}

/// One user's runtime folder, known to be that user's alone.
pub(super) struct Folder {
    handle: File,
    path: PathBuf,
    owner: Uid,
}

impl Folder {
    /// Opens our own folder, making it if need be.
    pub(super) fn create(path: PathBuf) -> Result<Self, Error> {
        match DirBuilder::new().mode(0o700).recursive(true).create(&path) {
            Ok(()) => Self::open(path, geteuid()),
            Err(error) => Err(Error::Folder(path, error)),
        }
    }

    pub(super) fn open(path: PathBuf, owner: Uid) -> Result<Self, Error> {
        let flags = libc::O_DIRECTORY | libc::O_NOFOLLOW;
        let handle = match OpenOptions::new()
            .read(true)
            .custom_flags(flags)
            .open(&path)
        {
            Ok(handle) => handle,
            Err(error) => {
                return Err(match error.raw_os_error() {
                    Some(libc::EACCES | libc::ENOTDIR | libc::ELOOP) => Error::NotPrivate(path),
                    _ => Error::Folder(path, error),
                });
            }
        };
        let metadata = handle.metadata()?;
        if metadata.uid() != owner.as_raw() || metadata.mode() & 0o077 != 0 {
            return Err(Error::NotPrivate(path));
        }
        Ok(Self {
            handle,
            path,
            owner,
        })
    }

    fn entry(&self, name: &Name, suffix: &str) -> PathBuf {
        path_of(&self.handle).join(format!("{name}{suffix}"))
    }

    /// Pins an entry without following or opening it: root looks into folders that others fill.
    fn pin(&self, name: &Name, suffix: &str) -> io::Result<File> {
        OpenOptions::new()
            .read(true)
            .custom_flags(libc::O_PATH | libc::O_NOFOLLOW)
            .open(self.entry(name, suffix))
    }

    fn names(&self) -> impl Iterator<Item = Name> {
        let entries = fs::read_dir(path_of(&self.handle)).into_iter().flatten();
        entries.filter_map(|entry| {
            let file_name = entry.ok()?.file_name();
            file_name.to_str()?.strip_suffix(LOCK)?.parse().ok()
        })
    }

    /// The lock file of a VM that is alive.
    fn held_lock(&self, name: &Name) -> Option<File> {
        let pinned = self.pin(name, LOCK).ok()?;
        if !pinned.metadata().ok()?.is_file() {
            return None;
        }
        // A lease on the file would hold a blocking open up.
        let mut options = OpenOptions::new();
        options.read(true).custom_flags(libc::O_NONBLOCK);
        options.open(path_of(&pinned)).ok().filter(is_held)
    }

    fn remove(&self, name: &Name) {
        let _ = fs::remove_dir_all(self.entry(name, SCRATCH));
        for suffix in [SOCKET, LOCK] {
            let _ = fs::remove_file(self.entry(name, suffix));
        }
    }

    pub(super) fn running(self) -> Vec<Vm> {
        let folder = Arc::new(self);
        let alive = |name| {
            let lock = folder.held_lock(&name)?;
            let folder = Arc::clone(&folder);
            Some(Vm { name, folder, lock })
        };
        folder.names().filter_map(alive).collect()
    }

    pub(super) fn claim(self, wanted: Option<Name>) -> Result<Claim, Error> {
        match self.take_lock(wanted) {
            Ok((name, lock)) => Ok(Claim {
                name,
                folder: self,
                _lock: lock,
            }),
            Err(Error::Io(error)) => Err(Error::Folder(self.path, error)),
            Err(error) => Err(error),
        }
    }

    /// Nobody else sweeps or claims while the result lives, or one could remove a file that
    /// another has yet to lock.
    fn sweep(&self) -> io::Result<File> {
        let turn = File::open(path_of(&self.handle))?;
        turn.lock()?;
        for name in self.names().filter(|name| self.held_lock(name).is_none()) {
            self.remove(&name);
        }
        Ok(turn)
    }

    fn take_lock(&self, wanted: Option<Name>) -> Result<(Name, File), Error> {
        let _turn = self.sweep()?;
        loop {
            let name = wanted.clone().unwrap_or_else(Name::random);
            match File::create_new(self.entry(&name, LOCK)) {
                Ok(lock) => {
                    fcntl(&lock, FcntlArg::F_OFD_SETLK(&whole_file_lock()))?;
                    return Ok((name, lock));
                }
                Err(error) if error.kind() != io::ErrorKind::AlreadyExists => {
                    return Err(error.into());
                }
                Err(_) if wanted.is_some() => return Err(Error::NameInUse(name)),
                Err(_) => {}
            }
        }
    }
}

/// The right to a name, until this is dropped or the process dies.
pub struct Claim {
    name: Name,
    folder: Folder,
    _lock: File,
}

impl Claim {
    /// Claims the wanted name for a VM of this user, or else a short unused one.
    pub fn new(wanted: Option<Name>) -> Result<Self, Error> {
        Folder::create(folder_path(chosen_parent().as_deref(), geteuid()))?.claim(wanted)
    }

    /// The name that was claimed.
    pub fn name(&self) -> &Name {
        &self.name
    }

    /// Makes a private folder that goes with the claim, or is swept away if the process is killed.
    pub fn scratch_folder(&self) -> Result<PathBuf, Error> {
        let path = self.folder.path.join(format!("{}{SCRATCH}", self.name));
        match fs::create_dir_all(&path) {
            Ok(()) => Ok(path),
            Err(error) => Err(Error::Folder(path, error)),
        }
    }

    pub(super) fn listen(&self) -> io::Result<UnixListener> {
        let path = self.folder.entry(&self.name, SOCKET);
        let _ = fs::remove_file(&path);
        UnixListener::bind(path)
    }
}

impl Drop for Claim {
    fn drop(&mut self) {
        self.folder.remove(&self.name);
    }
}

/// Removes the files that this user's killed VMs have left.
pub fn sweep() {
    if let Ok(folder) = Folder::open(runtime_folder(), geteuid()) {
        let _ = folder.sweep();
    }
}

/// This user's running VMs, or for root every user's, by name.
pub fn running() -> Result<Vec<Vm>, Error> {
    let parent = chosen_parent();
    let open = |user| Folder::open(folder_path(parent.as_deref(), user), user);

    let mut vms = match open(geteuid()) {
        Ok(folder) => folder.running(),
        Err(Error::Folder(_, error)) if error.kind() == io::ErrorKind::NotFound => Vec::new(),
        Err(error) => return Err(error),
    };
    if geteuid().is_root() {
        let entries = fs::read_dir(parent.as_deref().unwrap_or(Path::new(USERS_PARENT)));
        let users = entries.into_iter().flatten().filter_map(|entry| {
            let file_name = entry.ok()?.file_name();
            let digits = file_name.to_str()?.strip_prefix(FOLDER_PREFIX)?;
            // "tallyvm-01000" must not list user 1000 a second time.
            digits
                .parse()
                .ok()
                .filter(|_| digits.starts_with(|c| matches!(c, '1'..='9')))
        });
        let folders = users.filter_map(|user| open(Uid::from_raw(user)).ok());
        vms.extend(folders.flat_map(Folder::running));
    }
    vms.sort_by_key(|vm| (vm.name.clone(), vm.owner().as_raw()));
    Ok(vms)
}

/// A VM that was alive when [`running`] looked.
pub struct Vm {
    name: Name,
    folder: Arc<Folder>,
    lock: File,
}

impl Vm {
    /// Its name.
    pub fn name(&self) -> &Name {
        &self.name
    }

    /// The user who started it.
    pub fn owner(&self) -> Uid {
        self.folder.owner
    }

    /// Whether it is still alive. A later VM of the same name does not count.
    pub fn is_alive(&self) -> bool {
        is_held(&self.lock)
    }

    /// Its process, as the kernel tells it. This works on one that is suspended, too.
    pub fn pid(&self) -> Result<Pid, Error> {
        Ok(self.connect()?.1)
    }

    /// Sends it a request, and waits at most `timeout` for the response.
    pub fn ask(&self, request: &Request, timeout: Duration) -> Result<Response, Error> {
        exchange(&self.connect()?.0, request, timeout)
    }

    /// A fresh connection for one [`exchange`], and the process at its other end.
    pub fn connect(&self) -> Result<(UnixStream, Pid), Error> {
        let pinned = self.folder.pin(&self.name, SOCKET)?;
        if !pinned.metadata()?.file_type().is_socket() {
            return Err(Error::Impostor);
        }
        // A full backlog would hold a blocking connect up for ever.
        let flags = SockFlag::SOCK_CLOEXEC | SockFlag::SOCK_NONBLOCK;
        let stream = UnixStream::from(socket::socket(
            AddressFamily::Unix,
            SockType::Stream,
            flags,
            None,
        )?);
        socket::connect(stream.as_raw_fd(), &UnixAddr::new(&path_of(&pinned))?)?;
        stream.set_nonblocking(false)?;

        let peer = socket::getsockopt(&stream, sockopt::PeerCredentials)?;
        if peer.uid() != self.owner().as_raw() {
            return Err(Error::Impostor);
        }
        Ok((stream, Pid::from_raw(peer.pid())))
    }
}

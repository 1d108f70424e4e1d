//! Vets each request before virtiofsd's passthrough file system sees it.
//!
//! That file system never follows a symbolic link, and opens only regular files and folders. But
//! it hands names to `mkdirat` and the like unchecked, `..` and `/etc/passwd` included, and makes
//! whatever device node or set-user-ID file it is asked for.
//!
//! A request that is not forwarded here gets `ENOSYS`, and the guest stops sending it. That is so
//! for extended attributes, which could carry file capabilities and cost a round trip per write.

#[cfg(test)]
mod tests;

use std::ffi::CStr;
use std::io::Result;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use nix::errno::Errno;
use virtiofsd::filesystem::{
    Context, Entry, Extensions, FileSystem, FsOptions, OpenOptions, SetattrValid, ZeroCopyReader,
    ZeroCopyWriter,
};
use virtiofsd::fuse::{Attr, ROOT_ID, SetattrIn};

/// Folders of `/` that hold the host's processes, kernel and devices rather than its files.
const VEILED: [&CStr; 3] = [c"proc", c"sys", c"dev"];

/// What differs between exports.
#[derive(Clone, Copy)]
pub(crate) struct Rules {
    /// The export is `/`, so the [`VEILED`] folders must look empty.
    pub(crate) whole_host: bool,
    /// We can create files as the guest's user. Otherwise they are all ours.
    pub(crate) impersonate: bool,
    pub(crate) writable: bool,
}

pub(crate) struct Guard<F> {
    inner: F,
    rules: Rules,
    /// The node ID last given out for each of [`VEILED`], or 0, which is no node's.
    veiled: [AtomicU64; VEILED.len()],
}

impl<F> Guard<F> {
    pub(crate) fn new(inner: F, rules: Rules) -> Self {
        let veiled = Default::default();
        Self {
            inner,
            rules,
            veiled,
        }
    }

    fn is_veiled(&self, node: u64) -> bool {
        self.veiled.iter().any(|id| id.load(Relaxed) == node)
    }

    /// Where to note the node ID of this entry, if it is a veiled folder.
    fn veil_of(&self, parent: u64, name: &CStr) -> Option<&AtomicU64> {
        let index = VEILED.iter().position(|&veiled| veiled == name)?;
        (self.rules.whole_host && parent == ROOT_ID).then_some(&self.veiled[index])
    }

    /// Passes a name that is one step down from `parent`.
    fn check_step(&self, parent: u64, name: &CStr) -> Result<()> {
        let name = name.to_bytes();
        if matches!(name, b"" | b"." | b"..") || name.contains(&b'/') {
            return Err(Errno::EINVAL.into());
        }
        if self.is_veiled(parent) {
            return Err(Errno::ENOENT.into());
        }
        Ok(())
    }

    /// Passes a directory entry that the guest may make, move or remove.
    fn check_change(&self, parent: u64, name: &CStr) -> Result<()> {
        self.check_step(parent, name)?;
        // Creating what exists would open it, and yield its node ID without our noting it.
        match self.veil_of(parent, name) {
            Some(_) => Err(Errno::EBUSY.into()),
            None => Ok(()),
        }
    }

    /// The credentials to create a file with.
    fn creator(&self, mut ctx: Context, ext: Extensions) -> (Context, Extensions) {
        if self.rules.impersonate {
            return (ctx, ext);
        }
        // To the passthrough file system, 0 means "stay who you are".
        (ctx.uid, ctx.gid) = (0.into(), 0.into());
        (ctx, Extensions::default())
    }
}

/// A set-ID program left by the guest would lend its owner's rights to any user of the host.
fn without_set_id(mode: u32) -> u32 {
    mode & !(libc::S_ISUID | libc::S_ISGID)
}

/// Forwards requests that name only nodes and handles that the guest was given.
macro_rules! forward {
    ($(fn $name:ident $(<$t:ident: $bound:ident>)? ($($arg:ident: $type:ty),*) $(-> $out:ty)?;)*) => {
        $(fn $name $(<$t: $bound>)? (&self, $($arg: $type),*) $(-> $out)? {
            self.inner.$name($($arg),*)
        })*
    };
}

type Opened = (Option<u64>, OpenOptions);

impl<F> FileSystem for Guard<F>
where
    F: FileSystem<Inode = u64, Handle = u64, DirIter: Default>,
{
    type Inode = u64;
    type Handle = u64;
    type DirIter = F::DirIter;

    forward! {
        fn init(capable: FsOptions) -> Result<FsOptions>;
        fn destroy();
        fn forget(ctx: Context, node: u64, count: u64);
        fn batch_forget(ctx: Context, nodes: Vec<(u64, u64)>);
        fn getattr(ctx: Context, node: u64, handle: Option<u64>) -> Result<(Attr, Duration)>;
        fn readlink(ctx: Context, node: u64) -> Result<Vec<u8>>;
        fn statfs(ctx: Context, node: u64) -> Result<libc::statvfs64>;
        fn syncfs(ctx: Context, node: u64) -> Result<()>;
        fn open(ctx: Context, node: u64, kill_priv: bool, flags: u32) -> Result<Opened>;
        fn opendir(ctx: Context, node: u64, flags: u32) -> Result<Opened>;
        fn release(ctx: Context, node: u64, flags: u32, handle: u64, flush: bool, unlock: bool,
            owner: Option<u64>) -> Result<()>;
        fn releasedir(ctx: Context, node: u64, flags: u32, handle: u64) -> Result<()>;
        fn read<W: ZeroCopyWriter>(ctx: Context, node: u64, handle: u64, to: W, size: u32,
            offset: u64, owner: Option<u64>, flags: u32) -> Result<usize>;
        fn write<R: ZeroCopyReader>(ctx: Context, node: u64, handle: u64, from: R, size: u32,
            offset: u64, owner: Option<u64>, delayed: bool, kill_priv: bool, flags: u32)
            -> Result<usize>;
        fn lseek(ctx: Context, node: u64, handle: u64, offset: u64, whence: u32) -> Result<u64>;
        fn fallocate(ctx: Context, node: u64, handle: u64, mode: u32, offset: u64, length: u64)
            -> Result<()>;
        fn copyfilerange(ctx: Context, from: u64, from_handle: u64, from_offset: u64, to: u64,
            to_handle: u64, to_offset: u64, length: u64, flags: u64) -> Result<usize>;
        fn fsync(ctx: Context, node: u64, data_only: bool, handle: u64) -> Result<()>;
        fn fsyncdir(ctx: Context, node: u64, data_only: bool, handle: u64) -> Result<()>;
    }

    fn lookup(&self, ctx: Context, parent: u64, name: &CStr) -> Result<Entry> {
        self.check_step(parent, name)?;
        let entry = self.inner.lookup(ctx, parent, name)?;
        if let Some(veil) = self.veil_of(parent, name) {
            veil.store(entry.inode, Relaxed);
        }
        Ok(entry)
    }

    fn readdir(
        &self,
        ctx: Context,
        node: u64,
        handle: u64,
        size: u32,
        offset: u64,
    ) -> Result<Self::DirIter> {
        if self.is_veiled(node) {
            return Ok(Self::DirIter::default());
        }
        self.inner.readdir(ctx, node, handle, size, offset)
    }

    fn flush(&self, ctx: Context, node: u64, handle: u64, owner: u64) -> Result<()> {
        if !self.rules.writable {
            // Spares the guest a round trip at every close.
            return Err(Errno::ENOSYS.into());
        }
        self.inner.flush(ctx, node, handle, owner)
    }

    fn setattr(
        &self,
        ctx: Context,
        node: u64,
        mut attr: SetattrIn,
        handle: Option<u64>,
        valid: SetattrValid,
    ) -> Result<(Attr, Duration)> {
        if valid.contains(SetattrValid::MODE) && attr.mode != without_set_id(attr.mode) {
            // On a folder the bits only choose the group of new files.
            let (current, _) = self.inner.getattr(ctx, node, handle)?;
            if current.mode & libc::S_IFMT != libc::S_IFDIR {
                attr.mode = without_set_id(attr.mode);
            }
        }
        self.inner.setattr(ctx, node, attr, handle, valid)
    }

    fn create(
        &self,
        ctx: Context,
        parent: u64,
        name: &CStr,
        mode: u32,
        kill_priv: bool,
        flags: u32,
        umask: u32,
        ext: Extensions,
    ) -> Result<(Entry, Option<u64>, OpenOptions)> {
        self.check_change(parent, name)?;
        let (ctx, ext) = self.creator(ctx, ext);
        let mode = without_set_id(mode);
        self.inner
            .create(ctx, parent, name, mode, kill_priv, flags, umask, ext)
    }

    fn mknod(
        &self,
        ctx: Context,
        parent: u64,
        name: &CStr,
        mode: u32,
        _device: u32,
        umask: u32,
        ext: Extensions,
    ) -> Result<Entry> {
        self.check_change(parent, name)?;
        if matches!(mode & libc::S_IFMT, libc::S_IFCHR | libc::S_IFBLK) {
            return Err(Errno::EPERM.into());
        }
        let (ctx, ext) = self.creator(ctx, ext);
        let mode = without_set_id(mode);
        self.inner.mknod(ctx, parent, name, mode, 0, umask, ext)
    }

    fn mkdir(
        &self,
        ctx: Context,
        parent: u64,
        name: &CStr,
        mode: u32,
        umask: u32,
        ext: Extensions,
    ) -> Result<Entry> {
        self.check_change(parent, name)?;
        let (ctx, ext) = self.creator(ctx, ext);
        self.inner.mkdir(ctx, parent, name, mode, umask, ext)
    }

    fn symlink(
        &self,
        ctx: Context,
        target: &CStr,
        parent: u64,
        name: &CStr,
        ext: Extensions,
    ) -> Result<Entry> {
        self.check_change(parent, name)?;
        let (ctx, ext) = self.creator(ctx, ext);
        self.inner.symlink(ctx, target, parent, name, ext)
    }

    fn link(&self, ctx: Context, node: u64, parent: u64, name: &CStr) -> Result<Entry> {
        self.check_change(parent, name)?;
        self.inner.link(ctx, node, parent, name)
    }

    fn rename(
        &self,
        ctx: Context,
        from: u64,
        from_name: &CStr,
        to: u64,
        to_name: &CStr,
        flags: u32,
    ) -> Result<()> {
        self.check_change(from, from_name)?;
        self.check_change(to, to_name)?;
        // A whiteout is a device node.
        if flags & libc::RENAME_WHITEOUT != 0 {
            return Err(Errno::EINVAL.into());
        }
        self.inner.rename(ctx, from, from_name, to, to_name, flags)
    }

    fn unlink(&self, ctx: Context, parent: u64, name: &CStr) -> Result<()> {
        self.check_change(parent, name)?;
        self.inner.unlink(ctx, parent, name)
    }

    fn rmdir(&self, ctx: Context, parent: u64, name: &CStr) -> Result<()> {
        self.check_change(parent, name)?;
        self.inner.rmdir(ctx, parent, name)
    }
}

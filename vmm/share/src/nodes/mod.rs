//! Lets the guest know more files than the server has descriptors.
//!
//! The passthrough file system holds a descriptor for each node until it is forgotten, and a guest
//! forgets only when it is short of memory. So the guest gets IDs of ours. When descriptors run
//! low, the node that has been idle longest falls asleep: it is forgotten beneath, and looked up
//! again by its name when it is next needed.
//!
//! This sits in front of the guard, so it can reach nothing that the guest could not ask for.

mod table;
#[cfg(test)]
mod tests;

use std::ffi::{CStr, CString};
use std::io::{self, Result, Write};
use std::sync::{Mutex, MutexGuard, Once, PoisonError};
use std::time::Duration;

use virtiofsd::filesystem::{
    Context, Entry, Extensions, FileSystem, FsOptions, OpenOptions, SetattrValid, ZeroCopyReader,
    ZeroCopyWriter,
};
use virtiofsd::fuse::{Attr, SetattrIn};

use table::{Files, Table};

pub(crate) struct Nodes<F> {
    files: F,
    table: Mutex<Table>,
    descriptors: u64,
    ran_out: Once,
}

impl<F: Files> Nodes<F> {
    /// `files` may hold this many descriptors.
    pub(crate) fn new(files: F, descriptors: u64) -> Self {
        Self {
            files,
            table: Mutex::new(Table::new(descriptors as usize)),
            descriptors,
            ran_out: Once::new(),
        }
    }

    fn table(&self) -> MutexGuard<'_, Table> {
        self.table.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn with<const N: usize, T>(
        &self,
        ids: [u64; N],
        request: impl FnOnce(&mut Table, [u64; N]) -> Result<T>,
    ) -> Result<T> {
        let result = self.table().with(&self.files, ids, request);
        if (result.as_ref()).is_err_and(|error| error.raw_os_error() == Some(libc::ENFILE)) {
            self.ran_out.call_once(|| {
                let _ = writeln!(
                    io::stderr(),
                    "tallyvm: the guest cannot have more than about {} of the host's files open at \
                     once; raise the hard limit on open files (`ulimit -Hn`) for tallyvm",
                    self.descriptors / 2
                );
            });
        }
        result
    }
}

/// Forwards requests, with the IDs beneath for the nodes that are named in brackets.
macro_rules! forward {
    ($([$($node:ident),*] fn $name:ident $(<$t:ident: $bound:ident>)? ($($arg:ident: $type:ty),*)
        -> $out:ty;)*) => {
        $(fn $name $(<$t: $bound>)? (&self, $($arg: $type),*) -> Result<$out> {
            self.with([$($node),*], |_, [$($node),*]| self.files.$name($($arg),*))
        })*
    };
}

/// Forwards requests that make an entry in a folder.
macro_rules! make {
    ($([$parent:ident / $entry:ident] fn $name:ident ($($arg:ident: $type:ty),*);)*) => {
        $(fn $name(&self, $($arg: $type),*) -> Result<Entry> {
            let folder = $parent;
            self.with([$parent], |table, [$parent]| {
                table.admit(&self.files, folder, $entry, self.files.$name($($arg),*)?)
            })
        })*
    };
}

/// Forwards requests that give or take a node's handle, and then tells the table.
macro_rules! track {
    ($([$node:ident] fn $name:ident ($($arg:ident: $type:ty),*) -> $out:ty => $then:expr;)*) => {
        $(fn $name(&self, $($arg: $type),*) -> Result<$out> {
            let id = $node;
            self.with([$node], |table, [$node]| {
                (self.files.$name($($arg),*)).inspect(|_| $then(table, &self.files, id))
            })
        })*
    };
}

type Opened = (Option<u64>, OpenOptions);

fn opened(table: &mut Table, _: &impl Files, id: u64) {
    table.opened(id);
}

impl<F: Files> FileSystem for Nodes<F> {
    type Inode = u64;
    type Handle = u64;
    type DirIter = F::DirIter;

    forward! {
        [node] fn getattr(ctx: Context, node: u64, handle: Option<u64>) -> (Attr, Duration);
        [node] fn setattr(ctx: Context, node: u64, attr: SetattrIn, handle: Option<u64>,
            valid: SetattrValid) -> (Attr, Duration);
        [node] fn readlink(ctx: Context, node: u64) -> Vec<u8>;
        [node] fn statfs(ctx: Context, node: u64) -> libc::statvfs64;
        [node] fn syncfs(ctx: Context, node: u64) -> ();
        [node] fn readdir(ctx: Context, node: u64, handle: u64, size: u32, offset: u64)
            -> F::DirIter;
        [node] fn read<W: ZeroCopyWriter>(ctx: Context, node: u64, handle: u64, to: W, size: u32,
            offset: u64, owner: Option<u64>, flags: u32) -> usize;
        [node] fn write<R: ZeroCopyReader>(ctx: Context, node: u64, handle: u64, from: R,
            size: u32, offset: u64, owner: Option<u64>, delayed: bool, kill_priv: bool, flags: u32)
            -> usize;
        [node] fn lseek(ctx: Context, node: u64, handle: u64, offset: u64, whence: u32) -> u64;
        [node] fn fallocate(ctx: Context, node: u64, handle: u64, mode: u32, offset: u64,
            length: u64) -> ();
        [from, to] fn copyfilerange(ctx: Context, from: u64, from_handle: u64, from_offset: u64,
            to: u64, to_handle: u64, to_offset: u64, length: u64, flags: u64) -> usize;
        [node] fn flush(ctx: Context, node: u64, handle: u64, owner: u64) -> ();
        [node] fn fsync(ctx: Context, node: u64, data_only: bool, handle: u64) -> ();
        [node] fn fsyncdir(ctx: Context, node: u64, data_only: bool, handle: u64) -> ();
        [parent] fn unlink(ctx: Context, parent: u64, name: &CStr) -> ();
        [parent] fn rmdir(ctx: Context, parent: u64, name: &CStr) -> ();
    }

    make! {
        [parent / name] fn mknod(ctx: Context, parent: u64, name: &CStr, mode: u32, device: u32,
            umask: u32, ext: Extensions);
        [parent / name] fn mkdir(ctx: Context, parent: u64, name: &CStr, mode: u32, umask: u32,
            ext: Extensions);
        [parent / name] fn symlink(ctx: Context, target: &CStr, parent: u64, name: &CStr,
            ext: Extensions);
    }

    track! {
        [node] fn open(ctx: Context, node: u64, kill_priv: bool, flags: u32) -> Opened => opened;
        [node] fn opendir(ctx: Context, node: u64, flags: u32) -> Opened => opened;
        [node] fn release(ctx: Context, node: u64, flags: u32, handle: u64, flush: bool,
            unlock: bool, owner: Option<u64>) -> () => Table::closed;
        [node] fn releasedir(ctx: Context, node: u64, flags: u32, handle: u64) -> ()
            => Table::closed;
    }

    fn init(&self, capable: FsOptions) -> Result<FsOptions> {
        self.table().clear();
        self.files.init(capable)
    }

    fn destroy(&self) {
        self.table().clear();
        self.files.destroy();
    }

    fn lookup(&self, _: Context, parent: u64, name: &CStr) -> Result<Entry> {
        self.with([], |table, []| table.lookup(&self.files, parent, name))
    }

    fn forget(&self, _: Context, node: u64, count: u64) {
        self.table().forget(&self.files, node, count);
    }

    fn batch_forget(&self, ctx: Context, nodes: Vec<(u64, u64)>) {
        for (node, count) in nodes {
            self.forget(ctx, node, count);
        }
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
        const UNNAMED: u32 = libc::O_TMPFILE as u32;
        const EXCLUSIVE: u32 = libc::O_EXCL as u32;
        // The file system beneath knows files only by their names.
        let stand_in = (flags & UNNAMED == UNNAMED)
            .then(|| CString::new(format!(".tallyvm-{:016x}", fastrand::u64(..))))
            .transpose()?;
        let may_be_linked = flags & EXCLUSIVE == 0;
        let (name, flags) = match &stand_in {
            Some(name) => (&**name, flags & !UNNAMED | EXCLUSIVE),
            None => (name, flags),
        };
        self.with([parent], |table, [inner]| {
            let (entry, handle, options) =
                (self.files).create(ctx, inner, name, mode, kill_priv, flags, umask, ext)?;
            let mut entry = table.admit(&self.files, parent, name, entry)?;
            table.opened(entry.inode);
            if stand_in.is_some() {
                table.set_nameless(entry.inode);
                // A file that has lost its last name can get no other.
                if !may_be_linked {
                    table.drop_stand_in(&self.files, entry.inode);
                    entry.attr_timeout = Duration::ZERO;
                }
            }
            Ok((entry, handle, options))
        })
    }

    fn link(&self, ctx: Context, node: u64, parent: u64, name: &CStr) -> Result<Entry> {
        self.with([parent, node], |table, [folder, file]| {
            let mut entry = self.files.link(ctx, file, folder, name)?;
            entry.attr.nlink -= u32::from(table.drop_stand_in(&self.files, node));
            table.admit(&self.files, parent, name, entry)
        })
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
        let places = [(from, from_name), (to, to_name)];
        // Before the move this wakes the nodes, and after it notes where they have gone.
        let visit = |table: &mut Table| {
            for (parent, name) in places {
                if let Ok(entry) = table.lookup(&self.files, parent, name) {
                    table.forget(&self.files, entry.inode, 1);
                }
            }
        };
        self.with([from, to], |table, [from, to]| {
            visit(table);
            (self.files).rename(ctx, from, from_name, to, to_name, flags)?;
            visit(table);
            Ok(())
        })
    }
}

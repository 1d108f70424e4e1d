//! Finds a file through the guest's cache of names, and reads what its page cache has of it.

use super::btf::Btf;
use super::files::Files;
use super::trees::in_xarray;
use crate::files::{Part, Query};
use crate::reader::{PAGE, Reader};

const OVERLAYFS: u64 = 0x794c_7630;
/// A folio is locked while it is being read in.
const LOCKED: u64 = 1;
const LARGEST_FOLIO: u64 = 1 << 18;
const MOST_STACKED: usize = 8;

pub(super) struct PageCache {
    task_fs: u64,
    fs_root: u64,
    task_pid: u64,
    pid_level: u64,
    pid_numbers: u64,
    pid_number_size: u64,
    children: u64,
    sibling: u64,
    hashed: u64,
    inode: u64,
    inode_size: u64,
    length: u64,
    mapping: u64,
    host: u64,
    magic: u64,
    mounts: u64,
    mount_sibling: u64,
    node_shift: u64,
    folio_index: u64,
}

/// A `struct vfsmount` and a dentry.
type Place = (u64, u64);

impl PageCache {
    pub(super) fn read(btf: &Btf) -> Option<Self> {
        Some(Self {
            task_fs: btf.offset("task_struct.fs")?,
            fs_root: btf.offset("fs_struct.root")?,
            task_pid: btf.offset("task_struct.thread_pid")?,
            pid_level: btf.offset("pid.level")?,
            pid_numbers: btf.offset("pid.numbers.nr")?,
            pid_number_size: btf.size("upid")?,
            // Linux 6.8 renamed these two.
            children: btf.offset_of_either("dentry.d_children", "dentry.d_subdirs")?,
            sibling: btf.offset_of_either("dentry.d_sib", "dentry.d_child")?,
            hashed: btf.offset("dentry.d_hash.pprev")?,
            inode: btf.offset("dentry.d_inode")?,
            inode_size: btf.size("inode")?,
            length: btf.offset("inode.i_size")?,
            mapping: btf.offset("inode.i_mapping")?,
            host: btf.offset("address_space.host")?,
            magic: btf.offset("super_block.s_magic")?,
            mounts: btf.offset("mount.mnt_mounts")?,
            mount_sibling: btf.offset("mount.mnt_child")?,
            node_shift: btf.offset("xa_node.shift")?,
            folio_index: btf.offset("folio.index")?,
        })
    }

    /// A task's ID in its own PID namespace.
    pub(super) fn own_pid(&self, reader: &Reader, task: u64) -> Option<u32> {
        let pid = reader.pointer(task, self.task_pid)?;
        let level = u64::from(reader.field::<u32>(pid, self.pid_level)?);
        reader.field(pid, self.pid_numbers + level * self.pid_number_size)
    }

    /// The page cache of the file that has this path for `task`. Links are not followed.
    pub(super) fn look_up(
        &self,
        reader: &Reader,
        files: &Files,
        task: u64,
        path: &str,
    ) -> Option<u64> {
        let fs = reader.pointer(task, self.task_fs)?;
        let [mount, dentry] =
            [files.path_mount, files.path_dentry].map(|it| reader.pointer(fs, self.fs_root + it));
        let mut names = path.split('/').filter(|name| !name.is_empty());
        let (_, dentry) = names.try_fold((mount?, dentry?), |(mount, folder), name| {
            let mut children = reader.list(folder.wrapping_add(self.children), self.sibling);
            let child = children.find(|&child| self.is_named(reader, files, child, name))?;
            let stacked = |&place: &Place| self.mounted_on(reader, files, place);
            std::iter::successors(Some((mount, child)), stacked)
                .take(MOST_STACKED)
                .last()
        })?;
        let mut inode = reader.pointer(dentry, self.inode)?;
        if reader.word(reader.pointer(dentry, files.dentry_superblock)?, self.magic)? == OVERLAYFS {
            // An overlay is a module, so the kernel's BTF lacks its `struct ovl_inode`. That has the
            // upper layer's dentry right after the inode, which the name confirms.
            let name = path.rsplit('/').next()?;
            let upper = reader.pointer(inode, self.inode_size);
            inode = reader.pointer(
                upper.filter(|&it| self.is_named(reader, files, it, name))?,
                self.inode,
            )?;
        }
        reader.pointer(inode, self.mapping)
    }

    /// A file that is deleted, or known not to exist, may have a dentry too.
    fn is_named(&self, reader: &Reader, files: &Files, dentry: u64, name: &str) -> bool {
        let own = || reader.bytes(reader.pointer(dentry, files.dentry_name)?, name.len() + 1);
        reader
            .pointer(dentry, self.inode)
            .and(reader.pointer(dentry, self.hashed))
            .is_some()
            && own().is_some_and(|own| own.strip_suffix(&[0]) == Some(name.as_bytes()))
    }

    fn mounted_on(&self, reader: &Reader, files: &Files, (mount, dentry): Place) -> Option<Place> {
        let head = mount
            .wrapping_sub(files.mount_inner)
            .wrapping_add(self.mounts);
        let mut children = reader.list(head, self.mount_sibling);
        let child =
            children.find(|&child| reader.word(child, files.mount_point) == Some(dentry))?;
        let child = child.wrapping_add(files.mount_inner);
        Some((child, reader.pointer(child, files.mount_root)?))
    }

    /// From the `struct address_space` at `cache`.
    pub(super) fn part(
        &self,
        reader: &Reader,
        files: &Files,
        cache: u64,
        query: &Query,
    ) -> Option<Part> {
        let size = reader.word(reader.pointer(cache, self.host)?, self.length)?;
        let head = reader.word(cache, files.page_cache_head)?;
        let page = |index: u64| {
            let folio = in_xarray(reader, head, index, [files.node_slots, self.node_shift])?;
            let further = index.checked_sub(reader.word(folio, self.folio_index)?)?;
            let is_ready = reader.word(folio, 0)? & LOCKED == 0 && further < LARGEST_FOLIO;
            files.contents(reader, folio, further).filter(|_| is_ready)
        };
        let mut bytes = vec![0; query.length_within(size)];
        let mut done = 0;
        while done < bytes.len()
            && let at = query.offset + done as u64
            && let Some(page) = page(at / PAGE)
        {
            done += page
                .offset((at % PAGE) as usize)
                .ok()?
                .copy_to(&mut bytes[done..]);
        }
        bytes.truncate(done);
        Some(Part {
            identity: cache,
            size,
            bytes,
        })
    }
}

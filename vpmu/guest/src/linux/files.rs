//! A file that the guest has open: its path, and its first page from the guest's page cache.

use vm_memory::VolatileSlice;

use super::btf::Btf;
use super::trees::first_of_xarray;
use crate::reader::{PAGE, Reader};

const LONGEST_PATH: usize = 1024;
const MOST_STEPS: usize = 128;
const LONGEST_NAME: usize = 256;
/// `f_mode`'s mark for a file that an overlay has opened on a lower layer is one of these. It has
/// moved, in stable releases too, and the other bit may be `FMODE_NONOTIFY`.
const FMODE_BACKING: u32 = 1 << 24 | 1 << 25;

pub(super) struct Files {
    mode: u64,
    path: u64,
    /// Since Linux 6.7, where a backing file keeps the path by which it was opened.
    user_path: Option<u64>,
    pub(super) path_mount: u64,
    pub(super) path_dentry: u64,
    dentry_parent: u64,
    pub(super) dentry_name: u64,
    pub(super) dentry_superblock: u64,
    mount_superblock: u64,
    pub(super) mount_root: u64,
    /// Where `struct vfsmount` lies in `struct mount`.
    pub(super) mount_inner: u64,
    mount_parent: u64,
    pub(super) mount_point: u64,
    page_cache: u64,
    pub(super) page_cache_head: u64,
    pub(super) node_slots: u64,
    page_size: u64,
    /// The variable that holds the address of the array of `struct page`, if that can move.
    vmemmap_base: Option<u64>,
}

impl Files {
    pub(super) fn read(btf: &Btf, vmemmap_base: Option<u64>) -> Option<Self> {
        Some(Self {
            mode: btf.offset("file.f_mode")?,
            path: btf.offset("file.f_path")?,
            user_path: btf.offset("backing_file.user_path"),
            path_mount: btf.offset("path.mnt")?,
            path_dentry: btf.offset("path.dentry")?,
            dentry_parent: btf.offset("dentry.d_parent")?,
            dentry_name: btf.offset("dentry.d_name.name")?,
            dentry_superblock: btf.offset("dentry.d_sb")?,
            mount_superblock: btf.offset("vfsmount.mnt_sb")?,
            mount_root: btf.offset("vfsmount.mnt_root")?,
            mount_inner: btf.offset("mount.mnt")?,
            mount_parent: btf.offset("mount.mnt_parent")?,
            mount_point: btf.offset("mount.mnt_mountpoint")?,
            page_cache: btf.offset("file.f_mapping")?,
            page_cache_head: btf.offset("address_space.i_pages.xa_head")?,
            node_slots: btf.offset("xa_node.slots")?,
            page_size: btf.size("page")?,
            vmemmap_base,
        })
    }

    /// What tells the file's contents from those of every other file that is open.
    pub(super) fn identity(&self, reader: &Reader, file: u64) -> Option<u64> {
        reader.pointer(file, self.page_cache)
    }

    /// As much of the end of the path as can be read.
    pub(super) fn path(&self, reader: &Reader, file: u64) -> String {
        let mut path = String::new();
        self.prepend_names(reader, file, &mut path);
        path
    }

    /// The offset of the path by which a backing file was opened. In any other file that is
    /// beyond the structure, and holds no mount and dentry of one file system.
    fn user_path(&self, reader: &Reader, file: u64) -> Option<u64> {
        let mode: u32 = reader.field(file, self.mode)?;
        let field = self.user_path.filter(|_| mode & FMODE_BACKING != 0)?;
        let mount = reader.pointer(file, field + self.path_mount)?;
        let dentry = reader.pointer(file, field + self.path_dentry)?;
        let superblock = reader.pointer(mount, self.mount_superblock)?;
        (reader.pointer(dentry, self.dentry_superblock)? == superblock).then_some(field)
    }

    fn prepend_names(&self, reader: &Reader, file: u64, path: &mut String) -> Option<()> {
        let field = self.user_path(reader, file).unwrap_or(self.path);
        let mut mount = reader.pointer(file, field + self.path_mount)?;
        let mut dentry = reader.pointer(file, field + self.path_dentry)?;
        for _ in 0..MOST_STEPS {
            if dentry == reader.pointer(mount, self.mount_root)? {
                let outer = mount.wrapping_sub(self.mount_inner);
                let parent = reader.pointer(outer, self.mount_parent)?;
                if parent == outer {
                    break;
                }
                dentry = reader.pointer(outer, self.mount_point)?;
                mount = parent.wrapping_add(self.mount_inner);
                continue;
            }
            let name =
                reader.string::<LONGEST_NAME>(reader.pointer(dentry, self.dentry_name)?, 0)?;
            path.insert_str(0, &format!("/{name}"));
            let parent = reader.pointer(dentry, self.dentry_parent)?;
            if parent == dentry || path.len() > LONGEST_PATH {
                break;
            }
            dentry = parent;
        }
        Some(())
    }

    /// The process's own page tables often lack this page, above all after a fork.
    pub(super) fn first_page(&self, reader: &Reader, file: u64) -> Option<[u8; PAGE as usize]> {
        let head = reader.word(self.identity(reader, file)?, self.page_cache_head)?;
        let mut bytes = [0; PAGE as usize];
        (self.contents(reader, first_of_xarray(reader, head, self.node_slots)?, 0)?)
            .copy_to(&mut bytes);
        Some(bytes)
    }

    /// The memory of the page that comes `further` pages after the one with this `struct page`.
    pub(super) fn contents<'a>(
        &self,
        reader: &Reader<'a>,
        page: u64,
        further: u64,
    ) -> Option<VolatileSlice<'a>> {
        const FIXED_VMEMMAP: u64 = 0xffff_ea00_0000_0000;
        let vmemmap = (self.vmemmap_base).map_or(Some(FIXED_VMEMMAP), |at| reader.word(at, 0))?;
        let frame = page.checked_sub(vmemmap)?.checked_div(self.page_size)?;
        reader.physical_page(frame.checked_add(further)?.checked_mul(PAGE)?)
    }
}

//! A process's executable mappings, read again only when they may have changed.

use std::sync::Arc;

use vpmu_base::elf::Head;

use super::btf::Btf;
use super::files::Files;
use super::trees::walk_maple;
use crate::Mapping;
use crate::reader::{PAGE, Reader};

const VM_EXEC: u64 = 4;
const MOST_MAPPINGS: usize = 1024;
const MOST_CACHED: usize = 16;
const LARGEST_VDSO: u64 = 64 << 10;
/// A file's first page may come back into the page cache. Every so many samples, look again.
const RETRY_AFTER: u8 = 32;

pub(super) struct Mappings {
    tree: u64,
    /// Never reused, unlike the address of the `mm_struct`.
    serial: u64,
    /// The TLB's generation, which every unmapping of used code advances, and the code's size.
    versions: [u64; 2],
    vdso: u64,
    vdso_image: u64,
    image_data: u64,
    image_size: u64,
    start: u64,
    end: u64,
    flags: u64,
    page_offset: u64,
    file: u64,
    pub(super) files: Files,
}

/// The processes that were last seen running, latest first.
pub(super) type Cache = Vec<Known>;

#[derive(Default)]
pub(super) struct Known {
    serial: u64,
    versions: [u64; 2],
    areas: Vec<Area>,
    /// One for each area.
    mappings: Arc<[Mapping]>,
    uses_left: Option<u8>,
}

/// An executable `vm_area_struct`.
#[derive(Clone, Copy, PartialEq, Eq)]
struct Area {
    start: u64,
    end: u64,
    offset: u64,
    /// The `struct file`, and what tells its contents from others.
    file: Option<(u64, u64)>,
}

impl Mappings {
    pub(super) fn read(btf: &Btf, files: Files) -> Option<Self> {
        Some(Self {
            tree: btf.offset("mm_struct.mm_mt.ma_root")?,
            serial: btf.offset("mm_struct.context.ctx_id")?,
            versions: [
                btf.offset("mm_struct.context.tlb_gen")?,
                btf.offset("mm_struct.exec_vm")?,
            ],
            vdso: btf.offset("mm_struct.context.vdso")?,
            vdso_image: btf.offset("mm_struct.context.vdso_image")?,
            image_data: btf.offset("vdso_image.data")?,
            image_size: btf.offset("vdso_image.size")?,
            start: btf.offset("vm_area_struct.vm_start")?,
            end: btf.offset("vm_area_struct.vm_end")?,
            flags: btf.offset("vm_area_struct.vm_flags")?,
            page_offset: btf.offset("vm_area_struct.vm_pgoff")?,
            file: btf.offset("vm_area_struct.vm_file")?,
            files,
        })
    }

    /// The mappings of the `mm_struct` at `mm`.
    pub(super) fn of(&self, reader: &Reader, cache: &mut Cache, mm: u64) -> Option<Arc<[Mapping]>> {
        let serial = reader.word(mm, self.serial)?;
        let versions = [
            reader.word(mm, self.versions[0])?,
            reader.word(mm, self.versions[1])?,
        ];
        let cached = cache.iter().position(|known| known.serial == serial);
        let mut known = cached.map(|index| cache.remove(index)).unwrap_or_default();

        known.uses_left = known.uses_left.map(|left| left.saturating_sub(1));
        if cached.is_none() || known.versions != versions || known.uses_left == Some(0) {
            self.refresh(reader, mm, &mut known);
            (known.serial, known.versions) = (serial, versions);
        }
        let mappings = known.mappings.clone();
        cache.truncate(MOST_CACHED - 1);
        cache.insert(0, known);
        Some(mappings)
    }

    /// The page cache of the file that is mapped at `address`.
    pub(super) fn file_at(&self, reader: &Reader, mm: u64, address: u64) -> Option<u64> {
        let mut found = None;
        walk_maple(reader, reader.word(mm, self.tree)?, &mut |vma| {
            let area = self
                .area(reader, vma)
                .filter(|area| (area.start..area.end).contains(&address));
            found = found.or(area.and_then(|area| area.file));
        });
        found.map(|(_, page_cache)| page_cache)
    }

    fn refresh(&self, reader: &Reader, mm: u64, known: &mut Known) {
        let mut areas: Vec<Area> = Vec::new();
        let root = reader.word(mm, self.tree).unwrap_or_default();
        walk_maple(reader, root, &mut |vma| {
            let floor = areas.last().map_or(0, |last| last.end);
            let area = self.area(reader, vma);
            if areas.len() < MOST_MAPPINGS {
                areas.extend(area.filter(|area| floor <= area.start && area.start < area.end));
            }
        });
        if areas == known.areas && known.uses_left.is_none() {
            return;
        }
        let describe = |area: &Area| {
            let before = known
                .areas
                .binary_search_by_key(&area.start, |area| area.start);
            match before.ok().filter(|&index| known.areas[index] == *area) {
                Some(index) if !known.mappings[index].id.is_empty() => {
                    known.mappings[index].clone()
                }
                _ => self.describe(reader, mm, area),
            }
        };
        let mappings: Arc<[Mapping]> = areas.iter().map(describe).collect();
        let lacks_id =
            |(area, mapping): (&Area, &Mapping)| area.file.is_some() && mapping.id.is_empty();
        known.uses_left = (areas.iter().zip(&*mappings).any(lacks_id)).then_some(RETRY_AFTER);
        (known.areas, known.mappings) = (areas, mappings);
    }

    fn area(&self, reader: &Reader, vma: u64) -> Option<Area> {
        if reader.word(vma, self.flags)? & VM_EXEC == 0 {
            return None;
        }
        let file = reader.pointer(vma, self.file);
        Some(Area {
            start: reader.word(vma, self.start)?,
            end: reader.word(vma, self.end)?,
            offset: reader.word(vma, self.page_offset)?.wrapping_mul(PAGE),
            file: file.and_then(|file| Some((file, self.files.identity(reader, file)?))),
        })
    }

    fn describe(&self, reader: &Reader, mm: u64, area: &Area) -> Mapping {
        let addresses = area.start..area.end;
        if let Some((file, _)) = area.file {
            let head = self.files.first_page(reader, file);
            let head = head.and_then(|page| Head::parse(&page));
            let path = self.files.path(reader, file);
            return Mapping::of_file(addresses, area.offset, path, head.as_ref());
        }
        match reader.word(mm, self.vdso) == Some(area.start) {
            true => Mapping::of_vdso(addresses, self.vdso(reader, mm).unwrap_or_default()),
            false => Mapping::anonymous(addresses),
        }
    }

    fn vdso(&self, reader: &Reader, mm: u64) -> Option<Vec<u8>> {
        let image = reader.pointer(mm, self.vdso_image)?;
        let size = reader.word(image, self.image_size)?.min(LARGEST_VDSO);
        reader.bytes(reader.pointer(image, self.image_data)?, size as usize)
    }
}

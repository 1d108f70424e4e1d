//! A tiny Linux, laid out in memory by hand.

#![allow(clippy::unwrap_used)]
#![cfg_attr(not(test), allow(dead_code))]

#[cfg(test)]
use proptest::test_runner::{Config, RngSeed};
use vm_memory::{Bytes, GuestAddress, GuestMemoryMmap};

use crate::{PagingRegisters, Registers, VcpuState};

#[cfg(test)]
pub(crate) fn seeded() -> Config {
    Config {
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..Default::default()
    }
}

pub(crate) const TEXT: u64 = 0xffff_ffff_8560_0000;
const PHYSICAL: u64 = 2 << 20;
pub(crate) const MODULE_TEXT: u64 = 0xffff_ffff_c000_0000;
pub(crate) const PROGRAM: u64 = 0x40_0000;
const USER_STACK: u64 = 0x8000;

pub(crate) const ORC_IPS: u64 = TEXT + 0x1_0000;
pub(crate) const ORC_ENTRIES: u64 = TEXT + 0x1_1000;
const BTF: u64 = TEXT + 0x1_2000;
pub(crate) const KALLSYMS: u64 = TEXT + 0x2_0000;

/// Structures, each 0x100 bytes after the last.
pub(crate) const DATA: u64 = TEXT + 0x4_0000;
pub(crate) const fn item(index: u64) -> u64 {
    DATA + 0x100 * index
}
pub(crate) const ITEMS: u64 = 22;
const PER_CPU: u64 = item(0);
pub(crate) const TASK: u64 = item(1);
const MM: u64 = item(2);
pub(crate) const MAPLE_NODE: u64 = item(3);
const VMA: u64 = item(4);
pub(crate) const FILE: u64 = item(5);
pub(crate) const MOUNT: u64 = item(6);
pub(crate) const DENTRIES: [u64; 3] = [item(7), item(8), item(9)];
const NAMES: u64 = item(10);
const PAGE_CACHE: u64 = item(11);
pub(crate) const MODULE: u64 = item(12);
const MODULE_SYMBOLS: u64 = item(13);
const MODULES: u64 = item(14);
pub(crate) const STACK: u64 = item(15);
const SUPERBLOCK: u64 = item(19);
const INIT_TASK: u64 = item(20);
const SIGNAL: u64 = item(21);
/// Offsets in a task.
pub(crate) const TASKS: u64 = 40;
pub(crate) const THREAD_NODE: u64 = 64;
pub(crate) const STATE: u64 = 72;
pub(crate) const PT_REGS: u64 = STACK + 24;

/// The releases whose tables differ.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Release {
    V6_1,
    V6_12,
    V7_0,
    V7_1,
}

pub(crate) const RELEASES: [Release; 4] =
    [Release::V6_1, Release::V6_12, Release::V7_0, Release::V7_1];

/// Each member takes a word, unless it has a type: `name:type`.
const STRUCTS: [(&str, &str); 20] = [
    ("thread_struct", "sp"),
    ("signal_struct", "thread_head"),
    (
        "task_struct",
        "pid tgid group_leader mm comm tasks flags signal thread_node __state on_cpu nvcsw nivcsw \
         thread:thread_struct",
    ),
    ("maple_tree", "ma_root"),
    ("context", "ctx_id tlb_gen vdso vdso_image"),
    (
        "inner",
        "mm_mt:maple_tree pgd exec_vm start_stack context:context",
    ),
    ("mm_struct", ":inner"),
    ("vdso_image", "data size"),
    (
        "vm_area_struct",
        "vm_start vm_end vm_flags vm_pgoff vm_file",
    ),
    ("path", "mnt dentry"),
    ("file", "f_mode f_mapping f_path:path"),
    ("backing_file", "file:file user_path:path"),
    ("qstr", "name"),
    ("dentry", "d_parent d_name:qstr d_sb"),
    ("vfsmount", "mnt_root mnt_sb"),
    ("mount", "mnt_parent mnt_mountpoint mnt:vfsmount"),
    ("xarray", "xa_head"),
    ("address_space", "i_pages:xarray"),
    ("xa_node", "slots"),
    ("page", "flags"),
];
const MODULE_STRUCTS: [(&str, &str); 3] = [
    ("module_memory", "base size"),
    ("module", "list kallsyms mem:module_memory name"),
    ("mod_kallsyms", "symtab num_symtab strtab"),
];

fn btf() -> Vec<u8> {
    // Type 1 is a pointer.
    let (mut words, mut strings) = (vec![0, 2 << 24, 0], vec![0]);
    let mut sizes: Vec<(&str, u32)> = Vec::new();
    let mut string = |text: &str| {
        strings.extend(text.bytes().chain([0]));
        (strings.len() - text.len() - 1) as u32
    };
    for (name, members) in STRUCTS.into_iter().chain(MODULE_STRUCTS) {
        let (mut records, mut size) = (Vec::new(), 0);
        for member in members.split(' ') {
            let (member, kind) = member.split_once(':').unwrap_or((member, ""));
            let inner = sizes.iter().position(|(name, _)| *name == kind);
            records.extend([
                string(member),
                inner.map_or(1, |index| index as u32 + 2),
                8 * size,
            ]);
            size += inner.map_or(8, |index| sizes[index].1);
        }
        words.extend([string(name), 4 << 24 | (records.len() as u32 / 3), size]);
        words.extend(records);
        sizes.push((name, size));
    }
    let length = 4 * words.len() as u32;
    let header = [0x1_eb9f, 24, 0, length, length, strings.len() as u32];
    let words = header.into_iter().chain(words).flat_map(u32::to_le_bytes);
    words.chain(strings).collect()
}

/// Every token stands for itself.
fn kallsyms(symbols: &[(u64, String)], release: Release) -> Vec<u8> {
    let offset = |&(address, _): &(u64, _)| match address.checked_sub(TEXT) {
        Some(offset) => !(offset as u32),
        None => address as u32,
    };
    let offsets: Vec<u8> = symbols
        .iter()
        .map(offset)
        .flat_map(u32::to_le_bytes)
        .collect();
    let (mut names, mut markers) = (Vec::new(), Vec::new());
    for chunk in symbols.chunks(256) {
        markers.extend((names.len() as u32).to_le_bytes());
        names.extend(
            chunk
                .iter()
                .flat_map(|(_, name)| [name.len() as u8].into_iter().chain(name.bytes())),
        );
    }
    let tokens = (0..=255u8).flat_map(|token| [token.max(1), 0]).collect();
    let index = (0..256u16)
        .flat_map(|token| (2 * token).to_le_bytes())
        .collect();
    let count = (symbols.len() as u32).to_le_bytes().into();
    if matches!(release, Release::V7_0 | Release::V7_1) {
        let pad = |table: Vec<u8>| [&table[..], &[0; 3][..table.len().wrapping_neg() % 4]].concat();
        let mut bytes = [count, names, markers, tokens, index].map(pad).concat();
        for (address, _) in symbols {
            let place = KALLSYMS + bytes.len() as u64;
            bytes.extend((address.wrapping_sub(place) as u32).to_le_bytes());
        }
        return bytes;
    }
    let mut tables = [
        count,
        names,
        markers,
        tokens,
        index,
        offsets,
        TEXT.to_le_bytes().into(),
    ];
    tables.rotate_right(if release == Release::V6_1 { 2 } else { 0 });
    tables
        .iter_mut()
        .for_each(|table| table.resize(table.len().next_multiple_of(8), 0));
    tables.concat()
}

/// A system call, in which `outer` has called `inner`, which has called a module's `helper`.
pub(crate) struct Guest {
    pub(crate) memory: GuestMemoryMmap,
    pub(crate) state: VcpuState,
}

impl Guest {
    pub(crate) fn new(release: Release, has_btf: bool) -> Self {
        let guest = Self {
            memory: GuestMemoryMmap::from_ranges(&[(GuestAddress(0), 6 << 20)]).unwrap(),
            state: VcpuState {
                registers: Registers {
                    ip: MODULE_TEXT + 0x14,
                    sp: STACK,
                    bp: STACK,
                    ..Default::default()
                },
                paging: PagingRegisters {
                    cr0: 1 << 31,
                    cr3: PHYSICAL + 0x2000,
                    cr4: 0,
                    efer: 1 << 10,
                },
                in_kernel: true,
                is_64_bit: true,
                kernel_gs_base: PER_CPU,
                idt: TEXT,
            },
        };
        guest.map();
        guest.write_tables(release, has_btf);
        guest.write_structures();
        guest
    }

    pub(crate) fn write(&self, address: u64, bytes: &[u8]) {
        let physical = GuestAddress(address - TEXT + PHYSICAL);
        self.memory.write_slice(bytes, physical).unwrap();
    }

    pub(crate) fn put(&self, address: u64, words: &[u64]) {
        let bytes: Vec<_> = words.iter().flat_map(|word| word.to_le_bytes()).collect();
        self.write(address, &bytes);
    }

    fn map(&self) {
        let table = |number: u64| TEXT + 0x1000 * number;
        let link = |number: u64| PHYSICAL + 0x1000 * number + 1;
        self.put(table(2), &[link(3)]);
        self.put(table(2) + 8 * 511, &[link(3)]);
        self.put(table(3), &[0x81]);
        self.put(table(3) + 8 * 510, &[link(4)]);
        self.put(
            table(4) + 8 * (TEXT >> 21 & 511),
            &[PHYSICAL + 0x81, 2 * PHYSICAL + 0x81],
        );
    }

    fn write_tables(&self, release: Release, has_btf: bool) {
        // `outer` has saved registers above its frame, and `inner` has just a return address.
        let (sp, call, registers) = match release {
            Release::V6_1 => (5, 0, 1),
            Release::V6_12 | Release::V7_0 => (5, 2, 3),
            Release::V7_1 => (3, 2, 3),
        };
        let ips = [TEXT + 0x100, TEXT + 0x200]
            .into_iter()
            .zip([ORC_IPS, ORC_IPS + 4]);
        let ips: Vec<_> = ips
            .flat_map(|(ip, place)| (ip.wrapping_sub(place) as u32).to_le_bytes())
            .collect();
        self.write(ORC_IPS, &ips);
        self.write(
            ORC_ENTRIES,
            &[8, 0, 0, 0, sp, call, 0, 0, 0, 0, sp, registers],
        );
        let btf = btf();
        self.write(BTF, if has_btf { &btf } else { &[] });

        let known = [
            (0, "Acurrent_task"),
            (8, "Acpu_current_top_of_stack"),
            (TEXT, "T_text"),
            (TEXT + 0x100, "tinner"),
            (TEXT + 0x1f0, "treturn_thunk"),
            (TEXT + 0x200, "T__entry_text_start"),
            (TEXT + 0x204, "Touter"),
            (TEXT + 0x280, "T__entry_text_end"),
            (TEXT + 0x300, "T_etext"),
            (ORC_IPS, "R__start_orc_unwind_ip"),
            (ORC_IPS + 8, "R__stop_orc_unwind_ip"),
            (ORC_ENTRIES, "R__start_orc_unwind"),
            (ORC_ENTRIES + 12, "R__stop_orc_unwind"),
            (BTF, "R__start_BTF"),
            (BTF + btf.len() as u64, "R__stop_BTF"),
            (MODULES, "dmodules"),
            (INIT_TASK, "Dinit_task"),
            (TEXT + 0x2000, "Dinit_top_pgt"),
        ];
        let filler = (0..300).map(|number| (item(ITEMS) + number, format!("dfiller{number}")));
        let symbols: Vec<_> = known
            .map(|(address, name)| (address, name.into()))
            .into_iter()
            .chain(filler)
            .collect();
        self.write(KALLSYMS, &kallsyms(&symbols, release));
    }

    fn write_structures(&self) {
        self.put(PER_CPU, &[TASK, PT_REGS + 168]);
        self.put(
            TASK,
            &[43, 42, TASK, MM, u64::from_le_bytes(*b"prog\0\0\0\0")],
        );
        // As if it slept in `inner`.
        self.put(
            TASK + TASKS,
            &[INIT_TASK + TASKS, 0, SIGNAL, SIGNAL, 1, 0, 5, 0, STACK - 40],
        );
        self.put(INIT_TASK + TASKS, &[TASK + TASKS]);
        self.put(SIGNAL, &[TASK + THREAD_NODE]);
        self.put(
            MM,
            &[
                MAPLE_NODE | 1 << 3 | 6,
                TEXT + 0x2000,
                1,
                USER_STACK + 64,
                7,
            ],
        );
        self.put(MAPLE_NODE, &[0, PROGRAM - 1, PROGRAM + 0xfff, u64::MAX]);
        self.put(MAPLE_NODE + 128, &[0, VMA]);
        self.put(VMA, &[PROGRAM, PROGRAM + 0x1000, 5, 0, FILE]);
        self.put(FILE, &[0, PAGE_CACHE, MOUNT + 16, DENTRIES[0]]);
        self.put(MOUNT, &[MOUNT, 0, DENTRIES[2], SUPERBLOCK]);
        self.put(DENTRIES[0], &[DENTRIES[1], NAMES]);
        self.put(DENTRIES[1], &[DENTRIES[2], NAMES + 5, SUPERBLOCK]);
        self.write(NAMES, b"prog\0bin\0helper\0");
        self.put(MODULES, &[MODULE]);
        self.put(
            MODULE,
            &[
                MODULES,
                MODULE_SYMBOLS,
                MODULE_TEXT,
                0x100,
                u64::from_le_bytes(*b"mod\0\0\0\0\0"),
            ],
        );
        self.put(
            MODULE_SYMBOLS,
            &[MODULE_SYMBOLS + 24, 1, NAMES, 9, MODULE_TEXT + 0x10],
        );
        self.put(STACK, &[0, TEXT + 0x105, TEXT + 0x205]);
        self.put(PT_REGS + 128, &[PROGRAM + 9, 0x33, 0, USER_STACK]);
    }
}

//! One process cannot reach another's translations, while that lives or afterwards.

#![allow(clippy::unwrap_used, missing_docs)]

use std::collections::HashSet;

use vm_memory::{Bytes, GuestAddress, GuestMemoryMmap};
use vpmu_core::Headroom;
use vpmu_guest::{AddressSpace, LinearAddress, PagingRegisters};
use vpmu_trace::{Entrance, Outputs, Registers, Translator};

const PAGE: u64 = 4096;
const CACHE: GuestAddress = GuestAddress(1 << 30);
const PROCESSES: u64 = 8;
/// Every process has its code here, in a page of its own.
const CODE: u64 = 0;

fn secret(process: u64) -> [u8; 8] {
    (0x5ec2_e75e_c2e7_0000 + process).to_le_bytes()
}

fn paging(cr3: u64) -> PagingRegisters {
    PagingRegisters {
        cr0: 1 << 31 | 1,
        cr4: 1 << 5,
        efer: 1 << 10,
        cr3,
    }
}

/// Each process has four tables, then its code.
fn first_page(process: u64) -> u64 {
    (1 + 5 * process) * PAGE
}

/// Gives a process the code page `frame`.
fn load(memory: &GuestMemoryMmap, process: u64, frame: u64, secret: [u8; 8]) {
    // Its secret is in its second block, so that a new first one does not cover it.
    let code = [&[0x90; 64][..], &[0x48, 0xb8], &secret, &[0xc3]].concat();
    memory.write_slice(&code, GuestAddress(frame)).unwrap();
    memory
        .write_obj(frame | 0x25, GuestAddress(first_page(process) + 3 * PAGE))
        .unwrap();
}

fn machine() -> GuestMemoryMmap {
    let ranges = [
        (GuestAddress(0), 1 << 20),
        (CACHE, Translator::CACHE_SIZE as usize),
    ];
    let memory = GuestMemoryMmap::from_ranges(&ranges).unwrap();
    for process in 0..PROCESSES {
        for level in 0..3 {
            let table = first_page(process) + level * PAGE;
            memory
                .write_obj((table + PAGE) | 0x27, GuestAddress(table))
                .unwrap();
        }
        load(
            &memory,
            process,
            first_page(process) + 4 * PAGE,
            secret(process),
        );
    }
    memory
}

fn enter(translator: &mut Translator, process: u64, rip: u64) -> Entrance {
    let headroom = Headroom {
        instructions: 1000,
        records: 1000,
    };
    let outputs = Outputs {
        branches: true,
        blocks: true,
    };
    translator
        .enter(paging(first_page(process)), rip, 0, headroom, outputs)
        .unwrap()
}

/// The frames of the cache that user mode can reach, by a walk of all its tables.
fn reachable(memory: &GuestMemoryMmap, table: u64, shift: u32) -> HashSet<u64> {
    let entry = |index: u64| {
        memory
            .read_obj::<u64>(GuestAddress(table + 8 * index))
            .unwrap()
    };
    let frames = (0..512)
        .map(entry)
        .filter(|entry| entry & 5 == 5)
        .flat_map(|entry| {
            let address = entry & !(PAGE - 1);
            match shift == 12 || entry & 0x80 != 0 {
                true => (address..address + (1 << shift))
                    .step_by(PAGE as usize)
                    .collect(),
                false => reachable(memory, address, shift - 9),
            }
        });
    frames.filter(|&frame| frame >= CACHE.0).collect()
}

fn can_read(memory: &GuestMemoryMmap, entrance: &Entrance, secret: [u8; 8]) -> bool {
    reachable(memory, entrance.cr3, 39)
        .into_iter()
        .any(|frame| {
            let mut page = [0; PAGE as usize];
            memory.read_slice(&mut page, GuestAddress(frame)).unwrap();
            page != [0; PAGE as usize] && page.windows(8).any(|bytes| bytes == secret)
        })
}

#[test]
fn two_processes_share_no_page_of_the_cache() {
    let memory = machine();
    let mut translator = Translator::new(&memory, &memory, CACHE, 0xe4).unwrap();
    let [first, second] = [0, 1].map(|process| enter(&mut translator, process, CODE + 64));
    assert!(can_read(&memory, &first, secret(0)));
    assert!(reachable(&memory, first.cr3, 39).is_disjoint(&reachable(&memory, second.cr3, 39)));
    // Nor can either change its code, or its own tables.
    let space = AddressSpace::new(&memory, paging(first.cr3));
    assert!(!space.walk(LinearAddress(first.rip)).unwrap().is_writable);
    assert!(!reachable(&memory, first.cr3, 39).contains(&first.cr3));
    assert!(
        [first.idt, first.gdt, first.tss]
            .iter()
            .all(|&table| !space.walk(LinearAddress(table)).unwrap().is_users)
    );
}

#[test]
fn nothing_is_left_for_the_next_owner() {
    let memory = machine();
    let mut translator = Translator::new(&memory, &memory, CACHE, 0xe4).unwrap();
    for process in 0..PROCESSES {
        let entrance = enter(&mut translator, process, CODE);
        assert!((0..process).all(|other| !can_read(&memory, &entrance, secret(other))));
        enter(&mut translator, process, CODE + 64);
    }
    // A new process has the last one's page tables.
    let last = PROCESSES - 1;
    load(&memory, last, first_page(PROCESSES), secret(99));
    assert!(!can_read(
        &memory,
        &enter(&mut translator, last, CODE),
        secret(last)
    ));
}

#[test]
fn a_scribbler_cannot_change_the_next_owners_counts() {
    let memory = machine();
    let mut translator = Translator::new(&memory, &memory, CACHE, 0xe4).unwrap();
    let first = enter(&mut translator, 0, CODE);
    let space = AddressSpace::new(&memory, paging(first.cr3));
    let pages = (first.idt..).step_by(PAGE as usize).map(LinearAddress);
    for page in pages.take((Translator::CACHE_SIZE / PAGE) as usize) {
        if (space.walk(page)).is_some_and(|it| it.is_users && it.is_writable) {
            space.write(page, &[1; PAGE as usize]).unwrap();
        }
    }
    for process in 1..PROCESSES {
        let mut registers = Registers {
            rip: enter(&mut translator, process, CODE).rip,
            ..Registers::default()
        };
        let (mut branches, mut blocks) = (Vec::new(), Vec::new());
        let stay = translator.leave(&mut registers, &mut branches, &mut blocks);
        assert_eq!(stay, Some(Default::default()));
        assert_eq!((registers.rip, branches.len(), blocks.len()), (CODE, 0, 0));
    }
}

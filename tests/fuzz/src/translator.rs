//! The translator, on any code, with a vCPU that stops anywhere and a program that scribbles.

use arbitrary::{Result, Unstructured};
use vm_memory::{Bytes, GuestAddress, GuestMemoryMmap};
use vpmu_core::Headroom;
use vpmu_guest::{AddressSpace, LinearAddress, PagingRegisters};
use vpmu_trace::{Outputs, Registers, Translator};

const PAGE: u64 = 4096;
/// The page tables are the four pages before it.
const CODE: u64 = 5 * PAGE;
const CODE_PAGES: u64 = 2;
const CACHE: GuestAddress = GuestAddress(1 << 30);
/// Present, and for user mode. The tables are writable too, but the code is not.
const READ_ONLY: u64 = 0x25;
const PAGING: PagingRegisters = PagingRegisters {
    cr0: 1 << 31 | 1,
    cr3: PAGE,
    cr4: 1 << 5,
    efer: 1 << 10,
};

pub(crate) fn run(input: &[u8]) {
    let _ = translate(Unstructured::new(input));
}

fn translate(mut input: Unstructured) -> Result<()> {
    let cache = (CACHE, Translator::CACHE_SIZE as usize);
    let memory =
        GuestMemoryMmap::<()>::from_ranges(&[(GuestAddress(0), 8 * PAGE as usize), cache]).unwrap();
    let tables = (1..4).map(|table| (table * PAGE, ((table + 1) * PAGE) | READ_ONLY | 2));
    let pages = (5..5 + CODE_PAGES).map(|page| (4 * PAGE + 8 * page, (page * PAGE) | READ_ONLY));
    for (place, entry) in tables.chain(pages) {
        memory.write_obj(entry, GuestAddress(place)).unwrap();
    }
    let (branches, blocks, scribbles) = input.arbitrary::<(bool, bool, [u64; 2])>()?;
    let start = CODE + input.int_in_range(0..=PAGE - 1)?;
    let code = input.take_rest();
    let code = &code[..code.len().min(PAGE as usize)];
    memory.write_slice(code, GuestAddress(start)).unwrap();

    let mut translator = Translator::new(&memory, &memory, CACHE, 0xe4).unwrap();
    let headroom = Headroom {
        instructions: 1000,
        records: 100,
    };
    for rip in (start..).step_by(7).take(4) {
        let Ok(entrance) = translator.enter(PAGING, rip, 0, headroom, Outputs { branches, blocks })
        else {
            continue;
        };
        let cache = AddressSpace::new(
            &memory,
            PagingRegisters {
                cr3: entrance.cr3,
                ..PAGING
            },
        );
        let rights = cache.walk(LinearAddress(entrance.rip)).unwrap();
        assert!(rights.is_users && !rights.is_writable);
        for stop in entrance.rip..entrance.rip + 512 {
            let mut registers = Registers {
                rip: stop,
                ..Registers::default()
            };
            let stay = translator
                .leave(&mut registers, &mut Vec::new(), &mut Vec::new())
                .unwrap();
            assert!(stay.instructions <= 64 && stay.branch_counts.total() <= stay.instructions);
            assert!(registers.rip >> 47 == 0, "an address of the cache shows");
            translator.link(stop);
        }
        // The first page of the arena that user mode can write to is its data.
        let mut pages = (entrance.idt..).step_by(PAGE as usize).map(LinearAddress);
        let data = pages.find(|&page| {
            cache
                .walk(page)
                .is_some_and(|it| it.is_users && it.is_writable)
        });
        cache.write(
            data.unwrap(),
            &scribbles.map(u64::to_le_bytes).as_flattened().repeat(8),
        );
        for stop in entrance.rip..entrance.rip + 512 {
            let (mut registers, mut branches) = (
                Registers {
                    rip: stop,
                    ..Registers::default()
                },
                Vec::new(),
            );
            let stay = translator
                .leave(&mut registers, &mut branches, &mut Vec::new())
                .unwrap();
            assert!(stay.instructions < 1 << 17 && branches.len() <= 100);
            assert!(PAGING.is_canonical(registers.rip));
        }
        cache.write(data.unwrap(), &[0; 128]);
    }
    Ok(())
}

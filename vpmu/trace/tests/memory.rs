//! What the interpreter may touch. The end-to-end tests hold its results against the CPU's.

#![allow(clippy::unwrap_used)]

use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use vm_memory::{Bytes, GuestAddress, GuestMemoryMmap};
use vpmu_core::Headroom;
use vpmu_guest::PagingRegisters;
use vpmu_trace::{Context, Interpreter, Registers};

const PRESENT: u64 = 1;
const WRITABLE: u64 = 1 << 1;
const USER: u64 = 1 << 2;
const ACCESSED: u64 = 1 << 5;
const DIRTY: u64 = 1 << 6;
const NO_EXECUTE: u64 = 1 << 63;
const ALL: u64 = PRESENT | WRITABLE | USER | ACCESSED | DIRTY;

const PAGE_TABLE: u64 = 0x4000;
/// Each is mapped to itself, and so is the page after the data.
const CODE: u64 = 0x5000;
const DATA: u64 = 0x6000;
const SIZE: usize = 0x8000;

/// `mov (%rbx), %rax` and `mov %rbx, (%rbx)`.
const LOAD: [u8; 3] = [0x48, 0x8b, 0x03];
const STORE: [u8; 3] = [0x48, 0x89, 0x1b];

struct Guest {
    memory: GuestMemoryMmap,
    level: u8,
}

impl Guest {
    fn new(code: &[u8]) -> Self {
        let memory = GuestMemoryMmap::from_ranges(&[(GuestAddress(0), SIZE)]).unwrap();
        let guest = Self { memory, level: 3 };
        for table in [0x1000, 0x2000, 0x3000] {
            guest.put(table, (table + 0x1000) | ALL);
        }
        [CODE, DATA, DATA + 0x1000]
            .into_iter()
            .for_each(|page| guest.map(page, page | ALL));
        guest
            .memory
            .write_slice(&[code, &[0xf4]].concat(), GuestAddress(CODE))
            .unwrap();
        guest
    }

    fn put(&self, address: u64, value: u64) {
        self.memory.write_obj(value, GuestAddress(address)).unwrap();
    }

    fn map(&self, page: u64, entry: u64) {
        self.put(PAGE_TABLE + page / 0x1000 * 8, entry);
    }

    fn bytes(&self) -> Vec<u8> {
        let mut bytes = vec![0; SIZE];
        self.memory.read_slice(&mut bytes, GuestAddress(0)).unwrap();
        bytes
    }

    /// Gives how many instructions it has run, and RAX. All registers start as `pointer`.
    fn run_in(&self, interpreter: &mut Interpreter, pointer: u64) -> (u64, u64) {
        let context = Context {
            // With write protection, SMEP and SMAP.
            paging: PagingRegisters {
                cr0: 1 << 31 | 1 << 16,
                cr3: 0x1000,
                cr4: 3 << 20 | 1 << 5,
                efer: 1 << 10,
            },
            is_64_bit: true,
            level: self.level,
            ..Context::default()
        };
        let mut registers = Registers {
            general: [pointer; 16],
            rip: CODE,
            rflags: 2,
        };
        let headroom = Headroom {
            instructions: 200,
            records: 200,
        };
        let run = interpreter.run(&context, &mut registers, headroom, &mut Vec::new(), || {
            false
        });
        (run.retired.instructions, registers.general[0])
    }

    fn run(&self, pointer: u64) -> u64 {
        self.run_in(&mut Interpreter::new(&self.memory), pointer).0
    }
}

#[test]
fn each_right_is_needed_where_the_cpu_needs_it() {
    for (entry, loads, stores) in [
        (DATA | ALL | NO_EXECUTE, 1, 1),
        (DATA | ALL & !PRESENT, 0, 0),
        (DATA | ALL & !USER, 0, 0),
        (DATA | ALL & !ACCESSED, 0, 0),
        (DATA | ALL & !WRITABLE, 1, 0),
        (DATA | ALL & !DIRTY, 1, 0),
        (DATA | ALL | 1 << 59, 0, 0),
        (0xfee0_0000 | ALL, 0, 0),
    ] {
        let done = [LOAD, STORE].map(|code| {
            let guest = Guest::new(&code);
            guest.map(DATA, entry);
            guest.run(DATA)
        });
        assert_eq!(done, [loads, stores], "{entry:x}");
    }
    let guest = Guest::new(&LOAD);
    assert_eq!(guest.run(DATA | 1 << 48), 0);
    guest.map(CODE, CODE | ALL | NO_EXECUTE);
    assert_eq!(guest.run(DATA), 0);
}

#[test]
fn the_kernel_keeps_out_of_user_pages() {
    let guest = Guest {
        level: 0,
        ..Guest::new(&[&[0x90], &LOAD[..]].concat())
    };
    for (kernels_page, instructions) in [(0, 0), (CODE, 1), (DATA, 2)] {
        guest.map(kernels_page, kernels_page | ALL & !USER);
        assert_eq!(guest.run(DATA), instructions);
    }
}

#[test]
fn a_store_across_pages_is_whole_or_absent() {
    let guest = Guest::new(&STORE);
    guest.map(DATA + 0x1000, 0);
    let before = guest.bytes();
    assert!(guest.run(DATA + 0xfff) == 0 && guest.bytes() == before);
}

#[test]
fn changed_code_is_noticed() {
    // movb $7, 0x106009; mov $1, %eax. The store is to that 1, through another page.
    let guest = Guest::new(&[0xc6, 0x04, 0x25, 0x09, 0x60, 0x10, 0, 7, 0xb8, 1, 0, 0, 0]);
    guest.map(0x10_6000, CODE | ALL);
    let mut interpreter = Interpreter::new(&guest.memory);
    assert_eq!(guest.run_in(&mut interpreter, 0), (2, 7));
    guest.memory.write_obj(9u8, GuestAddress(CODE + 7)).unwrap();
    assert_eq!(guest.run_in(&mut interpreter, 0), (2, 9));
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), cases: 3000, ..Default::default() })]

    #[test]
    fn random_code_writes_to_its_own_pages_only(
        code in prop::collection::vec(any::<u8>(), 40),
        pointer in prop_oneof![0..SIZE as u64, any::<u64>()],
    ) {
        let guest = Guest::new(&code);
        let before = guest.bytes();
        guest.run(pointer);
        prop_assert_eq!(&guest.bytes()[..CODE as usize], &before[..CODE as usize]);
    }
}

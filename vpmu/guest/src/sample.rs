//! What a vCPU was running at one moment, as plain data.

use std::ops::Range;
use std::sync::Arc;

use serde::{Deserialize, Serialize};
use vpmu_base::elf::Head;

use crate::PagingRegisters;
use crate::reader::{PAGE, Reader};

/// The registers that unwinding needs.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[expect(missing_docs, reason = "the registers are named by the architecture")]
pub struct Registers {
    pub ip: u64,
    pub sp: u64,
    pub bp: u64,
    pub dx: u64,
    pub di: u64,
    pub r10: u64,
    pub r13: u64,
}

/// A stopped vCPU.
#[derive(Clone, Copy, Debug, Default)]
pub struct VcpuState {
    /// With their segments' bases added.
    pub registers: Registers,
    /// How it translates addresses.
    pub paging: PagingRegisters,
    /// Whether it is in ring 0.
    pub in_kernel: bool,
    /// Whether its code segment is a 64-bit one.
    pub is_64_bit: bool,
    /// The GS base that ring 0 uses, be it swapped in or not.
    pub kernel_gs_base: u64,
    /// The address of its interrupt descriptor table.
    pub idt: u64,
}

/// What a vCPU was running. Whatever could not be read is absent.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct GuestSample {
    /// Whether it was in ring 0.
    pub in_kernel: bool,
    /// Whether the VMM itself was running the guest's code.
    pub was_followed: bool,
    /// The guest's current task.
    pub task: Option<Task>,
    /// Linux's own stack, innermost frame first.
    pub kernel: Vec<KernelFrame>,
    /// The user stack beneath that. In a guest that is not Linux, the only stack.
    pub stack: Option<Stack>,
    /// The task's executable mappings, by address. They seldom change, so they travel apart.
    #[serde(skip)]
    pub mappings: Option<Arc<[Mapping]>>,
}

/// More of a [`GuestSample`], which is closed to additions.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Details {
    /// The name of the task's thread.
    pub thread: Option<String>,
    /// The general registers at the top of its [`Stack`], in DWARF's order.
    pub registers: Option<[u64; 16]>,
}

/// A thread of the guest.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Task {
    /// Its process, in the guest's outermost PID namespace.
    pub pid: u32,
    /// The thread itself.
    pub tid: u32,
    /// The name of its process.
    pub name: String,
}

/// A frame in Linux or one of its modules.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct KernelFrame {
    /// `None` for the kernel itself.
    pub module: Option<Arc<str>>,
    /// From the start of that code. A return address is moved back into its call.
    pub offset: u64,
    /// The function.
    pub name: Option<String>,
}

impl KernelFrame {
    /// In no code that the kernel lists, such as a BPF program.
    pub(crate) const UNKNOWN: Self = Self {
        module: None,
        offset: u64::MAX,
        name: None,
    };
}

/// An executable part of a process's address space.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Mapping {
    /// Its first address.
    pub start: u64,
    /// The address after its last.
    pub end: u64,
    /// Where the file's lowest segment is loaded.
    pub base: u64,
    /// The file, as its system names it.
    pub path: String,
    /// What tells this build of the file from others. Empty if unknown.
    pub id: Vec<u8>,
    /// The whole of a vDSO, which has no file. Otherwise empty.
    pub image: Arc<[u8]>,
}

impl Mapping {
    /// A file's bytes from `offset` on. `head` is from its first page, if that could be read.
    pub fn of_file(addresses: Range<u64>, offset: u64, path: String, head: Option<&Head>) -> Self {
        let placed = head.and_then(|head| Some((head.base(addresses.start, offset)?, head.id())));
        let (base, id) = placed.unwrap_or((addresses.start.wrapping_sub(offset), &[]));
        Self {
            start: addresses.start,
            end: addresses.end,
            base,
            path,
            id: id.into(),
            image: Arc::default(),
        }
    }

    /// The kernel's shared library, whose bytes are `image`.
    pub fn of_vdso(addresses: Range<u64>, image: Vec<u8>) -> Self {
        let head = Head::parse(&image[..image.len().min(PAGE as usize)]);
        Self {
            image: image.into(),
            ..Self::of_file(addresses, 0, "[vdso]".into(), head.as_ref())
        }
    }

    /// Code that was made at run time.
    pub fn anonymous(addresses: Range<u64>) -> Self {
        Self::of_file(addresses, 0, "[anonymous]".into(), None)
    }
}

/// A copy of the top of a stack, for unwinding elsewhere.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Stack {
    /// The instruction pointer.
    pub ip: u64,
    /// The stack pointer.
    pub sp: u64,
    /// The frame pointer.
    pub bp: u64,
    /// Whether the code is 64-bit.
    pub is_64_bit: bool,
    /// The address of the first byte.
    pub start: u64,
    /// Absent pages are zero.
    #[serde(with = "serde_bytes")]
    pub bytes: Vec<u8>,
}

impl Stack {
    /// Frames further than this from the top are lost.
    const MOST_BYTES: u64 = 32 << 10;
    /// An epilogue's unwind rules can name registers that it has already popped.
    const BELOW_THE_TOP: u64 = 64;

    /// `bottom` is where the main thread's stack ends, if known.
    pub(crate) fn copy(reader: &Reader, from: &Registers, is_64_bit: bool, bottom: u64) -> Self {
        let start = from.sp.saturating_sub(Self::BELOW_THE_TOP);
        let length = (bottom.checked_sub(start)).map_or(u64::MAX, |left| left.saturating_add(8));
        let mut bytes = vec![0; length.min(Self::MOST_BYTES) as usize];
        let (mut next, mut end) = (0, 0);
        while next < bytes.len() {
            let address = start.wrapping_add(next as u64);
            match reader.fill(address, &mut bytes[next..]) {
                // A large local array may never have been touched.
                0 => next += (PAGE - address % PAGE) as usize,
                present => (next, end) = (next + present, next + present),
            }
        }
        bytes.truncate(end);
        Self {
            ip: from.ip,
            sp: from.sp,
            bp: from.bp,
            is_64_bit,
            start,
            bytes,
        }
    }
}

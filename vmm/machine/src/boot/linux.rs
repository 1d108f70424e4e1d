//! Linux's 64-bit boot protocol (Documentation/arch/x86/boot.rst).

use std::ops::Range;

use linux_loader::loader::bootparam::{boot_e820_entry, boot_params, setup_header};
use vm_memory::{ByteValued, GuestMemoryMmap};

use super::{Entry, Kernel, memory_map, write_low};
use crate::memory::{ACPI, BOOT_INFO, CMDLINE};

const UNREGISTERED_LOADER: u8 = 0xff;

pub(super) fn prepare(
    memory: &GuestMemoryMmap,
    kernel: &Kernel,
    initrd: Option<Range<u64>>,
) -> Entry {
    let initrd = initrd.unwrap_or(0..0);
    // An ELF kernel brings no header, but still reads these fields from it.
    let header = kernel.image.setup_header.unwrap_or(setup_header {
        boot_flag: 0xaa55,
        header: u32::from_le_bytes(*b"HdrS"),
        version: 0x20f,
        kernel_alignment: 2 << 20,
        ..Default::default()
    });
    let mut params = boot_params {
        hdr: setup_header {
            type_of_loader: UNREGISTERED_LOADER,
            cmd_line_ptr: CMDLINE as u32,
            ramdisk_image: initrd.start as u32,
            ramdisk_size: (initrd.end - initrd.start) as u32,
            ..header
        },
        acpi_rsdp_addr: ACPI.start,
        ..Default::default()
    };
    for (index, (range, usage)) in memory_map(memory).into_iter().enumerate() {
        params.e820_table[index] = boot_e820_entry {
            addr: range.start,
            size: range.end - range.start,
            r#type: usage as u32,
        };
        params.e820_entries += 1;
    }
    write_low(memory, BOOT_INFO, params.as_slice());
    Entry::Linux(kernel.image.entry)
}

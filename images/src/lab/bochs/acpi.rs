//! The lab's ACPI tables: CPUs, a serial port and virtio devices, on a hardware-reduced machine.

use acpi_tables::Aml;
use acpi_tables::aml::{Device, EISAName, IO, Interrupt, Memory32Fixed, Name, ResourceTemplate};
use acpi_tables::fadt::{FADTBuilder, Flags};
use acpi_tables::madt::{
    EnabledStatus, IoApic, LocalInterruptController, MADT, ProcessorLocalApic,
};
use acpi_tables::rsdp::Rsdp;
use acpi_tables::sdt::Sdt;
use acpi_tables::xsdt::XSDT;

use super::boot::ACPI;
use super::bus::{SLOT_SIZE, Slot};

const OEM: [u8; 6] = *b"TALLY ";
const TABLE: [u8; 8] = *b"LAB     ";
const LAPIC: u32 = 0xfee0_0000;
const IOAPIC: u32 = 0xfec0_0000;
const COM1: u16 = 0x3f8;
const COM1_IRQ: u32 = 4;
const NO_VGA: u16 = 1 << 2;

/// All the tables, for the start of [`ACPI`]. The RSDP comes first.
pub(super) fn tables(cpus: u8, slots: impl Iterator<Item = Slot>) -> Vec<u8> {
    let mut bytes = vec![0; Rsdp::len()];
    let mut place = |table: &dyn Aml| {
        let address = ACPI.start + bytes.len() as u64;
        table.to_aml_bytes(&mut bytes);
        address
    };

    let mut fadt = FADTBuilder::new(OEM, TABLE, 1)
        .dsdt_64(place(&dsdt(slots)))
        .flag(Flags::HwReducedAcpi);
    fadt.iapc_boot_arch = NO_VGA.into();
    let mut madt = MADT::new(OEM, TABLE, 1, LocalInterruptController::Address(LAPIC));
    for id in 0..cpus {
        madt.add_structure(ProcessorLocalApic::new(id, id, EnabledStatus::Enabled));
    }
    // Bochs gives it the first ID that no CPU has.
    madt.add_structure(IoApic::new(cpus, IOAPIC, 0));

    let mut xsdt = XSDT::new(OEM, TABLE, 1);
    xsdt.add_entry(place(&fadt.finalize()));
    xsdt.add_entry(place(&madt));
    let mut rsdp = Vec::new();
    Rsdp::new(OEM, place(&xsdt)).to_aml_bytes(&mut rsdp);
    bytes.splice(..rsdp.len(), rsdp);
    bytes
}

fn dsdt(slots: impl Iterator<Item = Slot>) -> Sdt {
    let mut body = Vec::new();
    let mut count = 0u16;
    let mut device = |id: &dyn Aml, registers: &dyn Aml, irq: u32| {
        let shared_edge = Interrupt::new(true, true, false, true, irq);
        let resources = ResourceTemplate::new(vec![registers, &shared_edge]);
        Device::new(
            format!("_SB_.D{count:03X}").as_str().into(),
            vec![
                &Name::new("_HID".into(), id),
                &Name::new("_UID".into(), &count),
                &Name::new("_CRS".into(), &resources),
            ],
        )
        .to_aml_bytes(&mut body);
        count += 1;
    };
    let ports = IO::new(COM1, COM1, 1, 8);
    device(&EISAName::new("PNP0501"), &ports, COM1_IRQ);
    for Slot { address, irq } in slots {
        let registers = Memory32Fixed::new(true, address as u32, SLOT_SIZE as u32);
        device(&"LNRO0005", &registers, irq);
    }

    let mut dsdt = Sdt::new(*b"DSDT", 36, 6, OEM, TABLE, 1);
    dsdt.append_slice(&body);
    dsdt
}

//! The ACPI tables of a hardware-reduced machine: CPUs, a PCI bus, a serial port, power.

use acpi_tables::Aml;
use acpi_tables::aml::{self, AddressSpace, AddressSpaceCacheable, Device, EISAName, Name};
use acpi_tables::fadt::{FADTBuilder, Flags};
use acpi_tables::gas::{self, AccessSize, GAS};
use acpi_tables::madt::{
    EnabledStatus, IoApic, LocalInterruptController, MADT, ProcessorLocalApic,
};
use acpi_tables::mcfg::MCFG;
use acpi_tables::rsdp::Rsdp;
use acpi_tables::sdt::Sdt;
use acpi_tables::xsdt::XSDT;

use crate::devices::{platform, serial};
use crate::memory::{ACPI, IOAPIC, LAPIC, PCI_BARS, PCI_ECAM};

const OEM: [u8; 6] = *b"TALLY ";
const TABLE: [u8; 8] = *b"TALLYVM ";
const REVISION: u32 = 1;

const NO_VGA: u16 = 1 << 2;
const NO_CMOS_CLOCK: u16 = 1 << 5;

/// All the tables, to be placed at the start of [`ACPI`], the RSDP first.
pub(super) fn tables(cpus: u8) -> Vec<u8> {
    let mut bytes = vec![0; Rsdp::len()];
    let mut append = |table: &dyn Aml| {
        bytes.resize(bytes.len().next_multiple_of(16), 0);
        let address = ACPI.start + bytes.len() as u64;
        table.to_aml_bytes(&mut bytes);
        address
    };

    let dsdt = append(&dsdt(cpus));
    let mut mcfg = MCFG::new(OEM, TABLE, REVISION);
    mcfg.add_ecam(PCI_ECAM.start, 0, 0, 0);
    let mut xsdt = XSDT::new(OEM, TABLE, REVISION);
    for table in [&fadt(dsdt).finalize() as &dyn Aml, &madt(cpus), &mcfg] {
        xsdt.add_entry(append(table));
    }
    let mut rsdp = Vec::new();
    Rsdp::new(OEM, append(&xsdt)).to_aml_bytes(&mut rsdp);
    bytes[..rsdp.len()].copy_from_slice(&rsdp);
    bytes
}

fn fadt(dsdt: u64) -> FADTBuilder {
    let port = |port: u16| {
        GAS::new(
            gas::AddressSpace::SystemIo,
            8,
            0,
            AccessSize::ByteAccess,
            port.into(),
        )
    };
    let mut fadt = FADTBuilder::new(OEM, TABLE, REVISION)
        .dsdt_64(dsdt)
        .flag(Flags::HwReducedAcpi)
        .flag(Flags::ResetRegSup);
    fadt.iapc_boot_arch = (NO_VGA | NO_CMOS_CLOCK).into();
    fadt.sleep_control_reg = port(platform::SLEEP_PORT);
    fadt.sleep_status_reg = port(platform::SLEEP_PORT);
    fadt.reset_reg = port(platform::KEYBOARD_PORT);
    fadt.reset_value = platform::KEYBOARD_RESET;
    fadt
}

fn madt(cpus: u8) -> MADT {
    let mut madt = MADT::new(
        OEM,
        TABLE,
        REVISION,
        LocalInterruptController::Address(LAPIC),
    );
    for id in 0..cpus {
        madt.add_structure(ProcessorLocalApic::new(id, id, EnabledStatus::Enabled));
    }
    madt.add_structure(IoApic::new(0, IOAPIC, 0));
    madt
}

fn dsdt(cpus: u8) -> Sdt {
    let mut body = Vec::new();
    let mut device = |name: &str, id: &dyn Aml, unit: u8, resources: Vec<&dyn Aml>| {
        let has_resources = !resources.is_empty();
        let names = [
            Name::new("_HID".into(), id),
            Name::new("_UID".into(), &unit),
            Name::new("_CRS".into(), &aml::ResourceTemplate::new(resources)),
        ];
        let names = names.iter().take(2 + usize::from(has_resources));
        let children = names.map(|name| name as &dyn Aml).collect();
        Device::new(format!("_SB_.{name}").as_str().into(), children).to_aml_bytes(&mut body);
    };

    let bars = AddressSpace::new_memory(
        AddressSpaceCacheable::NotCacheable,
        true,
        PCI_BARS.start as u32,
        PCI_BARS.end as u32 - 1,
        None,
    );
    let buses = AddressSpace::new_bus_number(0u16, 0);
    device("PCI0", &EISAName::new("PNP0A03"), 0, vec![&buses, &bars]);

    let ecam_size = (PCI_ECAM.end - PCI_ECAM.start) as u32;
    let ecam = aml::Memory32Fixed::new(true, PCI_ECAM.start as u32, ecam_size);
    device("ECAM", &EISAName::new("PNP0C02"), 0, vec![&ecam]);

    let ports = aml::IO::new(serial::FIRST_PORT, serial::FIRST_PORT, 1, 8);
    let edge_triggered_line = aml::Interrupt::new(true, true, false, false, serial::IRQ);
    device(
        "COM1",
        &EISAName::new("PNP0501"),
        0,
        vec![&ports, &edge_triggered_line],
    );

    for id in 0..cpus {
        device(&format!("C{id:03X}"), &"ACPI0007", id, vec![]);
    }
    device("PWRB", &EISAName::new("PNP0C0C"), 0, vec![]);
    power_button_event(&mut body);
    let soft_off = aml::Package::new(vec![&platform::SLEEP_TYPE_OFF]);
    Name::new("_S5_".into(), &soft_off).to_aml_bytes(&mut body);

    let mut dsdt = Sdt::new(*b"DSDT", 36, 6, OEM, TABLE, REVISION);
    dsdt.append_slice(&body);
    dsdt
}

/// A generic event device (ACPI 6.5, section 5.6.9), whose one event is the power button.
fn power_button_event(body: &mut Vec<u8>) {
    const PRESSED: u8 = 0x80;
    let line = aml::Interrupt::new(true, true, false, false, platform::POWER_BUTTON_IRQ);
    let button = aml::Path::new("\\_SB_.PWRB");
    Device::new(
        "_SB_.GED_".into(),
        vec![
            &Name::new("_HID".into(), &"ACPI0013"),
            &Name::new("_CRS".into(), &aml::ResourceTemplate::new(vec![&line])),
            &aml::Method::new(
                "_EVT".into(),
                1,
                true,
                vec![&aml::Notify::new(&button, &PRESSED)],
            ),
        ],
    )
    .to_aml_bytes(body);
}

//! MSI-X (PCI Local Bus 3.0, 6.8.2), delivered by KVM straight from an eventfd per vector.
//!
//! A masked vector's eventfd is taken from KVM. It then keeps the pending interrupt, which
//! KVM delivers when it gets the eventfd back.

use std::sync::{Arc, Mutex};

use kvm_bindings::{
    KVM_IRQ_ROUTING_IRQCHIP, KVM_IRQ_ROUTING_MSI, KVM_IRQCHIP_IOAPIC, KVM_IRQCHIP_PIC_MASTER,
    KvmIrqRouting, kvm_irq_routing_entry, kvm_irq_routing_irqchip, kvm_irq_routing_msi,
};
use kvm_ioctls::VmFd;
use vmm_sys_util::eventfd::{EFD_CLOEXEC, EFD_NONBLOCK, EventFd};
use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::config::ConfigSpace;
use crate::devices::read_at;
use crate::error::{Context, Result};
use crate::sync::lock;

const CAPABILITY_ID: u8 = 0x11;
const CONTROL_MASK_ALL: u16 = 1 << 14;
const CONTROL_ENABLE: u16 = 1 << 15;
const VECTOR_MASKED: u32 = 1;

const IOAPIC_PINS: u32 = 24;
const PIC_PINS: u32 = 16;

#[derive(Clone, Copy, Default, PartialEq, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Message {
    address_low: u32,
    address_high: u32,
    data: u32,
}

#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct TableEntry {
    message: Message,
    control: u32,
}

/// The VM's interrupt routes. KVM takes them only as a whole.
pub(crate) struct Router {
    vm: Arc<VmFd>,
    /// By GSI, from the first after the I/O APIC's.
    messages: Mutex<Vec<Message>>,
}

impl Router {
    pub(crate) fn new(vm: Arc<VmFd>) -> Arc<Self> {
        let messages = Mutex::default();
        Arc::new(Self { vm, messages })
    }

    fn allocate(&self) -> u32 {
        let mut messages = lock(&self.messages);
        messages.push(Message::default());
        IOAPIC_PINS + messages.len() as u32 - 1
    }

    fn route(&self, gsi: u32, message: Message) -> Result<()> {
        let mut messages = lock(&self.messages);
        if std::mem::replace(&mut messages[(gsi - IOAPIC_PINS) as usize], message) == message {
            return Ok(());
        }
        let ioapic = (0..IOAPIC_PINS).map(|gsi| pin_route(gsi, KVM_IRQCHIP_IOAPIC, gsi));
        let pics =
            (0..PIC_PINS).map(|gsi| pin_route(gsi, KVM_IRQCHIP_PIC_MASTER + gsi / 8, gsi % 8));
        let msis = (IOAPIC_PINS..)
            .zip(messages.iter())
            .map(|(gsi, message)| msi_route(gsi, message));
        let routes: Vec<_> = ioapic.chain(pics).chain(msis).collect();
        let routes = KvmIrqRouting::from_entries(&routes).context("list the interrupt routes")?;
        self.vm
            .set_gsi_routing(&routes)
            .context("route an interrupt")
    }
}

fn pin_route(gsi: u32, irqchip: u32, pin: u32) -> kvm_irq_routing_entry {
    let mut route = kvm_irq_routing_entry {
        gsi,
        type_: KVM_IRQ_ROUTING_IRQCHIP,
        ..Default::default()
    };
    route.u.irqchip = kvm_irq_routing_irqchip { irqchip, pin };
    route
}

fn msi_route(gsi: u32, message: &Message) -> kvm_irq_routing_entry {
    let mut route = kvm_irq_routing_entry {
        gsi,
        type_: KVM_IRQ_ROUTING_MSI,
        ..Default::default()
    };
    route.u.msi = kvm_irq_routing_msi {
        address_lo: message.address_low,
        address_hi: message.address_high,
        data: message.data,
        ..Default::default()
    };
    route
}

struct Vector {
    gsi: u32,
    event: Arc<EventFd>,
    /// Whether KVM has the eventfd.
    live: bool,
}

pub(crate) struct Msix {
    router: Arc<Router>,
    table: Vec<TableEntry>,
    vectors: Vec<Vector>,
    /// The offset of the message control register in configuration space.
    control: usize,
}

impl Msix {
    /// Adds the capability to `config`. The offsets are within the BAR.
    pub(crate) fn new(
        router: Arc<Router>,
        config: &mut ConfigSpace,
        count: u16,
        table_offset: u32,
        pending_offset: u32,
    ) -> Result<Self> {
        let body = [
            (count - 1).as_bytes(),
            table_offset.as_bytes(),
            pending_offset.as_bytes(),
        ]
        .concat();
        let control = config.add_capability(CAPABILITY_ID, &body);
        config.allow_writes(control, (CONTROL_ENABLE | CONTROL_MASK_ALL).as_bytes());

        let vector = |_| {
            let event = EventFd::new(EFD_CLOEXEC | EFD_NONBLOCK).context("create an interrupt")?;
            Ok(Vector {
                gsi: router.allocate(),
                event: Arc::new(event),
                live: false,
            })
        };
        let masked = TableEntry {
            message: Message::default(),
            control: VECTOR_MASKED,
        };
        Ok(Self {
            vectors: (0..count).map(vector).collect::<Result<_>>()?,
            table: vec![masked; count.into()],
            router,
            control,
        })
    }

    /// Writing to the eventfd raises the vector.
    pub(crate) fn event(&self, vector: u16) -> Option<&Arc<EventFd>> {
        self.vectors
            .get(usize::from(vector))
            .map(|vector| &vector.event)
    }

    pub(crate) fn table(&self) -> &[u8] {
        self.table.as_bytes()
    }

    /// Call [`Self::apply`] afterwards.
    pub(crate) fn write_table(&mut self, offset: u64, data: &[u8]) {
        if let Some(rest) = self.table.as_mut_bytes().get_mut(offset as usize..) {
            read_at(data, 0, rest);
        }
    }

    /// Makes KVM agree with the table and the message control register.
    pub(crate) fn apply(&mut self, config: &ConfigSpace) -> Result<()> {
        let enabled =
            config.word(self.control) & (CONTROL_ENABLE | CONTROL_MASK_ALL) == CONTROL_ENABLE;
        for (entry, vector) in self.table.iter().zip(&mut self.vectors) {
            let live = enabled && entry.control & VECTOR_MASKED == 0;
            if live {
                self.router.route(vector.gsi, entry.message)?;
            }
            match (vector.live, live) {
                (false, true) => self.router.vm.register_irqfd(&vector.event, vector.gsi),
                (true, false) => self.router.vm.unregister_irqfd(&vector.event, vector.gsi),
                _ => Ok(()),
            }
            .context("mask or unmask an interrupt")?;
            vector.live = live;
        }
        Ok(())
    }
}

//! A tiny real-mode guest, for finding out how this host's KVM behaves.

use kvm_bindings::{kvm_regs, kvm_userspace_memory_region};
use kvm_ioctls::{Kvm, VcpuFd, VmFd};
use vm_memory::{Bytes, GuestAddress, GuestMemoryBackend, GuestMemoryMmap};

use crate::error::{Context, Result};
use crate::host;
use crate::vcpu::Vcpu;

const RAM: usize = 64 << 10;
const START: u64 = 0x1000;
const HLT: u8 = 0xf4;

/// KVM's own PMU is off, and any fault halts it.
pub(crate) struct ProbeGuest {
    pub(crate) vcpu: VcpuFd,
    pub(crate) vm: VmFd,
    _memory: GuestMemoryMmap,
}

impl ProbeGuest {
    pub(crate) fn new(kvm: &Kvm, code: &[u8]) -> Result<Self> {
        let memory = GuestMemoryMmap::from_ranges(&[(GuestAddress(0), RAM)]).context("map RAM")?;
        let address = memory.get_host_address(GuestAddress(0));
        let vm = kvm.create_vm().context("create a VM")?;
        let region = kvm_userspace_memory_region {
            memory_size: RAM as u64,
            userspace_addr: address.context("map RAM")? as u64,
            ..Default::default()
        };
        #[allow(unsafe_code)]
        // SAFETY: the memory is dropped after the VM and its vCPU.
        unsafe { vm.set_user_memory_region(region) }.context("give a guest its RAM")?;
        host::disable_kvms_pmu(&vm)?;
        // The vector table is zeros, so a fault leads to the HLT.
        for (address, bytes) in [(0, &[HLT][..]), (START, code)] {
            (memory.write_slice(bytes, GuestAddress(address))).context("write to a guest")?;
        }
        let vcpu = vm.create_vcpu(0).context("create a vCPU")?;
        let mut sregs = vcpu.sregs()?;
        (sregs.cs.base, sregs.cs.selector) = (0, 0);
        let regs = kvm_regs {
            rip: START,
            rflags: 2,
            ..Default::default()
        };
        (vcpu.set_sregs(&sregs).and_then(|()| vcpu.set_regs(&regs)))
            .context("set a vCPU's registers")?;
        Ok(Self {
            vcpu,
            vm,
            _memory: memory,
        })
    }
}

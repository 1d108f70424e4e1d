//! The vPMU of a whole VM.

use std::sync::Arc;

use kvm_ioctls::{Kvm, VcpuFd, VmFd};
use serde::{Deserialize, Serialize};
use vm_memory::GuestMemoryMmap;
use vpmu_core::{Cpuid, Layout};
use vpmu_guest::Inspector;
use vpmu_lease::protocol::NoticeKind;
use vpmu_lease::{Introspect, Lease};

use crate::emulated::{EmulatedPmu, Shape};
use crate::error::{Error, Result};
use crate::follow::{self, CachePlace, CodeCache, LastBranch};
use crate::hooks::{self, Hooks, SavedHook};
use crate::lease::{LeaseStatus, VmLease};
use crate::losses::VpmuStatus;
use crate::native::Native;
use crate::options::{Model, Options};
use crate::rdpmc::{self, Quirks};
use crate::{host, kick};

/// What [`VmPmu::attach`] has to know. Start from [`VmConfig::new`].
#[derive(Clone)]
#[non_exhaustive]
pub struct VmConfig {
    /// How many vCPUs the VM will have.
    pub vcpus: u8,
    /// With `None` the guest has no PMU, though the host can still trace it.
    pub options: Option<Options>,
    /// Whether the guest is Linux, as it is by default. Knowing that saves VM exits.
    pub is_linux: bool,
    /// A lease that has taken nothing yet. Without one the built-in limits hold.
    pub lease: Option<Arc<Lease>>,
    /// For a restored guest: what [`VmPmu::layout`] gave when it was saved.
    pub layout: Option<Layout>,
    /// Where translated code may go. Without it, followed programs run about a hundred times slower.
    pub code_cache: Option<CachePlace>,
}

impl VmConfig {
    /// A Linux guest with no lease.
    pub fn new(vcpus: u8, options: Option<Options>) -> Self {
        Self {
            vcpus,
            options,
            is_linux: true,
            lease: None,
            layout: None,
            code_cache: None,
        }
    }
}

/// What a snapshot must keep of the VM's vPMU, beside each vCPU's: the patches in the guest's RAM.
#[derive(Serialize, Deserialize)]
#[serde(transparent)]
pub struct VmPmuState(Vec<SavedHook>);

/// The vPMU of one VM. Any thread may use it.
#[derive(Default)]
pub struct VmPmu {
    pub(crate) is_linux: bool,
    pub(crate) emulated: Option<EmulatedPmu>,
    native: Option<Arc<Native>>,
    pub(crate) lease: Option<VmLease>,
    pub(crate) hooks: Hooks,
    pub(crate) follow: follow::Shared,
}

impl VmPmu {
    /// Prepares a VM that has no vCPU yet, and edits `cpuid`, which is what
    /// [KVM supports](crate::cpuid::supported). It also installs the handlers of the vPMU's signals.
    pub fn attach(kvm: &Kvm, vm: &Arc<VmFd>, cpuid: &mut Cpuid, config: VmConfig) -> Result<Self> {
        let (lease, is_linux) = (config.lease.as_deref(), config.is_linux);
        let mut pmu = Self {
            is_linux,
            ..Self::default()
        };
        hooks::hide_conflicting_features(cpuid);
        match &config.options {
            Some(options) if options.model == Some(Model::Native) => {
                pmu.native = Some(Native::attach(options, lease, kvm, vm, cpuid)?);
            }
            options => {
                cpuid.hide_pmu();
                host::disable_kvms_pmu(vm)?;
                if let Some(options) = options {
                    pmu.emulated = EmulatedPmu::attach(
                        options,
                        config.layout,
                        lease,
                        is_linux,
                        (kvm, vm),
                        cpuid,
                    )?;
                }
            }
        }
        // KVM's own PMU would count the translations' instructions as the guest's.
        if let (Some(place), None) = (config.code_cache, &pmu.native) {
            pmu.follow.cache = CodeCache::new(vm, cpuid, place, config.vcpus)?;
        }
        // The lease may kick a vCPU at any time.
        kick::install_handler()?;
        pmu.lease =
            (config.lease).map(|lease| VmLease::new(lease, config.vcpus, pmu.native.clone()));
        Ok(pmu)
    }

    /// What it means that `KVM_CREATE_VCPU` has failed, if the vPMU is the cause.
    pub fn explain_failed_vcpu(&self, error: kvm_ioctls::Error) -> Option<Error> {
        let is_mediated = self.native.is_some() && vpmu_source::is_kvms_vpmu_mediated();
        (is_mediated && error.errno() == libc::EBUSY).then_some(Error::PmuInUse)
    }

    /// Sets a new vCPU's MSRs. Call it after its CPUID and IA32_MISC_ENABLE have been set.
    pub fn prepare(&self, vcpu: &VcpuFd) -> Result<()> {
        self.emulated.iter().try_for_each(|pmu| pmu.prepare(vcpu))?;
        self.native.iter().try_for_each(|pmu| pmu.prepare(vcpu))
    }

    /// Its counts of interrupts and losses so far. `None` if the guest has no PMU.
    pub fn status(&self) -> Option<VpmuStatus> {
        let native = || self.native.as_deref().map(Native::status);
        self.emulated
            .as_ref()
            .map(EmulatedPmu::status)
            .or_else(native)
    }

    /// Options that ask for this very vPMU, with nothing left to the host's choice.
    pub fn options(&self) -> Option<Options> {
        let native = || self.native.as_deref().map(Native::options);
        self.emulated
            .as_ref()
            .map(EmulatedPmu::options)
            .or_else(native)
    }

    /// The counters of the `intel` or `amd` model.
    pub fn layout(&self) -> Option<Layout> {
        self.emulated.as_ref()?.layout()
    }

    /// Whether each vCPU has PMU state of ours, rather than KVM's or none.
    pub fn is_emulated(&self) -> bool {
        self.emulated.is_some()
    }

    /// Whether RDPMC reads zero outside a Linux kernel, because [KVM answers it](crate::kvm_answers_rdpmc).
    pub fn misses_rdpmc(&self) -> bool {
        self.emulated.as_ref().is_some_and(|pmu| pmu.misses_rdpmc)
    }

    /// Whether RDPMC always works in user mode. That is known once the guest's PMU driver is up.
    pub fn serves_user_rdpmc(&self) -> bool {
        // While one vCPU steps through an unknown prologue, other vCPUs' faults are not caught.
        let is_hooked = (self.hooks.for_rdpmc()).is_some_and(|hook| hook.has_known_prologue());
        self.native.is_some() || is_hooked && self.is_emulated() && !self.misses_rdpmc()
    }

    /// `None` unless the model has RDPMC.
    pub(crate) fn rdpmc_quirks(&self) -> Option<Quirks> {
        let Shape::Registers {
            is_intel_on_amd, ..
        } = self.emulated.as_ref()?.shape
        else {
            return None;
        };
        Some(Quirks {
            is_linux: self.is_linux,
            guards_cstar: self.is_linux && is_intel_on_amd,
            rewrites_ahead: self.is_linux && self.misses_rdpmc(),
        })
    }

    /// Every vCPU must be [between two instructions](crate::VcpuPmu::is_between_instructions).
    pub fn save(&self) -> VmPmuState {
        VmPmuState(self.hooks.save())
    }

    /// Call it when the guest's RAM and its vCPUs' registers are back, and before any vCPU runs.
    pub fn restore(
        &self,
        state: &VmPmuState,
        memory: &GuestMemoryMmap,
        boot_vcpu: &VcpuFd,
    ) -> Result<()> {
        self.hooks.restore(&state.0);
        match self
            .rdpmc_quirks()
            .is_some_and(|quirks| quirks.rewrites_ahead)
        {
            true => rdpmc::rewrite_after_restore(&self.hooks, memory, boot_vcpu),
            false => Ok(()),
        }
    }

    /// Forgets a guest that is about to boot again. [Reset](crate::VcpuPmu::reset) its vCPUs first.
    pub fn reset(&self) {
        self.hooks.restore(&[]);
        self.follow.reset();
    }

    /// What is known of the guest's kernel. The follower and profilers share it.
    pub fn inspector(&self) -> Arc<Inspector> {
        self.follow.inspector()
    }

    /// Each vCPU's last branches, if the VM has ended during a trace.
    pub fn last_branches(&self) -> Vec<LastBranch> {
        self.follow.last_branches()
    }

    /// The state of its lease.
    pub fn lease(&self) -> Option<LeaseStatus> {
        self.lease.as_ref().map(VmLease::status)
    }

    /// How much of the guest its tenant's quota lets the host's profiler read.
    pub fn introspect(&self) -> Introspect {
        (self.lease.as_ref()).map_or(Introspect::Full, |it| it.lease.terms().limits.introspect)
    }

    /// Puts a look into the guest, or its refusal, in the broker's audit log.
    pub fn audit(&self, kind: NoticeKind, detail: String) {
        match (&self.lease, kind) {
            (Some(vm), NoticeKind::Denied) => vm.refuse_profiler(detail),
            (Some(vm), kind) => vm.lease.notice(kind, detail),
            (None, _) => {}
        }
    }
}

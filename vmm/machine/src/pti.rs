//! Whether a Linux guest will turn page-table isolation on. It then has no driver for BTS.

use kvm_ioctls::VcpuFd;

use crate::error::Result;
use crate::vcpu_state::MSR_ARCH_CAPABILITIES;

const RDCL_NO: u64 = 1;

pub(crate) const NO_BTS: &str = "the guest will have no intel_bts: Linux leaves it out under \
    page-table isolation, which it turns on against Meltdown; take model=paravirt or, if the \
    guest's kernel has no secrets from its programs, add pti=off to its command line";

/// For a guest that takes its CPU for Intel's.
pub(crate) fn is_expected(cmdline: &str, vcpu: &VcpuFd) -> Result<bool> {
    let capabilities = vpmu_kvm::msr::get(vcpu, MSR_ARCH_CAPABILITIES)?;
    Ok(is_chosen(cmdline, capabilities & RDCL_NO == 0))
}

fn is_chosen(cmdline: &str, has_meltdown: bool) -> bool {
    let words = cmdline.split_whitespace().take_while(|&word| word != "--");
    let choice = |word| match word {
        "pti=on" => Some(true),
        "pti=off" | "nopti" | "mitigations=off" => Some(false),
        _ => None,
    };
    words.filter_map(choice).last().unwrap_or(has_meltdown)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_command_line_overrules_the_cpu() {
        assert!(is_chosen("quiet", true) && !is_chosen("quiet", false));
        assert!(is_chosen("nopti pti=on", false) && !is_chosen("mitigations=off", true));
        assert!(is_chosen("ro -- pti=off", true));
    }
}

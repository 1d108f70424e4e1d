//! A branch as a line of text.

use std::path::Path;

use tallyvm_machine::LastBranch;
use vpmu_capture::Namer;
use vpmu_profile::inert;

/// One end of a branch.
pub(super) fn place(address: u64, function: Option<&str>) -> String {
    const LONGEST_NAME: usize = 512;
    format!(
        "{address:x} {:.LONGEST_NAME$}",
        inert(function.unwrap_or("[unknown]"))
    )
}

/// What a crashed guest's vCPUs did last, oldest first.
pub(crate) fn last_branches(branches: &[LastBranch], bare_kernel: Option<&Path>) -> Vec<String> {
    let mut namer = Namer::new(Vec::new(), bare_kernel).ok();
    let mut end = |address, function: &Option<String>| {
        let function = function
            .clone()
            .or_else(|| namer.as_mut()?.function(&[], address));
        place(address, function.as_deref())
    };
    let line = |LastBranch {
                    vcpu,
                    branch,
                    functions: [from, to],
                }: &LastBranch| {
        format!(
            "vcpu{vcpu} {} => {}",
            end(branch.from, from),
            end(branch.to, to)
        )
    };
    branches.iter().map(line).collect()
}

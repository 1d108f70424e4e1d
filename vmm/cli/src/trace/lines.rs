//! A branch as a line of text.

use tallyvm_machine::LastBranch;
use vpmu_profile::inert;

use crate::profiler::RemoteNamer;

/// One end of a branch.
pub(super) fn place(address: u64, function: Option<&str>) -> String {
    const LONGEST_NAME: usize = 512;
    format!(
        "{address:x} {:.LONGEST_NAME$}",
        inert(function.unwrap_or("[unknown]"))
    )
}

/// What a crashed guest's vCPUs did last, oldest first.
pub(crate) fn last_branches(
    branches: &[LastBranch],
    mut namer: Option<RemoteNamer>,
) -> Vec<String> {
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

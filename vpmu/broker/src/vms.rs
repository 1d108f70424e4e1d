//! What each VM has used on this host. Unlike a tenant's usage, it is kept only in memory.

use std::collections::BTreeMap;
use std::time::Instant;

use vpmu_lease::Usage;

/// For each tenant. Those that ended first are forgotten.
const MOST_ENDED: usize = 256;

/// All VMs of one name: one that reconnects or is started again goes on where it was.
#[derive(Default)]
pub(crate) struct VmAccount {
    pub(crate) total: Usage,
    /// Their IDs among the tenant's leases.
    pub(crate) leases: Vec<u64>,
    /// `None` while one runs.
    pub(crate) ended: Option<Instant>,
}

/// One tenant's, by name.
#[derive(Default)]
pub(crate) struct Vms(pub(crate) BTreeMap<String, VmAccount>);

impl Vms {
    pub(crate) fn join(&mut self, name: &str, lease: u64) {
        let account = self.0.entry(name.into()).or_default();
        account.leases.push(lease);
        account.ended = None;
    }

    pub(crate) fn add(&mut self, name: &str, usage: Usage) {
        if let Some(account) = self.0.get_mut(name) {
            account.total = account.total.plus(usage);
        }
    }

    pub(crate) fn leave(&mut self, name: &str, lease: u64, now: Instant) {
        if let Some(account) = self.0.get_mut(name) {
            account.leases.retain(|&other| other != lease);
            account.ended = account.leases.is_empty().then_some(now);
        }
        let ended = (self.0.iter()).filter_map(|(name, account)| Some((account.ended?, name)));
        if ended.clone().count() > MOST_ENDED
            && let Some(oldest) = ended.min().map(|(_, name)| name.clone())
        {
            self.0.remove(&oldest);
        }
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    #[test]
    fn only_the_vms_that_ended_longest_ago_are_forgotten() {
        let (mut vms, start) = (Vms::default(), Instant::now());
        vms.join("lasting", 0);
        for id in 1..1000 {
            vms.join(&id.to_string(), id);
            vms.leave(&id.to_string(), id, start + Duration::from_secs(id));
        }
        assert_eq!(vms.0.len(), MOST_ENDED + 1);
        assert_eq!(
            ["lasting", "744", "743"].map(|it| vms.0.contains_key(it)),
            [true, true, false]
        );
    }
}

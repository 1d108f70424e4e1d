//! What each tenant has used.
//!
//! A host stores only its own running totals, so writing them twice counts nothing twice.

use std::collections::{BTreeMap, BTreeSet};
use std::time::{SystemTime, UNIX_EPOCH};

use serde::{Deserialize, Serialize};
use vpmu_lease::Usage;

/// Days of UTC since 1970.
pub(crate) fn today() -> u64 {
    let now = SystemTime::now().duration_since(UNIX_EPOCH);
    now.unwrap_or_default().as_secs() / (24 * 60 * 60)
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Account {
    pub(crate) total: Usage,
    day: u64,
    today: Usage,
}

impl Account {
    pub(crate) fn on(&self, day: u64) -> Usage {
        if self.day == day {
            self.today
        } else {
            Usage::default()
        }
    }

    pub(crate) fn plus(self, other: Self, day: u64) -> Self {
        Self {
            total: self.total.plus(other.total),
            today: self.on(day).plus(other.on(day)),
            day,
        }
    }
}

#[derive(Default)]
pub(crate) struct Ledger {
    pub(crate) here: BTreeMap<String, Account>,
    /// The sum of the other hosts', as last read.
    pub(crate) elsewhere: BTreeMap<String, Account>,
    pub(crate) unsaved: BTreeSet<String>,
}

impl Ledger {
    pub(crate) fn add(&mut self, tenant: &str, usage: Usage, day: u64) {
        if usage == Usage::default() {
            return;
        }
        let account = self.here.entry(tenant.into()).or_default();
        let (total, today) = (usage, usage);
        *account = account.plus(Account { total, day, today }, day);
        self.unsaved.insert(tenant.into());
    }

    /// On all hosts.
    pub(crate) fn account(&self, tenant: &str, day: u64) -> Account {
        let [here, elsewhere] =
            [&self.here, &self.elsewhere].map(|all| all.get(tenant).copied().unwrap_or_default());
        here.plus(elsewhere, day)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_new_day_starts_from_nothing() {
        let samples = |samples| Usage {
            samples,
            ..Default::default()
        };
        let mut ledger = Ledger::default();
        ledger.add("a", samples(5), 1);
        ledger.elsewhere = ledger.here.clone();
        assert_eq!(ledger.account("a", 1).on(1), samples(10));
        ledger.add("a", samples(2), 2);
        let account = ledger.account("a", 2);
        assert_eq!((account.total, account.on(2)), (samples(12), samples(2)));
    }
}

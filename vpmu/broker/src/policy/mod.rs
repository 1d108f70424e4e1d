//! The policy: a file, and on top of it the keys that `quota set` has overridden.

mod file;
mod keys;
#[cfg(test)]
mod tests;

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;

use serde::{Deserialize, Serialize};
use vpmu_lease::protocol::{HostLimits, TenantView};

pub use file::named_socket;
pub(crate) use file::read;
use keys::Value;

/// What is wrong with a policy.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub struct Error {
    line: Option<usize>,
    message: String,
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.line
            .map_or(Ok(()), |line| write!(f, "line {line}: "))?;
        f.write_str(&self.message)
    }
}

impl From<String> for Error {
    fn from(message: String) -> Self {
        let line = None;
        Self { line, message }
    }
}

#[derive(Debug, Default, PartialEq)]
pub(crate) struct Policy {
    pub(crate) host: HostLimits,
    pub(crate) tenants: BTreeMap<String, TenantView>,
}

impl Policy {
    /// In words. It is empty if there are none.
    fn changes_from(&self, before: &Self) -> String {
        let names: BTreeSet<_> = self.tenants.keys().chain(before.tenants.keys()).collect();
        let of_tenants = names.into_iter().filter_map(|name| {
            match (before.tenants.get(name), self.tenants.get(name)) {
                (None, _) => Some(format!("adds {name}")),
                (_, None) => Some(format!("removes {name}")),
                (old, new) => (old != new).then(|| format!("changes {name}")),
            }
        });
        let of_host = (self.host != before.host).then(|| "changes [host]".into());
        Vec::from_iter(of_host.into_iter().chain(of_tenants)).join(", ")
    }

    /// What to tell someone who has named a tenant that is not there.
    pub(crate) fn no_such(&self, tenant: &str) -> String {
        let near = keys::nearest(tenant, self.tenants.keys().map(String::as_str));
        let hint = near.map_or("".into(), |name| format!(" (did you mean {name}?)"));
        format!("the policy has no tenant {}{hint}", keys::quoted(tenant))
    }
}

/// The policy as it is stored.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Source {
    pub(crate) file: String,
    /// By tenant and key.
    overrides: BTreeMap<String, BTreeMap<String, String>>,
}

impl Source {
    pub(crate) fn of(file: String) -> Self {
        let overrides = BTreeMap::new();
        Self { file, overrides }
    }

    pub(crate) fn compile(&self) -> Result<Policy, Error> {
        let (mut policy, defaults) = file::parse(&self.file)?;
        for (name, values) in &self.overrides {
            // Other overrides do not keep a tenant that has left the file.
            if values.contains_key("users") || values.contains_key("groups") {
                (policy.tenants.entry(name.clone())).or_insert_with(|| defaults.clone());
            }
            if let Some(tenant) = policy.tenants.get_mut(name) {
                for (key, value) in values {
                    keys::set(tenant, key, &Value::Word(value.clone()))?;
                }
                tenant.overridden = values.keys().cloned().collect();
            }
        }
        Ok(policy)
    }

    /// Says what that changes. A tenant that has left the file is gone, whoever its users were set to.
    pub(crate) fn replace_file(&mut self, file: &str) -> Result<String, Error> {
        let (before, was_listed) = (self.compile()?, file::parse(&self.file)?.0.tenants);
        let is_listed = file::parse(file)?.0.tenants;
        self.file = file.into();
        self.overrides.retain(|name, values| {
            if was_listed.contains_key(name) && !is_listed.contains_key(name) {
                values.retain(|key, _| key != "users" && key != "groups");
            }
            !values.is_empty()
        });
        Ok(self.compile()?.changes_from(&before))
    }

    /// An empty value takes an override back. After an error, it is not to be kept.
    pub(crate) fn set(&mut self, tenant: &str, values: &[(String, String)]) -> Result<(), Error> {
        let tenant = keys::tenant_name(tenant)?;
        let overrides = self.overrides.entry(tenant.clone()).or_default();
        let was_known = !overrides.is_empty();
        for (key, value) in values {
            let key = keys::find(key, &keys::OF_A_TENANT)?;
            match value.trim() {
                "" => overrides.remove(key),
                value => overrides.insert(key.into(), value.into()),
            };
        }
        self.overrides.retain(|_, values| !values.is_empty());
        let policy = self.compile()?;
        let only_takes_back = values.iter().all(|(_, value)| value.trim().is_empty());
        if policy.tenants.contains_key(&tenant) || was_known && only_takes_back {
            return Ok(());
        }
        if ["host", "defaults"].contains(&&*tenant) {
            return Err(
                format!("[{tenant}] is no tenant; change it in the file, and send SIGHUP").into(),
            );
        }
        Err(format!("{}; to add it, set its users too", policy.no_such(&tenant)).into())
    }
}

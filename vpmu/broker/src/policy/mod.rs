//! The policy: a file, and on top of it the keys that `quota set` has overridden.

mod file;
mod keys;
#[cfg(test)]
mod tests;

use std::collections::BTreeMap;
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
        Err(format!("{}; to add it, set its users too", policy.no_such(&tenant)).into())
    }
}

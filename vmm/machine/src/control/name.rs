//! A VM's name, which is safe in a path, on a terminal and in a folded stack.

use std::fmt;
use std::hash::{BuildHasher, RandomState};
use std::str::FromStr;

use serde::Serialize;

use super::Error;

/// A VM's name. It is unique among one user's running VMs.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
pub struct Name(String);

impl Name {
    /// With this, a socket's path still fits a `sockaddr_un`.
    pub(super) const MAX_LEN: usize = 63;

    pub(super) fn random() -> Self {
        Self(format!("vm-{:04x}", RandomState::new().hash_one(()) as u16))
    }
}

impl FromStr for Name {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        let allowed = |c: char| c.is_ascii_alphanumeric() || matches!(c, '.' | '_' | '-');
        let valid = text.len() <= Self::MAX_LEN
            && text.starts_with(|c: char| c.is_ascii_alphanumeric())
            && text.chars().all(allowed);
        valid.then(|| Self(text.into())).ok_or(Error::BadName)
    }
}

impl fmt::Display for Name {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

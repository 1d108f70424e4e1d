//! The vPMU's options as a [`Config`](crate::Config) holds them.
//!
//! Programs build this struct field by field, so it cannot grow. [`Options`] can.

use std::fmt;
use std::str::FromStr;

use vpmu_core::Identity;
use vpmu_kvm::{Model, OnLoss, Options, ParseError, SourceKind};

/// The basic [`Options`] of a vPMU. [`Extras`](crate::Extras) takes all.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[expect(missing_docs, reason = "`Options` describes each field")]
pub struct VpmuOptions {
    pub model: Option<Model>,
    pub source: Option<SourceKind>,
    pub counters: Option<u8>,
    pub cpu: Option<Identity>,
    pub bts: Option<bool>,
    pub only_steps: bool,
    pub on_loss: OnLoss,
}

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum Error {
    #[error(transparent)]
    Parse(#[from] ParseError),
    #[error("VpmuOptions cannot hold all of `{0}`; use vpmu_kvm::Options and Machine::with_extras")]
    NotBasic(Options),
}

impl VpmuOptions {
    /// The options, for `--help`.
    pub const HELP: &str = Options::HELP;

    pub(crate) fn basic_part_of(all: &Options) -> Self {
        Self {
            model: all.model,
            source: all.source,
            counters: all.counters,
            cpu: all.cpu,
            bts: all.bts,
            only_steps: all.only_steps,
            on_loss: all.on_loss,
        }
    }
}

impl From<&VpmuOptions> for Options {
    fn from(basic: &VpmuOptions) -> Self {
        let mut all = Self::default();
        VpmuOptions {
            model: all.model,
            source: all.source,
            counters: all.counters,
            cpu: all.cpu,
            bts: all.bts,
            only_steps: all.only_steps,
            on_loss: all.on_loss,
        } = basic.clone();
        all
    }
}

impl fmt::Display for VpmuOptions {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        Options::from(self).fmt(f)
    }
}

impl FromStr for VpmuOptions {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        let all = text.parse()?;
        let basic = Self::basic_part_of(&all);
        if Options::from(&basic) != all {
            return Err(Error::NotBasic(all));
        }
        Ok(basic)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_option_is_kept_or_refused() {
        let text =
            "model=intel,source=exact,counters=2,cpu=skylake,bts=off,follow=step,on-loss=fail";
        assert_eq!(text.parse::<VpmuOptions>().unwrap().to_string(), text);
        let newer = "cpu=host".parse::<VpmuOptions>();
        assert!(matches!(newer, Err(Error::NotBasic(_))));
    }
}

//! What the environment asks of a lab's CPU: skid, a faulty PMU, or another model number.

use std::{env, io};

use super::qemu::Error;

pub(super) const SKID_VAR: &str = "TALLYVM_LAB_SKID";
const FAULT_VAR: &str = "TALLYVM_LAB_FAULT";
const SIGNATURE_VAR: &str = "TALLYVM_LAB_SIGNATURE";

/// The emulators number these from 1.
const FAULTS: [&str; 3] = ["miscount", "no-pmi", "ignore-guest-only"];

/// A CPU's family, model and stepping, as in EAX of CPUID leaf 1.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Signature(pub(super) u32);

impl Signature {
    const RESERVED: u32 = 0xf000_f000;

    fn parse(text: &str) -> Option<Self> {
        let text = text.trim().to_ascii_lowercase();
        let eax = u32::from_str_radix(text.trim_start_matches("0x"), 16).ok()?;
        Some(Self(eax)).filter(|it| eax & Self::RESERVED == 0 && it.family() >= 6)
    }

    pub(super) fn family(self) -> u32 {
        (self.0 >> 8 & 0xf) + (self.0 >> 20)
    }

    pub(super) fn model(self) -> u32 {
        self.0 >> 4 & 0xf | self.0 >> 12 & 0xf0
    }

    pub(super) fn stepping(self) -> u32 {
        self.0 & 0xf
    }
}

/// How a lab with a PMU differs from its usual self.
#[derive(Clone, Copy, Debug)]
pub(super) struct Quirks {
    /// Instructions by which a PMI is late.
    pub(super) skid: u32,
    /// The number of one of [`FAULTS`], or 0.
    pub(super) fault: usize,
    pub(super) signature: Option<Signature>,
}

impl Quirks {
    pub(super) fn from_env() -> Result<Self, Error> {
        let fault = |text: &str| Some(FAULTS.iter().position(|name| *name == text)? + 1);
        let wrong = |name: &str, wanted: &str, text: String| {
            let why = format!("{name} must be {wanted}, not {text:?}");
            Error::Spawn("the lab".into(), io::Error::other(why))
        };
        let faults = format!("one of {}", FAULTS.join(", "));
        let signatures = "EAX of CPUID leaf 1 in hexadecimal, such as 906a3";
        Ok(Self {
            skid: (variable(SKID_VAR, |text| text.parse().ok()).map_err(Error::Skid)?).unwrap_or(0),
            fault: variable(FAULT_VAR, fault)
                .map_err(|text| wrong(FAULT_VAR, &faults, text))?
                .unwrap_or(0),
            signature: variable(SIGNATURE_VAR, Signature::parse)
                .map_err(|text| wrong(SIGNATURE_VAR, signatures, text))?,
        })
    }
}

/// The variable's value if it is set, or else the text that `parse` refused.
fn variable<T>(name: &str, parse: impl Fn(&str) -> Option<T>) -> Result<Option<T>, String> {
    let text = env::var_os(name).filter(|text| !text.is_empty());
    let text = text.map(|text| text.to_string_lossy().into_owned());
    text.map(|text| parse(&text).ok_or(text)).transpose()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn signatures_are_read_as_cpuid_gives_them() {
        let parts =
            |text| Signature::parse(text).map(|it| (it.family(), it.model(), it.stepping()));
        assert_eq!(parts("906a3"), Some((6, 0x9a, 3)));
        assert_eq!(parts("0X00B40F40"), Some((0x1a, 0x44, 0)));
        for wrong in ["", "zen", "9a", "f00906a3", "1906a3000"] {
            assert_eq!(parts(wrong), None, "{wrong}");
        }
    }
}

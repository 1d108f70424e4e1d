//! The options of a vPMU, and their text form.

use std::fmt;
use std::str::FromStr;

use vpmu_core::{Identity, Layout, Vendor, paravirt};

/// The PMU that the guest sees.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Model {
    /// A vendor's registers, for the guest's stock driver.
    Registers(Vendor),
    /// A page and a doorbell, for tallyvm's own.
    Paravirt,
    /// KVM's own.
    Native,
}

impl fmt::Display for Model {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(name_of(MODELS, *self))
    }
}

/// Where counts come from.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum SourceKind {
    /// The host's counters.
    Hardware,
    /// The vCPU's run time, which gives cycles only.
    Clock,
    /// A follower of its instructions, which gives those and branches.
    Exact,
}

impl fmt::Display for SourceKind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(name_of(SOURCES, *self))
    }
}

/// What to do when a count falls short of the truth.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum OnLoss {
    /// Say so, and go on.
    #[default]
    Warn,
    /// Say so, and end the machine.
    Fail,
}

/// The vPMU that the user asked for. What is `None` is chosen to suit the host.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Options {
    /// The PMU that the guest sees.
    pub model: Option<Model>,
    /// Where counts come from.
    pub source: Option<SourceKind>,
    /// How many general counters the guest sees.
    pub counters: Option<u8>,
    /// The CPU that the guest is told it has.
    pub cpu: Option<Identity>,
    /// Whether it is told the host's model number even if that promises another PMU.
    pub keeps_cpu: bool,
    /// Whether the guest can trace its branches.
    pub bts: Option<bool>,
    /// Whether its samples can have branch stacks.
    pub lbr: bool,
    /// Whether a follower is to have the CPU run every instruction, as a reference.
    pub only_steps: bool,
    /// What a loss leads to.
    pub on_loss: OnLoss,
}

const KEYS: [&str; 8] = [
    "model", "source", "counters", "cpu", "bts", "lbr", "follow", "on-loss",
];
const MODELS: &[(&str, Model)] = &[
    ("intel", Model::Registers(Vendor::Intel)),
    ("amd", Model::Registers(Vendor::Amd)),
    ("paravirt", Model::Paravirt),
    ("native", Model::Native),
];
const SOURCES: &[(&str, SourceKind)] = &[
    ("hardware", SourceKind::Hardware),
    ("clock", SourceKind::Clock),
    ("exact", SourceKind::Exact),
];
const CPUS: &[(&str, Option<Identity>)] = &[
    ("host", None),
    ("skylake", Some(Identity::Skylake)),
    ("sapphire-rapids", Some(Identity::SapphireRapids)),
];
const SWITCH: &[(&str, bool)] = &[("on", true), ("off", false)];
const ON_LOSS: &[(&str, OnLoss)] = &[("warn", OnLoss::Warn), ("fail", OnLoss::Fail)];

/// Why the options make no sense.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
#[expect(missing_docs, reason = "each message says it")]
pub enum ParseError {
    #[error("there is no vPMU option {0:?}; {1}")]
    Key(String, Choices),
    #[error("{0} cannot be {1:?}; {2}")]
    Value(&'static str, String, Choices),
    #[error("{0} is given twice; keep one")]
    Repeated(&'static str),
    #[error(
        "counters={0} is out of range; the intel model has 2 to 8, amd 1 to 6, and paravirt 1 to 16"
    )]
    Counters(String),
    #[error(
        "that cpu= names an Intel CPU, and goes with the intel model only; leave one of them out"
    )]
    CpuOfOtherVendor,
    #[error("the amd model has no branch trace store; take model=intel or model=paravirt")]
    NoBts,
    #[error(
        "the intel model has branch stacks only as Skylake; leave cpu= out, or take model=paravirt"
    )]
    NoLbr,
    #[error("model=native leaves the PMU to KVM, so {0} does not apply; leave one of them out")]
    NotNative(&'static str),
}

/// What could have been typed instead.
#[derive(Debug, PartialEq, Eq)]
pub struct Choices {
    all: Vec<&'static str>,
    nearest: Option<&'static str>,
}

impl Choices {
    fn new(typed: &str, all: Vec<&'static str>) -> Self {
        let distance = |name: &&str| strsim::damerau_levenshtein(typed, name);
        let nearest = all.iter().copied().min_by_key(distance);
        let nearest = nearest.filter(|name| distance(name) <= 2.min(name.len() / 2));
        Self { all, nearest }
    }
}

impl fmt::Display for Choices {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.nearest {
            Some(name) => write!(f, "did you mean `{name}`?"),
            None => write!(f, "choose from: {}", self.all.join(", ")),
        }
    }
}

fn choose<T: Copy>(
    key: &'static str,
    typed: &str,
    table: &[(&'static str, T)],
) -> Result<T, ParseError> {
    let found = table.iter().find(|(name, _)| *name == typed);
    found.map(|&(_, value)| value).ok_or_else(|| {
        let names = table.iter().map(|&(name, _)| name).collect();
        ParseError::Value(key, typed.into(), Choices::new(typed, names))
    })
}

fn name_of<T: PartialEq>(table: &[(&'static str, T)], value: T) -> &'static str {
    table
        .iter()
        .find(|(_, known)| *known == value)
        .map_or("", |(name, _)| name)
}

impl Options {
    /// The options, for `--help`.
    pub const HELP: &str = "\
Give the guest performance counters. OPTIONS are comma-separated:
  model=intel|amd|paravirt|native
                                 the PMU that the guest sees [default: the host's vendor]
  source=hardware|clock|exact    where counts come from [default: hardware, else clock]
  counters=N                     general counters per vCPU [default: what the host has free]
  cpu=host|skylake|sapphire-rapids
                                 the CPU model that the guest sees, and perf names events by
                                 [default: the host's, but a generic one from Ice Lake on;
                                 with source=exact, one that rr knows]
  bts=on|off                     let the guest trace branches [default: on, but amd has none]
  lbr=on|off                     branch stacks, for perf record -b and -j [default: off]
  follow=fast|step               how traced code is run; step is a reference [default: fast]
  on-loss=warn|fail              when a count is short or an estimate [default: warn]";

    /// The model that the options name or imply.
    pub(crate) fn implied_model(&self) -> Option<Model> {
        let vendor = self
            .cpu
            .map(Identity::vendor)
            .or((self.bts == Some(true)).then_some(Vendor::Intel));
        self.model.or(vendor.map(Model::Registers))
    }

    pub(crate) fn check(&self, model: Model) -> Result<(), ParseError> {
        if self
            .cpu
            .is_some_and(|cpu| Model::Registers(cpu.vendor()) != model)
        {
            return Err(ParseError::CpuOfOtherVendor);
        }
        if self.bts == Some(true) && model == Model::Registers(Vendor::Amd) {
            return Err(ParseError::NoBts);
        }
        if self.lbr && self.cpu == Some(Identity::SapphireRapids) {
            return Err(ParseError::NoLbr);
        }
        let only_ours = [
            ("source=", self.source.is_some()),
            ("bts=on", self.bts == Some(true)),
            ("lbr=on", self.lbr),
            ("follow=step", self.only_steps),
            ("on-loss=fail", self.on_loss == OnLoss::Fail),
        ];
        let range = match model {
            Model::Native => match only_ours.into_iter().find(|&(_, is_given)| is_given) {
                Some((option, _)) => return Err(ParseError::NotNative(option)),
                None => 1..=u8::MAX,
            },
            Model::Registers(vendor) => Layout::general_range(vendor),
            Model::Paravirt => 1..=paravirt::MAX_COUNTERS,
        };
        match self.counters {
            Some(count) if !range.contains(&count) => Err(ParseError::Counters(count.to_string())),
            _ => Ok(()),
        }
    }
}

/// As [`FromStr`] reads them.
impl fmt::Display for Options {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let values = [
            self.model.map(|model| model.to_string()),
            self.source.map(|source| source.to_string()),
            self.counters.map(|count| count.to_string()),
            (self.cpu.is_some() || self.keeps_cpu).then(|| name_of(CPUS, self.cpu).into()),
            self.bts.map(|bts| name_of(SWITCH, bts).into()),
            self.lbr.then(|| "on".into()),
            self.only_steps.then(|| "step".into()),
            (self.on_loss == OnLoss::Fail).then(|| "fail".into()),
        ];
        let given = KEYS
            .iter()
            .zip(values)
            .filter_map(|(key, value)| Some(format!("{key}={}", value?)));
        f.write_str(&Vec::from_iter(given).join(","))
    }
}

impl FromStr for Options {
    type Err = ParseError;

    fn from_str(text: &str) -> Result<Self, ParseError> {
        let mut options = Self::default();
        let mut seen = Vec::new();
        let text = text.to_ascii_lowercase().replace('_', "-");
        for option in text
            .split(',')
            .map(str::trim)
            .filter(|option| !option.is_empty())
        {
            let (key, value) = option.split_once('=').unwrap_or((option, ""));
            let (key, value) = (key.trim(), value.trim());
            let Some(key) = KEYS.into_iter().find(|known| *known == key) else {
                return Err(ParseError::Key(key.into(), Choices::new(key, KEYS.into())));
            };
            if seen.contains(&key) {
                return Err(ParseError::Repeated(key));
            }
            seen.push(key);
            match key {
                "model" => options.model = Some(choose(key, value, MODELS)?),
                "source" => options.source = Some(choose(key, value, SOURCES)?),
                "cpu" => {
                    options.cpu = choose(key, value, CPUS)?;
                    options.keeps_cpu = options.cpu.is_none();
                }
                "on-loss" => options.on_loss = choose(key, value, ON_LOSS)?,
                "bts" => options.bts = Some(choose(key, value, SWITCH)?),
                "lbr" => options.lbr = choose(key, value, SWITCH)?,
                "follow" => {
                    options.only_steps = choose(key, value, &[("fast", false), ("step", true)])?
                }
                _ => {
                    let count = value
                        .parse()
                        .map_err(|_| ParseError::Counters(value.escape_debug().to_string()))?;
                    options.counters = Some(count);
                }
            }
        }
        // With no model named, the host will decide; refuse now only what suits neither.
        match options.implied_model() {
            Some(model) => options.check(model)?,
            None => options
                .check(Model::Registers(Vendor::Intel))
                .or_else(|_| options.check(Model::Registers(Vendor::Amd)))?,
        }
        Ok(options)
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    fn complaint(text: &str) -> String {
        text.parse::<Options>().unwrap_err().to_string()
    }

    #[test]
    fn reads_options_as_people_type_them() {
        let expected = Options {
            model: Some(Model::Registers(Vendor::Amd)),
            source: Some(SourceKind::Clock),
            counters: Some(3),
            on_loss: OnLoss::Fail,
            ..Default::default()
        };
        assert_eq!(
            "Model=AMD, source = clock,counters=3,on_loss=fail,".parse(),
            Ok(expected)
        );
        assert_eq!("".parse(), Ok(Options::default()));
        let all = "model=intel,source=exact,counters=2,cpu=skylake,bts=off,lbr=on,follow=step,on-loss=fail";
        for text in [all, "model=paravirt,cpu=host"] {
            assert_eq!(text.parse::<Options>().unwrap().to_string(), text);
        }
    }

    #[test]
    fn mistakes_get_a_remedy() {
        assert!(complaint("modle=amd").ends_with("did you mean `model`?"));
        assert!(complaint("source=hardwear").ends_with("did you mean `hardware`?"));
        assert!(complaint("model=arm64").ends_with("choose from: intel, amd, paravirt, native"));
        assert!(complaint("model=native,source=clock").contains("source= does not apply"));
        assert!(complaint("model=amd,counters=7").contains("1 to 6"));
        assert!(complaint("model=paravirt,counters=17").contains("1 to 16"));
        assert!(complaint("model=amd,bts=on").contains("model=intel"));
        assert!(complaint("cpu=sapphire-rapids,lbr=on").contains("only as Skylake"));
        assert!(complaint("counters=many").contains("2 to 8"));
        assert!(complaint("model=amd,model=intel").contains("twice"));
        assert!(complaint("model=amd,cpu=skylake").contains("Intel CPU"));
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn complaints_are_inert_text(text in "(model|counters|cpu|[=,\u{1b}\n9é])*") {
            if let Err(error) = text.parse::<Options>() {
                prop_assert!(!error.to_string().contains(char::is_control));
            }
        }
    }
}

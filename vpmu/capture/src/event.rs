//! The events that can be sampled or counted, and how each is confined to a state.

use std::fmt;
use std::str::FromStr;
use std::sync::LazyLock;

use vpmu_perf::{CorePmu, Obstacle, Scope, abi};
use vpmu_profile::State;

use crate::Error;

/// Perf's generic events. The first name of each is the one that is shown.
const GENERIC: [(&str, u32); 10] = [
    ("cycles", abi::PERF_COUNT_HW_CPU_CYCLES),
    ("instructions", abi::PERF_COUNT_HW_INSTRUCTIONS),
    ("branches", abi::PERF_COUNT_HW_BRANCH_INSTRUCTIONS),
    ("branch-misses", abi::PERF_COUNT_HW_BRANCH_MISSES),
    ("cache-references", abi::PERF_COUNT_HW_CACHE_REFERENCES),
    ("cache-misses", abi::PERF_COUNT_HW_CACHE_MISSES),
    ("bus-cycles", abi::PERF_COUNT_HW_BUS_CYCLES),
    ("ref-cycles", abi::PERF_COUNT_HW_REF_CPU_CYCLES),
    ("cpu-cycles", abi::PERF_COUNT_HW_CPU_CYCLES),
    (
        "branch-instructions",
        abi::PERF_COUNT_HW_BRANCH_INSTRUCTIONS,
    ),
];

/// An event of the host's. It is parsed and shown as `perf` spells it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Event {
    /// One of perf's generic hardware events, by its number.
    Generic(u32),
    /// In the encoding of the host's CPU.
    Raw(u64),
    /// Nanoseconds on a CPU.
    Clock,
}

/// The part of a thread's work that one perf event sees.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Part {
    GuestUser,
    GuestKernel,
    OutsideGuests,
    /// The clock cannot be confined. Its samples say where they landed.
    Everything,
}

impl Event {
    pub(crate) const CYCLES: Self = Self::Generic(abi::PERF_COUNT_HW_CPU_CYCLES);
    pub(crate) const INSTRUCTIONS: Self = Self::Generic(abi::PERF_COUNT_HW_INSTRUCTIONS);

    /// Cycles and instructions, or else the clock. The first is the one to sample.
    pub(crate) fn defaults() -> Result<Vec<Self>, Error> {
        match Self::CYCLES.open(Part::GuestKernel, Scope::Caller, |_| ()) {
            Ok(_) => Ok(vec![Self::CYCLES, Self::INSTRUCTIONS]),
            Err(Error::Unsupported(_)) => Ok(vec![Self::Clock]),
            Err(Error::Refused(error)) if Obstacle::of(&error).is_some() => Ok(vec![Self::Clock]),
            Err(error) => Err(error),
        }
    }

    /// The perf events that it takes to tell a thread's states apart.
    pub(crate) fn parts(self, runs_a_guest: bool) -> &'static [Part] {
        match self {
            Self::Clock => &[Part::Everything],
            _ if runs_a_guest => &[Part::GuestUser, Part::GuestKernel, Part::OutsideGuests],
            _ => &[Part::OutsideGuests],
        }
    }

    /// The perf events that cover `scope`: on a hybrid CPU, one for each kind of core in it.
    ///
    /// They are not pinned, so they give way to a guest's own counters. Each reads as its count,
    /// its time enabled and its time on a counter.
    pub(crate) fn open(
        self,
        part: Part,
        scope: Scope,
        adjust: impl FnOnce(&mut abi::perf_event_attr),
    ) -> Result<Vec<vpmu_perf::Event>, Error> {
        static HYBRID_PMUS: LazyLock<Vec<CorePmu>> = LazyLock::new(vpmu_perf::hybrid_pmus);
        static IGNORES_EXCLUDE_HOST: LazyLock<bool> =
            LazyLock::new(vpmu_perf::ignores_exclude_host);
        if matches!(part, Part::GuestUser | Part::GuestKernel) && *IGNORES_EXCLUDE_HOST {
            return Err(Error::Refused(Obstacle::CountsOutsideGuests.into()));
        }
        let times = abi::PERF_FORMAT_TOTAL_TIME_ENABLED | abi::PERF_FORMAT_TOTAL_TIME_RUNNING;
        let mut attr = abi::perf_event_attr {
            read_format: times.into(),
            ..Default::default()
        };
        attr.set_exclude_host(matches!(part, Part::GuestUser | Part::GuestKernel).into());
        attr.set_exclude_kernel((part == Part::GuestUser).into());
        attr.set_exclude_user((part == Part::GuestKernel).into());
        attr.set_exclude_guest((part == Part::OutsideGuests).into());
        attr.set_exclude_idle((part == Part::Everything).into());
        adjust(&mut attr);
        let open = |(type_, config)| {
            let attr = abi::perf_event_attr {
                type_,
                config,
                ..attr
            };
            vpmu_perf::Event::open(attr, scope).map_err(|error| Error::opening(self, scope, error))
        };
        self.encodings(scope, &HYBRID_PMUS)
            .into_iter()
            .map(open)
            .collect()
    }

    /// The `type` and `config` of each event to open.
    fn encodings(self, scope: Scope, hybrid: &[CorePmu]) -> Vec<(u32, u64)> {
        let is_in_scope = |pmu: &&CorePmu| match scope {
            Scope::Cpu(cpu) => pmu.cpus.contains(&cpu),
            Scope::Caller | Scope::Thread(_) => true,
        };
        let mut pmus = Vec::from_iter(hybrid.iter().filter(is_in_scope).map(|pmu| Some(pmu.kind)));
        if pmus.is_empty() || self == Self::Clock {
            pmus = vec![None];
        }
        let encode = |pmu: Option<u32>| match self {
            Self::Generic(number) => {
                let pmu = u64::from(pmu.unwrap_or(0)) << abi::PERF_PMU_TYPE_SHIFT;
                (abi::PERF_TYPE_HARDWARE, pmu | u64::from(number))
            }
            Self::Raw(config) => (pmu.unwrap_or(abi::PERF_TYPE_RAW), config),
            Self::Clock => (abi::PERF_TYPE_SOFTWARE, abi::PERF_COUNT_SW_CPU_CLOCK.into()),
        };
        pmus.into_iter().map(encode).collect()
    }
}

impl Part {
    /// Whether its samples can be the host's, and so carry the host's stacks.
    pub(crate) fn has_stacks(self) -> bool {
        matches!(self, Self::OutsideGuests | Self::Everything)
    }

    /// The state of a VM's thread at an overflow, given the sample's `misc` field.
    pub(crate) fn state(self, misc: u16) -> State {
        match (self, u32::from(misc) & abi::PERF_RECORD_MISC_CPUMODE_MASK) {
            (Self::GuestUser, _) | (Self::Everything, abi::PERF_RECORD_MISC_GUEST_USER) => {
                State::GuestUser
            }
            (Self::GuestKernel, _) | (Self::Everything, abi::PERF_RECORD_MISC_GUEST_KERNEL) => {
                State::GuestKernel
            }
            _ => State::Hypervisor,
        }
    }
}

impl FromStr for Event {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let text = text.trim().to_ascii_lowercase();
        let generic = GENERIC.iter().find(|(name, _)| *name == text);
        let digits = text.strip_prefix("r0x").or(text.strip_prefix('r'));
        match (
            generic,
            digits.map(|digits| u64::from_str_radix(digits, 16)),
        ) {
            (Some(&(_, number)), _) => Ok(Self::Generic(number)),
            (_, Some(Ok(config))) => Ok(Self::Raw(config)),
            _ if text == "cpu-clock" || text == "task-clock" => Ok(Self::Clock),
            _ if text.contains(':') => Err("every state is covered, so an event takes no \
                modifier; leave out the colon and what follows"
                .into()),
            _ => {
                let names: Vec<_> = GENERIC[..8].iter().map(|(name, _)| *name).collect();
                let names = names.join(", ");
                Err(format!(
                    "the events are {names}, cpu-clock, and raw ones such as rc0"
                ))
            }
        }
    }
}

impl fmt::Display for Event {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match *self {
            Self::Generic(number) => match GENERIC.iter().find(|(_, known)| *known == number) {
                Some((name, _)) => f.write_str(name),
                None => write!(f, "generic event {number}"),
            },
            Self::Raw(config) => write!(f, "r{config:x}"),
            Self::Clock => f.write_str("cpu-clock"),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn events_are_spelled_as_in_perf() {
        let shown = |text: &str| text.parse::<Event>().map(|event| event.to_string());
        for (typed, name) in [
            ("CPU-cycles ", "cycles"),
            ("ref-cycles", "ref-cycles"),
            ("r0x00C0", "rc0"),
            ("task-clock", "cpu-clock"),
        ] {
            assert_eq!(shown(typed).as_deref(), Ok(name));
        }
        assert!(shown("cycles:u").unwrap_err().contains("modifier"));
        assert!(shown("r").unwrap_err().contains("instructions"));
    }

    #[test]
    fn a_thread_needs_an_event_on_each_kind_of_core() {
        let hybrid = [(4, vec![0]), (10, vec![1])].map(|(kind, cpus)| CorePmu { kind, cpus });
        let (thread, cpu) = (Scope::Caller, Scope::Cpu(1));
        let both = [(0, 4 << 32 | 1), (0, 10 << 32 | 1)];
        assert_eq!(Event::INSTRUCTIONS.encodings(thread, &hybrid), both);
        assert_eq!(Event::INSTRUCTIONS.encodings(thread, &[]), [(0, 1)]);
        assert_eq!(Event::Raw(0xc4).encodings(cpu, &hybrid), [(10, 0xc4)]);
        assert_eq!(Event::Clock.encodings(thread, &hybrid).len(), 1);
    }

    #[test]
    fn only_the_clock_goes_by_where_the_interrupt_landed() {
        let in_guest = abi::PERF_RECORD_MISC_GUEST_USER as u16;
        assert_eq!(Part::OutsideGuests.state(in_guest), State::Hypervisor);
        assert_eq!(Part::GuestKernel.state(in_guest), State::GuestKernel);
        assert_eq!(Part::Everything.state(in_guest), State::GuestUser);
    }
}

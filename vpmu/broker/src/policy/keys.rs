//! The policy's keys, and the values that each takes.

use vpmu_core::{EventKind, Vendor};
use vpmu_lease::protocol::{HostLimits, TenantView};
use vpmu_lease::{Events, Introspect, Tier};

pub(super) const OF_A_TENANT: [&str; 10] = [
    "users",
    "groups",
    "counters",
    "events",
    "samples_per_second",
    "bts",
    "weight",
    "introspect",
    "fleet_counters",
    "counter_hours_per_day",
];
pub(super) const OF_THE_HOST: [&str; 2] = ["counters", "samples_per_second"];

const VENDORS: [Vendor; 2] = [Vendor::Intel, Vendor::Amd];
const LONGEST_NAME: usize = 63;
const MOST_EVENTS: usize = 64;
/// Lifts a limit that the defaults set.
const UNLIMITED: &str = "unlimited";

pub(super) enum Value {
    Word(String),
    List(Vec<String>),
}

impl Value {
    fn word(&self) -> Result<String, String> {
        match self {
            Self::Word(word) => Ok(word.trim().trim_matches(['"', '\'']).to_ascii_lowercase()),
            Self::List(_) => Err("takes one value, not a list".into()),
        }
    }

    /// A word is a list too, as one is typed on a command line.
    fn list(&self) -> Vec<String> {
        let items: Vec<&str> = match self {
            Self::Word(word) => word.split(',').collect(),
            Self::List(items) => items.iter().map(String::as_str).collect(),
        };
        let bare = items
            .into_iter()
            .map(|item| item.trim_matches([' ', '\t', '"', '\'', '[', ']']));
        bare.filter(|item| !item.is_empty())
            .map(Into::into)
            .collect()
    }

    fn count(&self) -> Result<u32, String> {
        let word = self.word()?;
        let complaint = || {
            format!(
                "must be a whole number from 0 to {}, not {}",
                u32::MAX,
                quoted(&word)
            )
        };
        word.replace('_', "").parse().map_err(|_| complaint())
    }

    fn hours(&self) -> Result<f64, String> {
        let word = self.word()?;
        let hours = word
            .replace('_', "")
            .parse()
            .ok()
            .filter(|hours| (0.0..=1e12).contains(hours));
        hours.ok_or_else(|| format!("must be a number of hours, not {}", quoted(&word)))
    }

    fn limit<T>(&self, read: fn(&Self) -> Result<T, String>) -> Result<Option<T>, String> {
        let read = || read(self).map_err(|why| format!("{why}; or give `{UNLIMITED}`"));
        (self.word()? != UNLIMITED).then(read).transpose()
    }

    fn one_of<T: Copy>(&self, choices: &[(&str, T)]) -> Result<T, String> {
        let word = self.word()?;
        let chosen = choices.iter().find(|(name, _)| *name == word);
        chosen.map(|&(_, value)| value).ok_or_else(|| {
            let names = Vec::from_iter(choices.iter().map(|&(name, _)| name));
            format!("cannot be {}; {}", quoted(&word), advice(&word, &names))
        })
    }

    fn events(&self) -> Result<Events, String> {
        let mut names = self.list();
        names
            .iter_mut()
            .for_each(|name| name.make_ascii_lowercase());
        if let [only] = &names[..] {
            let tier = Tier::NAMES.iter().find(|(name, _)| name == only);
            match tier {
                Some(&(_, tier)) => return Ok(Events::Tier(tier)),
                None if only == "none" || only == "0" => return Ok(Events::List(Vec::new())),
                None => {}
            }
        }
        if names.len() > MOST_EVENTS {
            return Err(format!("has more than {MOST_EVENTS} events; take a tier"));
        }
        let is_event = |name: &&String| {
            VENDORS
                .iter()
                .any(|&vendor| EventKind::parse(name, vendor).is_some())
        };
        let Some(unknown) = names.iter().find(|name| !is_event(name)) else {
            return Ok(Events::List(names));
        };
        let events = EventKind::named(Vendor::Intel).map(|kind| kind.to_string());
        let tiers = Tier::NAMES.map(|(name, _)| name.to_owned());
        let known = Vec::from_iter(events.chain(tiers.into_iter().filter(|_| names.len() == 1)));
        let advice = match nearest(unknown, known.iter().map(String::as_str)) {
            Some(name) => format!("did you mean `{name}`?"),
            None => "give one tier (architectural, standard or all), or a list of perf's generic \
                     events and raw ones such as r00c4"
                .into(),
        };
        Err(format!("has no event {}; {advice}", quoted(unknown)))
    }
}

/// `key` is one of [`OF_A_TENANT`].
pub(super) fn set(tenant: &mut TenantView, key: &str, value: &Value) -> Result<(), String> {
    const SWITCH: [(&str, bool); 4] = [
        ("true", true),
        ("false", false),
        ("on", true),
        ("off", false),
    ];
    let limits = &mut tenant.limits;
    let mut set = || {
        match key {
            "users" => tenant.users = value.list(),
            "groups" => tenant.groups = value.list(),
            "counters" => limits.counters = value.limit(Value::count)?,
            "events" => limits.events = value.events()?,
            "samples_per_second" => limits.samples_per_second = value.limit(Value::count)?,
            "bts" => limits.bts = value.one_of(&SWITCH)?,
            "weight" => limits.weight = value.count()?,
            "introspect" => limits.introspect = value.one_of(&Introspect::NAMES)?,
            "fleet_counters" => limits.fleet_counters = value.limit(Value::count)?,
            "counter_hours_per_day" => limits.counter_hours_per_day = value.limit(Value::hours)?,
            _ => return Err("is a key of a newer tallyvm".into()),
        }
        Ok(())
    };
    set().map_err(|why: String| format!("{key} {why}"))
}

/// `key` is one of [`OF_THE_HOST`].
pub(super) fn set_host(host: &mut HostLimits, key: &str, value: &Value) -> Result<(), String> {
    let limit = (value.limit(Value::count)).map_err(|why| format!("{key} {why}"))?;
    match key {
        "counters" => host.counters = limit,
        _ => host.samples_per_second = limit,
    }
    Ok(())
}

/// The key that was meant, whatever its case and dashes.
pub(super) fn find(typed: &str, keys: &[&'static str]) -> Result<&'static str, String> {
    let plain = typed.trim().to_ascii_lowercase().replace('-', "_");
    let key = keys.iter().find(|key| **key == plain).copied();
    key.ok_or_else(|| {
        format!(
            "there is no key {} here; {}",
            quoted(typed),
            advice(&plain, keys)
        )
    })
}

/// Names are in lower case, and safe in a path, a label and a terminal.
pub(super) fn tenant_name(typed: &str) -> Result<String, String> {
    let is_plain = |c: char| c.is_ascii_alphanumeric() || "._-".contains(c);
    let starts_well = typed.starts_with(|c: char| c.is_ascii_alphanumeric());
    if starts_well && typed.len() <= LONGEST_NAME && typed.chars().all(is_plain) {
        return Ok(typed.to_ascii_lowercase());
    }
    Err(format!(
        "{} cannot name a tenant; use 1 to {LONGEST_NAME} letters, digits, `.`, `_` or `-`",
        quoted(typed)
    ))
}

pub(super) fn nearest<'a>(typed: &str, names: impl Iterator<Item = &'a str>) -> Option<&'a str> {
    let typed = &typed[..typed.floor_char_boundary(LONGEST_NAME)];
    let distance = |name: &&str| strsim::damerau_levenshtein(typed, &name.to_ascii_lowercase());
    (names.min_by_key(distance)).filter(|name| distance(name) <= (name.len() / 3).max(1))
}

fn advice(typed: &str, names: &[&str]) -> String {
    match nearest(typed, names.iter().copied()) {
        Some(name) => format!("did you mean `{name}`?"),
        None => format!("choose from: {}", names.join(", ")),
    }
}

/// Short, and inert.
pub(super) fn quoted(text: &str) -> String {
    format!(
        "\"{}\"",
        text[..text.floor_char_boundary(2 * LONGEST_NAME)].escape_default()
    )
}

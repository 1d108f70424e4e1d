//! Reads the policy file, as people really save it.

use std::collections::HashSet;
use std::fs::File;
use std::io::{self, Read};
use std::path::{Path, PathBuf};

use toml::Spanned;
use toml::de::{DeTable, DeValue};
use vpmu_lease::protocol::TenantView;

use super::keys::{self, Value};
use super::{Error, Policy};

/// With its overrides it must fit in one of etcd's requests.
const LARGEST: u64 = 512 << 10;
const SECTIONS: [&str; 4] = ["version", "host", "defaults", "tenants"];

pub(crate) fn read(path: &Path) -> io::Result<String> {
    let mut bytes = Vec::new();
    File::open(path)?
        .take(LARGEST + 1)
        .read_to_end(&mut bytes)?;
    if bytes.len() as u64 > LARGEST {
        return Err(io::Error::other(format!(
            "it is larger than {} KiB",
            LARGEST >> 10
        )));
    }
    Ok(decode(&bytes))
}

/// A text file's contents, whatever its byte order mark and line ends.
pub(super) fn decode(bytes: &[u8]) -> String {
    let wide = |rest: &[u8], unit: fn([u8; 2]) -> u16| {
        String::from_utf16_lossy(&Vec::from_iter(
            rest.as_chunks().0.iter().copied().map(unit),
        ))
    };
    let text = match bytes {
        [0xff, 0xfe, rest @ ..] => wide(rest, u16::from_le_bytes),
        [0xfe, 0xff, rest @ ..] => wide(rest, u16::from_be_bytes),
        [0xef, 0xbb, 0xbf, rest @ ..] | rest => String::from_utf8_lossy(rest).into(),
    };
    text.replace("\r\n", "\n")
        .replace('\r', "\n")
        .replace('\u{a0}', " ")
}

/// Gives the defaults too.
pub(super) fn parse(text: &str) -> Result<(Policy, TenantView), Error> {
    let reader = Reader(text);
    let root = reader.root()?;
    let (mut policy, mut defaults) = (Policy::default(), TenantView::default());
    let mut tenants = Vec::new();
    let mut seen = HashSet::new();
    for (key, value) in &root {
        let section = keys::find(key.get_ref(), &SECTIONS).and_then(|section| {
            match seen.insert(section) || section == "tenants" {
                true => Ok(section),
                false => Err(format!("{section} is given twice; keep one")),
            }
        });
        match section.map_err(|why| reader.error(key.span().start, why))? {
            "version" => reader.version(value)?,
            "host" => reader.each_key(value, &keys::OF_THE_HOST, |key, value| {
                keys::set_host(&mut policy.host, key, value)
            })?,
            "defaults" => reader.tenant(value, &mut defaults)?,
            _ => tenants.extend(reader.table(value)?),
        }
    }
    for (name, value) in tenants {
        let at_name = |why| reader.error(name.span().start, why);
        let name = keys::tenant_name(name.get_ref()).map_err(at_name)?;
        let mut tenant = defaults.clone();
        reader.tenant(value, &mut tenant)?;
        if policy.tenants.insert(name.clone(), tenant).is_some() {
            return Err(at_name(format!(
                "the tenant {name} is given twice; keep one"
            )));
        }
    }
    Ok((policy, defaults))
}

/// The broker's socket, as the contents of a host's configuration file name it.
pub fn named_socket(bytes: &[u8]) -> Result<Option<PathBuf>, Error> {
    let text = decode(bytes);
    let (reader, mut socket) = (Reader(&text), None);
    for (key, value) in &reader.root()? {
        let at_key = |why| reader.error(key.span().start, why);
        match (
            keys::find(key.get_ref(), &["version", "broker"]).map_err(at_key)?,
            value.get_ref().as_str(),
        ) {
            ("version", _) => reader.version(value)?,
            (_, Some(path)) if path.starts_with('/') => socket = Some(path.into()),
            _ => return Err(at_key("broker must be an absolute path, in quotes".into())),
        }
    }
    Ok(socket)
}

struct Reader<'a>(&'a str);

impl<'a> Reader<'a> {
    fn root(&self) -> Result<DeTable<'a>, Error> {
        let (root, errors) = DeTable::parse_recoverable(self.0);
        let span = |error: &toml::de::Error| error.span().unwrap_or_default();
        // TOML's booleans are in lower case, and people's are not always.
        let is_serious = |error: &&toml::de::Error| {
            let word = self.0.get(span(error)).unwrap_or_default();
            !["true", "false"]
                .iter()
                .any(|plain| word.eq_ignore_ascii_case(plain) && word != *plain)
        };
        match errors
            .iter()
            .filter(is_serious)
            .min_by_key(|error| span(error).start)
        {
            Some(error) => Err(self.error(
                span(error).start,
                error.message().replace(char::is_control, " "),
            )),
            None => Ok(root.into_inner()),
        }
    }

    fn version(&self, value: &Spanned<DeValue>) -> Result<(), Error> {
        let number = match self.value(value) {
            Some(Value::Word(word)) => word.trim().parse().ok(),
            _ => None,
        };
        let why = match number {
            Some(1u64) => return Ok(()),
            Some(2..) => "this tallyvm reads only version = 1; for a later file, use a newer one",
            _ => "the version must be a whole number from 1; write version = 1",
        };
        Err(self.error(value.span().start, why.into()))
    }

    fn error(&self, offset: usize, message: String) -> Error {
        let before = self.0.bytes().take(offset);
        let line = Some(1 + before.filter(|&byte| byte == b'\n').count());
        Error { line, message }
    }

    fn table<'v, 'i>(&self, value: &'v Spanned<DeValue<'i>>) -> Result<&'v DeTable<'i>, Error> {
        let why = "this must be a section, as in [host], [defaults] or [tenants.NAME]";
        (value.get_ref().as_table()).ok_or_else(|| self.error(value.span().start, why.into()))
    }

    fn tenant(&self, table: &Spanned<DeValue>, tenant: &mut TenantView) -> Result<(), Error> {
        self.each_key(table, &keys::OF_A_TENANT, |key, value| {
            keys::set(tenant, key, value)
        })
    }

    fn each_key(
        &self,
        table: &Spanned<DeValue>,
        known: &[&'static str],
        mut set: impl FnMut(&str, &Value) -> Result<(), String>,
    ) -> Result<(), Error> {
        let mut seen = HashSet::new();
        for (typed, value) in self.table(table)? {
            let outcome =
                keys::find(typed.get_ref(), known).and_then(|key| match seen.insert(key) {
                    true => set(
                        key,
                        &self
                            .value(value)
                            .ok_or(format!("{key} cannot be a table"))?,
                    ),
                    false => Err(format!("{key} is given twice; keep one")),
                });
            outcome.map_err(|why| self.error(typed.span().start, why))?;
        }
        Ok(())
    }

    fn value(&self, value: &Spanned<DeValue>) -> Option<Value> {
        let word = |value: &Spanned<DeValue>| match value.get_ref() {
            DeValue::String(text) => Some(text.to_string()),
            DeValue::Integer(number)
                if let Ok(number) = u64::from_str_radix(number.as_str(), number.radix()) =>
            {
                Some(number.to_string())
            }
            DeValue::Array(_) | DeValue::Table(_) => None,
            _ => self.0.get(value.span()).map(Into::into),
        };
        match value.get_ref() {
            DeValue::Array(items) => items
                .iter()
                .map(word)
                .collect::<Option<_>>()
                .map(Value::List),
            _ => word(value).map(Value::Word),
        }
    }
}

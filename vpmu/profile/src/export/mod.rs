//! Writes a profile out, for people or for other tools.

mod diff;
mod firefox;
mod folded;
mod html;
mod paths;
mod perf;
mod pprof;
mod svg;
mod table;
mod text;
mod waits;

use std::collections::BTreeSet;
use std::io::{self, BufWriter, Write};
use std::path::Path;
use std::str::FromStr;

use crate::Profile;

/// A form of report.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Format {
    /// Tables to read.
    Text,
    /// A line for each stack, as flame graph tools take.
    Folded,
    /// A flame graph.
    Svg,
    /// pprof's gzipped protocol buffer.
    Pprof,
    /// A perf.data file.
    Perf,
}

/// A report that is made for an interactive viewer. [`Format`] is closed to additions.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Viewer {
    /// A web page that needs no other file.
    Html,
    /// The Firefox Profiler's JSON.
    Firefox,
}

/// A word that names no [`Format`].
#[derive(Debug, thiserror::Error)]
#[error("the formats are text, folded, svg, pprof and perf")]
pub struct UnknownFormat;

impl FromStr for Format {
    type Err = UnknownFormat;

    fn from_str(word: &str) -> Result<Self, UnknownFormat> {
        match word {
            "text" => Ok(Self::Text),
            "folded" => Ok(Self::Folded),
            "svg" => Ok(Self::Svg),
            "pprof" => Ok(Self::Pprof),
            "perf" => Ok(Self::Perf),
            _ => Err(UnknownFormat),
        }
    }
}

impl Format {
    /// The format that a file's name calls for, if any.
    pub fn of_file(path: &Path) -> Option<Self> {
        let name = path.file_name()?.to_string_lossy();
        let endings = [
            (".folded", Self::Folded),
            (".svg", Self::Svg),
            (".pb.gz", Self::Pprof),
            (".pprof", Self::Pprof),
            (".data", Self::Perf),
        ];
        (endings.into_iter()).find_map(|(ending, format)| name.ends_with(ending).then_some(format))
    }

    /// Whether it would garble a terminal.
    pub fn is_binary(self) -> bool {
        matches!(self, Self::Pprof | Self::Perf)
    }
}

impl Profile {
    /// Writes it in `format`. `out` needs no buffer of its own, and may be a pipe.
    pub fn export(&self, format: Format, mut out: impl Write) -> io::Result<()> {
        let write = match format {
            Format::Text if self.is_off_cpu => waits::write,
            Format::Text => text::write,
            Format::Folded => folded::write,
            Format::Svg => svg::write,
            Format::Pprof => pprof::write,
            Format::Perf => perf::write,
        };
        buffered(&mut out, |out| write(self, out))
    }

    /// The same for a viewer.
    pub fn export_for(&self, viewer: Viewer, mut out: impl Write) -> io::Result<()> {
        buffered(&mut out, |out| match viewer {
            Viewer::Html => html::write(self, out),
            Viewer::Firefox => firefox::write(self, out),
        })
    }

    /// Writes tables of the functions that have changed since `older`.
    pub fn export_difference(&self, older: &Self, mut out: impl Write) -> io::Result<()> {
        buffered(&mut out, |out| diff::write(older, self, out))
    }

    /// A weight, with its unit.
    fn amount(&self, weight: u64) -> String {
        match self.is_off_cpu {
            true => seconds(weight.saturating_mul(1000)),
            false if weight == 1 => "1 sample".into(),
            false => format!("{weight} samples"),
        }
    }

    fn write_caveats(&self, out: &mut Out) -> io::Result<()> {
        (self.caveats().iter()).try_for_each(|caveat| writeln!(out, "Note: {caveat}"))
    }

    /// What it is of, in a line.
    fn title(&self) -> String {
        let sources = &self.catalog.sources;
        let events = BTreeSet::from_iter(sources.iter().map(|source| source.event.as_str()));
        let events = shorten(&Vec::from_iter(events).join(", "), 60);
        let what = match self.is_off_cpu {
            true => format!("{} off the CPU", self.amount(self.total())),
            false => format!("{} samples of {events}", self.samples()),
        };
        let is_emulated = sources.iter().any(|source| source.emulated);
        let emulated = if is_emulated {
            ", on an emulated CPU"
        } else {
            ""
        };
        format!(
            "{what} over {:.2} s{emulated}",
            self.duration() as f64 / 1e9
        )
    }
}

fn buffered(out: &mut dyn Write, write: impl FnOnce(&mut Out) -> io::Result<()>) -> io::Result<()> {
    let mut out = Out::with_capacity(1 << 16, out);
    write(&mut out)?;
    out.flush()
}

/// Whether the event counts nanoseconds.
fn is_time(event: &str) -> bool {
    ["cpu-clock", "off-cpu"].contains(&event)
}

fn seconds(nanoseconds: u64) -> String {
    format!("{:.3}s", nanoseconds as f64 / 1e9)
}

type Out<'a> = BufWriter<&'a mut dyn Write>;

fn percent(part: u64, whole: u64) -> String {
    format!("{:.1}%", part as f64 * 100.0 / whole.max(1) as f64)
}

/// Inert text, which is ASCII, cut to `width` characters.
fn shorten(text: &str, width: usize) -> String {
    if text.len() <= width {
        text.into()
    } else {
        format!("{}..", &text[..width.saturating_sub(2)])
    }
}

//! Writes a profile out, for people or for other tools.

mod folded;
mod paths;
mod perf;
mod pprof;
mod svg;
mod text;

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
            Format::Text => text::write,
            Format::Folded => folded::write,
            Format::Svg => svg::write,
            Format::Pprof => pprof::write,
            Format::Perf => perf::write,
        };
        let mut out = Out::with_capacity(1 << 16, &mut out);
        write(self, &mut out)?;
        out.flush()
    }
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

//! A report's format, and the file that it goes to.

use std::fs::{File, Metadata, Permissions};
use std::io::{self, IsTerminal};
use std::os::fd::AsFd;
use std::os::unix::fs::{MetadataExt, OpenOptionsExt, PermissionsExt};
use std::path::Path;
use std::str::FromStr;

use anyhow::ensure;
use vpmu_profile::{Format, Viewer};

/// A report tells as much of a guest as the recording does.
const OWNER_ONLY: u32 = 0o600;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Form {
    Plain(Format),
    For(Viewer),
}

impl FromStr for Form {
    type Err = &'static str;

    fn from_str(word: &str) -> Result<Self, Self::Err> {
        match &*word.to_ascii_lowercase() {
            "html" => Ok(Self::For(Viewer::Html)),
            "firefox" => Ok(Self::For(Viewer::Firefox)),
            word => (word.parse().map(Self::Plain)).or(Err(
                "the formats are text, folded, svg, html, firefox, pprof and perf",
            )),
        }
    }
}

impl Form {
    pub(super) const TEXT: Self = Self::Plain(Format::Text);

    /// The one that a file's name calls for, if any.
    pub(super) fn of_file(path: &Path) -> Option<Self> {
        let path = path.as_os_str().to_ascii_lowercase();
        match Path::new(&path).extension()?.to_str()? {
            "html" | "htm" => Some(Self::For(Viewer::Html)),
            "json" => Some(Self::For(Viewer::Firefox)),
            _ => Format::of_file(path.as_ref()).map(Self::Plain),
        }
    }

    fn would_garble_a_terminal(self) -> bool {
        matches!(self, Self::Plain(format) if format.is_binary())
    }
}

/// Opens the file, or standard output. It must not be one of the `recordings`.
pub(super) fn open(
    path: Option<&Path>,
    form: Form,
    recordings: &[Metadata],
) -> anyhow::Result<File> {
    let out = match path {
        // Emptied only once it is known not to be the recording.
        Some(path) => File::options()
            .write(true)
            .create(true)
            .truncate(false)
            .mode(OWNER_ONLY)
            .open(path)?,
        None => io::stdout().as_fd().try_clone_to_owned()?.into(),
    };
    let metadata = out.metadata()?;
    ensure!(
        recordings
            .iter()
            .all(|it| (it.dev(), it.ino()) != (metadata.dev(), metadata.ino())),
        "it is the recording itself; name another file with -o"
    );
    ensure!(
        !(form.would_garble_a_terminal() && out.is_terminal()),
        "it is a terminal, and this format is binary; name a file with -o"
    );
    if path.is_some() && metadata.is_file() {
        if metadata.mode() & 0o077 != 0
            && out
                .set_permissions(Permissions::from_mode(OWNER_ONLY))
                .is_err()
        {
            log::warn!("the report's file cannot be made private, so others may read it");
        }
        out.set_len(0)?;
    }
    Ok(out)
}

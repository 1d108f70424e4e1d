//! Fetching packages through the machine's apt sources, without root and without changing apt's state.

use std::fs;
use std::io;
use std::path::{Path, PathBuf};
use std::process::Command;

use crate::progress::Progress;
use crate::tool;

/// Why apt could not deliver.
#[derive(Debug, thiserror::Error)]
#[allow(missing_docs)]
pub enum Error {
    #[error("cannot prepare apt's package lists in {0}")]
    Io(PathBuf, #[source] io::Error),
    #[error(transparent)]
    Tool(#[from] tool::Error),
}

const DEBIAN_KEYRING: &str = "/usr/share/keyrings/debian-archive-keyring.gpg";

pub(crate) fn is_installed() -> bool {
    (["apt-get", "apt-cache", "dpkg"].into_iter()).all(|program| tool::find(program).is_some())
}

/// Debian Policy, section 5.6.1. Such a name is also safe as a file name and as an argument.
pub(crate) fn is_package_name(name: &str) -> bool {
    let plain = |c: char| c.is_ascii_lowercase() || c.is_ascii_digit();
    name.starts_with(plain) && name.chars().all(|c| plain(c) || "+-.".contains(c))
}

/// apt, with one set of package lists.
pub(crate) struct Apt {
    config: Option<PathBuf>,
}

impl Apt {
    /// With the machine's own lists, which may be stale or empty.
    pub(crate) const SYSTEM: Self = Self { config: None };

    /// With private lists of binary packages in `folder`, which are empty until [`Self::update`].
    pub(crate) fn private(folder: &Path) -> Result<Self, Error> {
        Self::configure(folder, "").map_err(|error| Error::Io(folder.into(), error))
    }

    /// The same for the source packages of the machine's repositories.
    pub(crate) fn private_sources(folder: &Path) -> Result<Self, Error> {
        let places = "eval $(apt-config shell l Dir::Etc::SourceList/f p Dir::Etc::SourceParts/d)
            echo \"$l\"; echo \"$p\"";
        let places = tool::run(Command::new("sh").args(["-c", places]))?;
        let mut places = places.lines().map(PathBuf::from);
        let list = places.next();
        let parts = places.flat_map(fs::read_dir).flatten().flatten();

        let derived = folder.join("sources");
        let derive = || {
            fs::create_dir_all(&derived)?;
            for (index, path) in list
                .into_iter()
                .chain(parts.map(|it| it.path()))
                .enumerate()
            {
                // The extension tells apt the format, or to ignore the file.
                if let (Ok(text), Some(extension)) = (fs::read_to_string(&path), path.extension()) {
                    let copy = derived.join(index.to_string()).with_extension(extension);
                    fs::write(copy, to_deb_src(&text))?;
                }
            }
            let settings = format!(
                "Dir::Etc::SourceList \"/dev/null\"; Dir::Etc::SourceParts \"{}\";",
                derived.display()
            );
            Self::configure(folder, &settings)
        };
        derive().map_err(|error| Error::Io(folder.into(), error))
    }

    /// The same for the binary and source packages of other `suites` of Debian, from the mirror
    /// that the machine uses. The last suite's versions are preferred, as for backports.
    pub(crate) fn private_suite(folder: &Path, suites: &[&str]) -> Result<Self, Error> {
        let broken = |error| Error::Io(folder.into(), error);
        let mut mirror = Self::SYSTEM.debian_mirror();
        if mirror.is_none() {
            // Only its lists tell whose a repository is, and the machine's may be empty.
            let own = Self::private(&folder.join("own"))?;
            let updated = own.update();
            mirror = own.debian_mirror();
            if mirror.is_none() {
                updated?;
            }
        }
        let unknown = || broken(io::Error::other("apt's sources have no mirror of Debian"));
        let sources = format!(
            "Types: deb deb-src\nURIs: {}\nSuites: {}\nComponents: main\n\
             Architectures: amd64\nSigned-By: {DEBIAN_KEYRING}\n",
            mirror.ok_or_else(unknown)?,
            suites.join(" "),
        );
        let parts = folder.join("sources");
        // What is installed or pinned here has no bearing on those suites.
        let settings = format!(
            "Dir::Etc::SourceList \"/dev/null\"; Dir::Etc::SourceParts \"{}\";
            Dir::Etc::Preferences \"/dev/null\"; Dir::Etc::PreferencesParts \"/dev/null\";
            Dir::State::status \"/dev/null\"; Dir::Cache::pkgcache \"pkgcache.bin\";
            APT::Default-Release \"{}\";",
            parts.display(),
            suites.last().unwrap_or(&""),
        );
        fs::create_dir_all(&parts)
            .and_then(|()| fs::write(parts.join("debian.sources"), sources))
            .and_then(|()| Self::configure(folder, &settings))
            .map_err(broken)
    }

    fn debian_mirror(&self) -> Option<String> {
        // The security archive has the same origin, and another label.
        let query = ["indextargets", "Origin: Debian", "Label: Debian"];
        let listing = tool::run(self.command("apt-get").args(query)).ok()?;
        fields(&listing, "Repo-URI:").into_iter().next()
    }

    fn configure(folder: &Path, settings: &str) -> io::Result<Self> {
        fs::create_dir_all(folder.join("lists/partial"))?;
        fs::create_dir_all(folder.join("archives/partial"))?;
        let config = folder.join("apt.conf");
        let folder = folder.display();
        // The hooks tend the machine's own lists and caches, and need root.
        let text = format!(
            "Dir::State::Lists \"{folder}/lists\";
            Dir::Cache \"{folder}\";
            Acquire::Languages \"none\";
            Acquire::IndexTargets::deb::DEP-11::DefaultEnabled \"false\";
            {settings}
            \n#clear APT::Update::Pre-Invoke;\
            \n#clear APT::Update::Post-Invoke;\
            \n#clear APT::Update::Post-Invoke-Success;\n"
        );
        fs::write(&config, text)?;
        Ok(Self {
            config: Some(config),
        })
    }

    /// Fills private lists. An error may concern a repository that the caller does not need.
    pub(crate) fn update(&self) -> Result<(), Error> {
        let _progress = Progress::start("fetching apt's package lists");
        let strict = "-oAPT::Update::Error-Mode=any";
        tool::run(self.command("apt-get").args(["-q", strict, "update"]))?;
        Ok(())
    }

    /// The `packages`, and what they depend on through names for which `is_part` holds. The error
    /// is a package that the lists do not have.
    pub(crate) fn with_parts(
        &self,
        packages: &[&str],
        is_part: impl Fn(&str) -> bool,
    ) -> Result<Vec<String>, String> {
        let mut all: Vec<String> = packages.iter().map(|&name| name.into()).collect();
        let mut next = 0;
        while let Some(package) = all.get(next) {
            for part in self.depends(package).ok_or_else(|| package.clone())? {
                if is_part(&part) && !all.contains(&part) {
                    all.push(part);
                }
            }
            next += 1;
        }
        Ok(all)
    }

    /// The packages that `package` depends on, or `None` if the lists do not have it.
    fn depends(&self, package: &str) -> Option<Vec<String>> {
        let query = ["depends", "--important", package];
        let listing = tool::run(self.command("apt-cache").args(query)).ok()?;
        let known = listing.lines().any(|line| line == package);
        known.then(|| fields(&listing, "Depends:"))
    }

    /// The versions in which the source package `package` is offered.
    pub(crate) fn source_versions(&self, package: &str) -> Vec<String> {
        let query = ["showsrc", "--only-source", package];
        let listing = tool::run(self.command("apt-cache").args(query));
        fields(&listing.unwrap_or_default(), "Version:")
    }

    /// Downloads `packages` and unpacks their files into `root`.
    pub(crate) fn extract(&self, packages: &[String], root: &Path) -> Result<(), Error> {
        let debs = root.join("debs");
        let broken = |error| Error::Io(debs.clone(), error);
        fs::create_dir_all(&debs).map_err(broken)?;
        let mut download = self.command("apt-get");
        tool::run(
            download
                .args(["-q", "download"])
                .args(packages)
                .current_dir(&debs),
        )?;
        for deb in fs::read_dir(&debs).map_err(broken)?.flatten() {
            tool::run(Command::new("dpkg").arg("-x").arg(deb.path()).arg(root))?;
        }
        fs::remove_dir_all(&debs).map_err(broken)
    }

    /// Downloads one version of a source package, and unpacks it, patched, into the new `tree`.
    pub(crate) fn source(&self, package: &str, version: &str, tree: &Path) -> Result<(), Error> {
        let files = tree.with_extension("download");
        let broken = |error| Error::Io(files.clone(), error);
        fs::create_dir_all(&files).map_err(broken)?;
        let mut download = self.command("apt-get");
        download.args(["-q", "source", "--download-only", "--only-source"]);
        tool::run(
            download
                .arg(format!("{package}={version}"))
                .current_dir(&files),
        )?;
        let description = (fs::read_dir(&files).map_err(broken)?.flatten())
            .map(|file| file.path())
            .find(|path| path.extension().is_some_and(|it| it == "dsc"))
            .ok_or_else(|| broken(io::ErrorKind::NotFound.into()))?;
        tool::run(
            Command::new("dpkg-source")
                .arg("-x")
                .arg(description)
                .arg(tree),
        )?;
        fs::remove_dir_all(&files).map_err(broken)
    }

    /// Downloads only the upstream tarball of a source package into `folder`. apt checks it
    /// against the SHA-256 in the signed lists.
    pub(crate) fn upstream_tarball(&self, package: &str, folder: &Path) -> Result<PathBuf, Error> {
        let broken = |error| Error::Io(folder.into(), error);
        fs::create_dir_all(folder).map_err(broken)?;
        let mut download = self.command("apt-get");
        download.args(["-q", "source", "--download-only", "--only-source"]);
        tool::run(download.args(["--tar-only", package]).current_dir(folder))?;
        let prefix = format!("{package}_");
        let is_wanted = |name: &str| name.starts_with(&prefix) && name.contains(".orig.tar.");
        (fs::read_dir(folder).map_err(broken)?.flatten())
            .find(|file| file.file_name().to_str().is_some_and(is_wanted))
            .map(|file| file.path())
            .ok_or_else(|| broken(io::ErrorKind::NotFound.into()))
    }

    fn command(&self, program: &str) -> Command {
        let mut command = Command::new(program);
        if let Some(config) = &self.config {
            command.arg("-c").arg(config);
        }
        command
    }
}

fn fields(listing: &str, name: &str) -> Vec<String> {
    let values = listing
        .lines()
        .filter_map(|it| it.trim().strip_prefix(name));
    values.map(|value| value.trim().into()).collect()
}

/// Makes each entry of a sources file, in either of its formats, one for source packages.
fn to_deb_src(sources: &str) -> String {
    let rewrite = |line: &str| match line.trim_start().split_once([' ', '\t', ':']) {
        Some(("deb", rest)) => format!("deb-src {rest}\n"),
        Some((field, _)) if field.eq_ignore_ascii_case("Types") => "Types: deb-src\n".into(),
        _ => format!("{line}\n"),
    };
    sources.lines().map(rewrite).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn both_formats_of_sources_are_rewritten() {
        let list = "# deb file:/a x main\n deb [signed-by=/k] file:/b y main\n";
        let derived = "# deb file:/a x main\ndeb-src [signed-by=/k] file:/b y main\n";
        assert_eq!(to_deb_src(list), derived);
        let stanza = "Types: deb deb-src\nURIs: file:/b\nSigned-By:\n key\n";
        let derived = "Types: deb-src\nURIs: file:/b\nSigned-By:\n key\n";
        assert_eq!(to_deb_src(stanza), derived);
    }

    #[test]
    fn dependencies_are_read() {
        let listing = "meta\n  Depends: linux-image-6.1\n  PreDepends: dpkg\n |Depends: other\n";
        assert_eq!(fields(listing, "Depends:"), ["linux-image-6.1"]);
    }
}

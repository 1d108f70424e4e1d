//! Which host folders a guest sees, under which virtio-fs tags, and where init mounts them.
//!
//! | Tag | Folder |
//! |---|---|
//! | `root` | the host's `/`, read-only |
//! | `cwd` | the current folder, writable |
//! | `share0`, `share1`, ... | each `--share`, in the order given |

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Component, Path, PathBuf};
use std::str::FromStr;
use std::{env, io};

use serde::{Deserialize, Serialize};

pub(crate) const ROOT_TAG: &str = "root";

/// Why a folder cannot be shared.
#[derive(Debug, thiserror::Error)]
#[allow(missing_docs)]
pub enum Error {
    #[error("a share is written HOST[:GUEST][,ro], as in data:/mnt/data,ro")]
    Syntax,
    #[error("cannot mount a share at {0}; give an absolute path below /, as in HOST:/mnt/host")]
    MountPoint(PathBuf),
    #[error("two shares are mounted at {0}; give one of them another place with HOST:GUEST")]
    Duplicate(PathBuf),
    #[error("cannot share {0}; name a folder that exists")]
    Missing(PathBuf, #[source] io::Error),
    #[error("cannot share {0}, which is not a folder; share the folder that holds it")]
    NotAFolder(PathBuf),
}

/// One `--share HOST[:GUEST][,ro]`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Share {
    /// The folder on the host. A relative path starts at the current folder.
    pub host: PathBuf,
    /// Where the guest sees it; by default at the host's path.
    pub guest: Option<PathBuf>,
    /// Whether the guest's writes reach the host.
    pub writable: bool,
}

impl Share {
    /// Parses a share whose paths need not be UTF-8.
    pub fn parse(text: &OsStr) -> Result<Self, Error> {
        let text = text.as_bytes();
        let read_only = text.strip_suffix(b",ro");
        let mut paths = (read_only.unwrap_or(text).splitn(2, |&byte| byte == b':'))
            .map(|path| PathBuf::from(OsStr::from_bytes(path)));
        let host = paths.next().filter(|host| !host.as_os_str().is_empty());
        let share = Self {
            host: host.ok_or(Error::Syntax)?,
            guest: paths.next(),
            writable: read_only.is_none(),
        };
        match &share.guest {
            Some(guest) if guest.as_os_str().is_empty() => Err(Error::Syntax),
            Some(guest) if !is_mount_point(guest) => Err(Error::MountPoint(guest.clone())),
            _ => Ok(share),
        }
    }
}

impl FromStr for Share {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        Self::parse(text.as_ref())
    }
}

/// A folder that the VMM serves as one virtio-fs device.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Export {
    /// The device's tag.
    pub tag: String,
    /// The folder on the host: absolute, and without symbolic links.
    pub path: PathBuf,
    /// Whether the server lets the guest write.
    pub writable: bool,
}

/// A virtio-fs device that init mounts on top of the root.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Mount {
    /// The device's tag.
    pub tag: String,
    /// The mount point, which init creates if need be.
    #[serde(with = "crate::session::raw_path")]
    pub path: PathBuf,
    /// Whether it is mounted read-write.
    pub writable: bool,
}

/// The file systems of a guest that runs a command.
#[derive(Clone, Debug)]
pub struct Layout {
    /// The devices that the VMM must offer.
    pub exports: Vec<Export>,
    /// What init mounts on the root, parents first.
    pub mounts: Vec<Mount>,
    /// The command's working folder.
    pub cwd: PathBuf,
}

impl Layout {
    /// The host's root, the folder `cwd` and `shares`.
    pub fn new(cwd: &Path, shares: &[Share]) -> Result<Self, Error> {
        let home = env::home_dir().and_then(|home| home.canonicalize().ok());
        Self::with_home(cwd, home.as_deref(), shares)
    }

    /// The devices of a guest that has its own initrd or disk, and so sees `shares` alone.
    pub fn shares_only(shares: &[Share]) -> Result<Vec<Export>, Error> {
        let export = |(index, share): (usize, &Share)| {
            Ok(Export {
                tag: format!("share{index}"),
                path: folder(&share.host)?,
                writable: share.writable,
            })
        };
        shares.iter().enumerate().map(export).collect()
    }

    /// `shares` alone, for a command on a disk.
    pub fn on_disk(shares: &[Share]) -> Result<Self, Error> {
        let mut layout = Self {
            exports: Vec::new(),
            mounts: Vec::new(),
            cwd: "/".into(),
        };
        layout.add_shares(shares)?;
        layout.mounts.sort_by(|a, b| a.path.cmp(&b.path));
        Ok(layout)
    }

    fn add_shares(&mut self, shares: &[Share]) -> Result<(), Error> {
        for (share, export) in shares.iter().zip(Self::shares_only(shares)?) {
            let at = share.guest.clone().unwrap_or_else(|| export.path.clone());
            self.add(export, at)?;
        }
        Ok(())
    }

    fn with_home(cwd: &Path, home: Option<&Path>, shares: &[Share]) -> Result<Self, Error> {
        let mut layout = Self {
            exports: vec![Export {
                tag: ROOT_TAG.into(),
                path: "/".into(),
                writable: false,
            }],
            mounts: Vec::new(),
            cwd: folder(cwd)?,
        };
        layout.add_shares(shares)?;
        let cwd = layout.cwd.clone();
        let too_precious = cwd == Path::new("/") || Some(&*cwd) == home;
        if !too_precious && !is_kernel_made(&cwd) && !layout.has_mount_at(&cwd) {
            let export = Export {
                tag: "cwd".into(),
                path: cwd.clone(),
                writable: true,
            };
            layout.add(export, cwd)?;
        }
        layout.mounts.sort_by(|a, b| a.path.cmp(&b.path));
        Ok(layout)
    }

    fn add(&mut self, export: Export, at: PathBuf) -> Result<(), Error> {
        if !is_mount_point(&at) {
            return Err(Error::MountPoint(at));
        }
        if self.has_mount_at(&at) {
            return Err(Error::Duplicate(at));
        }
        self.mounts.push(Mount {
            tag: export.tag.clone(),
            path: at,
            writable: export.writable,
        });
        self.exports.push(export);
        Ok(())
    }

    fn has_mount_at(&self, path: &Path) -> bool {
        self.mounts.iter().any(|mount| mount.path == path)
    }
}

fn is_mount_point(path: &Path) -> bool {
    path.is_absolute()
        && path.parent().is_some()
        && path.components().all(|part| part != Component::ParentDir)
}

/// Whether the guest's kernel fills this folder itself, so that the host's must not cover it.
fn is_kernel_made(path: &Path) -> bool {
    let under = |top| path.starts_with(top);
    ["/proc", "/sys", "/dev"].into_iter().any(under) && !under("/dev/shm")
}

fn folder(path: &Path) -> Result<PathBuf, Error> {
    match path.canonicalize() {
        Ok(real) if real.is_dir() => Ok(real),
        Ok(_) => Err(Error::NotAFolder(path.into())),
        Err(error) => Err(Error::Missing(path.into(), error)),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn mounts(cwd: &str, shares: &[&str]) -> Result<Vec<String>, Error> {
        let shares: Vec<Share> = shares.iter().map(|text| text.parse().unwrap()).collect();
        let layout = Layout::with_home(cwd.as_ref(), Some("/etc".as_ref()), &shares)?;
        let show = |mount: &Mount| format!("{} {}", mount.tag, mount.path.display());
        Ok(layout.mounts.iter().map(show).collect())
    }

    #[test]
    fn shares_parse() {
        let share: Share = "a,b:/mnt/c,ro".parse().unwrap();
        assert_eq!(share.host, Path::new("a,b"));
        assert_eq!(share.guest.as_deref(), Some(Path::new("/mnt/c")));
        assert!(!share.writable);
        assert!(Share::parse(OsStr::from_bytes(b"\xff")).unwrap().writable);
        for bad in ["", ",ro", ":/mnt", "a:", "a:mnt", "a:/", "a:/mnt/.."] {
            assert!(bad.parse::<Share>().is_err(), "{bad}");
        }
    }

    #[test]
    fn root_home_and_kernel_folders_are_not_writable() {
        for cwd in ["/", "/etc", "/proc/sys"] {
            assert!(mounts(cwd, &[]).unwrap().is_empty(), "{cwd}");
        }
    }

    #[test]
    fn parents_are_mounted_first() {
        assert_eq!(
            mounts("/usr/lib", &["/etc:/usr/lib/x", "/usr,ro"]).unwrap(),
            ["share1 /usr", "cwd /usr/lib", "share0 /usr/lib/x"]
        );
    }

    #[test]
    fn a_share_replaces_the_current_folder_but_not_another_share() {
        assert_eq!(mounts("/usr", &["/usr,ro"]).unwrap(), ["share0 /usr"]);
        let twice = mounts("/", &["/usr:/mnt", "/etc:/mnt/"]);
        assert!(matches!(twice, Err(Error::Duplicate(_))));
    }
}

//! What the guest's init is asked to set up and run.

use std::ffi::{OsStr, OsString};
use std::path::PathBuf;
use std::{env, fs};

use nix::unistd;
use serde::{Deserialize, Serialize};

use crate::layout::{Layout, Mount};

/// A command and its surroundings.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Plan {
    /// The program, which is looked up in the `PATH` of `env`, and its arguments.
    pub command: Vec<OsString>,
    /// The command's whole environment.
    pub env: Vec<(OsString, OsString)>,
    /// The command's working folder.
    #[serde(with = "raw_path")]
    pub cwd: PathBuf,
    /// Who runs the command.
    pub user: User,
    /// The command's file mode creation mask.
    pub umask: u32,
    /// The guest's host name.
    pub hostname: String,
    /// Whether the root is the first disk, rather than the host's files.
    pub is_on_disk: bool,
    /// Folders of the root that are to be empty.
    pub hidden: Vec<String>,
    /// What to mount on top of the root, in order.
    pub mounts: Vec<Mount>,
    /// Links to make once everything is mounted.
    pub symlinks: Vec<Symlink>,
    /// Names and values as `sysctl` takes them. They override init's own settings.
    pub sysctls: Vec<(String, String)>,
}

impl Plan {
    /// Runs `command`, or the user's shell if it is empty, as this process would.
    pub fn new(mut command: Vec<OsString>, layout: &Layout) -> Self {
        if command.is_empty() {
            command.push(shell());
        }
        Self {
            command,
            env: env::vars_os().collect(),
            cwd: layout.cwd.clone(),
            user: User::current(),
            umask: umask().unwrap_or(0o022),
            hostname: "tallyvm".into(),
            mounts: layout.mounts.clone(),
            is_on_disk: false,
            hidden: Vec::new(),
            symlinks: Vec::new(),
            sysctls: Vec::new(),
        }
    }

    /// Runs `command` as root in the first disk's root, with nothing of this process but `TERM`.
    pub fn on_disk(command: Vec<OsString>, mounts: Vec<Mount>) -> Self {
        let mut plan = Self {
            cwd: "/".into(),
            umask: 0o022,
            hostname: "tallyvm".into(),
            is_on_disk: true,
            command,
            mounts,
            ..Self::default()
        };
        plan.set_var(
            "PATH",
            "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin",
        );
        plan.set_var("HOME", "/root");
        plan.env
            .extend(env::var_os("TERM").map(|term| ("TERM".into(), term)));
        plan
    }

    /// The value of one of the command's environment variables.
    pub fn var(&self, name: &str) -> Option<&OsStr> {
        let (_, value) = self.env.iter().find(|(key, _)| key == name)?;
        Some(value)
    }

    /// Sets one of the command's environment variables.
    pub fn set_var(&mut self, name: &str, value: impl Into<OsString>) {
        self.env.retain(|(key, _)| key != name);
        self.env.push((name.into(), value.into()));
    }
}

/// A process's credentials. The default is root.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct User {
    /// The user ID.
    pub uid: u32,
    /// The primary group ID.
    pub gid: u32,
    /// The supplementary group IDs.
    pub groups: Vec<u32>,
}

impl User {
    /// This process's credentials.
    pub fn current() -> Self {
        let groups = unistd::getgroups().unwrap_or_default();
        Self {
            uid: unistd::geteuid().as_raw(),
            gid: unistd::getegid().as_raw(),
            groups: groups.into_iter().map(unistd::Gid::as_raw).collect(),
        }
    }
}

/// A symbolic link in the guest.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Symlink {
    /// The link, whose folder is created if need be.
    #[serde(with = "raw_path")]
    pub path: PathBuf,
    /// What it points to.
    #[serde(with = "raw_path")]
    pub target: PathBuf,
}

fn shell() -> OsString {
    let login_shell = || {
        Some(
            unistd::User::from_uid(unistd::geteuid())
                .ok()??
                .shell
                .into(),
        )
    };
    (env::var_os("SHELL").or_else(login_shell))
        .filter(|shell| !shell.is_empty())
        .unwrap_or_else(|| "/bin/sh".into())
}

/// umask(2) reads only by writing, which other threads would notice.
fn umask() -> Option<u32> {
    let status = fs::read_to_string("/proc/self/status").ok()?;
    let mask = status
        .lines()
        .find_map(|line| line.strip_prefix("Umask:"))?;
    u32::from_str_radix(mask.trim(), 8).ok()
}

/// Paths as bytes: serde's own encoding insists on UTF-8.
pub(crate) mod raw_path {
    use std::ffi::OsString;
    use std::path::{Path, PathBuf};

    use serde::{Deserialize, Deserializer, Serialize, Serializer};

    pub(crate) fn serialize<S: Serializer>(path: &Path, to: S) -> Result<S::Ok, S::Error> {
        path.as_os_str().serialize(to)
    }

    pub(crate) fn deserialize<'de, D: Deserializer<'de>>(from: D) -> Result<PathBuf, D::Error> {
        OsString::deserialize(from).map(PathBuf::from)
    }
}

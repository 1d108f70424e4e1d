//! Has the host's kernel hold the server inside its export.
//!
//! | Server | Confinement |
//! |---|---|
//! | root | a mount namespace (`chroot` where that is refused), few capabilities, and Landlock |
//! | any other user | Landlock; on kernels without it, user and mount namespaces |
//!
//! A user namespace is the second choice because in it every file of another user or group
//! belongs to `nobody`. The guest checks permissions against what we report, so it would lose
//! the caller's supplementary groups and take root's files for a stranger's.
//!
//! Where the host grants none of these, the request guard stands alone.

use std::{env, fs, io};

use capng::{Action, Set, Type};
use landlock::{
    ABI, Access, AccessFs, CompatLevel, Compatible, PathBeneath, PathFd, Ruleset, RulesetAttr,
    RulesetCreated, RulesetCreatedAttr, RulesetError,
};
use nix::errno::Errno;
use nix::mount::{MntFlags, MsFlags, mount, umount2};
use nix::sched::{CloneFlags, unshare};
use nix::sys::prctl;
use nix::unistd::{chroot, getegid, geteuid, pivot_root};

use crate::Export;

const NONE: Option<&str> = None;

#[derive(Debug, thiserror::Error)]
pub(crate) enum Error {
    #[error("cannot confine the file server to it: {0}")]
    Namespace(#[from] Errno),
    #[error("cannot confine the file server to it: {0}")]
    Landlock(#[from] RulesetError),
    #[error("cannot drop the file server's capabilities: {0}")]
    Capabilities(#[from] capng::Error),
    #[error(transparent)]
    Io(#[from] io::Error),
}

/// Confines the process, which must have one thread, and makes the export its working folder.
pub(crate) fn enter(export: &Export) -> Result<(), Error> {
    let is_root = geteuid().is_root();
    let landlock = landlock_ruleset();
    env::set_current_dir(&export.path)?;

    let may_mount = is_root || (landlock.is_none() && enter_user_namespace());
    // Nothing lies outside `/`, so there is nothing to pivot away from.
    if may_mount && export.path.parent().is_some() && pivot_into(export).is_err() {
        match chroot(".") {
            Ok(()) | Err(Errno::EPERM | Errno::EACCES) => {}
            Err(errno) => return Err(errno.into()),
        }
    }

    if let Some(ruleset) = landlock {
        let mut allowed = AccessFs::ReadFile | AccessFs::ReadDir;
        if export.writable {
            allowed = AccessFs::from_all(ABI::V3);
            allowed.remove(AccessFs::Execute | AccessFs::MakeChar | AccessFs::MakeBlock);
        }
        let here = PathFd::new(".").map_err(io::Error::other)?;
        ruleset
            .add_rule(PathBeneath::new(here, allowed))?
            .restrict_self()?;
    }

    prctl::set_no_new_privs()?;
    keep_capabilities(match (is_root, export.writable) {
        (false, _) => &[],
        (true, false) => &["DAC_OVERRIDE"],
        // Without FSETID, writing to a set-user-ID file clears the bit.
        (true, true) => &["DAC_OVERRIDE", "CHOWN", "FOWNER", "SETUID", "SETGID"],
    })
}

/// A ruleset that denies all file access, if the kernel has a Landlock that we can use.
fn landlock_ruleset() -> Option<RulesetCreated> {
    // The first version forbids every rename between folders.
    Ruleset::default()
        .set_compatibility(CompatLevel::HardRequirement)
        .handle_access(AccessFs::from_all(ABI::V2))
        .ok()?
        .set_compatibility(CompatLevel::BestEffort)
        .handle_access(AccessFs::from_all(ABI::V3))
        .ok()?
        .create()
        .ok()
}

/// Returns whether the host let us.
fn enter_user_namespace() -> bool {
    let (uid, gid) = (geteuid(), getegid());
    unshare(CloneFlags::CLONE_NEWUSER).is_ok()
        && fs::write("/proc/self/setgroups", "deny").is_ok()
        && fs::write("/proc/self/uid_map", format!("{uid} {uid} 1")).is_ok()
        && fs::write("/proc/self/gid_map", format!("{gid} {gid} 1")).is_ok()
}

/// Makes the export the root of a new mount namespace, and unmounts all else.
fn pivot_into(export: &Export) -> nix::Result<()> {
    let path = export.path.as_path();
    unshare(CloneFlags::CLONE_NEWNS)?;
    // The host's later mounts reach us; ours never reach the host.
    mount(NONE, "/", NONE, MsFlags::MS_REC | MsFlags::MS_SLAVE, NONE)?;
    let bind = MsFlags::MS_BIND | MsFlags::MS_REC;
    mount(Some(path), path, NONE, bind, NONE)?;
    nix::unistd::chdir(path)?;
    // This stacks the old root on top of the new one: see pivot_root(2).
    pivot_root(".", ".")?;
    umount2(".", MntFlags::MNT_DETACH)
}

/// Drops every capability but those of `wanted` that we have.
fn keep_capabilities(wanted: &[&str]) -> Result<(), Error> {
    capng::get_caps_process()?;
    let mut kept = Vec::new();
    for &name in wanted {
        if capng::have_capability(Type::PERMITTED, capng::name_to_capability(name)?) {
            kept.push(name);
        }
    }
    capng::clear(Set::CAPS);
    capng::updatev(Action::ADD, Type::PERMITTED | Type::EFFECTIVE, kept)?;
    Ok(capng::apply(Set::CAPS)?)
}

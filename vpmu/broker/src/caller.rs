//! Who is at the other end of a connection.

use std::ffi::CString;

use nix::unistd::{Gid, Group, Uid, User, geteuid, getgrouplist};
use vpmu_lease::protocol::TenantView;

#[derive(Debug, Default)]
pub(crate) struct Caller {
    pub(crate) uid: u32,
    pub(crate) pid: i32,
    /// Its user's number and name.
    user: Vec<String>,
    /// The numbers and names of its groups.
    groups: Vec<String>,
}

impl Caller {
    /// This asks the host's accounts, which can be slow.
    pub(crate) fn look_up(uid: u32, gid: u32, pid: i32) -> Self {
        let account = User::from_uid(Uid::from_raw(uid)).ok().flatten();
        let memberships = account.as_ref().and_then(|account| {
            getgrouplist(&CString::new(&*account.name).ok()?, account.gid).ok()
        });
        let gids = memberships
            .into_iter()
            .flatten()
            .chain([Gid::from_raw(gid)]);
        let spellings = |gid: Gid| {
            let name = Group::from_gid(gid).ok().flatten().map(|group| group.name);
            name.into_iter().chain([gid.to_string()])
        };
        Self {
            user: account
                .map(|account| account.name)
                .into_iter()
                .chain([uid.to_string()])
                .collect(),
            groups: gids.flat_map(spellings).collect(),
            uid,
            pid,
        }
    }

    /// The broker's own user could change its files anyway.
    pub(crate) fn is_administrator(&self) -> bool {
        self.uid == 0 || self.uid == geteuid().as_raw()
    }

    pub(crate) fn is_named_by(&self, tenant: &TenantView) -> bool {
        tenant.users.iter().any(|user| self.user.contains(user))
            || tenant
                .groups
                .iter()
                .any(|group| self.groups.contains(group))
    }

    pub(crate) fn may_act_for(&self, tenant: &TenantView) -> bool {
        self.uid == 0 || self.is_named_by(tenant)
    }

    pub(crate) fn name(&self) -> &str {
        self.user.first().map_or("?", String::as_str)
    }
}

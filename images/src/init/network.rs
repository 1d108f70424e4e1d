//! Brings a command's network up, with no DHCP client to wait for.

use std::fs::{self, File};
use std::io;
use std::path::Path;

use nix::mount::MsFlags;

use super::system::mount;
use super::{Error, Step};
use crate::session::Network;
use crate::sys;

const RESOLVER: &str = "/etc/resolv.conf";
const OUR_RESOLVER: &str = "/run/resolv.conf.tallyvm";

pub(super) fn configure(network: &Network) -> Result<(), Error> {
    let card = find(&network.mac).step("find the network card")?;
    (sys::raise_interface(&card))
        .and_then(|()| sys::set_addresses(&card, network.address, network.gateway))
        .step(format_args!("configure {card}"))?;

    fs::write(OUR_RESOLVER, &network.resolver).step(format_args!("write {OUR_RESOLVER}"))?;
    // It is often a link into /run, which is empty here.
    if let Some(folder) = fs::read_link(RESOLVER)
        .ok()
        .as_deref()
        .and_then(Path::parent)
    {
        let _ = fs::create_dir_all(Path::new("/etc").join(folder));
    }
    if !Path::new(RESOLVER).exists() && File::create(RESOLVER).is_err() {
        // A read-only root that has no such file does without names.
        return Ok(());
    }
    // Mounted, so that a disk keeps its own.
    mount(OUR_RESOLVER, "", RESOLVER.as_ref(), MsFlags::MS_BIND, "")
}

fn find(mac: &str) -> io::Result<String> {
    let is_it = |card: &fs::DirEntry| {
        fs::read_to_string(card.path().join("address")).is_ok_and(|own| own.trim() == mac)
    };
    let card = fs::read_dir("/sys/class/net")?.flatten().find(is_it);
    let name = card.ok_or(io::ErrorKind::NotFound)?.file_name();
    Ok(name.to_string_lossy().into())
}

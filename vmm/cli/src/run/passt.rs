//! Starts and ends the passt behind `--net user`.

use std::io::{self, Read, Write};
use std::net::{Ipv4Addr, Shutdown, TcpListener};
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, Stdio};
use std::time::Duration;
use std::{fs, thread};

use anyhow::{Context, anyhow, bail};
use nix::fcntl::{FcntlArg, FdFlag, fcntl};
use nix::sys::socket::{setsockopt, sockopt};
use tallyvm_images::session::Network;
use tallyvm_machine::{Mac, UserNet};

use super::devices::{NetOption, Published};
use crate::text::inert;

/// The last four bytes of each are its IPv4 address.
const GUESTS_MAC: &str = "02:00:0a:00:02:0f";
const GATEWAYS_MAC: &str = "02:00:0a:00:02:02";
const TIME_TO_START: Duration = Duration::from_secs(30);

/// It also exits by itself when the socket closes, and so when tallyvm is killed.
pub(super) struct Passt {
    process: Child,
    /// Unread once it has started, so that a guest cannot flood a log through it.
    complaints: UnixStream,
}

impl Passt {
    /// Returns once its ports listen, with the socket for the guest's frames.
    pub(super) fn start(net: &NetOption) -> anyhow::Result<(Self, UnixStream)> {
        net.published.iter().try_for_each(check_free)?;
        let (mut socket, theirs) = UnixStream::pair()?;
        // passt drops the frames that it has no room for. Linux lowers this to its own limit.
        setsockopt(&theirs, sockopt::SndBuf, &(16 << 20))?;
        let (complaints, stderr) = UnixStream::pair()?;
        stderr.set_nonblocking(true)?;
        // Only this thread starts programs, so no other inherits it.
        fcntl(&theirs, FcntlArg::F_SETFD(FdFlag::empty()))?;

        let (guest, gateway, mtu) = (UserNet::GUEST, UserNet::GATEWAY, UserNet::MTU);
        // With all its addresses given, it takes nothing from the interface, and starts offline too.
        let options = format!(
            "--foreground --quiet --fd {} --ipv4-only --interface lo --mac-addr {GATEWAYS_MAC} \
             --address {guest} --netmask 24 --gateway {gateway} --dns-forward {gateway} --mtu {mtu}",
            theirs.as_raw_fd()
        );
        let ports = (net.published.iter()).map(|Published { host, guest }| {
            format!("--tcp-ports={}/{}:{guest}", host.ip(), host.port())
        });
        let process = Command::new("passt")
            .args(options.split_whitespace())
            .args(ports)
            .stdin(Stdio::null())
            .stdout(Stdio::null())
            .stderr(OwnedFd::from(stderr))
            // Ctrl-C is for the guest.
            .process_group(0)
            .spawn()
            .map_err(|error| {
                anyhow!("cannot run passt, which --net user needs: {error}; run `sudo apt install passt`")
            })?;
        drop(theirs);
        let mut passt = Self {
            process,
            complaints,
        };
        if greet(&mut socket, mac_of(net)).is_err() {
            let _ = passt.process.kill();
            let said = io::read_to_string(&passt.complaints).unwrap_or_default();
            let last = said.lines().rfind(|line| !line.trim().is_empty());
            bail!(
                "passt did not start: {}; it needs user namespaces, so allow those, or use --net tap=NAME",
                inert(last.unwrap_or("it gave no reason"))
            );
        }
        Ok((passt, socket))
    }
}

impl Drop for Passt {
    /// Its ports are free once this returns.
    fn drop(&mut self) {
        let _ = self.process.kill();
        let _ = self.process.wait();
    }
}

/// passt would not say why it cannot have the port.
fn check_free(Published { host, .. }: &Published) -> anyhow::Result<()> {
    TcpListener::bind(host).map(drop).map_err(|error| {
        let remedy = match error.kind() {
            io::ErrorKind::PermissionDenied => "choose a port from 1024 up",
            io::ErrorKind::AddrNotAvailable => "give one of this host's addresses",
            _ => "choose another port, or end what has this one",
        };
        anyhow!("cannot publish {host}: {error}; {remedy}")
    })
}

/// Asks for the gateway's address in the guest's name. The answer shows that passt is up, and the
/// question tells it where to send a connection that comes before the guest has spoken.
fn greet(socket: &mut UnixStream, mac: Mac) -> io::Result<()> {
    /// The type of the frame, and an ARP request's for IPv4 over Ethernet.
    const REQUEST: [u8; 10] = [8, 6, 0, 1, 8, 0, 6, 4, 0, 1];
    let (mac, guest, gateway) = (
        mac.octets(),
        UserNet::GUEST.octets(),
        UserNet::GATEWAY.octets(),
    );
    let frame = [
        &[0xff; 6][..],
        &mac,
        &REQUEST,
        &mac,
        &guest,
        &[0; 6],
        &gateway,
    ]
    .concat();
    socket.write_all(&[&(frame.len() as u32).to_be_bytes(), &frame[..]].concat())?;
    socket.set_read_timeout(Some(TIME_TO_START))?;
    read_frame(socket)?;
    socket.set_read_timeout(None)
}

/// With the length that precedes it.
fn read_frame(mut from: &UnixStream) -> io::Result<Vec<u8>> {
    let mut length = [0; 4];
    from.read_exact(&mut length)?;
    let size = u16::try_from(u32::from_be_bytes(length)).map_err(io::Error::other)?;
    let mut frame = [&length[..], &vec![0; size.into()]].concat();
    from.read_exact(&mut frame[length.len()..]).map(|()| frame)
}

/// Joins a VM in a lab to passt, which must get each frame in one piece.
pub(super) fn relay(mut vm: &UnixStream, mut passt: &UnixStream) {
    thread::scope(|scope| {
        scope.spawn(move || {
            let _ = (io::copy(&mut passt, &mut vm), vm.shutdown(Shutdown::Both));
        });
        while read_frame(vm)
            .and_then(|frame| passt.write_all(&frame))
            .is_ok()
        {}
        let _ = passt.shutdown(Shutdown::Both);
    });
}

pub(super) fn mac_of(net: &NetOption) -> Mac {
    (net.mac).unwrap_or_else(|| GUESTS_MAC.parse().expect("it is a unicast address"))
}

/// What passt's DHCP would tell the guest.
pub(super) fn settings(net: &NetOption) -> anyhow::Result<Network> {
    let hosts = match fs::read("/etc/resolv.conf") {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Vec::new(),
        outcome => outcome.context("cannot read /etc/resolv.conf")?,
    };
    Ok(Network {
        mac: mac_of(net).to_string(),
        address: UserNet::GUEST,
        gateway: UserNet::GATEWAY,
        resolver: resolver(&String::from_utf8_lossy(&hosts)),
    })
}

/// The host's settings, with the gateway in place of a name server on the host itself.
fn resolver(hosts: &str) -> String {
    let (mut servers, mut rest) = (Vec::new(), String::new());
    for line in hosts.lines() {
        match Vec::from_iter(line.split_whitespace())[..] {
            ["nameserver", address, ..] => servers.extend(address.parse::<Ipv4Addr>()),
            ["search" | "domain" | "options", ..] => rest.extend([line.trim(), "\n"]),
            _ => {}
        }
    }
    // passt forwards only to the first.
    let is_first_local = servers.first().is_none_or(Ipv4Addr::is_loopback);
    servers.retain(|server| !server.is_loopback());
    let servers = is_first_local
        .then_some(UserNet::GATEWAY)
        .into_iter()
        .chain(servers);
    String::from_iter(servers.map(|server| format!("nameserver {server}\n"))) + &rest
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_gateway_stands_for_a_local_resolver() {
        assert_eq!(resolver(""), "nameserver 10.0.2.2\n");
        assert_eq!(
            resolver("# stub\r\nnameserver 127.0.0.53\r\nsearch a.test\r\nnameserver\t192.0.2.1"),
            "nameserver 10.0.2.2\nnameserver 192.0.2.1\nsearch a.test\n"
        );
        assert_eq!(
            resolver("nameserver ::1\nnameserver 192.0.2.1\nnameserver 127.0.0.1"),
            "nameserver 192.0.2.1\n"
        );
    }
}

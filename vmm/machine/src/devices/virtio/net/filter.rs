//! Keeps a guest on a user-mode network away from the host's loopback services.
//!
//! passt's own switch is not enough. Debian 12's connects to whatever address a packet has,
//! 127.0.0.1 included, and with that switch it names no resolver if the host's is local.

use std::net::Ipv4Addr;

pub(super) const GATEWAY: Ipv4Addr = Ipv4Addr::new(10, 0, 2, 2);

pub(super) const IPV4: [u8; 2] = [8, 0];
const ARP: [u8; 2] = [8, 6];
const ICMP: u8 = 1;
pub(super) const TCP: u8 = 6;
const UDP: u8 = 17;
pub(super) const ACK: u8 = 1 << 4;
pub(super) const SYN: u8 = 1 << 1;
/// passt passes the first to the host's resolver, and answers the second itself.
const DNS_AND_DHCP: [u16; 2] = [53, 67];

#[derive(Debug, PartialEq, Eq)]
pub(super) enum Refusal {
    /// It is for this port of the host's.
    Loopback(u16),
    Other,
}

/// Whether the guest may send this Ethernet frame.
pub(super) fn check(frame: &[u8], loopback_ports: &[u16]) -> Result<(), Refusal> {
    match frame.split_first_chunk::<14>() {
        Some((&[.., high, low], _)) if [high, low] == ARP => Ok(()),
        Some((&[.., high, low], packet)) if [high, low] == IPV4 => {
            match port_on_the_host(packet).ok_or(Refusal::Other)? {
                Some(port) if !loopback_ports.contains(&port) => Err(Refusal::Loopback(port)),
                _ => Ok(()),
            }
        }
        _ => Err(Refusal::Other),
    }
}

/// The loopback port that a packet would open a connection to, if any. `None` if it is unfit.
fn port_on_the_host(packet: &[u8]) -> Option<Option<u16>> {
    let header: &[u8; 20] = packet.first_chunk()?;
    let destination = Ipv4Addr::from(*header.last_chunk::<4>()?);
    // Linux takes 0.0.0.0 for the host too.
    if destination.is_loopback() || destination.octets()[0] == 0 {
        return None;
    }
    if destination != GATEWAY {
        return Some(None);
    }
    // Options or a fragment could make passt find the port in another place than we do.
    let is_fragment = u16::from_be_bytes([header[6], header[7]]) & 0x3fff != 0;
    if header[0] != 0x45 || is_fragment {
        return None;
    }
    let segment = &packet[header.len()..];
    let port = u16::from_be_bytes(*segment.get(2..)?.first_chunk()?);
    match header[9] {
        ICMP => Some(None),
        // The clients of a published port seem to be on the gateway, and must be answered.
        TCP => Some((segment.get(13)? & (SYN | ACK) == SYN).then_some(port)),
        UDP => Some((!DNS_AND_DHCP.contains(&port)).then_some(port)),
        _ => None,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn frame(to: [u8; 4], protocol: u8, port: u16, flags: u8) -> Vec<u8> {
        let mut frame = vec![0; 54];
        frame[12..15].copy_from_slice(&[8, 0, 0x45]);
        frame[30..34].copy_from_slice(&to);
        frame[36..38].copy_from_slice(&port.to_be_bytes());
        (frame[23], frame[47]) = (protocol, flags);
        frame
    }

    #[test]
    fn only_the_allowed_ports_of_the_host_can_be_reached() {
        let host = GATEWAY.octets();
        for (to, protocol, port, flags, verdict) in [
            ([192, 0, 2, 1], TCP, 22, SYN, Ok(())),
            ([255; 4], UDP, 67, 0, Ok(())),
            (host, TCP, 80, SYN, Ok(())),
            (host, TCP, 40000, SYN | ACK, Ok(())),
            (host, UDP, 53, 0, Ok(())),
            (host, TCP, 53, SYN, Err(Refusal::Loopback(53))),
            (host, TCP, 22, SYN | 1, Err(Refusal::Loopback(22))),
            (host, UDP, 123, ACK, Err(Refusal::Loopback(123))),
            ([127, 0, 0, 53], UDP, 53, 0, Err(Refusal::Other)),
            ([127, 0, 0, 1], TCP, 80, SYN, Err(Refusal::Other)),
            ([0; 4], TCP, 22, SYN, Err(Refusal::Other)),
        ] {
            let frame = frame(to, protocol, port, flags);
            assert_eq!(check(&frame, &[80]), verdict, "{to:?} {protocol} {port}");
        }
    }

    #[test]
    fn what_could_hide_a_port_is_dropped() {
        let allowed = frame(GATEWAY.octets(), TCP, 80, SYN);
        // IPv6, a VLAN, options, and two kinds of fragment.
        for (at, byte) in [(12, 0x86), (12, 0x81), (14, 0x46), (20, 0x20), (21, 1)] {
            let mut frame = allowed.clone();
            frame[at] = byte;
            assert_eq!(check(&frame, &[80]), Err(Refusal::Other), "{at}");
        }
        assert!((0..48).all(|length| check(&allowed[..length], &[80]).is_err()));
    }
}

//! Reads, rewrites and builds IPv4 packets. The workload can send any bytes, so nothing here may panic.

use std::net::SocketAddrV4;

use etherparse::icmpv4::DestUnreachableHeader;
use etherparse::{Icmpv4Type, IpNumber, Ipv4Slice, PacketBuilder, TcpSlice, UdpSlice};

const DNS_PORT: u16 = 53;
const TIME_TO_LIVE: u8 = 64;
const ICMP_ECHO_REQUEST: u8 = 8;
/// An ICMP error quotes the IP header and this much of what follows.
const QUOTED_BYTES: usize = 8;
// Offsets in the IP header, and in the TCP header.
const IP_CHECKSUM_AT: usize = 10;
const IP_ADDRESSES_AT: usize = 12;
const TCP_CHECKSUM_AT: usize = 16;

/// A packet that the workload has sent.
#[derive(Debug)]
pub enum Packet<'a> {
    /// A TCP segment.
    Tcp(Segment),
    /// A UDP datagram for port 53 of any address.
    Dns {
        /// Who asks.
        source: SocketAddrV4,
        /// The server that is asked.
        destination: SocketAddrV4,
        /// The DNS message.
        message: &'a [u8],
    },
    /// Any other datagram, or a ping. `answer` is the ICMP error that makes the sender fail at once.
    Unsupported {
        /// A whole packet.
        answer: Vec<u8>,
    },
}

/// The headers of a TCP segment.
#[derive(Debug, Clone, Copy)]
pub struct Segment {
    pub(super) source: SocketAddrV4,
    pub(super) destination: SocketAddrV4,
    pub(super) sequence: u32,
    /// The sequence number that follows this segment.
    pub(super) next_sequence: u32,
    pub(super) acknowledgement: Option<u32>,
    /// Whether this is the SYN that starts a connection.
    pub(super) is_opening: bool,
    /// Whether this is a FIN.
    pub(super) is_closing: bool,
    pub(super) is_reset: bool,
    /// Where the TCP header starts in the packet.
    tcp_offset: usize,
}

/// Returns `None` for a packet that gets no answer: a damaged one, a fragment, a broadcast or an ICMP error.
pub fn parse(packet: &[u8]) -> Option<Packet<'_>> {
    let ip = Ipv4Slice::from_slice(packet).ok()?;
    let header = ip.header();
    let from = header.source_addr();
    let to = header.destination_addr();
    if ip.is_payload_fragmented() || to.is_broadcast() || to.is_multicast() {
        return None;
    }
    let header_length = header.slice().len();
    let payload = ip.payload().payload;
    let reason = match header.protocol() {
        IpNumber::TCP => {
            let tcp = TcpSlice::from_slice(payload).ok()?;
            let length = u32::try_from(tcp.payload().len()).ok()? + u32::from(tcp.syn()) + u32::from(tcp.fin());
            return Some(Packet::Tcp(Segment {
                source: SocketAddrV4::new(from, tcp.source_port()),
                destination: SocketAddrV4::new(to, tcp.destination_port()),
                sequence: tcp.sequence_number(),
                next_sequence: tcp.sequence_number().wrapping_add(length),
                acknowledgement: tcp.ack().then(|| tcp.acknowledgment_number()),
                is_opening: tcp.syn() && !tcp.ack() && !tcp.rst(),
                is_closing: tcp.fin(),
                is_reset: tcp.rst(),
                tcp_offset: header_length,
            }));
        }
        IpNumber::UDP => {
            let udp = UdpSlice::from_slice(payload).ok()?;
            if udp.destination_port() == DNS_PORT {
                return Some(Packet::Dns {
                    source: SocketAddrV4::new(from, udp.source_port()),
                    destination: SocketAddrV4::new(to, DNS_PORT),
                    message: udp.payload(),
                });
            }
            DestUnreachableHeader::Port
        }
        IpNumber::ICMP if payload.first() == Some(&ICMP_ECHO_REQUEST) => DestUnreachableHeader::FilterProhibited,
        _ => return None,
    };
    let mut answer = Vec::new();
    PacketBuilder::ipv4(to.octets(), from.octets(), TIME_TO_LIVE)
        .icmpv4(Icmpv4Type::DestinationUnreachable(reason))
        .write(&mut answer, packet.get(..header_length + QUOTED_BYTES)?)
        .ok()?;
    Some(Packet::Unsupported { answer })
}

impl Segment {
    /// Gives `packet`, from which this segment was parsed, new addresses and ports.
    pub(super) fn rewrite(&self, packet: &mut [u8], source: SocketAddrV4, destination: SocketAddrV4) {
        let tcp_checksum_at = self.tcp_offset + TCP_CHECKSUM_AT;
        let addresses = [source.ip().octets(), destination.ip().octets()];
        let ports = [source.port().to_be_bytes(), destination.port().to_be_bytes()];
        // TCP's checksum covers the IP addresses too.
        let both_checksums = [IP_CHECKSUM_AT, tcp_checksum_at];
        replace(packet, IP_ADDRESSES_AT, addresses.as_flattened(), &both_checksums);
        replace(packet, self.tcp_offset, ports.as_flattened(), &[tcp_checksum_at]);
    }

    /// The reset with which a host answers this segment if it has no such connection.
    pub(super) fn refusal(&self) -> Vec<u8> {
        let sequence = self.acknowledgement.unwrap_or(0);
        reset(self.destination, self.source, sequence, self.next_sequence)
    }
}

/// Writes `new` at `offset`, and adjusts the checksums without reading the payload, as in RFC 1624.
fn replace(packet: &mut [u8], offset: usize, new: &[u8], checksum_offsets: &[usize]) {
    let word_at = |bytes: &[u8], index: usize| u16::from_be_bytes([bytes[index], bytes[index + 1]]);
    let add = |a: u16, b: u16| {
        let (sum, has_carry) = a.overflowing_add(b);
        sum + u16::from(has_carry)
    };
    let mut change = 0;
    for index in (0..new.len()).step_by(2) {
        change = add(add(change, !word_at(packet, offset + index)), word_at(new, index));
    }
    packet[offset..][..new.len()].copy_from_slice(new);
    for &checksum_at in checksum_offsets {
        let checksum = !add(!word_at(packet, checksum_at), change);
        packet[checksum_at..][..2].copy_from_slice(&checksum.to_be_bytes());
    }
}

/// A TCP reset.
pub(super) fn reset(source: SocketAddrV4, destination: SocketAddrV4, sequence: u32, acknowledgement: u32) -> Vec<u8> {
    let mut packet = Vec::new();
    // Writing fails only for a payload that is too large.
    PacketBuilder::ipv4(source.ip().octets(), destination.ip().octets(), TIME_TO_LIVE)
        .tcp(source.port(), destination.port(), sequence, 0)
        .rst()
        .ack(acknowledgement)
        .write(&mut packet, &[])
        .ok();
    packet
}

/// A UDP datagram, or `None` if `payload` does not fit in one.
pub(super) fn datagram(source: SocketAddrV4, destination: SocketAddrV4, payload: &[u8]) -> Option<Vec<u8>> {
    let mut packet = Vec::new();
    PacketBuilder::ipv4(source.ip().octets(), destination.ip().octets(), TIME_TO_LIVE)
        .udp(source.port(), destination.port())
        .write(&mut packet, payload)
        .ok()?;
    Some(packet)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn address(text: &str) -> SocketAddrV4 {
        text.parse().unwrap()
    }

    #[test]
    fn a_rewritten_packet_is_the_one_that_would_have_been_built() {
        for port in (1..=u16::MAX).step_by(97) {
            let source = SocketAddrV4::new([198, 19, 255, 254].into(), port);
            let destination = address("198.18.0.1:40000");
            let mut packet = reset(address("198.18.0.1:1"), address("1.2.3.4:443"), 7, 8);
            let Some(Packet::Tcp(segment)) = parse(&packet) else {
                panic!("it is no segment")
            };
            segment.rewrite(&mut packet, source, destination);
            assert_eq!(packet, reset(source, destination, 7, 8));
        }
    }

    #[test]
    fn a_datagram_gets_an_error_and_that_error_gets_nothing() {
        let own = address("198.18.0.1:5000");
        let to = |destination| datagram(own, address(destination), b"text").unwrap();
        assert!(matches!(
            parse(&to("8.8.8.8:53")),
            Some(Packet::Dns { message: b"text", .. })
        ));
        assert!(parse(&to("224.0.0.251:5353")).is_none());
        let Some(Packet::Unsupported { answer }) = parse(&to("1.2.3.4:443")) else {
            panic!("it got no error")
        };
        assert!(parse(&answer).is_none());
    }
}

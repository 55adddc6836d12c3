//! The few rtnetlink requests that set the link up. `rtnetlink(7)` describes their layout.

use std::io;
use std::net::Ipv4Addr;

use rustix::net::{AddressFamily, RecvFlags, SendFlags, SocketFlags, SocketType, recv, send, socket_with};

const HEADER_SIZE: usize = 16;
/// `NLM_F_REQUEST | NLM_F_ACK`.
const CHANGE: u16 = 0x5;
/// Those, with `NLM_F_EXCL | NLM_F_CREATE`.
const CREATE: u16 = 0x605;
const INET: u8 = 2;
const INET6: u16 = 10;
const VETH_INFO_PEER: u16 = 1;
const IFLA_INET6_ADDR_GEN_MODE: u16 = 8;
const IN6_ADDR_GEN_MODE_NONE: u8 = 1;

/// Creates a veth pair, whose two interfaces pass each other what they send.
pub(crate) fn create_veth(name: &str, hardware_address: [u8; 6], peer_name: &str, mtu: u32) -> io::Result<()> {
    let new_interface = |name: &str| {
        [
            interface_header(0),
            attribute(libc::IFLA_IFNAME, format!("{name}\0").as_bytes()),
            attribute(libc::IFLA_MTU, &mtu.to_ne_bytes()),
        ]
        .concat()
    };
    let peer = attribute(VETH_INFO_PEER, &new_interface(peer_name));
    let kind = [
        attribute(libc::IFLA_INFO_KIND, b"veth\0"),
        attribute(libc::IFLA_INFO_DATA, &peer),
    ];
    let body = [
        new_interface(name),
        attribute(libc::IFLA_ADDRESS, &hardware_address),
        attribute(libc::IFLA_LINKINFO, &kind.concat()),
    ];
    request(libc::RTM_NEWLINK, CREATE, &body.concat())
}

pub(crate) fn set_mtu(index: u32, mtu: u32) -> io::Result<()> {
    let body = [interface_header(index), attribute(libc::IFLA_MTU, &mtu.to_ne_bytes())];
    request(libc::RTM_SETLINK, CHANGE, &body.concat())
}

/// Keeps an interface from getting an IPv6 address when it comes up.
pub(crate) fn disable_ipv6(index: u32) -> io::Result<()> {
    let mode = attribute(IFLA_INET6_ADDR_GEN_MODE, &[IN6_ADDR_GEN_MODE_NONE]);
    let body = [
        interface_header(index),
        attribute(libc::IFLA_AF_SPEC, &attribute(INET6, &mode)),
    ];
    request(libc::RTM_SETLINK, CHANGE, &body.concat())
}

pub(crate) fn add_address(index: u32, address: Ipv4Addr, prefix_length: u8) -> io::Result<()> {
    let body = [
        // `struct ifaddrmsg`.
        vec![INET, prefix_length, 0, libc::RT_SCOPE_UNIVERSE],
        index.to_ne_bytes().to_vec(),
        attribute(libc::IFA_LOCAL, &address.octets()),
        attribute(libc::IFA_ADDRESS, &address.octets()),
    ];
    request(libc::RTM_NEWADDR, CREATE, &body.concat())
}

pub(crate) fn add_default_route(index: u32) -> io::Result<()> {
    let body = [
        // `struct rtmsg`: the family, two prefix lengths and a type of service; the route's kind; and its flags.
        vec![INET, 0, 0, 0],
        vec![
            libc::RT_TABLE_MAIN,
            libc::RTPROT_BOOT,
            libc::RT_SCOPE_LINK,
            libc::RTN_UNICAST,
        ],
        vec![0; 4],
        attribute(libc::RTA_OIF, &index.to_ne_bytes()),
    ];
    request(libc::RTM_NEWROUTE, CREATE, &body.concat())
}

/// A `struct ifinfomsg` that changes no flag.
fn interface_header(index: u32) -> Vec<u8> {
    [[0; 4], index.to_ne_bytes(), [0; 4], [0; 4]].concat()
}

fn attribute(kind: u16, value: &[u8]) -> Vec<u8> {
    let length = u16::try_from(4 + value.len()).unwrap_or(u16::MAX);
    let mut bytes = [&length.to_ne_bytes(), &kind.to_ne_bytes(), value].concat();
    bytes.resize(bytes.len().next_multiple_of(4), 0);
    bytes
}

/// Sends one request, and reads the kernel's acknowledgement.
fn request(kind: u16, flags: u16, body: &[u8]) -> io::Result<()> {
    let length = u32::try_from(HEADER_SIZE + body.len()).map_err(io::Error::other)?;
    let sequence_and_sender = [0; 8];
    let message = [
        &length.to_ne_bytes()[..],
        &kind.to_ne_bytes(),
        &flags.to_ne_bytes(),
        &sequence_and_sender,
        body,
    ];
    let socket = socket_with(AddressFamily::NETLINK, SocketType::RAW, SocketFlags::CLOEXEC, None)?;
    send(&socket, &message.concat(), SendFlags::empty())?;
    let mut answer = [0; HEADER_SIZE + 4];
    recv(&socket, &mut answer, RecvFlags::empty())?;
    let [.., a, b, c, d] = answer;
    match i32::from_ne_bytes([a, b, c, d]) {
        0 => Ok(()),
        negated_errno => Err(io::Error::from_raw_os_error(-negated_errno)),
    }
}

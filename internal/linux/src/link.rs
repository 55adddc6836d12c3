//! Creates the *link*: a sandbox's network interface, whose other end is the agent. It leads to no network of the host.
//!
//! On Linux the link is a veth pair inside the sandbox's own network namespace, and the agent reads one of the pair with
//! a packet socket. A TUN device would need `/dev/net/tun`, which an ordinary user or a container may not have.
//! gVisor has no veth, and always has a TUN device of its own.

use std::io;
use std::net::Ipv4Addr;
use std::os::fd::{AsRawFd, OwnedFd};

use rustix::fs::{Mode, OFlags};
use rustix::net::{AddressFamily, SocketFlags, SocketType, netdevice, socket_with, sockopt};

use crate::{context, interfaces, netlink};

/// The sandbox's address. Its block, 198.18.0.0/15, is reserved for benchmarks (RFC 2544), so few real networks use it.
pub const OWN_ADDRESS: Ipv4Addr = Ipv4Addr::new(198, 18, 0, 1);
/// The length of the prefix of [`OWN_ADDRESS`]'s block.
pub const PREFIX_LENGTH: u8 = 15;
/// The size of the largest IP packet. With such an MTU, a transfer takes the fewest system calls.
pub const MTU: u16 = u16::MAX;

const USUAL_NAME: &str = "eth0";
/// The interface's name in a pod, whose own `eth0` is down.
const OTHER_NAME: &str = "sandkit0";
/// The agent's side of the veth pair.
const PEER_NAME: &str = "sandkit1";
const HARDWARE_ADDRESS: [u8; 6] = [2, 0, 198, 18, 0, 1];
const ETHERTYPE_IPV4: u16 = 0x0800;
const VIRTIO_HEADER_SIZE: usize = 10;
/// `IFF_TUN | IFF_NO_PI`.
const TUN_FLAGS: libc::c_short = 0x1001;
/// The host's `net.core.rmem_max` may allow less.
const WANTED_QUEUE_BYTES: usize = 4 << 20;

/// The agent's end of the link. Each read or write is one packet.
#[derive(Debug)]
pub struct LinkDevice {
    /// A packet socket, or a TUN device.
    pub fd: OwnedFd,
    /// Whether `fd` is a TUN device.
    pub is_tun: bool,
    /// What goes before a new IP packet. A packet that is read has a header of the same length, which can be sent back.
    pub header: Vec<u8>,
    /// How many bytes of packets can wait to be read, before the kernel drops any.
    pub queue_bytes: usize,
}

impl LinkDevice {
    /// Opens the link, and creates it unless [`create_veth_pair`] has done that. Creating it needs `CAP_NET_ADMIN`.
    pub fn open() -> io::Result<Self> {
        if index_of(PEER_NAME).is_err() {
            if let Ok(tun) = open_tun() {
                return Ok(tun);
            }
            create_veth_pair()?;
        }
        open_packet_socket().map_err(context("cannot open a packet socket"))
    }
}

/// Whether `name` is one of the link's interfaces in a pod.
pub fn is_link_in_pod(name: &str) -> bool {
    [OTHER_NAME, PEER_NAME].contains(&name)
}

/// Creates the link's two interfaces, with the sandbox's address and default route.
pub fn create_veth_pair() -> io::Result<()> {
    let name = free_name();
    netlink::create_veth(name, HARDWARE_ADDRESS, PEER_NAME, MTU.into())
        .map_err(context("cannot create a veth pair"))?;
    // An interface that comes up before its peer starts sending only after a delay. So the workload's comes up last.
    for name in [PEER_NAME, name] {
        // The kernel may have no IPv6.
        netlink::disable_ipv6(index_of(name)?).ok();
        interfaces::enable_without_arp(name)?;
    }
    let index = index_of(name)?;
    netlink::add_address(index, OWN_ADDRESS, PREFIX_LENGTH).map_err(context("cannot add an address"))?;
    netlink::add_default_route(index).map_err(context("cannot add a route"))
}

fn free_name() -> &'static str {
    if index_of(USUAL_NAME).is_ok() {
        OTHER_NAME
    } else {
        USUAL_NAME
    }
}

fn index_of(name: &str) -> io::Result<u32> {
    let socket = socket_with(AddressFamily::INET, SocketType::DGRAM, SocketFlags::CLOEXEC, None)?;
    Ok(netdevice::name_to_index(socket, name)?)
}

/// The interface exists until the device is closed.
fn open_tun() -> io::Result<LinkDevice> {
    let flags = OFlags::RDWR | OFlags::NONBLOCK | OFlags::NOCTTY | OFlags::CLOEXEC;
    let fd = rustix::fs::open("/dev/net/tun", flags, Mode::empty())?;
    let name = free_name();
    let mut request = interfaces::request_for(name, TUN_FLAGS);
    // SAFETY: the ioctl takes an `ifreq`, which outlives the call.
    check(unsafe { libc::ioctl(fd.as_raw_fd(), libc::TUNSETIFF, &raw mut request) })?;
    let index = index_of(name)?;
    // Older versions of gVisor can change neither the MTU nor the flags, and their interface is up already.
    netlink::set_mtu(index, MTU.into()).ok();
    interfaces::enable_without_arp(name).ok();
    // Nor can they add a route. An address whose block is the whole internet has the same effect.
    let prefix_length = match netlink::add_default_route(index) {
        Ok(()) => PREFIX_LENGTH,
        Err(_) => 0,
    };
    netlink::add_address(index, OWN_ADDRESS, prefix_length)?;
    Ok(LinkDevice {
        fd,
        is_tun: true,
        header: Vec::new(),
        queue_bytes: WANTED_QUEUE_BYTES,
    })
}

fn open_packet_socket() -> io::Result<LinkDevice> {
    let fd = socket_with(AddressFamily::PACKET, SocketType::RAW, SocketFlags::CLOEXEC, None)?;
    // With a virtio header, a packet keeps its mark "needs no checksum" on the way through the agent.
    enable_packet_option(&fd, libc::PACKET_VNET_HDR)?;
    // The peer's queue starts only after a delay.
    enable_packet_option(&fd, libc::PACKET_QDISC_BYPASS)?;
    sockopt::set_socket_recv_buffer_size(&fd, WANTED_QUEUE_BYTES)?;
    let address = libc::sockaddr_ll {
        sll_family: AddressFamily::PACKET.as_raw(),
        sll_protocol: ETHERTYPE_IPV4.to_be(),
        sll_ifindex: index_of(PEER_NAME)?.cast_signed(),
        sll_hatype: 0,
        sll_pkttype: 0,
        sll_halen: 0,
        sll_addr: [0; 8],
    };
    // SAFETY: the address is of that length, and outlives the call.
    check(unsafe { libc::bind(fd.as_raw_fd(), (&raw const address).cast(), length_of(&address)) })?;
    let header = [
        &[0; VIRTIO_HEADER_SIZE][..],
        &HARDWARE_ADDRESS,
        &HARDWARE_ADDRESS,
        &ETHERTYPE_IPV4.to_be_bytes(),
    ];
    Ok(LinkDevice {
        queue_bytes: sockopt::socket_recv_buffer_size(&fd)?,
        fd,
        is_tun: false,
        header: header.concat(),
    })
}

fn enable_packet_option(socket: &OwnedFd, option: libc::c_int) -> io::Result<()> {
    let on: libc::c_int = 1;
    let fd = socket.as_raw_fd();
    // SAFETY: the value is of that length, and outlives the call.
    check(unsafe { libc::setsockopt(fd, libc::SOL_PACKET, option, (&raw const on).cast(), length_of(&on)) })
}

fn length_of<T>(value: &T) -> libc::socklen_t {
    size_of_val(value).try_into().unwrap_or(0)
}

fn check(result: libc::c_int) -> io::Result<()> {
    if result == 0 {
        Ok(())
    } else {
        Err(io::Error::last_os_error())
    }
}

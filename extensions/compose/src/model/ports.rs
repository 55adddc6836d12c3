//! A service's `ports`.

use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::ops::RangeInclusive;

use sandkit_core::Result;

use super::Service;
use crate::yaml::{Field, Place};

const MAX_PORTS: usize = 256;

pub(crate) struct Port {
    pub(crate) place: Place,
    /// On the loopback. The port 0 stands for any free one.
    pub(crate) host: SocketAddr,
    pub(crate) guest: u16,
}

/// The parts of one entry, each of which may be empty.
#[derive(Default)]
struct Parts {
    address: String,
    published: String,
    target: String,
    protocol: String,
}

impl Parts {
    /// `[[ADDRESS:]PUBLISHED:]TARGET[/PROTOCOL]`.
    fn read_short(item: &Field) -> Result<Self> {
        let text = item.keyword()?;
        let (ports, protocol) = text.split_once('/').unwrap_or((&text, ""));
        let mut parts = ports.rsplitn(3, ':').map(str::to_owned);
        Ok(Self {
            target: parts.next().unwrap_or_default(),
            published: parts.next().unwrap_or_default(),
            address: parts.next().unwrap_or_default(),
            protocol: protocol.to_owned(),
        })
    }

    fn read_long(item: &Field) -> Result<Self> {
        let mut parts = Self::default();
        for (key, field) in item.options()? {
            match key.as_str() {
                "host_ip" => parts.address = field.keyword()?,
                "published" => parts.published = field.keyword()?,
                "target" => parts.target = field.keyword()?,
                "protocol" => parts.protocol = field.keyword()?,
                // These only describe the port, or concern a swarm.
                "name" | "app_protocol" | "mode" => {}
                _ => return Err(field.unknown()),
            }
        }
        Ok(parts)
    }
}

impl Service {
    pub(super) fn read_port(&mut self, item: &Field) -> Result<()> {
        let parts = if item.is_map() {
            Parts::read_long(item)?
        } else {
            Parts::read_short(item)?
        };
        if !matches!(parts.protocol.as_str(), "" | "tcp") {
            return Err(item.unsupported_value(&parts.protocol, "only TCP can be published"));
        }
        let address = match parts.address.trim_matches(['[', ']']).parse::<IpAddr>() {
            Ok(address) if address.is_loopback() => address,
            Ok(address) if address.is_unspecified() => Ipv4Addr::LOCALHOST.into(),
            Err(_) if parts.address.is_empty() => Ipv4Addr::LOCALHOST.into(),
            _ => return Err(item.unsupported_value(&parts.address, "use 127.0.0.1, or `sandkit expose --listen`")),
        };
        let malformed = || item.invalid("must be [[ADDRESS:]HOST_PORT:]PORT, or two ranges of one length");
        let guest_ports = parse_range(&parts.target)
            .filter(|range| *range.start() > 0)
            .ok_or_else(malformed)?;
        if self.ports.len() + guest_ports.len() > MAX_PORTS {
            return Err(item.invalid(&format!("can publish at most {MAX_PORTS} ports")));
        }
        let host_ports: Vec<u16> = match parse_range(&parts.published) {
            None if parts.published.is_empty() => vec![0; guest_ports.len()],
            Some(range) if range.len() == guest_ports.len() => range.collect(),
            _ => return Err(malformed()),
        };
        for (host_port, guest) in host_ports.into_iter().zip(guest_ports) {
            let host = SocketAddr::new(address, host_port);
            if !self
                .ports
                .iter()
                .any(|earlier| (earlier.host, earlier.guest) == (host, guest))
            {
                self.ports.push(Port {
                    place: item.place.clone(),
                    host,
                    guest,
                });
            }
        }
        Ok(())
    }
}

fn parse_range(text: &str) -> Option<RangeInclusive<u16>> {
    let (first, last) = text.split_once('-').unwrap_or((text, text));
    Some(first.parse().ok()?..=last.parse().ok()?).filter(|range| !range.is_empty())
}

//! The contract's network as a service's firewall has it, and back.

use std::net::IpAddr;

use sandkit_core::{Error, ErrorKind, Network, Result};

/// What a machine may contact.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Policy {
    /// The service's own network.
    Open,
    /// Only these, which may be none.
    Only {
        /// Names, with or without a leading `*.`.
        domains: Vec<String>,
        /// Blocks of addresses, as CIDR.
        blocks: Vec<String>,
    },
}

impl Policy {
    pub(super) fn of(network: &Network) -> Result<Self> {
        if matches!(network, Network::Public | Network::Direct) {
            return Ok(Self::Open);
        }
        let (mut domains, mut blocks) = (Vec::new(), Vec::new());
        for rule in network.destinations()? {
            if let Some(port) = rule.port {
                let message = format!("the service cannot limit `{}` to the port {port}", rule.host);
                return Err(Error::new(ErrorKind::Unsupported, message).with_fix("leave the port out"));
            }
            match rule.host.parse::<IpAddr>() {
                Ok(address) => blocks.push(format!("{address}/{}", if address.is_ipv4() { 32 } else { 128 })),
                Err(_) if rule.host.contains('/') => blocks.push(rule.host),
                Err(_) => domains.push(rule.host),
            }
        }
        Ok(Self::Only { domains, blocks })
    }

    pub(super) fn into_network(self, is_direct: bool) -> Network {
        match self {
            Self::Open if is_direct => Network::Direct,
            Self::Open => Network::Public,
            Self::Only { domains, blocks } if domains.is_empty() && blocks.is_empty() => Network::None,
            Self::Only { domains, blocks } => Network::Allow([domains, blocks].concat()),
        }
    }
}

//! Where a sandbox asks to connect.

use std::fmt;
use std::net::{IpAddr, Ipv4Addr};

use hyper::http::uri;
use sandkit_core::Destination;

/// The name under which a sandbox reaches the host's 127.0.0.1.
pub const HOST_ALIAS: &str = "host.sandkit.internal";

const MAX_NAME: usize = 253;

/// A host and a port, in one spelling.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Target {
    pub(crate) host: String,
    pub(crate) port: u16,
}

impl Target {
    /// `None` unless `host` is one name or address.
    pub fn new(host: &str, port: u16) -> Option<Self> {
        let bare = host
            .strip_prefix('[')
            .and_then(|rest| rest.strip_suffix(']'))
            .unwrap_or(host);
        let host = match bare.parse::<IpAddr>() {
            Ok(address) => address.to_canonical().to_string(),
            Err(_) if host.len() > MAX_NAME || host.contains(['*', '/', ':']) => return None,
            Err(_) => host.parse::<Destination>().ok()?.host,
        };
        (port != 0).then_some(Self { host, port })
    }

    pub(crate) fn of(authority: &uri::Authority, default_port: u16) -> Option<Self> {
        // A port that is no number must not pass for none.
        let has_port = !authority.as_str().ends_with(authority.host());
        Self::new(
            authority.host(),
            if has_port { authority.port_u16()? } else { default_port },
        )
    }

    /// Its address, if that needs no look-up.
    pub(crate) fn address(&self) -> Option<IpAddr> {
        address_of(&self.host)
    }
}

pub(crate) fn address_of(host: &str) -> Option<IpAddr> {
    if host == HOST_ALIAS {
        Some(Ipv4Addr::LOCALHOST.into())
    } else {
        host.parse().ok().map(|found: IpAddr| found.to_canonical())
    }
}

impl fmt::Display for Target {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { host, port } = self;
        if host.contains(':') {
            write!(f, "[{host}]:{port}")
        } else {
            write!(f, "{host}:{port}")
        }
    }
}

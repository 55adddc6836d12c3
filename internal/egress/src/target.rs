//! The host and port to which a sandbox asks to connect.

use std::fmt;
use std::net::{IpAddr, Ipv4Addr};

use hyper::http::uri;
use sandkit_core::Destination;
pub use sandkit_core::internal::HOST_ALIAS;

pub(crate) const HTTP_PORT: u16 = 80;
pub(crate) const HTTPS_PORT: u16 = 443;
/// The port of a target whose name is only looked up.
pub(crate) const NO_PORT: u16 = 0;
/// The limit that DNS sets.
const MAX_NAME_LENGTH: usize = 253;

/// A host and a port, in canonical form, so that equal targets compare as equal.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Target {
    pub(crate) host: String,
    pub(crate) port: u16,
}

impl Target {
    /// Returns `None` unless `host` is a single name or IP address, and `port` is not 0.
    pub fn new(host: &str, port: u16) -> Option<Self> {
        if port == NO_PORT {
            return None;
        }
        let without_brackets = host
            .strip_prefix('[')
            .and_then(|rest| rest.strip_suffix(']'))
            .unwrap_or(host);
        let host = match without_brackets.parse::<IpAddr>() {
            Ok(address) => address.to_canonical().to_string(),
            Err(_) if host.len() > MAX_NAME_LENGTH || host.contains(['*', '/', ':']) => return None,
            Err(_) => host.parse::<Destination>().ok()?.host,
        };
        Some(Self { host, port })
    }

    /// The target of a DNS lookup, which has [`NO_PORT`].
    pub(crate) fn for_lookup(name: &str) -> Option<Self> {
        let host = Self::new(name, HTTP_PORT)?.host;
        Some(Self { host, port: NO_PORT })
    }

    /// What to report for a host or a port that [`new`](Self::new) refuses.
    pub(crate) fn invalid(host: &str, port: u16) -> Self {
        let host = host.chars().take(MAX_NAME_LENGTH).collect();
        Self { host, port }
    }

    /// Parses the `HOST[:PORT]` of a URL or a `Host` header.
    pub(crate) fn from_uri_authority(authority: &uri::Authority, default_port: u16) -> Option<Self> {
        // `port_u16` is `None` for an invalid port too, which must not get the default.
        let has_port = !authority.as_str().ends_with(authority.host());
        let port = if has_port { authority.port_u16()? } else { default_port };
        Self::new(authority.host(), port)
    }

    /// The target's IP address, if that is known without a DNS lookup.
    pub(crate) fn address(&self) -> Option<IpAddr> {
        literal_address(&self.host)
    }
}

/// The address that `host` stands for, if `host` is an IP address or [`HOST_ALIAS`].
pub(crate) fn literal_address(host: &str) -> Option<IpAddr> {
    if host == HOST_ALIAS {
        return Some(Ipv4Addr::LOCALHOST.into());
    }
    let address: IpAddr = host.parse().ok()?;
    Some(address.to_canonical())
}

impl fmt::Display for Target {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { host, port } = self;
        if *port == NO_PORT {
            f.write_str(host)
        } else if host.contains(':') {
            write!(f, "[{host}]:{port}")
        } else {
            write!(f, "{host}:{port}")
        }
    }
}

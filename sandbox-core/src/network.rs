//! The network policy, which says what a sandbox may contact, and ports forwarded out of a sandbox.

use std::net::{IpAddr, SocketAddr};
use std::{fmt, str::FromStr};

use serde::{Deserialize, Serialize};

use crate::driver::{ForwardRequest, Forwarding, NetworkRequest};
use crate::{Capabilities, Capability, Error, Result, Sandbox};

const MAX_RULES: usize = 1000;
const MAX_DNS_LABEL_BYTES: usize = 63;

/// What a sandbox may contact, besides its own loopback.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Network {
    /// No host at all.
    #[default]
    None,
    /// Only what these rules match. A rule is a host, `*.DOMAIN` or an address, each with an optional `:PORT`, or a
    /// CIDR block.
    Allow(Vec<String>),
    /// The public internet, and no private address.
    Public,
    /// The runtime's or the service's own network, with no filter of sandkit's.
    Direct,
}

impl Network {
    /// An allow-list of `rules`.
    pub fn allow(rules: impl IntoIterator<Item = impl Into<String>>) -> Self {
        Self::Allow(rules.into_iter().map(Into::into).collect())
    }

    /// Parses the rules of an allow-list. Any other kind of network has none.
    ///
    /// # Errors
    ///
    /// [`InvalidInput`](crate::ErrorKind::InvalidInput) for a malformed rule, or for an allow-list with no rule or with
    /// over 1000.
    pub fn destinations(&self) -> Result<Vec<Destination>> {
        match self {
            Self::Allow(rules) if !(1..=MAX_RULES).contains(&rules.len()) => {
                Err(Error::invalid(format!("an allow-list has from 1 to {MAX_RULES} rules")))
            }
            Self::Allow(rules) => rules.iter().map(|rule| rule.parse()).collect(),
            _ => Ok(Vec::new()),
        }
    }

    pub(crate) fn check_against(&self, capabilities: &Capabilities) -> Result<()> {
        match self {
            Self::None => Ok(()),
            Self::Allow(_) => capabilities.require(Capability::AllowList, "`allow`"),
            Self::Public => capabilities.require(Capability::PublicNetwork, "the network `public`"),
            Self::Direct => capabilities.require(Capability::DirectNetwork, "the network `direct`"),
        }
    }
}

impl fmt::Display for Network {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::None => f.pad("none"),
            Self::Allow(rules) => f.pad(&format!("only {}", rules.join(", "))),
            Self::Public => f.pad("public"),
            Self::Direct => f.pad("direct"),
        }
    }
}

/// Reads `none`, `public` or `direct`.
impl FromStr for Network {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let mut modes = [Self::None, Self::Public, Self::Direct].into_iter();
        modes
            .find(|mode| text.trim().eq_ignore_ascii_case(&mode.to_string()))
            .ok_or_else(|| {
                Error::invalid(format!("`{text}` is not a kind of network"))
                    .with_fix("use none, public or direct, or list hosts with `allow`")
            })
    }
}

/// One rule of an allow-list.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub struct Destination {
    /// A name in lower case, `*.DOMAIN`, an address or a CIDR block.
    pub host: String,
    /// The only port allowed, or `None` for any.
    pub port: Option<u16>,
}

impl FromStr for Destination {
    type Err = Error;

    fn from_str(rule: &str) -> Result<Self> {
        parse_rule(&rule.trim().to_lowercase())
            .filter(|destination| destination.port != Some(0))
            .ok_or_else(|| {
                Error::invalid(format!("`{rule}` is not a rule for `allow`"))
                    .with_fix("write example.com, *.example.com, example.com:443, 192.0.2.1 or 192.0.2.0/24")
            })
    }
}

fn parse_rule(rule: &str) -> Option<Destination> {
    if let Some((address, prefix_length)) = rule.split_once('/') {
        let max_prefix_length = if address.parse::<IpAddr>().ok()?.is_ipv4() {
            32
        } else {
            128
        };
        if prefix_length.parse::<u8>().ok()? > max_prefix_length {
            return None;
        }
        return Some(Destination {
            host: rule.into(),
            port: None,
        });
    }
    if let Ok(address) = rule.parse::<IpAddr>() {
        return Some(Destination {
            host: address.to_string(),
            port: None,
        });
    }
    if let Ok(address) = rule.parse::<SocketAddr>() {
        return Some(Destination {
            host: address.ip().to_string(),
            port: Some(address.port()),
        });
    }
    parse_host_name_rule(rule)
}

fn parse_host_name_rule(rule: &str) -> Option<Destination> {
    let (host, port) = match rule.split_once(':') {
        Some((host, port)) => (host, Some(port.parse().ok()?)),
        None => (rule, None),
    };
    let host = host.strip_suffix('.').unwrap_or(host);
    let is_label = |label: &str| {
        (1..=MAX_DNS_LABEL_BYTES).contains(&label.len())
            && label.chars().all(|c| c.is_ascii_alphanumeric() || c == '-' || c == '_')
    };
    let labels = || host.strip_prefix("*.").unwrap_or(host).split('.');
    let is_mistyped_address = labels().next_back()?.chars().all(|c| c.is_ascii_digit());
    if is_mistyped_address || !labels().all(is_label) {
        return None;
    }
    Some(Destination {
        host: host.into(),
        port,
    })
}

/// A port inside a sandbox that is forwarded to an outside address. Dropping this value closes the port's connections.
#[derive(Debug)]
#[must_use = "dropping it stops the forwarding"]
pub struct Forward {
    _forwarding: Forwarding,
    _sandbox: Sandbox,
}

impl Sandbox {
    /// Forwards `port` on the sandbox's loopback to `target`, a `HOST:PORT` that the sandbox's network allows. This is
    /// for programs that cannot use a proxy.
    ///
    /// # Errors
    ///
    /// [`InvalidInput`](crate::ErrorKind::InvalidInput) for port 0 or a malformed target, and
    /// [`Unsupported`](crate::ErrorKind::Unsupported) without [`Capability::ProxiedEgress`].
    pub async fn forward(&self, port: u16, target: &str) -> Result<Forward> {
        self.call("forward", async {
            self.capabilities().require(Capability::ProxiedEgress, "`forward`")?;
            match target.parse() {
                Ok(Destination {
                    host,
                    port: Some(target_port),
                }) if port != 0 && !host.contains('*') => {
                    let request = ForwardRequest::new(port, host, target_port);
                    Ok(Forward {
                        _forwarding: self.driver().forward(request).await?,
                        _sandbox: self.clone(),
                    })
                }
                _ => Err(Error::invalid(format!("cannot forward port {port} to `{target}`"))
                    .with_fix("give a port from 1 to 65535, and a target such as db.example.com:5432")),
            }
        })
        .await
    }

    /// Replaces what the sandbox may contact, for example to go offline after an install. With
    /// [`ProxiedEgress`](Capability::ProxiedEgress), this call closes the connections that are no longer allowed.
    ///
    /// ```
    /// # use sandkit_core::*;
    /// # async fn example(sandbox: Sandbox) -> Result<()> {
    /// sandbox.exec(Command::shell("pip install numpy")).await?.check()?;
    /// sandbox.set_network(Network::None).await?;
    /// # Ok(()) }
    /// ```
    ///
    /// # Errors
    ///
    /// [`InvalidInput`](crate::ErrorKind::InvalidInput) for a malformed rule, and
    /// [`Unsupported`](crate::ErrorKind::Unsupported) for a kind of network that the backend lacks.
    pub async fn set_network(&self, network: Network) -> Result<()> {
        self.call("set_network", async {
            network.destinations()?;
            network.check_against(self.capabilities())?;
            let modes = [
                Capability::AllowList,
                Capability::PublicNetwork,
                Capability::DirectNetwork,
            ];
            if !modes.into_iter().any(|mode| self.capabilities().supports(mode)) {
                // Such a backend has only `Network::None`, so all that is left is to check that the sandbox is alive.
                return self.info().await.map(drop);
            }
            self.driver().set_network(NetworkRequest::new(network)).await.map(drop)
        })
        .await
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn rules_are_taken_apart() {
        for (rule, host, port) in [
            (" Example.COM. ", "example.com", None),
            ("*.example.com:443", "*.example.com", Some(443)),
            ("192.0.2.1:80", "192.0.2.1", Some(80)),
            ("[2001:db8::1]:80", "2001:db8::1", Some(80)),
            ("2001:db8::/32", "2001:db8::/32", None),
        ] {
            assert_eq!(
                rule.parse::<Destination>().unwrap(),
                Destination {
                    host: host.into(),
                    port
                }
            );
        }
    }

    #[test]
    fn anything_else_is_refused() {
        for rule in [
            "",
            "*",
            "a.*.com",
            "https://example.com",
            "a b",
            "a:0",
            "a:70000",
            "1.2.3.4/33",
            "1.2.3.400",
        ] {
            assert!(rule.parse::<Destination>().is_err(), "{rule}");
        }
    }
}

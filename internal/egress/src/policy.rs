//! Decides which names and addresses a sandbox's network policy allows. Nothing here sends any traffic.

use std::net::{IpAddr, Ipv4Addr};
use std::sync::LazyLock;

use ipnet::IpNet;
use sandkit_core::{Error, Network, Result};

use crate::target::{HOST_ALIAS, NO_PORT, Target, literal_address};

/// The CIDR blocks that IANA's special-purpose registries do not mark as globally reachable, together with
/// multicast and the IPv6 blocks that tunnel to an IPv4 address.
static PRIVATE_BLOCKS: LazyLock<Vec<IpNet>> = LazyLock::new(|| {
    "0.0.0.0/8 10.0.0.0/8 100.64.0.0/10 127.0.0.0/8 169.254.0.0/16 172.16.0.0/12 192.0.0.0/24 192.0.2.0/24 \
     192.88.99.0/24 192.168.0.0/16 198.18.0.0/15 198.51.100.0/24 203.0.113.0/24 224.0.0.0/3 \
     ::/3 4000::/2 8000::/1 2001::/23 2001:db8::/32 2002::/16 3fff::/20"
        .split_whitespace()
        .chain([AZURE_WIRE_SERVER])
        .filter_map(|block| block.parse().ok())
        .collect()
});
/// This address looks public, but on Azure it leads to the VM's own host.
const AZURE_WIRE_SERVER: &str = "168.63.129.16/32";
/// An IPv6 address with this prefix leads to the IPv4 address in its last four bytes.
const NAT64_PREFIX: [u16; 6] = [0x64, 0xff9b, 0, 0, 0, 0];

fn is_public(address: IpAddr) -> bool {
    match address.to_canonical() {
        IpAddr::V6(ipv6) if ipv6.segments().starts_with(&NAT64_PREFIX) => {
            let [.., a, b, c, d] = ipv6.octets();
            is_public(Ipv4Addr::new(a, b, c, d).into())
        }
        address => !PRIVATE_BLOCKS.iter().any(|block| block.contains(&address)),
    }
}

/// The parsed rules of a [`Network`].
///
/// A private address, or one of the host's own, is allowed only by a rule that names it explicitly.
#[derive(Debug, Clone)]
pub struct Policy {
    allows_all_public: bool,
    /// The host's own addresses count as private even if they are public, because a local connection bypasses any outer
    /// firewall.
    host_addresses: Vec<IpAddr>,
    rules: Vec<Rule>,
}

#[derive(Debug, Clone)]
struct Rule {
    pattern: Pattern,
    /// `None` allows every port.
    port: Option<u16>,
}

#[derive(Debug, Clone)]
enum Pattern {
    ExactName(String),
    /// The rule `*.example.com`, stored as `.example.com`.
    NameSuffix(String),
    Cidr(IpNet),
}

impl Pattern {
    fn parse(host: String) -> Self {
        if let Some(address) = literal_address(&host) {
            Self::Cidr(address.into())
        } else if let Ok(block) = host.parse() {
            Self::Cidr(block)
        } else if let Some(suffix) = host.strip_prefix('*') {
            Self::NameSuffix(suffix.to_owned())
        } else {
            Self::ExactName(host)
        }
    }
}

impl Policy {
    /// Parses the rules of `network`. The network `direct` allows nothing here, because it does not use the proxy.
    pub fn new(network: &Network) -> Result<Self> {
        let allows_all_public = *network == Network::Public;
        let rules: Vec<_> = network
            .destinations()?
            .into_iter()
            .map(|destination| Rule {
                pattern: Pattern::parse(destination.host),
                port: destination.port,
            })
            .collect();
        let mut host_addresses = Vec::new();
        // A policy that allows nothing skips this step, so that going offline cannot fail.
        if allows_all_public || !rules.is_empty() {
            let interfaces =
                if_addrs::get_if_addrs().map_err(|cause| Error::io("cannot list the host's addresses", cause))?;
            host_addresses.extend(interfaces.iter().map(if_addrs::Interface::ip));
        }
        Ok(Self {
            allows_all_public,
            host_addresses,
            rules,
        })
    }

    /// Whether any rule allows a private address, or one of the host's own.
    pub fn allows_private_addresses(&self) -> bool {
        self.rules
            .iter()
            .any(|rule| matches!(&rule.pattern, Pattern::Cidr(block) if self.is_private_block(block)))
    }

    /// Whether any rule is a name without a wildcard. An upstream proxy is left to resolve such a name itself.
    pub fn has_exact_name(&self) -> bool {
        self.rules
            .iter()
            .any(|rule| matches!(rule.pattern, Pattern::ExactName(_)))
    }

    /// Checks whether `target` may be tried, and gives the reason if not.
    ///
    /// A name that is refused here must never be resolved, because a DNS query could carry data out.
    pub fn admit(&self, target: &Target) -> Result<(), String> {
        let address = target.address();
        let is_listed = match address {
            Some(address) => self.blocks_for(target.port).any(|block| block.contains(&address)),
            None => self.lists_exactly(target) || self.lists_by_wildcard(target),
        };
        if !is_listed && !self.allows_all_public {
            let reason = if self.rules.is_empty() {
                "the sandbox's network is off"
            } else {
                "it is not on the sandbox's allow-list"
            };
            return Err(reason.into());
        }
        match address {
            Some(address) => self.admit_address(address, target.port),
            None => Ok(()),
        }
    }

    /// Checks whether a target that was admitted may lead to `address`.
    pub(crate) fn admit_address(&self, address: IpAddr, port: u16) -> Result<(), String> {
        let address = address.to_canonical();
        if is_public(address) && !self.host_addresses.contains(&address) {
            return Ok(());
        }
        if self
            .blocks_for(port)
            .any(|block| self.is_private_block(block) && block.contains(&address))
        {
            return Ok(());
        }
        // The reason leaves the address out, because the address would tell the workload about the host's network.
        let mut reason = "its address is not public or is the host's, and no rule names that address".to_owned();
        if address.is_loopback() {
            reason += &format!("; the host's own is {HOST_ALIAS}");
        }
        Err(reason)
    }

    /// Whether a rule without a wildcard has the target's name.
    pub(crate) fn lists_exactly(&self, target: &Target) -> bool {
        self.patterns_for(target.port)
            .any(|pattern| matches!(pattern, Pattern::ExactName(name) if *name == target.host))
    }

    fn lists_by_wildcard(&self, target: &Target) -> bool {
        self.patterns_for(target.port)
            .any(|pattern| matches!(pattern, Pattern::NameSuffix(suffix) if target.host.ends_with(suffix)))
    }

    /// Whether `block` is wholly private, or is exactly one of the host's addresses.
    ///
    /// A wide block such as 0.0.0.0/0 covers private addresses, but does not name them explicitly.
    fn is_private_block(&self, block: &IpNet) -> bool {
        PRIVATE_BLOCKS.iter().any(|private| private.contains(block))
            || self
                .host_addresses
                .iter()
                .any(|address| IpNet::from(*address) == *block)
    }

    /// A name may be looked up if a rule allows it on any port.
    fn patterns_for(&self, port: u16) -> impl Iterator<Item = &Pattern> {
        self.rules
            .iter()
            .filter(move |rule| port == NO_PORT || rule.port.is_none_or(|rule_port| rule_port == port))
            .map(|rule| &rule.pattern)
    }

    fn blocks_for(&self, port: u16) -> impl Iterator<Item = &IpNet> {
        self.patterns_for(port).filter_map(|pattern| match pattern {
            Pattern::Cidr(block) => Some(block),
            _ => None,
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const PRIVATE: [&str; 24] = [
        "0.0.0.0",
        "127.0.0.1",
        "127.255.0.3",
        "10.1.2.3",
        "172.31.255.255",
        "192.168.0.1",
        "169.254.169.254",
        "100.100.100.200",
        "168.63.129.16",
        "198.19.0.1",
        "224.0.0.1",
        "255.255.255.255",
        "::",
        "::1",
        "fe80::1",
        "fd00:ec2::254",
        "ff02::1",
        "::ffff:127.0.0.1",
        "::ffff:10.0.0.1",
        "::10.0.0.1",
        "64:ff9b::a9fe:a9fe",
        "64:ff9b:1::1",
        "2002:7f00:1::1",
        "2001::1",
    ];
    const PUBLIC: [&str; 7] = [
        "1.1.1.1",
        "172.32.0.1",
        "100.128.0.1",
        "223.255.255.1",
        "2606:4700::1",
        "::ffff:1.1.1.1",
        "64:ff9b::101:101",
    ];

    fn allowing(rules: &[&str]) -> Policy {
        Policy::new(&Network::allow(rules.iter().copied())).unwrap()
    }

    fn admits(policy: &Policy, host: &str, port: u16) -> bool {
        Target::new(host, port).is_some_and(|target| policy.admit(&target).is_ok())
    }

    #[test]
    fn every_listed_block_parses() {
        assert_eq!(PRIVATE_BLOCKS.len(), 22);
    }

    #[test]
    fn nothing_wide_opens_a_private_address() {
        for policy in [
            Policy::new(&Network::Public).unwrap(),
            allowing(&["0.0.0.0/0", "::/0", "a.com"]),
        ] {
            assert!(!policy.allows_private_addresses() && !admits(&policy, HOST_ALIAS, 80));
            for (addresses, expected) in [(&PRIVATE[..], false), (&PUBLIC, true)] {
                for address in addresses {
                    assert_eq!(admits(&policy, address, 80), expected, "{address}");
                    assert_eq!(
                        policy.admit_address(address.parse().unwrap(), 80).is_ok(),
                        expected,
                        "{address}"
                    );
                }
            }
        }
    }

    #[test]
    fn a_rule_opens_the_private_addresses_and_the_port_that_it_names() {
        let policy = allowing(&["127.0.0.1:8000", "10.1.0.0/16", "[::1]:9", "db.corp"]);
        assert!(policy.allows_private_addresses());
        for (host, port, expected) in [
            ("127.0.0.1", 8000, true),
            (HOST_ALIAS, 8000, true),
            ("[::ffff:127.0.0.1]", 8000, true),
            ("[::1]", 9, true),
            ("10.1.9.9", 1, true),
            ("127.0.0.1", 8001, false),
            (HOST_ALIAS, 8001, false),
            ("127.0.0.2", 8000, false),
            ("localhost", 8000, false),
            ("10.2.0.1", 1, false),
            ("1.1.1.1", 8000, false),
        ] {
            assert_eq!(admits(&policy, host, port), expected, "{host}:{port}");
        }
        assert!(policy.admit_address("10.1.0.5".parse().unwrap(), 5432).is_ok());
        assert!(policy.admit_address("10.2.0.5".parse().unwrap(), 5432).is_err());
        assert!(admits(&allowing(&["host.sandkit.internal:80"]), "127.0.0.1", 80));
        assert!(!admits(&allowing(&["*.sandkit.internal"]), HOST_ALIAS, 80));
    }

    #[test]
    fn the_hosts_public_address_needs_its_own_rule() {
        let on_host = |policy| Policy {
            host_addresses: vec!["1.1.1.1".parse().unwrap()],
            ..policy
        };
        for policy in [Policy::new(&Network::Public).unwrap(), allowing(&["1.1.1.0/24"])].map(on_host) {
            assert!(
                !admits(&policy, "1.1.1.1", 22) && admits(&policy, "1.1.1.2", 22) && !policy.allows_private_addresses()
            );
        }
        let named = on_host(allowing(&["1.1.1.1"]));
        assert!(admits(&named, "1.1.1.1", 22) && named.allows_private_addresses());
    }

    #[test]
    fn names_match_whole_labels() {
        let policy = allowing(&["a.com", "*.b.com:443"]);
        for (host, port, expected) in [
            ("a.com", 22, true),
            ("A.Com.", 80, true),
            ("x.y.b.com", 443, true),
            ("x.a.com", 80, false),
            ("aa.com", 80, false),
            ("a.com.evil.net", 80, false),
            ("b.com", 443, false),
            ("xb.com", 443, false),
            ("x.b.com", 80, false),
            ("*.b.com", 443, false),
            (".b.com", 443, false),
            ("a.com:80", 80, false),
            ("a.com", 0, false),
        ] {
            assert_eq!(admits(&policy, host, port), expected, "{host}:{port}");
        }
    }

    #[test]
    fn none_and_direct_allow_nothing() {
        for network in [Network::None, Network::Direct] {
            let policy = Policy::new(&network).unwrap();
            assert!(!admits(&policy, "a.com", 443) && !admits(&policy, "1.1.1.1", 443));
        }
    }
}

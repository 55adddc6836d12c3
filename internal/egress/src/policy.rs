//! Which names and addresses a network allows. Nothing here sends anything.

use std::net::{IpAddr, Ipv4Addr};
use std::sync::LazyLock;

use ipnet::IpNet;
use sandkit_core::{Error, Network, Result};

use crate::target::{HOST_ALIAS, Target, address_of};

/// What IANA's special-purpose registries do not mark as globally reachable, with multicast and
/// with the IPv6 blocks that tunnel to an IPv4 address.
static NOT_PUBLIC: LazyLock<Vec<IpNet>> = LazyLock::new(|| {
    "0.0.0.0/8 10.0.0.0/8 100.64.0.0/10 127.0.0.0/8 169.254.0.0/16 172.16.0.0/12 192.0.0.0/24 192.0.2.0/24 \
     192.88.99.0/24 192.168.0.0/16 198.18.0.0/15 198.51.100.0/24 203.0.113.0/24 224.0.0.0/3 \
     ::/3 4000::/2 8000::/1 2001::/23 2001:db8::/32 2002::/16 3fff::/20"
        .split_whitespace()
        .chain([AZURE_HOST])
        .filter_map(|block| block.parse().ok())
        .collect()
});
/// Public in form, and yet the way to a virtual machine's host on Azure.
const AZURE_HOST: &str = "168.63.129.16/32";
const NAT64: [u16; 6] = [0x64, 0xff9b, 0, 0, 0, 0];

fn is_public(address: IpAddr) -> bool {
    match address.to_canonical() {
        IpAddr::V6(wide) if wide.segments().starts_with(&NAT64) => {
            let [.., a, b, c, d] = wide.octets();
            is_public(Ipv4Addr::new(a, b, c, d).into())
        }
        address => !NOT_PUBLIC.iter().any(|block| block.contains(&address)),
    }
}

/// A network's rules, ready to be asked.
#[derive(Debug, Clone)]
pub struct Policy {
    is_public: bool,
    /// The host's addresses. A connection to one is local, and passes behind any firewall.
    own: Vec<IpAddr>,
    rules: Vec<(Pattern, Option<u16>)>,
}

#[derive(Debug, Clone)]
enum Pattern {
    Name(String),
    /// With its leading dot.
    Below(String),
    Block(IpNet),
}

impl Policy {
    /// `direct` allows nothing here, since it does not use the proxy.
    pub fn new(network: &Network) -> Result<Self> {
        let pattern = |host: String| match (
            address_of(&host).map(IpNet::from).or(host.parse().ok()),
            host.strip_prefix('*'),
        ) {
            (Some(block), _) => Pattern::Block(block),
            (None, Some(domain)) => Pattern::Below(domain.to_owned()),
            (None, None) => Pattern::Name(host),
        };
        let rules = network
            .destinations()?
            .into_iter()
            .map(|rule| (pattern(rule.host), rule.port))
            .collect();
        let mut policy = Self {
            is_public: *network == Network::Public,
            own: Vec::new(),
            rules,
        };
        // Going offline must not be able to fail.
        if policy.is_public || !policy.rules.is_empty() {
            let own = if_addrs::get_if_addrs().map_err(|cause| Error::io("cannot list the host's addresses", cause))?;
            policy.own = own.iter().map(if_addrs::Interface::ip).collect();
        }
        Ok(policy)
    }

    /// Whether a rule opens an address that is not public, such as the host's own.
    pub fn reaches_inward(&self) -> bool {
        self.rules
            .iter()
            .any(|(pattern, _)| matches!(pattern, Pattern::Block(block) if self.names_inner(block)))
    }

    /// Whether `target` may be tried, or else why not. A name that is refused here is never looked
    /// up, since a look-up could carry data out.
    pub fn admit(&self, target: &Target) -> Result<(), String> {
        let is_listed = match target.address() {
            Some(address) => self.blocks(target.port).any(|block| block.contains(&address)),
            None => self.lists_by_name(target),
        };
        match (is_listed || self.is_public, self.rules.is_empty()) {
            (true, _) => target
                .address()
                .map_or(Ok(()), |address| self.admit_address(address, target.port)),
            (false, true) => Err("the sandbox's network is off".into()),
            (false, false) => Err("it is not on the sandbox's allow-list".into()),
        }
    }

    /// Whether an admitted name may lead to `address`.
    pub(crate) fn admit_address(&self, address: IpAddr, port: u16) -> Result<(), String> {
        let address = address.to_canonical();
        let is_outer = is_public(address) && !self.own.contains(&address);
        if is_outer
            || self
                .blocks(port)
                .any(|block| self.names_inner(block) && block.contains(&address))
        {
            return Ok(());
        }
        // Which address would tell the workload about the host's network.
        let hint = if address.is_loopback() {
            format!("; the host's own is {HOST_ALIAS}")
        } else {
            String::new()
        };
        Err(format!(
            "its address is not public or is the host's, and no rule names that address{hint}"
        ))
    }

    fn lists_by_name(&self, target: &Target) -> bool {
        let covers = |pattern: &Pattern| matches!(pattern, Pattern::Below(domain) if target.host.ends_with(domain));
        self.lists_exactly(target) || self.on(target.port).any(covers)
    }

    pub(crate) fn lists_exactly(&self, target: &Target) -> bool {
        self.on(target.port)
            .any(|pattern| matches!(pattern, Pattern::Name(name) if *name == target.host))
    }

    /// Whether a rule has a whole name, which the host's own proxy would be left to resolve.
    pub fn has_exact_name(&self) -> bool {
        self.rules
            .iter()
            .any(|(pattern, _)| matches!(pattern, Pattern::Name(_)))
    }

    /// A block such as 0.0.0.0/0 covers inner addresses without naming them.
    fn names_inner(&self, block: &IpNet) -> bool {
        NOT_PUBLIC.iter().any(|private| private.contains(block))
            || self.own.iter().any(|own| IpNet::from(*own) == *block)
    }

    fn on(&self, port: u16) -> impl Iterator<Item = &Pattern> {
        self.rules
            .iter()
            .filter(move |(_, only)| only.is_none_or(|only| only == port))
            .map(|(pattern, _)| pattern)
    }

    fn blocks(&self, port: u16) -> impl Iterator<Item = &IpNet> {
        self.on(port).filter_map(|pattern| {
            if let Pattern::Block(block) = pattern {
                Some(block)
            } else {
                None
            }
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
        assert_eq!(NOT_PUBLIC.len(), 22);
    }

    #[test]
    fn nothing_wide_opens_a_private_address() {
        for policy in [
            Policy::new(&Network::Public).unwrap(),
            allowing(&["0.0.0.0/0", "::/0", "a.com"]),
        ] {
            assert!(!policy.reaches_inward() && !admits(&policy, HOST_ALIAS, 80));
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
        assert!(policy.reaches_inward());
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
            own: vec!["1.1.1.1".parse().unwrap()],
            ..policy
        };
        for policy in [Policy::new(&Network::Public).unwrap(), allowing(&["1.1.1.0/24"])].map(on_host) {
            assert!(!admits(&policy, "1.1.1.1", 22) && admits(&policy, "1.1.1.2", 22) && !policy.reaches_inward());
        }
        let named = on_host(allowing(&["1.1.1.1"]));
        assert!(admits(&named, "1.1.1.1", 22) && named.reaches_inward());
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

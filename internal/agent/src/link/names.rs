//! Gives each allowed name a made-up address, so that a connection to that address can be decided by the name.
//!
//! The sandbox never learns a real address. The host resolves the name when it connects.

use std::collections::{HashMap, VecDeque};
use std::net::Ipv4Addr;

use sandkit_linux::link::{OWN_ADDRESS, PREFIX_LENGTH};

/// Past this many, the name that was added first is forgotten.
const MAX_NAMES: usize = 16384;
/// Names get 198.18.1.0 and the addresses after it in turn, up to 198.18.255.255.
const FIRST_ADDRESS: Ipv4Addr = Ipv4Addr::new(198, 18, 1, 0);
const ADDRESS_COUNT: u32 = 255 * 256;

#[derive(Default)]
pub(super) struct NameTable {
    addresses: HashMap<String, Ipv4Addr>,
    names: HashMap<Ipv4Addr, String>,
    /// Oldest first.
    order: VecDeque<Ipv4Addr>,
    next_number: u32,
}

impl NameTable {
    pub(super) fn address_of(&mut self, name: &str) -> Ipv4Addr {
        if let Some(address) = self.addresses.get(name) {
            return *address;
        }
        if self.order.len() == MAX_NAMES
            && let Some(oldest) = self.order.pop_front().and_then(|address| self.names.remove(&address))
        {
            self.addresses.remove(&oldest);
        }
        let address = Ipv4Addr::from_bits(FIRST_ADDRESS.to_bits() + self.next_number);
        self.next_number = (self.next_number + 1) % ADDRESS_COUNT;
        self.addresses.insert(name.to_owned(), address);
        self.names.insert(address, name.to_owned());
        self.order.push_back(address);
        address
    }

    /// What to ask the host for when the workload dials `address`. `None` for an unused address of the link's block.
    pub(super) fn host_at(&self, address: Ipv4Addr) -> Option<String> {
        let common_bits = (address.to_bits() ^ OWN_ADDRESS.to_bits()).leading_zeros();
        if common_bits >= PREFIX_LENGTH.into() {
            self.names.get(&address).cloned()
        } else {
            Some(address.to_string())
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_keeps_its_address_and_a_forgotten_address_leads_nowhere() {
        let mut table = NameTable::default();
        let first = table.address_of("a.test");
        assert_eq!(table.address_of("a.test"), first);
        assert_eq!(table.host_at(first).unwrap(), "a.test");
        assert_eq!(table.host_at([198, 20, 0, 0].into()).unwrap(), "198.20.0.0");
        for number in 0..MAX_NAMES {
            table.address_of(&number.to_string());
        }
        assert_eq!(table.host_at(first), None);
        assert_eq!(table.addresses.len(), MAX_NAMES);
    }
}

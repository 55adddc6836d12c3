//! Redirects each of the workload's TCP connections to the agent's own listener, by translating addresses.
//!
//! The sandbox's kernel then handles both ends of the connection, so the agent needs no TCP stack. The listener sees
//! each connection come from an *alias*, an address in 198.19.0.0/16 that identifies the flow.

use std::collections::{HashMap, VecDeque};
use std::net::{Ipv4Addr, SocketAddrV4};

use super::packet::{self, Segment};

/// A closed socket still sends its last data and acknowledgements, so this many finished flows are still translated.
const MAX_FINISHED_FLOWS: usize = 4096;
/// The last address of 198.19.0.0/16 is the link's broadcast address.
const ALIAS_COUNT: u16 = u16::MAX;

/// Identifies a flow: the address and port from which the listener sees it come.
pub type Alias = SocketAddrV4;

/// The workload's TCP connections through the link.
#[derive(Debug)]
pub struct FlowTable {
    listener: SocketAddrV4,
    flows: HashMap<Alias, Flow>,
    /// By the workload's socket and the address that it dialled.
    aliases: HashMap<(SocketAddrV4, SocketAddrV4), Alias>,
    /// Oldest first.
    finished: VecDeque<Alias>,
    next_alias_number: u16,
}

#[derive(Debug)]
struct Flow {
    opening: Segment,
    /// The workload's SYN, until the host has decided. So `connect` succeeds only if the server has accepted.
    held_syn: Option<Vec<u8>>,
    /// The highest sequence numbers so far, which a reset must have.
    next_from_workload: u32,
    next_from_listener: Option<u32>,
}

/// What to do with a segment.
#[derive(Debug, PartialEq, Eq)]
pub enum Verdict {
    /// Send the packet back to the kernel. It has been rewritten.
    Forward,
    /// The same, for the workload's reset of this flow.
    ForwardReset(Alias),
    /// Ask the host about this new flow to this destination. Then call `admit` or `refuse`, and later `finish`.
    Ask(Alias, SocketAddrV4),
    /// Send this packet in answer.
    Answer(Vec<u8>),
    /// Do nothing.
    Drop,
}

impl FlowTable {
    /// A table that redirects connections to `listener`.
    pub fn new(listener: SocketAddrV4) -> Self {
        Self {
            listener,
            flows: HashMap::new(),
            aliases: HashMap::new(),
            finished: VecDeque::new(),
            next_alias_number: 0,
        }
    }

    /// Decides on `segment`, which was parsed from `packet`.
    pub fn translate(&mut self, segment: &Segment, packet: &mut [u8]) -> Verdict {
        if segment.source == self.listener {
            let Some(flow) = self.flows.get_mut(&segment.destination) else {
                return refuse_stray(segment);
            };
            let highest = flow.next_from_listener.get_or_insert(segment.next_sequence);
            advance(highest, segment.next_sequence);
            segment.rewrite(packet, flow.opening.destination, flow.opening.source);
            return Verdict::Forward;
        }
        let alias = self.aliases.get(&(segment.source, segment.destination)).copied();
        let known = alias.and_then(|alias| Some((alias, self.flows.get_mut(&alias)?)));
        match known {
            // A SYN with another sequence number starts a new connection from the same port.
            Some((alias, flow)) if !segment.is_opening || segment.sequence == flow.opening.sequence => {
                if flow.held_syn.is_some() {
                    return Verdict::Drop;
                }
                advance(&mut flow.next_from_workload, segment.next_sequence);
                segment.rewrite(packet, alias, self.listener);
                if segment.is_reset {
                    Verdict::ForwardReset(alias)
                } else {
                    Verdict::Forward
                }
            }
            _ if segment.is_opening => self.open(segment, packet),
            _ => refuse_stray(segment),
        }
    }

    fn open(&mut self, segment: &Segment, packet: &mut [u8]) -> Verdict {
        let [high, low] = self.next_alias_number.to_be_bytes();
        self.next_alias_number = (self.next_alias_number + 1) % ALIAS_COUNT;
        let alias = SocketAddrV4::new(Ipv4Addr::new(198, 19, high, low), segment.source.port());
        if self.flows.contains_key(&alias) {
            // The workload sends its SYN again, and that one gets the next alias.
            return Verdict::Drop;
        }
        segment.rewrite(packet, alias, self.listener);
        let flow = Flow {
            opening: *segment,
            held_syn: Some(packet.to_vec()),
            next_from_workload: segment.next_sequence,
            next_from_listener: None,
        };
        self.flows.insert(alias, flow);
        self.aliases.insert((segment.source, segment.destination), alias);
        Verdict::Ask(alias, segment.destination)
    }

    /// Lets a flow through. Returns the SYN to send.
    pub fn admit(&mut self, alias: Alias) -> Option<Vec<u8>> {
        self.flows.get_mut(&alias)?.held_syn.take()
    }

    /// Forgets a flow that was not admitted. Returns the reset that makes the workload's `connect` fail.
    pub fn refuse(&mut self, alias: Alias) -> Option<Vec<u8>> {
        Some(self.remove(alias)?.opening.refusal())
    }

    /// Notes that the agent has closed its socket for an admitted flow.
    pub fn finish(&mut self, alias: Alias) {
        self.finished.push_back(alias);
        if self.finished.len() > MAX_FINISHED_FLOWS
            && let Some(oldest) = self.finished.pop_front()
        {
            self.remove(oldest);
        }
    }

    /// The packets that reset both ends of every flow.
    pub fn resets(&self) -> Vec<Vec<u8>> {
        let mut packets = Vec::new();
        for (alias, flow) in &self.flows {
            let Segment {
                source, destination, ..
            } = flow.opening;
            let from_listener = flow.next_from_listener.unwrap_or(0);
            packets.push(packet::reset(
                destination,
                source,
                from_listener,
                flow.next_from_workload,
            ));
            packets.push(packet::reset(
                *alias,
                self.listener,
                flow.next_from_workload,
                from_listener,
            ));
        }
        packets
    }

    fn remove(&mut self, alias: Alias) -> Option<Flow> {
        let flow = self.flows.remove(&alias)?;
        let ends = (flow.opening.source, flow.opening.destination);
        // A newer connection between the same ends may have taken the entry.
        if self.aliases.get(&ends) == Some(&alias) {
            self.aliases.remove(&ends);
        }
        Some(flow)
    }
}

fn refuse_stray(segment: &Segment) -> Verdict {
    if segment.is_reset {
        Verdict::Drop
    } else {
        Verdict::Answer(segment.refusal())
    }
}

/// Raises `highest` to `sequence`, unless that is a retransmission. Sequence numbers wrap around.
fn advance(highest: &mut u32, sequence: u32) {
    if sequence.wrapping_sub(*highest).cast_signed() > 0 {
        *highest = sequence;
    }
}

#[cfg(test)]
mod tests {
    use etherparse::PacketBuilder;

    use super::*;
    use crate::link::packet::Packet;

    const LISTENER: SocketAddrV4 = SocketAddrV4::new(Ipv4Addr::new(198, 18, 0, 1), 40000);

    fn send_syn(table: &mut FlowTable, sequence: u32) -> Verdict {
        let mut packet = Vec::new();
        PacketBuilder::ipv4([198, 18, 0, 1], [1, 2, 3, 4], 64)
            .tcp(5000, 443, sequence, 1000)
            .syn()
            .write(&mut packet, &[])
            .unwrap();
        let Some(Packet::Tcp(segment)) = packet::parse(&packet) else {
            panic!("it is no segment")
        };
        table.translate(&segment, &mut packet)
    }

    #[test]
    fn a_syn_is_held_until_the_host_has_decided_and_is_asked_about_once() {
        let mut table = FlowTable::new(LISTENER);
        let Verdict::Ask(alias, _) = send_syn(&mut table, 1) else {
            panic!("the host is not asked")
        };
        assert_eq!(send_syn(&mut table, 1), Verdict::Drop);
        assert!(table.admit(alias).is_some());
        assert_eq!(send_syn(&mut table, 1), Verdict::Forward);
    }

    #[test]
    fn a_reused_port_is_asked_about_again_and_the_table_stays_bounded() {
        let mut table = FlowTable::new(LISTENER);
        for sequence in 0..100_000 {
            let Verdict::Ask(alias, _) = send_syn(&mut table, sequence) else {
                panic!("the host is not asked")
            };
            table.admit(alias);
            table.finish(alias);
        }
        assert_eq!((table.flows.len(), table.aliases.len()), (MAX_FINISHED_FLOWS, 1));
    }
}

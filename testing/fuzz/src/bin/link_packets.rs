//! Fuzzes the link's handling of packets, which the workload can fill with any bytes.
//!
//! The input is a series of packets, each after a byte with its length and a byte that says what the host decides.

#![no_main]

use sandkit_agent::link::dns::{Answer, Query};
use sandkit_agent::link::flows::{FlowTable, Verdict};
use sandkit_agent::link::packet::{self, Packet};

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let mut flows = FlowTable::new("198.18.0.1:40000".parse().unwrap());
    let mut rest = input;
    while let [length, decision, after @ ..] = rest {
        let bytes;
        (bytes, rest) = after.split_at(usize::from(*length).min(after.len()));
        handle(&mut flows, &mut bytes.to_vec(), *decision);
    }
    for reset in flows.resets() {
        packet::parse(&reset);
    }
});

fn handle(flows: &mut FlowTable, bytes: &mut [u8], decision: u8) {
    match packet::parse(bytes) {
        Some(Packet::Tcp(segment)) => match flows.translate(&segment, bytes) {
            Verdict::Ask(alias, _) if decision.is_multiple_of(3) => assert!(flows.refuse(alias).is_some()),
            Verdict::Ask(alias, _) if decision % 3 == 1 => {
                let syn = flows.admit(alias).unwrap();
                assert!(matches!(packet::parse(&syn), Some(Packet::Tcp(_))));
                flows.finish(alias);
            }
            // An answer to an answer could go round for ever.
            Verdict::Answer(mut reset) => {
                if let Some(Packet::Tcp(segment)) = packet::parse(&reset) {
                    assert!(!matches!(flows.translate(&segment, &mut reset), Verdict::Answer(_)));
                }
            }
            _ => {}
        },
        Some(Packet::Dns { message, .. }) => {
            Query::parse(message).and_then(|query| query.reply(Answer::NoSuchName));
        }
        Some(Packet::Unsupported { answer }) => assert!(packet::parse(&answer).is_none()),
        None => {}
    }
}

//! Fuzzes the link's DNS server, whose reply must fit in a plain datagram and must never be taken for a query.

#![no_main]

use sandkit_agent::link::dns::{Answer, Query};

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let Some(query) = Query::parse(input) else { return };
    let answer = query
        .wanted_name()
        .err()
        .unwrap_or(Answer::Address([198, 18, 1, 0].into()));
    if let Some(reply) = query.reply(answer) {
        assert!(reply.len() <= 512 && reply[..2] == input[..2]);
        assert!(Query::parse(&reply).is_none());
    }
});

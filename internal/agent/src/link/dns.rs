//! Reads the workload's DNS queries, and builds the answers. No query leaves the agent.

use std::net::Ipv4Addr;

use simple_dns::rdata::{A, RData};
use simple_dns::{CLASS, OPCODE, Packet, PacketFlag, QTYPE, Question, RCODE, ResourceRecord, TYPE, header_buffer};

/// Larger than any query with one question. The limit bounds the work that a crafted message can cause.
const MAX_QUERY_BYTES: usize = 1024;
const TIME_TO_LIVE_SECONDS: u32 = 30;

/// A DNS query.
#[derive(Debug)]
pub struct Query {
    id: u16,
    /// `None` if the message is malformed, or is no plain query.
    question: Option<Question<'static>>,
}

/// What a query is told.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Answer {
    /// The name has this address.
    Address(Ipv4Addr),
    /// The name has no record of that type.
    NoRecord,
    /// The name does not exist, or is not allowed.
    NoSuchName,
    /// The host could not be asked.
    Failure,
    /// The link has no such type of record.
    NotImplemented,
}

impl Query {
    /// Returns `None` for a message that gets no answer.
    pub fn parse(message: &[u8]) -> Option<Self> {
        if message.len() > MAX_QUERY_BYTES || header_buffer::has_flags(message, PacketFlag::RESPONSE).ok()? {
            return None;
        }
        let question = Packet::parse(message)
            .ok()
            .filter(|packet| packet.opcode() == OPCODE::StandardQuery && packet.questions.len() == 1)
            .and_then(|mut packet| packet.questions.pop());
        Some(Self {
            id: header_buffer::id(message).ok()?,
            question: question.map(Question::into_owned),
        })
    }

    /// The name, in lower case, whose IPv4 address is wanted. Any other query has its answer at once.
    pub fn wanted_name(&self) -> Result<String, Answer> {
        let question = self.question.as_ref().ok_or(Answer::NotImplemented)?;
        match question.qtype {
            QTYPE::TYPE(TYPE::A) => Ok(question.qname.to_string().to_ascii_lowercase()),
            // Programs ask for these beside the address. The host still connects to a server that has only IPv6.
            QTYPE::TYPE(TYPE::AAAA | TYPE::HTTPS) => Err(Answer::NoRecord),
            QTYPE::TYPE(TYPE::PTR) => Err(Answer::NoSuchName),
            _ => Err(Answer::NotImplemented),
        }
    }

    /// The message that gives `answer`.
    pub fn reply(self, answer: Answer) -> Option<Vec<u8>> {
        let mut reply = Packet::new_reply(self.id);
        reply.set_flags(PacketFlag::RECURSION_DESIRED | PacketFlag::RECURSION_AVAILABLE);
        *reply.rcode_mut() = match answer {
            Answer::Address(_) | Answer::NoRecord => RCODE::NoError,
            Answer::NoSuchName => RCODE::NameError,
            Answer::Failure => RCODE::ServerFailure,
            Answer::NotImplemented => RCODE::NotImplemented,
        };
        if let (Answer::Address(address), Some(question)) = (answer, &self.question) {
            let data = RData::A(A::from(address));
            let record = ResourceRecord::new(question.qname.clone(), CLASS::IN, TIME_TO_LIVE_SECONDS, data);
            reply.answers.push(record);
        }
        reply.questions.extend(self.question);
        // Without compression, the answer for the longest name would be over the 512 bytes that a resolver takes.
        reply.build_bytes_vec_compressed().ok()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn query(record_type: u8) -> Query {
        let message = [
            b"\x12\x34\x01\0\0\x01\0\0\0\0\0\0\x01A\x04test\0\0",
            &[record_type, 0, 1][..],
        ]
        .concat();
        Query::parse(&message).unwrap()
    }

    #[test]
    fn an_answer_repeats_the_question_as_it_was_spelt() {
        assert_eq!(query(1).wanted_name().unwrap(), "a.test");
        let reply = query(1).reply(Answer::Address([198, 18, 0, 9].into())).unwrap();
        let expected = b"\x12\x34\x81\x80\0\x01\0\x01\0\0\0\0\x01A\x04test\0\0\x01\0\x01\
            \xc0\x0c\0\x01\0\x01\0\0\0\x1e\0\x04\xc6\x12\0\x09";
        assert_eq!(reply, expected);
        assert!(Query::parse(&reply).is_none());
    }

    #[test]
    fn only_a_query_for_an_address_is_passed_on() {
        let (ipv6, reverse, text, unknown) = (28, 12, 16, 200);
        assert_eq!(query(ipv6).wanted_name(), Err(Answer::NoRecord));
        assert_eq!(query(reverse).wanted_name(), Err(Answer::NoSuchName));
        assert_eq!(query(text).wanted_name(), Err(Answer::NotImplemented));
        assert_eq!(query(unknown).wanted_name(), Err(Answer::NotImplemented));
    }
}

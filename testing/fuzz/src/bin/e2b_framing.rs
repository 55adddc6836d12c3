//! Fuzzes the framing of the Connect protocol, and the JSON messages of E2B that the frames carry.

#![no_main]

use bytes::BytesMut;
use sandkit_e2b_protocol::connect::{EndOfStream, Frame, take_frame};
use sandkit_e2b_protocol::{control, filesystem, process};

/// A [`Frame`] in a form that can be compared.
#[derive(Debug, PartialEq)]
struct DecodedFrame {
    is_end: bool,
    body: Vec<u8>,
}

/// Decodes `input` as if it arrived in chunks of `chunk_size` bytes, up to and including the first error.
fn decode_frames(input: &[u8], chunk_size: usize) -> Vec<Result<DecodedFrame, String>> {
    let mut received = BytesMut::new();
    let mut frames = Vec::new();
    for chunk in input.chunks(chunk_size) {
        received.extend_from_slice(chunk);
        while let Some(frame) = take_frame(&mut received).transpose() {
            frames.push(frame.map(|frame| match frame {
                Frame::Message(body) => DecodedFrame {
                    is_end: false,
                    body: body.into(),
                },
                Frame::End(body) => DecodedFrame {
                    is_end: true,
                    body: body.into(),
                },
            }));
            if frames.last().is_some_and(Result::is_err) {
                return frames;
            }
        }
    }
    frames
}

/// If `body` parses as a `T`, asserts that the value can be serialised and parsed again.
fn assert_round_trip<T: serde::Serialize + serde::de::DeserializeOwned>(body: &[u8]) {
    if let Ok(message) = serde_json::from_slice::<T>(body) {
        serde_json::from_slice::<T>(&serde_json::to_vec(&message).unwrap()).unwrap();
    }
}

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let whole = decode_frames(input, usize::MAX);
    assert_eq!(
        decode_frames(input, 3),
        whole,
        "the frames depend on how the bytes arrive"
    );
    for body in whole.iter().flatten().map(|frame| &frame.body[..]).chain([input]) {
        assert_round_trip::<EndOfStream>(body);
        assert_round_trip::<process::Start>(body);
        assert_round_trip::<process::SendInput>(body);
        assert_round_trip::<process::Reply>(body);
        assert_round_trip::<process::ListResponse>(body);
        assert_round_trip::<control::NewSandbox>(body);
        assert_round_trip::<control::SandboxDetail>(body);
        // These types are never serialised, so they only have to parse without a panic.
        serde_json::from_slice::<process::StreamInput>(body).ok();
        serde_json::from_slice::<filesystem::Watch>(body).ok();
    }
});

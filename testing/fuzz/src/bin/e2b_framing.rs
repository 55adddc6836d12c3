//! Connect's frames, and the messages that they carry.

#![no_main]

use bytes::BytesMut;
use sandkit_e2b_protocol::connect::{EndOfStream, Frame, take_frame};
use sandkit_e2b_protocol::{control, filesystem, process};

fn frames(input: &[u8], step: usize) -> Vec<Result<(bool, Vec<u8>), String>> {
    let (mut received, mut found) = (BytesMut::new(), Vec::new());
    for chunk in input.chunks(step) {
        received.extend_from_slice(chunk);
        while let Some(frame) = take_frame(&mut received).transpose() {
            found.push(frame.map(|frame| match frame {
                Frame::Message(body) => (false, body.into()),
                Frame::End(body) => (true, body.into()),
            }));
            if found.last().is_some_and(Result::is_err) {
                return found;
            }
        }
    }
    found
}

/// What is understood can be written, and understood again.
fn read_as<T: serde::Serialize + serde::de::DeserializeOwned>(body: &[u8]) {
    if let Ok(message) = serde_json::from_slice::<T>(body) {
        serde_json::from_slice::<T>(&serde_json::to_vec(&message).unwrap()).unwrap();
    }
}

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let whole = frames(input, usize::MAX);
    assert_eq!(frames(input, 3), whole, "the frames depend on how the bytes arrive");
    for body in whole.iter().flatten().map(|(_, body)| &body[..]).chain([input]) {
        read_as::<EndOfStream>(body);
        read_as::<process::Start>(body);
        read_as::<process::SendInput>(body);
        read_as::<process::Reply>(body);
        read_as::<process::Listed>(body);
        read_as::<control::NewSandbox>(body);
        read_as::<control::Detail>(body);
        // These are only ever read.
        serde_json::from_slice::<process::StreamInput>(body).ok();
        serde_json::from_slice::<filesystem::Watch>(body).ok();
    }
});

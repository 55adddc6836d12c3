//! The decoder and the connection, against any bytes at all.

use bytes::{Bytes, BytesMut};
use proptest::collection::vec;
use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use sandkit_protocol::wire::{
    ByteString, Connection, Decoder, Frame, FrameKind, Key, MAX_DATA, Request, TransportError,
};
use tokio::io::{AsyncReadExt, AsyncWriteExt};

const KEY: Key = Key([7; 16]);

fn encode(frames: &[Frame], key: Key) -> Vec<u8> {
    frames
        .iter()
        .flat_map(|frame| [&frame.header(key)[..], &frame.payload].concat())
        .collect()
}

/// Feeds `bytes` to a decoder `step` at a time.
fn decode(bytes: &[u8], step: usize) -> (Vec<Frame>, Option<TransportError>) {
    let (decoder, mut buffer, mut frames) = (Decoder::for_client(KEY), BytesMut::new(), Vec::new());
    for chunk in bytes.chunks(step) {
        buffer.extend_from_slice(chunk);
        loop {
            match decoder.decode(&mut buffer) {
                Ok(Some(frame)) => frames.push(frame),
                Ok(None) => break,
                Err(transport_error) => return (frames, Some(transport_error)),
            }
        }
        assert!(
            buffer.capacity() <= 4 * MAX_DATA,
            "a header made the decoder reserve {}",
            buffer.capacity()
        );
    }
    (frames, None)
}

fn frames() -> impl Strategy<Value = Vec<Frame>> {
    let frame = (
        0..4_u32,
        proptest::sample::select(&FrameKind::ALL[..]),
        vec(any::<u8>(), 0..200),
    );
    vec(
        frame.prop_map(|(stream, kind, payload)| Frame::new(stream, kind, payload)),
        1..12,
    )
}

fn hello() -> Frame {
    Frame::new(0, FrameKind::Hello, vec![1, 1])
}

fn block_on<T>(work: impl Future<Output = T>) -> T {
    tokio::runtime::Builder::new_current_thread()
        .enable_time()
        .start_paused(true)
        .build()
        .expect("a runtime")
        .block_on(work)
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 2000, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default() })]

    #[test]
    fn frames_survive_any_chunking(frames in frames(), step in 1..300_usize) {
        prop_assert_eq!(decode(&encode(&frames, KEY), step), (frames, None));
    }

    #[test]
    fn a_cut_stream_gives_only_whole_frames(frames in frames(), cut in any::<proptest::sample::Index>()) {
        let bytes = encode(&frames, KEY);
        let (decoded, transport_error) = decode(&bytes[..cut.index(bytes.len())], 64);
        prop_assert!(transport_error.is_none() && decoded.len() < frames.len() && frames.starts_with(&decoded));
    }

    #[test]
    fn garbage_is_never_a_frame(garbage in vec(any::<u8>(), 25..500), step in 1..64_usize) {
        let (decoded, transport_error) = decode(&garbage, step);
        prop_assert!(decoded.is_empty() && matches!(transport_error, Some(TransportError::ProtocolViolation(_))));
    }

    #[test]
    fn a_changed_byte_never_goes_unnoticed(frames in frames(), place in any::<proptest::sample::Index>(), flip in 1..=255_u8) {
        let mut bytes = encode(&frames, KEY);
        *place.get_mut(&mut bytes) ^= flip;
        prop_assert_ne!(decode(&bytes, 64), (frames, None));
    }

    #[test]
    fn an_oversized_frame_is_refused_from_its_header(length in u32::try_from(MAX_DATA).unwrap() + 1.., kind in 1..=9_u8) {
        let header = [&KEY.0[..], &[0, 0, 0, 1, kind], &length.to_be_bytes()].concat();
        prop_assert!(decode(&header, 25).1.unwrap().to_string().contains("over the limit"));
    }

    #[test]
    fn any_bytes_survive_json(bytes in vec(any::<u8>(), 0..40)) {
        let json = serde_json::to_vec(&ByteString(bytes.clone())).unwrap();
        prop_assert_eq!(serde_json::from_slice::<ByteString>(&json).unwrap(), ByteString(bytes));
    }

    #[test]
    fn any_frames_from_an_agent_end_in_a_fault(frames in frames()) {
        let sent = frames.len();
        block_on(async {
            let bytes = encode(&[vec![hello()], frames].concat(), KEY);
            let (connection, traffic) = Connection::connect(&bytes[..], tokio::io::sink(), KEY, || async { false }).await.unwrap();
            let (_sender, mut receiver) = connection.open(&Request::Check).unwrap();
            traffic.await;
            let mut delivered = 0;
            while receiver.next().await.is_ok() {
                delivered += 1;
            }
            assert!(delivered <= sent && connection.open(&Request::Check).is_err());
        });
    }
}

#[test]
fn the_agent_answers_nothing_without_the_key() {
    block_on(async {
        let open = Frame::new(1, FrameKind::Open, Bytes::from_static(b"\"Check\""));
        let (mut client, agent) = tokio::io::duplex(4096);
        client.write_all(&encode(&[hello(), open], Key([8; 16]))).await.unwrap();
        let (reader, writer) = tokio::io::split(agent);
        let served = Connection::serve(reader, writer, KEY, |_| panic!("it accepted a request")).await;
        assert!(matches!(served, Err(TransportError::ProtocolViolation(_))));
        assert_eq!(client.read(&mut [0]).await.unwrap(), 0);
    });
}

#[test]
fn an_unknown_option_is_not_ignored() {
    let known = r#"{"File": {"path": "/a", "user": null, "call": {"Write": {"mode": null}}}}"#;
    assert!(serde_json::from_str::<Request>(known).is_ok());
    assert!(serde_json::from_str::<Request>(&known.replace(r#""mode""#, r#""append": true, "mode""#)).is_err());
}

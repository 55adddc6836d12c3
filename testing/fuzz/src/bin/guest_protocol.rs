//! Fuzzes both ends of the agent's protocol, against a peer that has the key and sends arbitrary frames.

#![no_main]

use sandkit_protocol::wire::{Connection, Frame, FrameKind, Key, Request};

const KEY: Key = Key([7; 16]);

/// Turns the fuzzer's input into bytes on the wire: a `Hello` frame, and then something for each line.
///
/// A line that starts with two digits, for the stream and the kind, becomes a valid frame with the rest as its
/// payload. Any other line is sent as it is, after the key.
fn encode_input(input: &[u8]) -> Vec<u8> {
    let encode = |frame: Frame| [&frame.header(KEY)[..], &frame.payload].concat();
    let frames = input.split(|byte| *byte == b'\n').flat_map(|line| match line {
        [stream @ b'0'..=b'9', kind @ b'1'..=b'9', payload @ ..] => encode(Frame::new(
            (stream - b'0').into(),
            FrameKind::ALL[usize::from(kind - b'1')],
            payload.to_vec(),
        )),
        raw => [&KEY.0, raw].concat(),
    });
    encode(Frame::new(0, FrameKind::Hello, vec![1, 1]))
        .into_iter()
        .chain(frames)
        .collect()
}

async fn receive_as_agent(bytes: &[u8]) {
    let streams = std::sync::Mutex::new(Vec::new());
    Connection::serve(bytes, tokio::io::sink(), KEY, |incoming| {
        streams.lock().unwrap().push(incoming)
    })
    .await
    .ok();
    for mut incoming in streams.into_inner().unwrap() {
        while incoming.receiver.next().await.is_ok() {}
    }
}

async fn receive_as_client(bytes: &[u8]) {
    let Ok((connection, traffic)) = Connection::connect(bytes, tokio::io::sink(), KEY, async || false).await else {
        return;
    };
    let calls: Vec<_> = (0..4).map(|_| connection.open(&Request::Check).unwrap()).collect();
    traffic.await;
    for (_, mut replies) in calls {
        while replies.next().await.is_ok() {}
    }
    assert!(
        connection.transport_error().is_some(),
        "the channel ended, and the connection does not know"
    );
}

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let bytes = encode_input(input);
    let runtime = tokio::runtime::Builder::new_current_thread()
        .enable_time()
        .start_paused(true)
        .build();
    let both = async { tokio::join!(receive_as_agent(&bytes), receive_as_client(&bytes)) };
    let ended = runtime
        .unwrap()
        .block_on(async { tokio::time::timeout(std::time::Duration::from_secs(3600), both).await });
    ended.expect("a call still waits after the channel's end");
});

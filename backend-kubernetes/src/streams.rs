//! A container's stdin and stdout, over one WebSocket. The first byte of each message names the stream.

use std::io;

use bytes::Bytes;
use futures_util::{SinkExt, StreamExt, TryStreamExt, future};
use hyper::Method;
use sandkit_core::Result;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio_tungstenite::tungstenite::Message;
use tokio_util::io::{CopyToBytes, SinkWriter, StreamReader};

use crate::api::{Api, build_request, with_timeout};

const STDIN: u8 = 0;
const STDOUT: u8 = 1;
/// The stream that reports how the program ended, or why it did not start.
const STATUS: u8 = 3;

/// Runs `argv` in the container, or attaches to the container's main process if `argv` is empty.
///
/// Returns stdout and stdin. The program's end, or its failure to start, comes as a read error.
pub(crate) async fn exec_or_attach(
    api: &Api,
    pod: &str,
    container: &str,
    argv: &[&str],
) -> Result<(
    impl AsyncRead + Send + Unpin + use<>,
    impl AsyncWrite + Send + Unpin + use<>,
)> {
    let subresource = if argv.is_empty() { "attach" } else { "exec" };
    let mut query = vec![("container", container), ("stdin", "true"), ("stdout", "true")];
    query.extend(argv.iter().map(|argument| ("command", *argument)));
    let request = build_request(
        Method::GET,
        &api.pods_path(&format!("{pod}/{subresource}"), &query),
        None,
    )?;
    let websocket = with_timeout(api.client.connect(request)).await?.into_stream();

    let (outgoing, incoming) = websocket.split();
    let stdout = incoming
        .map_err(io::Error::other)
        .try_filter_map(|message| future::ready(stdout_data(message)));
    let stdin = outgoing
        .sink_map_err(io::Error::other)
        .with(|data: Bytes| future::ok::<_, io::Error>(stdin_message(&data)));
    Ok((StreamReader::new(stdout), SinkWriter::new(CopyToBytes::new(stdin))))
}

/// Returns `None` for a message that holds no stdout, and an error for the final status.
fn stdout_data(message: Message) -> io::Result<Option<Bytes>> {
    let Message::Binary(data) = message else {
        return Ok(None);
    };
    match data.split_first() {
        Some((&STDOUT, payload)) if !payload.is_empty() => Ok(Some(data.slice(1..))),
        Some((&STATUS, payload)) if !payload.is_empty() => {
            let status: serde_json::Value = serde_json::from_slice(payload).unwrap_or_default();
            let message = status["message"].as_str().unwrap_or("it has ended");
            Err(io::Error::other(message.to_owned()))
        }
        _ => Ok(None),
    }
}

fn stdin_message(data: &[u8]) -> Message {
    Message::binary([&[STDIN], data].concat())
}

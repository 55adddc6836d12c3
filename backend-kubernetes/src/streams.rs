//! A container's stdin and stdout, over one WebSocket. The first byte of each message names the stream.

use std::io;

use bytes::Bytes;
use futures_util::{SinkExt, StreamExt, TryStreamExt, future};
use hyper::Method;
use sandkit_core::Result;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio_tungstenite::tungstenite::Message;
use tokio_util::io::{CopyToBytes, SinkWriter, StreamReader};

use crate::api::{Api, in_time, request};

const STDIN: u8 = 0;
const STDOUT: u8 = 1;
/// Says how the program ended, or why it did not start.
const STATUS: u8 = 3;

/// Runs `argv` in the container, or with none, attaches to it. A failure is an error of the reader.
pub(crate) async fn open(
    api: &Api,
    pod: &str,
    container: &str,
    argv: &[&str],
) -> Result<(
    impl AsyncRead + Send + Unpin + use<>,
    impl AsyncWrite + Send + Unpin + use<>,
)> {
    let mut query = vec![("container", container), ("stdin", "true"), ("stdout", "true")];
    query.extend(argv.iter().map(|word| ("command", *word)));
    let path = api.pods(
        &format!("{pod}/{}", if argv.is_empty() { "attach" } else { "exec" }),
        &query,
    );
    let (sink, messages) = in_time(api.client.connect(request(Method::GET, &path, None)?))
        .await?
        .into_stream()
        .split();
    let stdout = messages.map_err(io::Error::other).try_filter_map(|message| {
        let data = if let Message::Binary(data) = message {
            data
        } else {
            Bytes::new()
        };
        future::ready(match data.split_first() {
            Some((&STDOUT, [_, ..])) => Ok(Some(data.slice(1..))),
            Some((&STATUS, status @ [_, ..])) => {
                let status: serde_json::Value = serde_json::from_slice(status).unwrap_or_default();
                Err(io::Error::other(
                    status["message"].as_str().unwrap_or("it has ended").to_owned(),
                ))
            }
            _ => Ok(None),
        })
    });
    let stdin = sink
        .sink_map_err(io::Error::other)
        .with(|data: Bytes| future::ok::<_, io::Error>(Message::binary([&[STDIN], &data[..]].concat())));
    Ok((StreamReader::new(stdout), SinkWriter::new(CopyToBytes::new(stdin))))
}

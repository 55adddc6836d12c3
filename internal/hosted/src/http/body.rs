//! Reads a response's body, with limits on its size and on how long it may stall.

use std::time::Duration;

use bytes::{Bytes, BytesMut};
use futures_util::{StreamExt, TryStreamExt, stream};
use reqwest::Response;
use sandkit_core::{Error, ErrorKind, Result, Streamed};

use super::errors::describe_failure;

/// The most that is held in memory: a whole body, or one line of a stream.
const MAX_BUFFERED_BYTES: usize = 32 << 20;

/// The body as a stream. It fails as `Unreachable` if the connection breaks, or no data comes for `idle_timeout`.
pub fn body_chunks(response: Response, idle_timeout: Duration) -> Streamed<Bytes> {
    let chunks = stream::try_unfold(response, move |mut response| async move {
        let message = match tokio::time::timeout(idle_timeout, response.chunk()).await {
            Ok(Ok(chunk)) => return Ok(chunk.map(|chunk| (chunk, response))),
            Ok(Err(cause)) => format!("the reply was cut: {}", describe_failure(&cause)),
            Err(_) => format!("the reply stalled for {idle_timeout:?}"),
        };
        Err(Error::new(ErrorKind::Unreachable, message))
    });
    chunks.fuse().boxed()
}

/// The body's lines, without trailing white space. A last line with no newline was cut short, and is left out.
pub fn body_lines(response: Response, idle_timeout: Duration) -> Streamed<Bytes> {
    split_lines(body_chunks(response, idle_timeout))
}

fn split_lines(chunks: Streamed<Bytes>) -> Streamed<Bytes> {
    let lines = stream::try_unfold((chunks, BytesMut::new()), async |(mut chunks, mut buffer)| {
        let mut searched_bytes = 0;
        loop {
            if let Some(newline) = memchr::memchr(b'\n', &buffer[searched_bytes..]) {
                let line = buffer.split_to(searched_bytes + newline + 1).freeze();
                let line = line.slice_ref(line.trim_ascii_end());
                return Ok(Some((line, (chunks, buffer))));
            }
            searched_bytes = buffer.len();
            match chunks.try_next().await? {
                Some(_) if searched_bytes > MAX_BUFFERED_BYTES => return Err(too_long()),
                Some(chunk) => buffer.extend_from_slice(&chunk),
                None => return Ok(None),
            }
        }
    });
    lines.fuse().boxed()
}

/// Reads the whole body within `timeout`, which also frees the connection for the next request.
pub async fn read_body(response: Response, timeout: Duration) -> Result<Bytes> {
    let collect = async {
        let mut chunks = body_chunks(response, timeout);
        let mut body = BytesMut::new();
        while let Some(chunk) = chunks.try_next().await? {
            body.extend_from_slice(&chunk);
            if body.len() > MAX_BUFFERED_BYTES {
                return Err(too_long());
            }
        }
        Ok(body.freeze())
    };
    let timed_out = |_| Error::new(ErrorKind::Unreachable, format!("the reply took over {timeout:?}"));
    tokio::time::timeout(timeout, collect).await.map_err(timed_out)?
}

fn too_long() -> Error {
    Error::new(ErrorKind::Protocol, "the service's reply is over 32MiB")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn lines_are_the_same_for_any_chunk_size_and_an_unfinished_one_is_left_out() {
        let body = b"one\r\n\ntwo\nunfinished";
        for size in 1..=body.len() {
            let chunks = stream::iter(body.chunks(size)).map(|chunk| Ok(Bytes::from_static(chunk)));
            let lines: Vec<_> = split_lines(chunks.boxed()).try_collect().await.unwrap();
            assert_eq!(lines, ["one", "", "two"], "chunks of {size}");
        }
    }
}

//! Reads heads, and copies bodies, of HTTP/1 messages.

use std::io;

use tokio::io::{AsyncBufRead, AsyncBufReadExt, AsyncReadExt, AsyncWrite, AsyncWriteExt};

use super::request::{encode_headers, parse_headers};

/// More than any common server takes. A response with a larger head is passed on unread.
pub(super) const MAX_HEAD_BYTES: u64 = 512 * 1024;

/// Where a message's body ends.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Framing {
    Length(u64),
    Chunked,
    UntilClose,
}

impl Framing {
    /// Returns `None` unless all the values of `Content-Length` are the same number.
    pub(super) fn from_lengths(values: &[&[u8]]) -> Option<Self> {
        let first = values.first()?;
        if !first.iter().all(u8::is_ascii_digit) || values.iter().any(|value| value != first) {
            return None;
        }
        str::from_utf8(first).ok()?.parse().ok().map(Self::Length)
    }
}

/// Whose bytes are copied.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Origin {
    /// The chunks' sizes are written anew, so that the server cannot read them otherwise than the proxy did.
    Workload,
    /// Every byte that is read is passed on, even if it is malformed.
    Server,
}

/// Reads lines up to an empty one. Stops early at the end of the stream, and at [`MAX_HEAD_BYTES`].
pub(super) async fn read_lines(reader: &mut (impl AsyncBufRead + Unpin)) -> io::Result<Vec<u8>> {
    let mut reader = reader.take(MAX_HEAD_BYTES);
    let mut lines = Vec::new();
    loop {
        let start = lines.len();
        reader.read_until(b'\n', &mut lines).await?;
        if matches!(&lines[start..], b"" | b"\n" | b"\r\n") {
            return Ok(lines);
        }
    }
}

/// Writes `bytes`, and keeps none of them in a buffer.
pub(super) async fn send(writer: &mut (impl AsyncWrite + Unpin), bytes: &[u8]) -> io::Result<()> {
    writer.write_all(bytes).await?;
    writer.flush().await
}

/// Copies one body as it arrives. Fails with `InvalidData` for a malformed chunk, and with `UnexpectedEof` for a body
/// that is cut short.
pub(super) async fn copy_body(
    reader: &mut (impl AsyncBufRead + Unpin),
    writer: &mut (impl AsyncWrite + Unpin),
    framing: Framing,
    origin: Origin,
) -> io::Result<()> {
    match framing {
        Framing::Length(length) => copy_exactly(reader, writer, length).await,
        Framing::Chunked => copy_chunks(reader, writer, origin).await,
        Framing::UntilClose => copy_up_to(reader, writer, u64::MAX).await.map(drop),
    }
}

async fn copy_chunks(
    reader: &mut (impl AsyncBufRead + Unpin),
    writer: &mut (impl AsyncWrite + Unpin),
    origin: Origin,
) -> io::Result<()> {
    loop {
        let line = read_line(reader).await?;
        let size = match httparse::parse_chunk_size(&line) {
            Ok(httparse::Status::Complete((_, size))) if line.first().is_some_and(u8::is_ascii_hexdigit) => Some(size),
            _ => None,
        };
        pass_on(
            writer,
            origin,
            &line,
            size.map(|size| format!("{size:x}\r\n").into_bytes()),
        )
        .await?;
        let Some(size @ 1..) = size else {
            let trailers = read_lines(reader).await?;
            let clean_trailers = parse_headers(&trailers).map(|headers| encode_headers(&headers));
            return pass_on(writer, origin, &trailers, clean_trailers).await;
        };
        copy_exactly(reader, writer, size).await?;
        let chunk_end = read_line(reader).await?;
        pass_on(
            writer,
            origin,
            &chunk_end,
            (chunk_end == b"\r\n").then(|| chunk_end.clone()),
        )
        .await?;
    }
}

/// Sends one part of the chunks' framing. `clean` is its standard form, or `None` if `as_read` is malformed.
async fn pass_on(
    writer: &mut (impl AsyncWrite + Unpin),
    origin: Origin,
    as_read: &[u8],
    clean: Option<Vec<u8>>,
) -> io::Result<()> {
    match (origin, &clean) {
        (Origin::Server, _) => send(writer, as_read).await?,
        (Origin::Workload, Some(clean)) => send(writer, clean).await?,
        (Origin::Workload, None) => {}
    }
    clean.map(drop).ok_or_else(|| io::ErrorKind::InvalidData.into())
}

async fn read_line(reader: &mut (impl AsyncBufRead + Unpin)) -> io::Result<Vec<u8>> {
    let mut line = Vec::new();
    reader.take(MAX_HEAD_BYTES).read_until(b'\n', &mut line).await?;
    Ok(line)
}

async fn copy_exactly(
    reader: &mut (impl AsyncBufRead + Unpin),
    writer: &mut (impl AsyncWrite + Unpin),
    length: u64,
) -> io::Result<()> {
    if copy_up_to(reader, writer, length).await? < length {
        return Err(io::ErrorKind::UnexpectedEof.into());
    }
    Ok(())
}

/// Unlike `tokio::io::copy_buf`, flushes each part, since a server may stream events with long pauses between them.
async fn copy_up_to(
    reader: &mut (impl AsyncBufRead + Unpin),
    writer: &mut (impl AsyncWrite + Unpin),
    limit: u64,
) -> io::Result<u64> {
    let mut reader = reader.take(limit);
    loop {
        let part = reader.fill_buf().await?;
        let length = part.len();
        if length == 0 {
            return Ok(limit - reader.limit());
        }
        send(writer, part).await?;
        reader.consume(length);
    }
}

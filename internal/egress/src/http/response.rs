//! Passes a server's response on unchanged. The proxy reads it only to learn where it ends.

use std::io;

use tokio::io::{AsyncBufRead, AsyncBufReadExt, AsyncWrite};

use super::body::{Framing, Origin, copy_body, read_lines, send};
use super::request::RequestHead;

/// What may follow a response.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Next {
    Request,
    /// The server has switched protocols, as to a WebSocket.
    OtherProtocol,
    /// The server has closed the connection.
    Nothing,
}

/// Copies the response to `request`, after any interim ones such as `100 Continue`.
pub(super) async fn copy_response(
    server: &mut (impl AsyncBufRead + Unpin),
    guest: &mut (impl AsyncWrite + Unpin),
    request: &RequestHead,
) -> io::Result<Next> {
    // An answer in another protocol may have no lines at all.
    while server.fill_buf().await?.starts_with(b"H") {
        let head = read_lines(server).await?;
        send(guest, &head).await?;
        let framing = match status_of(&head) {
            Some(101) => return Ok(Next::OtherProtocol),
            Some(100..200) => continue,
            Some(204 | 304) => Framing::Length(0),
            Some(_) if request.method == "HEAD" => Framing::Length(0),
            Some(_) => framing_of(&head),
            None => break,
        };
        match copy_body(server, guest, framing, Origin::Server).await {
            Ok(()) if framing != Framing::UntilClose => return Ok(Next::Request),
            // The workload's program decides what a malformed or short body means.
            Err(cause) if cause.kind() == io::ErrorKind::InvalidData => break,
            Err(cause) if cause.kind() != io::ErrorKind::UnexpectedEof => return Err(cause),
            _ => return Ok(Next::Nothing),
        }
    }
    copy_body(server, guest, Framing::UntilClose, Origin::Server).await?;
    Ok(Next::Nothing)
}

/// Returns `None` unless `head` is whole, and starts with a status line.
fn status_of(head: &[u8]) -> Option<u16> {
    if !head.ends_with(b"\n\r\n") && !head.ends_with(b"\n\n") {
        return None;
    }
    let code = head.strip_prefix(b"HTTP/")?.split(u8::is_ascii_whitespace).nth(1)?;
    str::from_utf8(code).ok()?.parse().ok()
}

fn framing_of(head: &[u8]) -> Framing {
    let values = |name: &str| -> Vec<&[u8]> {
        head.split(|byte| *byte == b'\n')
            .filter_map(|line| line.split_at_checked(name.len()))
            .filter(|(start, _)| start.eq_ignore_ascii_case(name.as_bytes()))
            .map(|(_, value)| value.trim_ascii())
            .collect()
    };
    match values("transfer-encoding:").last() {
        Some(codings) if codings.to_ascii_lowercase().ends_with(b"chunked") => Framing::Chunked,
        Some(_) => Framing::UntilClose,
        None => Framing::from_lengths(&values("content-length:")).unwrap_or(Framing::UntilClose),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn every_byte_of_a_response_is_passed_on_and_none_of_the_next() {
        let chunked = "HTTP/1.1 200 OK\r\nTransfer-Encoding: gzip, Chunked\r\n\r\n";
        for (method, response, expected) in [
            (
                "GET",
                "HTTP/1.1 200 \nbad header\ncontent-length:2\n\nab".into(),
                Next::Request,
            ),
            (
                "GET",
                "HTTP/1.1 100 Go\r\n\r\nHTTP/1.1 204 No\r\n\r\n".into(),
                Next::Request,
            ),
            (
                "HEAD",
                "HTTP/1.1 200 OK\r\nContent-Length: 9\r\n\r\n".into(),
                Next::Request,
            ),
            (
                "GET",
                format!("{chunked}01;a=b\r\nx\r\n0\r\nSum: 1\r\n\r\n"),
                Next::Request,
            ),
            ("GET", "HTTP/1.1 101 Switching\r\n\r\n".into(), Next::OtherProtocol),
            ("GET", format!("{chunked}1\nx\n0\n\n"), Next::Nothing),
            ("GET", "HTTP/1.0 200 OK\r\n\r\nall of it".into(), Next::Nothing),
            (
                "GET",
                "HTTP/1.1 200 OK\r\nContent-Length: 99\r\n\r\nshort".into(),
                Next::Nothing,
            ),
            ("GET", "ICY 200 OK\r\n\r\n".into(), Next::Nothing),
        ] {
            let request = RequestHead::parse(format!("{method} / HTTP/1.1\r\n\r\n").as_bytes()).unwrap();
            let sent = format!("{response}more");
            let mut received = Vec::new();
            let next = copy_response(&mut sent.as_bytes(), &mut received, &request)
                .await
                .unwrap();
            let expected_bytes = if expected == Next::Nothing { &sent } else { &response };
            assert_eq!(
                (next, str::from_utf8(&received).unwrap()),
                (expected, &**expected_bytes)
            );
        }
    }
}

//! One HTTP/1 connection from the sandbox, whose requests go to one server after another.

use std::pin::pin;
use std::time::Duration;

use futures_util::FutureExt;
use hyper::StatusCode;
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader, ReadHalf, WriteHalf};

use super::body::{MAX_HEAD_BYTES, Origin, copy_body, read_lines, send};
use super::request::RequestHead;
use super::response::{Next, copy_response};
use crate::Io;
use crate::guest_connection::Refusal;
use crate::route::UpstreamTarget;
use crate::target::Target;
use crate::tunnel::{self, COPY_BUFFER_BYTES};

/// How long a connection may keep its slot between requests.
const IDLE_TIMEOUT: Duration = Duration::from_secs(120);
/// How long the rest of a request is still read after its answer. A close before that would be a reset, which can
/// overtake the answer.
const LINGER_TIMEOUT: Duration = Duration::from_secs(5);

/// The two directions of one connection.
pub(super) struct Peer {
    reader: BufReader<ReadHalf<Box<dyn Io>>>,
    writer: WriteHalf<Box<dyn Io>>,
}

impl Peer {
    pub(super) fn new(stream: impl Io) -> Self {
        let (reader, writer) = tokio::io::split(Box::new(stream) as Box<dyn Io>);
        let reader = BufReader::with_capacity(COPY_BUFFER_BYTES, reader);
        Self { reader, writer }
    }

    /// The stream again, with what was read ahead.
    pub(super) fn into_stream(self) -> impl Io {
        tokio::io::join(self.reader, self.writer)
    }
}

/// A connection to a server. It is kept after a request, in case the next one has the same target.
pub(super) struct Server {
    pub(super) target: Target,
    /// Set if the connection ends at an upstream proxy.
    pub(super) upstream: Option<UpstreamTarget>,
    pub(super) peer: Peer,
}

pub(super) struct Session {
    pub(super) guest: Peer,
    last_server: Option<Server>,
}

impl Session {
    pub(super) fn new(guest: impl Io) -> Self {
        Self {
            guest: Peer::new(guest),
            last_server: None,
        }
    }

    /// The next request, or what is wrong with it. `None` if the workload has closed the connection, or left it idle.
    pub(super) async fn next_request(&mut self) -> Option<Result<RequestHead, &'static str>> {
        let head = tokio::time::timeout(IDLE_TIMEOUT, self.read_head()).await.ok()??;
        if head.len() as u64 == MAX_HEAD_BYTES {
            return Some(Err("its headers are over the limit of 512 KiB"));
        }
        Some(RequestHead::parse(&head))
    }

    async fn read_head(&mut self) -> Option<Vec<u8>> {
        loop {
            if let Some(server) = &mut self.last_server {
                let has_request = tokio::select! {
                    biased;
                    _ = self.guest.reader.fill_buf() => true,
                    // Between requests, a server can only be closing the connection.
                    _ = server.peer.reader.fill_buf() => false,
                };
                if !has_request {
                    // A program may read its response until the connection ends.
                    self.close().await;
                    return None;
                }
                if server.peer.reader.fill_buf().now_or_never().is_some() {
                    self.last_server = None;
                }
            }
            match &read_lines(&mut self.guest.reader).await.ok()?[..] {
                b"" => return None,
                // Some programs send an empty line after a body.
                b"\n" | b"\r\n" => {}
                head => return Some(head.to_vec()),
            }
        }
    }

    /// Takes the previous request's server, and returns it if it is `target`.
    pub(super) fn reuse_server(&mut self, target: &Target) -> Option<Server> {
        self.last_server.take().filter(|server| server.target == *target)
    }

    /// Sends the request and passes the response on. Returns the session if it can take another request.
    pub(super) async fn exchange(mut self, request: &RequestHead, mut server: Server) -> Option<Self> {
        let mut is_request_whole = false;
        let next = {
            let mut send_request = pin!(async {
                let to_server = &mut server.peer.writer;
                let sent = async {
                    send(to_server, &request.to_bytes()).await?;
                    copy_body(&mut self.guest.reader, to_server, request.body, Origin::Workload).await
                };
                is_request_whole = sent.await.is_ok();
                if !is_request_whole {
                    // The server may have stopped reading, and its answer may still be on its way.
                    to_server.shutdown().await.ok();
                }
            });
            let mut response = pin!(copy_response(&mut server.peer.reader, &mut self.guest.writer, request));
            tokio::select! {
                biased;
                () = &mut send_request => response.await,
                next = &mut response => {
                    // A server may answer before it has read the whole body.
                    if matches!(next, Ok(Next::Request | Next::OtherProtocol)) {
                        send_request.await;
                    }
                    next
                }
            }
        };
        // After an error the connection is dropped, which the workload sees as a reset.
        match next.ok()? {
            Next::Request if is_request_whole => {
                self.last_server = Some(server);
                return Some(self);
            }
            // The workload could make a server switch protocols. An upstream proxy would then take the workload's
            // next bytes for a new request, which no policy has checked.
            Next::OtherProtocol if is_request_whole && server.upstream.is_none() => {
                tunnel::copy(self.guest.into_stream(), server.peer.into_stream()).await;
            }
            _ => {
                drop(server);
                self.close().await;
            }
        }
        None
    }

    /// Tells the workload that its tunnel is open, and returns the tunnel.
    pub(super) async fn into_tunnel(mut self) -> Option<impl Io> {
        send(&mut self.guest.writer, b"HTTP/1.1 200 OK\r\n\r\n").await.ok()?;
        Some(self.guest.into_stream())
    }

    /// Answers with an error, and closes the connection.
    pub(super) async fn refuse(mut self, refusal: Refusal) {
        send(
            &mut self.guest.writer,
            refusal_response(refusal.status, &refusal.message).as_bytes(),
        )
        .await
        .ok();
        self.close().await;
    }

    async fn close(&mut self) {
        let Peer { reader, writer } = &mut self.guest;
        self.last_server = None;
        writer.shutdown().await.ok();
        tokio::time::timeout(LINGER_TIMEOUT, tokio::io::copy_buf(reader, &mut tokio::io::sink()))
            .await
            .ok();
    }
}

/// After a failed `CONNECT`, most programs show the status line and not the body. So both have the message.
fn refusal_response(status: StatusCode, message: &str) -> String {
    let message = message.replace(char::is_control, " ");
    format!(
        "HTTP/1.1 {} {message}\r\nContent-Type: text/plain; charset=utf-8\r\nConnection: close\r\n\
         Content-Length: {}\r\n\r\n{message}\n",
        status.as_u16(),
        message.len() + 1
    )
}

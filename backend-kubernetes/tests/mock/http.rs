//! A loopback server that answers each request with JSON.

use std::io;
use std::net::SocketAddr;
use std::sync::Arc;

use serde_json::Value;
use tokio::io::{AsyncBufReadExt, AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, BufReader};
use tokio::net::TcpListener;
use tokio_rustls::TlsAcceptor;

pub(crate) struct Request {
    /// The request line and the headers.
    pub(crate) head: String,
    pub(crate) body: String,
}

/// Returns a status and a body.
pub(crate) trait Handler: Fn(&Request) -> (u16, Value) + Send + Sync + 'static {}

impl<F: Fn(&Request) -> (u16, Value) + Send + Sync + 'static> Handler for F {}

pub(crate) async fn serve(tls: Option<TlsAcceptor>, handler: impl Handler) -> SocketAddr {
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let address = listener.local_addr().unwrap();
    let handler = Arc::new(handler);
    tokio::spawn(async move {
        while let Ok((client, _)) = listener.accept().await {
            let handler = Arc::clone(&handler);
            let tls = tls.clone();
            tokio::spawn(async move {
                match tls {
                    Some(tls) => answer(tls.accept(client).await?, &*handler).await,
                    None => answer(client, &*handler).await,
                }
            });
        }
    });
    address
}

async fn answer(client: impl AsyncRead + AsyncWrite + Unpin, handler: &impl Handler) -> io::Result<()> {
    let mut client = BufReader::new(client);
    let mut head = String::new();
    while client.read_line(&mut head).await? > "\r\n".len() {}
    let length = head.lines().find_map(|line| line.strip_prefix("content-length: "));
    let mut body = vec![0; length.map_or(0, |length| length.parse().unwrap())];
    client.read_exact(&mut body).await?;
    let body = String::from_utf8(body).unwrap();

    let (status, reply) = handler(&Request { head, body });
    let reply = reply.to_string();
    let length = reply.len();
    let response = format!("HTTP/1.1 {status} -\r\nConnection: close\r\nContent-Length: {length}\r\n\r\n{reply}");
    client.write_all(response.as_bytes()).await?;
    client.shutdown().await
}

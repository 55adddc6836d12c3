//! Talks to the VMM: to its HTTP API, and through its Unix socket to the guest's vsock.

use std::fs::File;
use std::io;
use std::os::fd::AsRawFd;
use std::path::Path;
use std::time::Duration;

use http_body_util::{BodyExt, Limited};
use hyper_util::rt::TokioIo;
use rustix::fs::{FileType, Mode, OFlags, fstat, openat};
use sandkit_protocol::vm::{AGENT_PORT, API_SOCKET, ApiCall, VSOCK_SOCKET};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::UnixStream;
use tokio::time::{sleep, timeout};

const RETRY_DELAY: Duration = Duration::from_millis(5);
/// The VMM may never answer a `CONNECT` that arrives before the guest has loaded its vsock driver.
const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(5);
/// Fits `OK PORT` and its newline.
const MAX_HANDSHAKE_BYTES: usize = 32;
const MAX_ERROR_BODY_BYTES: usize = 1 << 16;

pub(super) struct VmmClient {
    /// The VMM's folder, held open because a socket's path may have only 107 bytes.
    folder: File,
}

impl VmmClient {
    pub(super) fn new(folder: &Path) -> io::Result<Self> {
        Ok(Self {
            folder: File::open(folder)?,
        })
    }

    /// Opens `name` only if it is of type `kind`. A VMM that its guest has taken over could plant a symbolic link.
    fn open(&self, name: &str, access: OFlags, kind: FileType) -> io::Result<File> {
        let opened = openat(
            &self.folder,
            name,
            access | OFlags::NOFOLLOW | OFlags::CLOEXEC,
            Mode::empty(),
        )?;
        if FileType::from_raw_mode(fstat(&opened)?.st_mode) != kind {
            return Err(io::Error::other(format!("the monitor's {name} is no {kind:?}")));
        }
        Ok(opened.into())
    }

    pub(super) fn open_file(&self, name: &str) -> io::Result<File> {
        self.open(name, OFlags::RDONLY | OFlags::NONBLOCK, FileType::RegularFile)
    }

    /// Waits, with no timeout, until the VMM listens on the socket `name`.
    async fn connect(&self, name: &str) -> UnixStream {
        loop {
            if let Ok(socket) = self.open(name, OFlags::PATH, FileType::Socket)
                && let Ok(stream) = UnixStream::connect(format!("/proc/self/fd/{}", socket.as_raw_fd())).await
            {
                return stream;
            }
            sleep(RETRY_DELAY).await;
        }
    }

    /// Makes an API call on a new connection, so that no reply can be taken for another call's.
    pub(super) async fn call(&self, ApiCall { method, path, body }: &ApiCall) -> io::Result<()> {
        let exchange = async {
            let socket = TokioIo::new(self.connect(API_SOCKET).await);
            let (mut sender, connection) = hyper::client::conn::http1::handshake(socket).await?;
            tokio::task::spawn_local(connection);
            let request = hyper::Request::builder()
                .method(method.as_str())
                .uri(path)
                .header("Content-Type", "application/json");
            let (head, body) = sender.send_request(request.body(body.to_string())?).await?.into_parts();
            if head.status.is_success() {
                return Ok(());
            }
            let body = Limited::new(body, MAX_ERROR_BODY_BYTES).collect().await?.to_bytes();
            let error: serde_json::Value = serde_json::from_slice(&body).unwrap_or_default();
            Err(error["fault_message"].as_str().unwrap_or(head.status.as_str()).into())
        };
        let name_the_call =
            |cause: Box<dyn std::error::Error + Send + Sync>| io::Error::other(format!("{method} {path}: {cause}"));
        exchange.await.map_err(name_the_call)
    }

    /// Waits, with no timeout, until the agent listens on vsock.
    pub(super) async fn connect_to_agent(&self) -> UnixStream {
        let handshake = async || {
            let mut stream = self.connect(VSOCK_SOCKET).await;
            let mut reply = Vec::new();
            stream
                .write_all(format!("CONNECT {AGENT_PORT}\n").as_bytes())
                .await
                .ok()?;
            while reply.last() != Some(&b'\n') && reply.len() < MAX_HANDSHAKE_BYTES {
                reply.push(stream.read_u8().await.ok()?);
            }
            reply.starts_with(b"OK ").then_some(stream)
        };
        loop {
            match timeout(HANDSHAKE_TIMEOUT, handshake()).await {
                Ok(Some(stream)) => return stream,
                _ => sleep(RETRY_DELAY).await,
            }
        }
    }
}

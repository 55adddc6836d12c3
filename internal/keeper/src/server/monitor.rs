//! Talks to a virtual machine's monitor: its HTTP API, and its door to the guest's vsock.

use std::fs::File;
use std::io;
use std::os::fd::AsRawFd;
use std::path::Path;
use std::time::Duration;

use http_body_util::{BodyExt, Limited};
use hyper_util::rt::TokioIo;
use rustix::fs::{FileType, Mode, OFlags, fstat, openat};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::UnixStream;
use tokio::time::{sleep, timeout};

use sandkit_protocol::machine::{API_SOCKET, ApiCall, PORT, VSOCK};

const RETRY_AFTER: Duration = Duration::from_millis(5);
/// The monitor holds a request that comes before the guest's driver, and may never answer it.
const KNOCK_LIMIT: Duration = Duration::from_secs(5);

/// Its folder, held open because a socket's path may have only 107 bytes.
pub(super) struct Monitor(File);

impl Monitor {
    pub(super) fn at(folder: &Path) -> io::Result<Self> {
        File::open(folder).map(Self)
    }

    /// A monitor that its guest has taken over could put a link to anything in its folder.
    fn open(&self, name: &str, access: OFlags, kind: FileType) -> io::Result<File> {
        let opened = openat(
            &self.0,
            name,
            access | OFlags::NOFOLLOW | OFlags::CLOEXEC,
            Mode::empty(),
        )?;
        if FileType::from_raw_mode(fstat(&opened)?.st_mode) != kind {
            return Err(io::Error::other(format!("the monitor's {name} is no {kind:?}")));
        }
        Ok(opened.into())
    }

    pub(super) fn file(&self, name: &str) -> io::Result<File> {
        self.open(name, OFlags::RDONLY | OFlags::NONBLOCK, FileType::RegularFile)
    }

    /// Waits for as long as it takes the socket to listen.
    async fn connect(&self, name: &str) -> UnixStream {
        loop {
            if let Ok(socket) = self.open(name, OFlags::PATH, FileType::Socket)
                && let Ok(stream) = UnixStream::connect(format!("/proc/self/fd/{}", socket.as_raw_fd())).await
            {
                return stream;
            }
            sleep(RETRY_AFTER).await;
        }
    }

    /// On a connection of its own, so that no reply can be taken for another call's.
    pub(super) async fn call(&self, ApiCall { method, path, body }: &ApiCall) -> io::Result<()> {
        let exchange = async {
            let (mut sender, connection) =
                hyper::client::conn::http1::handshake(TokioIo::new(self.connect(API_SOCKET).await)).await?;
            tokio::task::spawn_local(connection);
            let request = hyper::Request::builder()
                .method(method.as_str())
                .uri(path)
                .header("Content-Type", "application/json");
            let (head, body) = sender.send_request(request.body(body.to_string())?).await?.into_parts();
            if head.status.is_success() {
                return Ok(());
            }
            let said = Limited::new(body, 1 << 16).collect().await?.to_bytes();
            let said: serde_json::Value = serde_json::from_slice(&said).unwrap_or_default();
            Err(said["fault_message"].as_str().unwrap_or(head.status.as_str()).into())
        };
        let failed =
            |cause: Box<dyn std::error::Error + Send + Sync>| io::Error::other(format!("{method} {path}: {cause}"));
        exchange.await.map_err(failed)
    }

    /// Waits for as long as it takes the guest to listen.
    pub(super) async fn reach_guest(&self) -> UnixStream {
        let knock = async || {
            let (mut stream, mut reply) = (self.connect(VSOCK).await, Vec::new());
            stream.write_all(format!("CONNECT {PORT}\n").as_bytes()).await.ok()?;
            while reply.last() != Some(&b'\n') && reply.len() < 32 {
                reply.push(stream.read_u8().await.ok()?);
            }
            reply.starts_with(b"OK ").then_some(stream)
        };
        loop {
            match timeout(KNOCK_LIMIT, knock()).await {
                Ok(Some(stream)) => return stream,
                _ => sleep(RETRY_AFTER).await,
            }
        }
    }
}

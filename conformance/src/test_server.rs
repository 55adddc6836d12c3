//! An HTTP or HTTPS server on the host's loopback, for the checks of egress and secrets to send requests to.

use std::sync::{Arc, Mutex};

use rcgen::{BasicConstraints, CertificateParams, DnType, IsCa, Issuer, KeyPair};
use rustls::ServerConfig;
use rustls::pki_types::PrivatePkcs8KeyDer;
use sandkit_support::lock;
use tokio::io::{AsyncBufReadExt, AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, BufReader};
use tokio::net::{TcpListener, TcpStream};
use tokio::task::JoinSet;
use tokio_rustls::TlsAcceptor;

use crate::context::Checked;

/// The name by which a sandbox reaches the host.
pub(crate) const HOST: &str = "host.sandkit.internal";

/// A server that echoes a request's body, or responds with `hello` to a request that has none.
///
/// Four paths are special: `/to/URL` redirects to `URL`, `/hold` starts a response that never ends, `/cookies` sets 300
/// cookies, and `/upgrade` switches protocols and then echoes all bytes. The server stops when this value is dropped.
pub(crate) struct TestServer {
    pub(crate) port: u16,
    /// The CA certificate that signed the server's certificate, as PEM. Empty for plain HTTP.
    pub(crate) ca_certificate: String,
    traffic: Arc<Mutex<Traffic>>,
    _accept_task: JoinSet<()>,
}

/// What a [`TestServer`] has received so far.
#[derive(Clone, Default)]
pub(crate) struct Traffic {
    /// How many connections were accepted.
    pub(crate) opened: usize,
    /// How many connections have ended.
    pub(crate) closed: usize,
    /// The request line and headers of each request.
    pub(crate) requests: Vec<String>,
}

impl TestServer {
    /// Starts a plain HTTP server.
    pub(crate) async fn http() -> Checked<Self> {
        Self::start(None, String::new()).await
    }

    /// Starts an HTTPS server with a certificate for `host_names`, signed by a new CA.
    pub(crate) async fn https(host_names: &[&str]) -> Checked<Self> {
        let ca_key = KeyPair::generate()?;
        let mut ca_params = CertificateParams::default();
        ca_params.distinguished_name.push(DnType::CommonName, "test server CA");
        ca_params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
        let ca_certificate = ca_params.self_signed(&ca_key)?.pem();

        let key = KeyPair::generate()?;
        let host_names: Vec<_> = host_names.iter().map(|name| (*name).to_owned()).collect();
        let certificate = CertificateParams::new(host_names)?.signed_by(&key, &Issuer::new(ca_params, ca_key))?;
        let config = ServerConfig::builder_with_provider(rustls::crypto::aws_lc_rs::default_provider().into())
            .with_safe_default_protocol_versions()?
            .with_no_client_auth()
            .with_single_cert(
                vec![certificate.into()],
                PrivatePkcs8KeyDer::from(key.serialize_der()).into(),
            )?;
        Self::start(Some(Arc::new(config).into()), ca_certificate).await
    }

    async fn start(tls: Option<TlsAcceptor>, ca_certificate: String) -> Checked<Self> {
        let listener = TcpListener::bind("127.0.0.1:0").await?;
        let port = listener.local_addr()?.port();
        let traffic = Arc::default();
        let mut accept_task = JoinSet::new();
        accept_task.spawn(accept_connections(listener, tls, Arc::clone(&traffic)));
        Ok(Self {
            port,
            ca_certificate,
            traffic,
            _accept_task: accept_task,
        })
    }

    /// The allow-list rule that lets a sandbox reach this server.
    pub(crate) fn allow_rule(&self) -> String {
        format!("127.0.0.1:{}", self.port)
    }

    /// The server's `HOST:PORT`, as seen from a sandbox.
    pub(crate) fn address(&self) -> String {
        format!("{HOST}:{}", self.port)
    }

    /// The server's URL, as seen from a sandbox.
    pub(crate) fn url(&self) -> String {
        let scheme = if self.ca_certificate.is_empty() {
            "http"
        } else {
            "https"
        };
        format!("{scheme}://{}", self.address())
    }

    pub(crate) fn traffic(&self) -> Traffic {
        lock(&self.traffic).clone()
    }
}

async fn accept_connections(listener: TcpListener, tls: Option<TlsAcceptor>, traffic: Arc<Mutex<Traffic>>) {
    let mut connections = JoinSet::new();
    while let Ok((client, _)) = listener.accept().await {
        let tls = tls.clone();
        let traffic = Arc::clone(&traffic);
        lock(&traffic).opened += 1;
        connections.spawn(async move {
            // Checks cut connections and fail handshakes on purpose.
            serve_connection(client, tls, &traffic).await.ok();
            lock(&traffic).closed += 1;
        });
    }
}

async fn serve_connection(
    client: TcpStream,
    tls: Option<TlsAcceptor>,
    traffic: &Mutex<Traffic>,
) -> std::io::Result<()> {
    match tls {
        Some(tls) => serve_requests(tls.accept(client).await?, traffic).await,
        None => serve_requests(client, traffic).await,
    }
}

async fn serve_requests(client: impl AsyncRead + AsyncWrite + Unpin, traffic: &Mutex<Traffic>) -> std::io::Result<()> {
    let mut client = BufReader::new(client);
    loop {
        let mut head = String::new();
        while !head.ends_with("\r\n\r\n") {
            if client.read_line(&mut head).await? == 0 {
                return Ok(());
            }
        }
        lock(traffic).requests.push(head.clone());
        let mut body = Vec::new();
        (&mut client)
            .take(content_length(&head).unwrap_or(0))
            .read_to_end(&mut body)
            .await?;
        let path = head.split(' ').nth(1).unwrap_or_default();
        client.write_all(&response(path, &body)).await?;
        client.flush().await?;
        if path == "/upgrade" {
            let (mut reader, mut writer) = tokio::io::split(client);
            return tokio::io::copy(&mut reader, &mut writer).await.map(drop);
        }
        if head.to_lowercase().contains("connection: close") && path != "/hold" {
            return client.shutdown().await;
        }
    }
}

fn content_length(head: &str) -> Option<u64> {
    let head = head.to_lowercase();
    let (_, rest) = head.split_once("content-length: ")?;
    rest.lines().next()?.parse().ok()
}

fn response(path: &str, request_body: &[u8]) -> Vec<u8> {
    let body = if request_body.is_empty() {
        b"hello"
    } else {
        request_body
    };
    let status_and_headers = match path.strip_prefix("/to/") {
        Some(url) => format!("302 Found\r\nLocation: {url}\r\nContent-Length: {}", body.len()),
        None if path == "/cookies" => format!("200 OK\r\n{}Content-Length: 5", "Set-Cookie: a=1\r\n".repeat(300)),
        None if path == "/hold" => "200 OK\r\nContent-Length: 1000000".into(),
        None if path == "/upgrade" => "101 Switching Protocols\r\nConnection: upgrade\r\nUpgrade: echo".into(),
        None => format!("200 OK\r\nContent-Length: {}", body.len()),
    };
    [format!("HTTP/1.1 {status_and_headers}\r\n\r\n").as_bytes(), body].concat()
}

//! Servers on the host's loopback for a sandbox to reach, and a client for it to do so with.

use std::sync::{Arc, Mutex, PoisonError};

use rcgen::{BasicConstraints, CertificateParams, DnType, IsCa, Issuer, KeyPair};
use rustls::ServerConfig;
use rustls::pki_types::PrivatePkcs8KeyDer;
use sandkit_core::{Command, Sandbox};
use tokio::io::{AsyncBufReadExt, AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, BufReader};
use tokio::net::TcpListener;
use tokio::task::JoinSet;
use tokio_rustls::TlsAcceptor;

use crate::context::{Checked, succeeded};

/// The host, as a sandbox names it.
pub(crate) const HOST: &str = "host.sandkit.internal";

/// Answers `hello`, or a request's body if it has one. `/to/URL` redirects, `/hold` starts an
/// answer that never ends, and `/upgrade` switches to an echo.
pub(crate) struct Fixture {
    pub(crate) port: u16,
    /// Its authority's certificate as PEM, if it speaks TLS.
    pub(crate) authority: String,
    seen: Arc<Mutex<Seen>>,
    _serving: JoinSet<()>,
}

#[derive(Clone, Default)]
pub(crate) struct Seen {
    pub(crate) opened: usize,
    pub(crate) closed: usize,
    /// The head of each request.
    pub(crate) requests: Vec<String>,
}

fn note(seen: &Mutex<Seen>, change: impl FnOnce(&mut Seen)) {
    change(&mut seen.lock().unwrap_or_else(PoisonError::into_inner));
}

impl Fixture {
    pub(crate) async fn http() -> Checked<Self> {
        Self::start(None, String::new()).await
    }

    /// With a certificate for `names`, from an authority of its own.
    pub(crate) async fn https(names: &[&str]) -> Checked<Self> {
        let (signer, key, mut own) = (KeyPair::generate()?, KeyPair::generate()?, CertificateParams::default());
        own.distinguished_name.push(DnType::CommonName, "fixture authority");
        own.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
        let authority = own.self_signed(&signer)?.pem();
        let names: Vec<_> = names.iter().map(|name| (*name).to_owned()).collect();
        let chain = vec![
            CertificateParams::new(names)?
                .signed_by(&key, &Issuer::new(own, signer))?
                .into(),
        ];
        let config = ServerConfig::builder_with_provider(rustls::crypto::aws_lc_rs::default_provider().into())
            .with_safe_default_protocol_versions()?
            .with_no_client_auth()
            .with_single_cert(chain, PrivatePkcs8KeyDer::from(key.serialize_der()).into())?;
        Self::start(Some(Arc::new(config).into()), authority).await
    }

    async fn start(tls: Option<TlsAcceptor>, authority: String) -> Checked<Self> {
        let (listener, seen, mut serving) = (
            TcpListener::bind("127.0.0.1:0").await?,
            Arc::<Mutex<Seen>>::default(),
            JoinSet::new(),
        );
        let (port, shared) = (listener.local_addr()?.port(), Arc::clone(&seen));
        serving.spawn(async move {
            let mut clients = JoinSet::new();
            while let Ok((client, _)) = listener.accept().await {
                let (tls, seen) = (tls.clone(), Arc::clone(&shared));
                note(&seen, |seen| seen.opened += 1);
                clients.spawn(async move {
                    let answered = async {
                        match tls {
                            Some(tls) => answer(tls.accept(client).await?, &seen).await,
                            None => answer(client, &seen).await,
                        }
                    };
                    answered.await.ok();
                    note(&seen, |seen| seen.closed += 1);
                });
            }
        });
        Ok(Self {
            port,
            authority,
            seen,
            _serving: serving,
        })
    }

    /// The rule that allows it.
    pub(crate) fn rule(&self) -> String {
        format!("127.0.0.1:{}", self.port)
    }

    pub(crate) fn address(&self) -> String {
        format!("{HOST}:{}", self.port)
    }

    pub(crate) fn url(&self) -> String {
        format!(
            "{}://{}",
            if self.authority.is_empty() { "http" } else { "https" },
            self.address()
        )
    }

    pub(crate) fn seen(&self) -> Seen {
        self.seen.lock().unwrap_or_else(PoisonError::into_inner).clone()
    }
}

async fn answer(client: impl AsyncRead + AsyncWrite + Unpin, seen: &Mutex<Seen>) -> std::io::Result<()> {
    let mut client = BufReader::new(client);
    loop {
        let mut head = String::new();
        while !head.ends_with("\r\n\r\n") {
            if client.read_line(&mut head).await? == 0 {
                return Ok(());
            }
        }
        note(seen, |seen| seen.requests.push(head.clone()));
        let length = head
            .to_lowercase()
            .split("content-length: ")
            .nth(1)
            .and_then(|rest| rest.lines().next()?.parse().ok());
        let mut body = Vec::new();
        (&mut client).take(length.unwrap_or(0)).read_to_end(&mut body).await?;
        let (path, body) = (
            head.split(' ').nth(1).unwrap_or_default(),
            if body.is_empty() { b"hello".to_vec() } else { body },
        );
        let start = match path.strip_prefix("/to/") {
            Some(url) => format!("302 Found\r\nLocation: {url}\r\nContent-Length: {}", body.len()),
            None if path == "/hold" => "200 OK\r\nContent-Length: 1000000".into(),
            None if path == "/upgrade" => "101 Switching Protocols\r\nConnection: upgrade\r\nUpgrade: echo".into(),
            None => format!("200 OK\r\nContent-Length: {}", body.len()),
        };
        client
            .write_all(&[format!("HTTP/1.1 {start}\r\n\r\n").into_bytes(), body].concat())
            .await?;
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

/// Prints the body or the error, through the proxy even for the loopback. A second argument is a header, with variables.
const FETCH: &str = "import os, sys, urllib.request as u
os.environ.pop('no_proxy', 0); os.environ.pop('NO_PROXY', 0)
headers = dict(os.path.expandvars(header).split(': ') for header in sys.argv[2:])
try: print(u.urlopen(u.Request(sys.argv[1], headers=headers)).read().decode(), end='')
except Exception as error: print('error:', error, end='')";

pub(crate) fn python(script: &str) -> Command {
    Command::new("python3").args(["-c", script])
}

pub(crate) fn fetching(url: &str) -> Command {
    python(FETCH).arg(url)
}

pub(crate) async fn fetch(sandbox: &Sandbox, url: &str) -> Checked<String> {
    succeeded(sandbox.exec(fetching(url)).await?)
}

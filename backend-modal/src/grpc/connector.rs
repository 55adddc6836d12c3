//! Opens HTTP/2 connections: directly or through the user's proxy, and with TLS for an `https` URL.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use base64::Engine;
use base64::engine::general_purpose::STANDARD_NO_PAD_INDIFFERENT;
use http_body_util::BodyExt;
use hyper::body::Incoming;
use hyper::header::HeaderValue;
use hyper::{HeaderMap, Request, Response, Uri};
use hyper_rustls::HttpsConnector;
use hyper_util::client::legacy::Client;
use hyper_util::client::legacy::connect::HttpConnector;
use hyper_util::client::legacy::connect::proxy::Tunnel;
use hyper_util::client::proxy::matcher::Matcher;
use hyper_util::rt::{TokioExecutor, TokioIo, TokioTimer};
use rustls::ClientConfig;
use rustls::pki_types::CertificateDer;
use rustls::pki_types::pem::PemObject;
use rustls_platform_verifier::Verifier;
use sandkit_core::{Error, ErrorKind, Result};
use sandkit_remote::settings::Variables;
use tokio::net::TcpStream;
use tonic::body::Body;
use tower::util::BoxCloneSyncService;
use tower::{BoxError, ServiceExt};

use crate::profile::Profile;

/// As in Modal's own clients. A server may close a connection that pings more often.
const PING_INTERVAL: Duration = Duration::from_secs(30);
const PING_TIMEOUT: Duration = Duration::from_secs(10);
const DETAILS_HEADER: &str = "grpc-status-details-bin";
const STREAM_WINDOW_BYTES: u32 = 4 << 20;
/// Output that nobody reads uses up the connection's window too. With HTTP/2's largest window, it blocks no other call.
const CONNECTION_WINDOW_BYTES: u32 = (1 << 31) - 1;

type TcpConnector = BoxCloneSyncService<Uri, TokioIo<TcpStream>, BoxError>;

/// Keeps one connection to each server. Clones share the connections.
pub(super) type Http2Client = BoxCloneSyncService<Request<Body>, Response<Body>, hyper_util::client::legacy::Error>;

pub(super) fn http2_client(profile: &Profile, variables: &Variables, connect_timeout: Duration) -> Result<Http2Client> {
    let proxies = if profile.disable_api_proxy {
        Matcher::builder().build()
    } else {
        proxies_in(variables)
    };
    let connector = HttpsConnector::from((tcp_connector(proxies, connect_timeout), tls_config(profile)?));
    let client = Client::builder(TokioExecutor::new())
        .timer(TokioTimer::new())
        .pool_timer(TokioTimer::new())
        .http2_only(true)
        .http2_keep_alive_interval(PING_INTERVAL)
        .http2_keep_alive_timeout(PING_TIMEOUT)
        .http2_initial_stream_window_size(STREAM_WINDOW_BYTES)
        .http2_initial_connection_window_size(CONNECTION_WINDOW_BYTES)
        .build(connector);
    Ok(BoxCloneSyncService::new(client.map_response(without_garbled_details)))
}

/// tonic panics if a status's details are not base64. The status may be among the headers or the trailers.
fn without_garbled_details(mut response: Response<Incoming>) -> Response<Body> {
    fn clean(headers: &mut HeaderMap) {
        let is_garbled = |value: &HeaderValue| STANDARD_NO_PAD_INDIFFERENT.decode(value).is_err();
        if headers.get(DETAILS_HEADER).is_some_and(is_garbled) {
            headers.remove(DETAILS_HEADER);
        }
    }
    clean(response.headers_mut());
    response.map(|body| {
        Body::new(body.map_frame(|mut frame| {
            if let Some(trailers) = frame.trailers_mut() {
                clean(trailers);
            }
            frame
        }))
    })
}

fn proxies_in(variables: &Variables) -> Matcher {
    let get = |name: &str| {
        let value = variables.get(name).or_else(|| variables.get(&name.to_lowercase()));
        value.unwrap_or_default()
    };
    Matcher::builder()
        .all(get("ALL_PROXY"))
        .http(get("HTTP_PROXY"))
        .https(get("HTTPS_PROXY"))
        .no(get("NO_PROXY"))
        .build()
}

fn tcp_connector(proxies: Matcher, timeout: Duration) -> TcpConnector {
    let mut direct = HttpConnector::new();
    direct.enforce_http(false);
    direct.set_nodelay(true);
    // Half of a request's time, so that a server which drops packets leaves time to report that, and not a timeout.
    direct.set_connect_timeout(Some(timeout / 2));
    let proxies = Arc::new(proxies);
    BoxCloneSyncService::new(tower::service_fn(move |server: Uri| {
        let direct = direct.clone();
        let proxy = proxies.intercept(&server);
        async move {
            let Some(proxy) = proxy else {
                return Ok(direct.oneshot(server).await?);
            };
            if proxy.uri().scheme_str() != Some("http") {
                return Err(BoxError::from("sandkit reaches Modal only through an http:// proxy"));
            }
            let mut tunnel = Tunnel::new(proxy.uri().clone(), direct);
            if let Some(credentials) = proxy.basic_auth() {
                tunnel = tunnel.with_auth(credentials.clone());
            }
            Ok(tunnel.oneshot(server).await?)
        }
    }))
}

fn tls_config(profile: &Profile) -> Result<ClientConfig> {
    let failed = |cause: rustls::Error| {
        Error::new(ErrorKind::Unavailable, format!("cannot set up TLS: {cause}"))
            .with_fix("install the system's CA certificates")
    };
    let provider = Arc::new(rustls::crypto::aws_lc_rs::default_provider());
    let verifier = Verifier::new_with_extra_roots(extra_roots(profile)?, Arc::clone(&provider)).map_err(failed)?;
    let mut config = ClientConfig::builder_with_provider(provider)
        .with_safe_default_protocol_versions()
        .map_err(failed)?
        // rustls puts every verifier but its own under this name. This one checks against the system's CAs.
        .dangerous()
        .with_custom_certificate_verifier(Arc::new(verifier))
        .with_no_client_auth();
    config.alpn_protocols = vec![b"h2".into()];
    Ok(config)
}

/// The CA certificates that Modal's settings add to the system's.
fn extra_roots(profile: &Profile) -> Result<Vec<CertificateDer<'static>>> {
    let mut roots = Vec::new();
    if let Some(file) = &profile.extra_ca_cert_file {
        roots.extend(read_certificates("extra_ca_cert_file", file, Ok(vec![file.clone()]))?);
    }
    if let Some(folder) = &profile.extra_ca_cert_dir {
        roots.extend(read_certificates("extra_ca_cert_dir", folder, files_in(folder))?);
    }
    Ok(roots)
}

fn files_in(folder: &Path) -> std::io::Result<Vec<PathBuf>> {
    let mut files = Vec::new();
    for entry in folder.read_dir()? {
        let path = entry?.path();
        if path.is_file() {
            files.push(path);
        }
    }
    Ok(files)
}

/// The PEM certificates in `files`, which the setting `key` names as `path`. There must be at least one.
fn read_certificates(
    key: &str,
    path: &Path,
    files: std::io::Result<Vec<PathBuf>>,
) -> Result<Vec<CertificateDer<'static>>> {
    let failed = |cause: &dyn std::fmt::Display| {
        let message = format!("cannot use {} as Modal's `{key}`: {cause}", path.display());
        Error::new(ErrorKind::Unavailable, message)
    };
    let mut certificates = Vec::new();
    for file in files.map_err(|cause| failed(&cause))? {
        let content = std::fs::read(file).map_err(|cause| failed(&cause))?;
        for certificate in CertificateDer::pem_slice_iter(&content) {
            certificates.push(certificate.map_err(|cause| failed(&cause))?);
        }
    }
    if certificates.is_empty() {
        return Err(failed(&"it holds no PEM certificate"));
    }
    Ok(certificates)
}

//! Serves the sandbox's HTTP requests: those to the proxy, and those inside intercepted TLS.

use std::convert::Infallible;
use std::pin::Pin;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use http_body_util::{Either, Full};
use hyper::body::Incoming;
use hyper::client::conn::http1::SendRequest;
use hyper::ext::ReasonPhrase;
use hyper::header::{CONNECTION, CONTENT_TYPE, HOST, HeaderValue, PROXY_AUTHORIZATION};
use hyper::http::uri::Authority;
use hyper::service::service_fn;
use hyper::{HeaderMap, Method, Request, StatusCode, Uri};
use hyper_util::rt::{TokioIo, TokioTimer};
use tokio::sync::Mutex;
use tokio_util::sync::{CancellationToken, DropGuard};

use crate::guest_connection::{GuestConnection, Refusal};
use crate::route::{Traffic, UpstreamTarget};
use crate::server_connection::ServerConnection;
use crate::target::{HTTP_PORT, HTTPS_PORT, Target};
use crate::{Io, secrets, tunnel};

/// How long a connection may keep its slot between requests.
const IDLE_TIMEOUT: Duration = Duration::from_secs(120);
/// How much of an invalid host name is reported.
const MAX_REPORTED_HOST_CHARS: usize = 256;
/// A `CONNECT` must name its port, and no target has this one.
const NO_DEFAULT_PORT: u16 = 0;

/// The body is either the server's, or the proxy's own.
type Response = hyper::Response<Either<Incoming, Full<Bytes>>>;

/// An HTTP connection to a server. It is kept after a request, in case the next one has the same target.
struct HttpClient {
    target: Target,
    sender: SendRequest<Incoming>,
    upstream: Option<UpstreamTarget>,
    /// Closes the connection when dropped, even if a request is half sent.
    close_guard: Option<DropGuard>,
}

/// The server's side of an intercepted TLS connection.
struct InterceptedServer {
    /// The connection that the `CONNECT` opened, until the first request uses it.
    unused_connection: Option<ServerConnection>,
    client: Option<HttpClient>,
}

/// Serves HTTP's proxy protocol: `CONNECT`, and plain requests with absolute URLs.
pub(crate) async fn serve_proxy(connection: &GuestConnection, guest: impl Io) {
    let connection = connection.clone();
    let last_client = Arc::new(Mutex::new(None));
    serve(guest, move |request| {
        let connection = connection.clone();
        let last_client = Arc::clone(&last_client);
        async move {
            if request.method() == Method::CONNECT {
                return open_tunnel(&connection, request).await;
            }
            forward_plain(&connection, request, &mut *last_client.lock().await).await
        }
    })
    .await;
}

/// Serves the requests inside intercepted TLS to `target`. `server` is the connection that the `CONNECT` opened.
pub(crate) async fn serve_intercepted(
    connection: &GuestConnection,
    guest: impl Io,
    target: Target,
    server: ServerConnection,
) {
    let connection = connection.clone();
    let server = Arc::new(Mutex::new(InterceptedServer {
        unused_connection: Some(server),
        client: None,
    }));
    serve(guest, move |request| {
        let connection = connection.clone();
        let target = target.clone();
        let server = Arc::clone(&server);
        async move { forward_with_secrets(&connection, request, &target, &mut *server.lock().await).await }
    })
    .await;
}

async fn serve<F>(guest: impl Io, handle_request: impl Fn(Request<Incoming>) -> F + Send + 'static)
where
    F: Future<Output = Result<Response, Refusal>> + Send + 'static,
{
    let service = service_fn(move |request| {
        let response = handle_request(request);
        async move { Ok::<_, Infallible>(response.await.unwrap_or_else(refusal_response)) }
    });
    let mut builder = hyper::server::conn::http1::Builder::new();
    builder
        .timer(TokioTimer::new())
        .header_read_timeout(IDLE_TIMEOUT)
        .half_close(true)
        .preserve_header_case(true)
        .auto_date_header(false);
    // An error here is the workload's doing: bad HTTP, an idle connection or a reset.
    builder
        .serve_connection(TokioIo::new(guest), service)
        .with_upgrades()
        .await
        .ok();
}

fn refusal_response(Refusal { status, message }: Refusal) -> Response {
    let mut response = Response::new(Either::Right(Full::from(format!("{message}\n"))));
    *response.status_mut() = status;
    let headers = response.headers_mut();
    headers.insert(CONTENT_TYPE, HeaderValue::from_static("text/plain; charset=utf-8"));
    headers.insert(CONNECTION, HeaderValue::from_static("close"));
    // After a failed `CONNECT`, most programs show the status line and not the body.
    if let Ok(reason) = ReasonPhrase::try_from(message) {
        response.extensions_mut().insert(reason);
    }
    response
}

fn parse_target(connection: &GuestConnection, uri: &Uri, default_port: u16) -> Result<Target, Refusal> {
    if let Some(target) = uri
        .authority()
        .and_then(|authority| Target::from_uri_authority(authority, default_port))
    {
        return Ok(target);
    }
    let invalid_target = Target {
        host: uri
            .host()
            .unwrap_or_default()
            .chars()
            .take(MAX_REPORTED_HOST_CHARS)
            .collect(),
        port: uri.port_u16().unwrap_or(default_port),
    };
    let reason = "a request to the proxy must name a host and a port";
    Err(connection.refuse(&invalid_target, StatusCode::BAD_REQUEST, reason))
}

/// Handles a `CONNECT`.
async fn open_tunnel(connection: &GuestConnection, request: Request<Incoming>) -> Result<Response, Refusal> {
    let target = parse_target(connection, request.uri(), NO_DEFAULT_PORT)?;
    let server = connection.connect(&target, Traffic::Tunnel).await?;
    let task_connection = connection.clone();
    connection.spawn(async move {
        if let Ok(guest) = hyper::upgrade::on(request).await {
            // The box erases the future's type, because a tunnel calls back into this module to serve requests.
            let tunnel: Pin<Box<dyn Future<Output = ()> + Send>> = Box::pin(tunnel::copy_or_intercept(
                &task_connection,
                TokioIo::new(guest),
                server,
                target,
            ));
            tunnel.await;
        }
    });
    Ok(Response::new(Either::Right(Full::default())))
}

/// Handles a request for an `http://` URL. No secret is ever put in one.
async fn forward_plain(
    connection: &GuestConnection,
    mut request: Request<Incoming>,
    last_client: &mut Option<HttpClient>,
) -> Result<Response, Refusal> {
    let is_http = request.uri().scheme_str() == Some("http");
    let target = parse_target(connection, request.uri(), if is_http { HTTP_PORT } else { HTTPS_PORT })?;
    if !is_http {
        return Err(connection.refuse(&target, StatusCode::BAD_REQUEST, "anything but http:// needs a CONNECT"));
    }
    let client = match take_reusable(last_client, &target).await {
        Some(client) => client,
        None => {
            let server = connection.connect(&target, Traffic::PlainHttp).await?;
            HttpClient::handshake(connection, &target, server.upstream(), server).await?
        }
    };
    replace_proxy_headers(request.headers_mut(), &client);
    if request.method() == Method::TRACE && client.upstream.is_some() {
        let reason = "a TRACE could echo the login of the host's proxy";
        return Err(connection.refuse(&target, StatusCode::METHOD_NOT_ALLOWED, reason));
    }
    last_client.insert(client).send(connection, request).await
}

fn replace_proxy_headers(headers: &mut HeaderMap, client: &HttpClient) {
    headers.remove(PROXY_AUTHORIZATION);
    headers.remove("proxy-connection");
    // The workload's own `Host` could reach a forbidden site through a front end that the two sites share.
    headers.remove(HOST);
    let host = client.target.to_string();
    if let Ok(host) = HeaderValue::try_from(host.strip_suffix(":80").unwrap_or(&host)) {
        headers.insert(HOST, host);
    }
    if let Some(UpstreamTarget {
        authorization: Some(authorization),
        ..
    }) = &client.upstream
    {
        headers.insert(PROXY_AUTHORIZATION, authorization.clone());
    }
}

/// Handles a request inside intercepted TLS: inserts the secrets' values, and sends it over verified TLS.
async fn forward_with_secrets(
    connection: &GuestConnection,
    mut request: Request<Incoming>,
    target: &Target,
    server: &mut InterceptedServer,
) -> Result<Response, Refusal> {
    if !names_only_target(&request, target) {
        let reason = "it has a secret, and the request names another host";
        return Err(connection.refuse(target, StatusCode::MISDIRECTED_REQUEST, reason));
    }
    if matches!(*request.method(), Method::TRACE | Method::CONNECT) {
        let reason = format!("a {} could reveal its secret", request.method());
        return Err(connection.refuse(target, StatusCode::METHOD_NOT_ALLOWED, reason));
    }
    secrets::insert_values(
        request.headers_mut(),
        &connection.proxy.state.secrets.for_target(target),
    )
    .map_err(|reason| connection.refuse(target, StatusCode::FORBIDDEN, reason))?;
    let client = match take_reusable(&mut server.client, target).await {
        Some(client) => client,
        None => {
            let stream = match server.unused_connection.take() {
                Some(stream) => stream,
                None => connection.connect(target, Traffic::Tunnel).await?,
            };
            let tls = tunnel::connect_tls(connection, stream, target).await?;
            HttpClient::handshake(connection, target, None, tls).await?
        }
    };
    server.client.insert(client).send(connection, request).await
}

/// Whether the request has exactly one `Host` header, and both that header and the URL name `target`.
fn names_only_target<B>(request: &Request<B>, target: &Target) -> bool {
    let is_target = |authority: &Authority| {
        // A front end could take what comes before an `@` for the host.
        !authority.as_str().contains('@') && Target::from_uri_authority(authority, HTTPS_PORT).as_ref() == Some(target)
    };
    let hosts: Vec<_> = request.headers().get_all(HOST).iter().collect();
    let [host] = hosts[..] else {
        return false;
    };
    Authority::try_from(host.as_bytes()).is_ok_and(|host| is_target(&host))
        && request.uri().authority().is_none_or(is_target)
}

/// Takes the previous request's client, and returns it if it leads to `target` and is still open.
async fn take_reusable(last_client: &mut Option<HttpClient>, target: &Target) -> Option<HttpClient> {
    let mut client = last_client.take().filter(|client| client.target == *target)?;
    client.sender.ready().await.ok()?;
    Some(client)
}

impl HttpClient {
    async fn handshake(
        connection: &GuestConnection,
        target: &Target,
        upstream: Option<UpstreamTarget>,
        stream: impl Io,
    ) -> Result<Self, Refusal> {
        let (sender, driver) = hyper::client::conn::http1::Builder::new()
            .preserve_header_case(true)
            .handshake(TokioIo::new(stream))
            .await
            .map_err(|cause| connection.refuse(target, StatusCode::BAD_GATEWAY, cause.to_string()))?;
        let close = CancellationToken::new();
        connection.spawn(close.clone().run_until_cancelled_owned(driver.with_upgrades()));
        Ok(Self {
            target: target.clone(),
            sender,
            upstream,
            close_guard: Some(close.drop_guard()),
        })
    }

    /// Sends the request and returns the response. After an upgrade, as to a WebSocket, a task copies the bytes.
    async fn send(
        &mut self,
        connection: &GuestConnection,
        mut request: Request<Incoming>,
    ) -> Result<Response, Refusal> {
        let bad_gateway = |reason: String| connection.refuse(&self.target, StatusCode::BAD_GATEWAY, reason);
        let uri = self.outgoing_uri(request.uri()).parse::<Uri>();
        *request.uri_mut() = uri.map_err(|cause| bad_gateway(cause.to_string()))?;
        let guest_upgrade = hyper::upgrade::on(&mut request);
        let mut response = self
            .sender
            .send_request(request)
            .await
            .map_err(|cause| bad_gateway(cause.to_string()))?;
        if response.status() == StatusCode::SWITCHING_PROTOCOLS {
            // The workload could make a server send this status. The upstream proxy would then take
            // the workload's next bytes for a new request, which no policy has checked.
            if self.upstream.is_some() {
                return Err(bad_gateway(
                    "through the host's own proxy, an upgrade needs a CONNECT".into(),
                ));
            }
            if let Some(guard) = self.close_guard.take() {
                guard.disarm();
            }
            let server_upgrade = hyper::upgrade::on(&mut response);
            connection.spawn(async move {
                if let Ok((guest, server)) = tokio::try_join!(guest_upgrade, server_upgrade) {
                    tunnel::copy(TokioIo::new(guest), TokioIo::new(server)).await;
                }
            });
        }
        Ok(response.map(Either::Left))
    }

    /// A server gets the path and the query. An upstream proxy gets an absolute URL.
    fn outgoing_uri(&self, uri: &Uri) -> String {
        let origin = self
            .upstream
            .as_ref()
            .map(|upstream| format!("http://{}", upstream.target))
            .unwrap_or_default();
        let query = uri.query().map(|query| format!("?{query}")).unwrap_or_default();
        format!("{origin}{}{query}", uri.path())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_request_with_a_secret_must_name_its_target_once_and_no_other() {
        let target = Target::new("a.test", HTTPS_PORT).unwrap();
        for (uri, hosts, expected) in [
            ("/", &["a.test"][..], true),
            ("https://a.test/", &["A.test:443"], true),
            ("/", &[], false),
            ("/", &["a.test", "a.test"], false),
            ("/", &["b.test"], false),
            ("/", &["b.test@a.test"], false),
            ("https://b.test/", &["a.test"], false),
        ] {
            let mut request = Request::get(uri);
            for host in hosts {
                request = request.header(HOST, *host);
            }
            assert_eq!(
                names_only_target(&request.body(()).unwrap(), &target),
                expected,
                "{uri} {hosts:?}"
            );
        }
    }
}

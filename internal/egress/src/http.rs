//! Answers the sandbox's HTTP: as a proxy, and inside TLS to a host that has a secret.

use std::convert::Infallible;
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
use hyper::{Method, Request, StatusCode, Uri};
use hyper_util::rt::{TokioIo, TokioTimer};
use tokio::sync::Mutex;
use tokio_util::sync::{CancellationToken, DropGuard};

use crate::link::Link;
use crate::route::Relay;
use crate::visit::{Refusal, Visit};
use crate::{Io, Target, secrets, tunnel};

/// How long a connection may hold its place between requests.
const IDLE_TIMEOUT: Duration = Duration::from_secs(120);

type Response = hyper::Response<Either<Incoming, Full<Bytes>>>;

/// The server that the last request went to, for the next to use.
struct Server {
    target: Target,
    sender: SendRequest<Incoming>,
    relay: Option<Relay>,
    /// Closes it, even with a request half sent.
    closer: Option<DropGuard>,
}

pub(crate) async fn serve_proxy(visit: &Visit, guest: impl Io) {
    let (visit, last) = (visit.clone(), Arc::new(Mutex::new(None)));
    serve(guest, move |request| {
        let (visit, last) = (visit.clone(), Arc::clone(&last));
        async move {
            if request.method() == Method::CONNECT {
                return connect(&visit, request).await;
            }
            pass_plainly(&visit, request, &mut *last.lock().await).await
        }
    })
    .await;
}

/// `link` is the connection that the `CONNECT` made.
pub(crate) async fn serve_secretly(visit: &Visit, guest: impl Io, target: Target, link: Link) {
    let (visit, state) = (visit.clone(), Arc::new(Mutex::new((Some(link), None))));
    serve(guest, move |request| {
        let (visit, target, state) = (visit.clone(), target.clone(), Arc::clone(&state));
        async move {
            let (unused, last) = &mut *state.lock().await;
            pass_secretly(&visit, request, &target, unused, last).await
        }
    })
    .await;
}

async fn serve<F>(guest: impl Io, answer: impl Fn(Request<Incoming>) -> F + Send + 'static)
where
    F: Future<Output = Result<Response, Refusal>> + Send + 'static,
{
    let service = service_fn(move |request| {
        let answered = answer(request);
        async move { Ok::<_, Infallible>(answered.await.unwrap_or_else(explain)) }
    });
    let mut server = hyper::server::conn::http1::Builder::new();
    server.timer(TokioTimer::new()).header_read_timeout(IDLE_TIMEOUT);
    server
        .half_close(true)
        .preserve_header_case(true)
        .auto_date_header(false);
    server
        .serve_connection(TokioIo::new(guest), service)
        .with_upgrades()
        .await
        .ok();
}

/// After a `CONNECT`, most clients show the status line and not the body.
fn explain(Refusal { status, message }: Refusal) -> Response {
    let mut response = Response::new(Either::Right(Full::from(format!("{message}\n"))));
    *response.status_mut() = status;
    response
        .headers_mut()
        .insert(CONTENT_TYPE, HeaderValue::from_static("text/plain; charset=utf-8"));
    response
        .headers_mut()
        .insert(CONNECTION, HeaderValue::from_static("close"));
    if let Ok(reason) = ReasonPhrase::try_from(message) {
        response.extensions_mut().insert(reason);
    }
    response
}

fn target_of(visit: &Visit, uri: &Uri, default_port: u16) -> Result<Target, Refusal> {
    uri.authority()
        .and_then(|authority| Target::of(authority, default_port))
        .ok_or_else(|| {
            let asked = Target {
                host: uri.host().unwrap_or_default().chars().take(256).collect(),
                port: uri.port_u16().unwrap_or(default_port),
            };
            visit.refuse(
                &asked,
                StatusCode::BAD_REQUEST,
                "a request to the proxy must name a host and a port".into(),
            )
        })
}

async fn connect(visit: &Visit, request: Request<Incoming>) -> Result<Response, Refusal> {
    let target = target_of(visit, request.uri(), 0)?;
    let (link, same) = (visit.connect(&target, false).await?, visit.clone());
    visit.spawn(async move {
        if let Ok(guest) = hyper::upgrade::on(request).await {
            // Boxed, since it may serve requests in turn.
            let carried: std::pin::Pin<Box<dyn Future<Output = ()> + Send>> =
                Box::pin(tunnel::carry(&same, TokioIo::new(guest), link, target));
            carried.await;
        }
    });
    Ok(Response::new(Either::Right(Full::default())))
}

async fn pass_plainly(
    visit: &Visit,
    mut request: Request<Incoming>,
    last: &mut Option<Server>,
) -> Result<Response, Refusal> {
    let is_http = request.uri().scheme_str() == Some("http");
    let target = target_of(visit, request.uri(), if is_http { 80 } else { 443 })?;
    if !is_http {
        return Err(visit.refuse(
            &target,
            StatusCode::BAD_REQUEST,
            "anything but http:// needs a CONNECT".into(),
        ));
    }
    let server = match reusable(last, &target).await {
        Some(server) => server,
        None => {
            let link = visit.connect(&target, true).await?;
            shake_hands(visit, &target, link.relay(), link).await?
        }
    };
    // Another host's name here could reach that host through a shared front end.
    let host = target.to_string();
    let host = HeaderValue::try_from(host.strip_suffix(":80").unwrap_or(&host));
    let headers = request.headers_mut();
    headers.remove(PROXY_AUTHORIZATION);
    headers.remove("proxy-connection");
    headers.remove(HOST);
    headers.extend(host.ok().map(|host| (HOST, host)));
    headers.extend(
        server
            .relay
            .iter()
            .filter_map(|relay| Some((PROXY_AUTHORIZATION, relay.login.clone()?))),
    );
    if request.method() == Method::TRACE && server.relay.is_some() {
        return Err(visit.refuse(
            &target,
            StatusCode::METHOD_NOT_ALLOWED,
            "a TRACE could echo the login of the host's proxy".into(),
        ));
    }
    exchange(visit, request, last.insert(server)).await
}

async fn pass_secretly(
    visit: &Visit,
    mut request: Request<Incoming>,
    target: &Target,
    unused: &mut Option<Link>,
    last: &mut Option<Server>,
) -> Result<Response, Refusal> {
    // A front end could take what comes before an `@` for the host.
    let names_target =
        |named: Authority| !named.as_str().contains('@') && Target::of(&named, 443).as_ref() == Some(target);
    let mut hosts = request
        .headers()
        .get_all(HOST)
        .iter()
        .map(|host| host.as_bytes().try_into().ok().is_some_and(names_target));
    if (hosts.next(), hosts.next()) != (Some(true), None)
        || !request.uri().authority().cloned().is_none_or(names_target)
    {
        return Err(visit.refuse(
            target,
            StatusCode::MISDIRECTED_REQUEST,
            "it has a secret, and the request names another host".into(),
        ));
    }
    if matches!(*request.method(), Method::TRACE | Method::CONNECT) {
        return Err(visit.refuse(
            target,
            StatusCode::METHOD_NOT_ALLOWED,
            format!("a {} could reveal its secret", request.method()),
        ));
    }
    secrets::fill(request.headers_mut(), &visit.proxy.0.secrets.meant_for(target))
        .map_err(|reason| visit.refuse(target, StatusCode::FORBIDDEN, reason))?;
    let server = match reusable(last, target).await {
        Some(server) => server,
        None => {
            let link = match unused.take() {
                Some(link) => link,
                None => visit.connect(target, false).await?,
            };
            shake_hands(visit, target, None, tunnel::verified(visit, link, target).await?).await?
        }
    };
    exchange(visit, request, last.insert(server)).await
}

async fn reusable(last: &mut Option<Server>, target: &Target) -> Option<Server> {
    let mut server = last.take().filter(|server| server.target == *target)?;
    server.sender.ready().await.ok().map(|()| server)
}

async fn shake_hands(visit: &Visit, target: &Target, relay: Option<Relay>, server: impl Io) -> Result<Server, Refusal> {
    let shaken = hyper::client::conn::http1::Builder::new()
        .preserve_header_case(true)
        .handshake(TokioIo::new(server))
        .await;
    let (sender, connection) =
        shaken.map_err(|cause| visit.refuse(target, StatusCode::BAD_GATEWAY, cause.to_string()))?;
    let closed = CancellationToken::new();
    visit.spawn(closed.clone().run_until_cancelled_owned(connection.with_upgrades()));
    Ok(Server {
        target: target.clone(),
        sender,
        relay,
        closer: Some(closed.drop_guard()),
    })
}

async fn exchange(visit: &Visit, mut request: Request<Incoming>, server: &mut Server) -> Result<Response, Refusal> {
    let failed = |reason: String| visit.refuse(&server.target, StatusCode::BAD_GATEWAY, reason);
    let origin = server
        .relay
        .as_ref()
        .map(|relay| format!("http://{}", relay.target))
        .unwrap_or_default();
    let query = request
        .uri()
        .query()
        .map(|query| format!("?{query}"))
        .unwrap_or_default();
    let uri = format!("{origin}{}{query}", request.uri().path()).parse::<Uri>();
    *request.uri_mut() = uri.map_err(|cause| failed(cause.to_string()))?;
    let guest = hyper::upgrade::on(&mut request);
    let mut response = server
        .sender
        .send_request(request)
        .await
        .map_err(|cause| failed(cause.to_string()))?;
    if response.status() == StatusCode::SWITCHING_PROTOCOLS {
        // The server could be made to say so, and the host's proxy would then take the next bytes for a request.
        if server.relay.is_some() {
            return Err(failed(
                "through the host's own proxy, an upgrade needs a CONNECT".into(),
            ));
        }
        server.closer.take().map(DropGuard::disarm);
        let upgraded = hyper::upgrade::on(&mut response);
        visit.spawn(async move {
            if let Ok((guest, server)) = tokio::try_join!(guest, upgraded) {
                tunnel::copy(TokioIo::new(guest), TokioIo::new(server)).await;
            }
        });
    }
    Ok(response.map(Either::Left))
}

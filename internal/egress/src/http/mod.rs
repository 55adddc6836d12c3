//! Serves the sandbox's HTTP requests: those to the proxy, and those inside intercepted TLS.
//!
//! An HTTP library would refuse or repair messages that a program and its server both accept. So the proxy changes only
//! what it must in a request's head, and passes every response on byte for byte.

mod body;
pub mod request;
mod response;
mod session;

use hyper::StatusCode;

use self::request::{Header, RequestHead, parse_authority};
use self::session::{Peer, Server, Session};
use crate::guest_connection::{GuestConnection, OwnTarget, Refusal};
use crate::route::Traffic;
use crate::server_connection::ServerConnection;
use crate::target::{HTTP_PORT, HTTPS_PORT, NO_PORT, Target};
use crate::{Io, secrets, tunnel};

/// Serves HTTP's proxy protocol: `CONNECT`, and plain requests with absolute URLs.
pub(crate) async fn serve_proxy(connection: &GuestConnection, guest: impl Io) {
    let mut session = Session::new(guest);
    while let Some(parsed) = session.next_request().await {
        let mut request = match parsed {
            Ok(request) => request,
            Err(reason) => return session.refuse(malformed(reason)).await,
        };
        if request.has_method("CONNECT") {
            return open_tunnel(connection, session, &request).await;
        }
        let server = match prepare_plain(connection, &mut session, &mut request).await {
            Ok(Some(server)) => server,
            // Without the proxy, the program would get no answer either.
            Ok(None) => return,
            Err(refusal) => return session.refuse(refusal).await,
        };
        let Some(kept_alive) = session.exchange(&request, server).await else {
            return;
        };
        session = kept_alive;
    }
}

/// Serves the requests inside intercepted TLS to `target`. `first_server` is the connection that the tunnel opened.
pub(crate) async fn serve_intercepted(
    connection: &GuestConnection,
    guest: impl Io,
    target: Target,
    first_server: ServerConnection,
) {
    let mut session = Session::new(guest);
    let mut unused_server = Some(first_server);
    while let Some(parsed) = session.next_request().await {
        let prepared = async {
            let mut request = parsed.map_err(malformed)?;
            insert_secrets(connection, &mut request, &target)?;
            let server = match session.reuse_server(&target) {
                Some(server) => server,
                None => connect_with_tls(connection, &target, unused_server.take()).await?,
            };
            Ok((request, server))
        };
        let (request, server) = match prepared.await {
            Ok(prepared) => prepared,
            Err(refusal) => return session.refuse(refusal).await,
        };
        let Some(kept_alive) = session.exchange(&request, server).await else {
            return;
        };
        session = kept_alive;
    }
}

fn malformed(reason: &str) -> Refusal {
    Refusal {
        status: StatusCode::BAD_REQUEST,
        message: format!("sandkit refused a request: {reason}"),
    }
}

fn parse_target(connection: &GuestConnection, authority: &[u8], default_port: u16) -> Result<Target, Refusal> {
    parse_authority(authority, default_port).ok_or_else(|| {
        // What comes before an `@` may be a password.
        let host = authority.rsplit(|byte| *byte == b'@').next().unwrap_or_default();
        let target = Target::invalid(&String::from_utf8_lossy(host), NO_PORT);
        let reason = "a request to the proxy must name a host and a port";
        connection.refuse(&target, StatusCode::BAD_REQUEST, reason)
    })
}

/// Handles a `CONNECT`, which must name its port.
async fn open_tunnel(connection: &GuestConnection, session: Session, request: &RequestHead) {
    let target = match parse_target(connection, &request.target, NO_PORT) {
        Ok(target) => target,
        Err(refusal) => return session.refuse(refusal).await,
    };
    match connection.connect_own(&target).await {
        OwnTarget::Open(server) => {
            if let Some(guest) = session.into_tunnel().await {
                tunnel::copy(guest, server).await;
            }
        }
        OwnTarget::Closed => {}
        OwnTarget::No => match connection.connect(&target, Traffic::Tunnel).await {
            Ok(server) => {
                if let Some(guest) = session.into_tunnel().await {
                    tunnel::copy_or_intercept(connection, guest, server, target).await;
                }
            }
            Err(refusal) => session.refuse(refusal).await,
        },
    }
}

/// Connects for a request for an `http://` URL, and rewrites the request for that server. No secret is ever put in one.
///
/// Returns `None` if the URL names a closed port of the sandbox itself.
async fn prepare_plain(
    connection: &GuestConnection,
    session: &mut Session,
    request: &mut RequestHead,
) -> Result<Option<Server>, Refusal> {
    let url = request.url();
    let is_http = url.as_ref().is_some_and(|url| url.scheme.eq_ignore_ascii_case(b"http"));
    let authority = url.map_or(&[][..], |url| url.authority);
    let target = parse_target(connection, authority, if is_http { HTTP_PORT } else { HTTPS_PORT })?;
    if !is_http {
        return Err(connection.refuse(&target, StatusCode::BAD_REQUEST, "anything but http:// needs a CONNECT"));
    }
    let server = match session.reuse_server(&target) {
        Some(server) => server,
        None => {
            let (upstream, peer) = match connection.connect_own(&target).await {
                OwnTarget::Open(stream) => (None, Peer::new(stream)),
                OwnTarget::Closed => return Ok(None),
                OwnTarget::No => {
                    let stream = connection.connect(&target, Traffic::PlainHttp).await?;
                    (stream.upstream(), Peer::new(stream))
                }
            };
            Server { target, upstream, peer }
        }
    };
    if request.has_method("TRACE") && server.upstream.is_some() {
        let reason = "a TRACE could echo the login of the host's proxy";
        return Err(connection.refuse(&server.target, StatusCode::METHOD_NOT_ALLOWED, reason));
    }
    address_to(request, &server);
    Ok(Some(server))
}

/// A server gets the path and the query. An upstream proxy gets an absolute URL, and the host's login.
fn address_to(request: &mut RequestHead, server: &Server) {
    request.remove("proxy-authorization");
    request.remove("proxy-connection");
    if server.upstream.is_some() {
        // An upstream proxy could go by the workload's own `Host`, which no policy has checked.
        request.remove("host");
    }
    if request.values("host").is_empty() {
        let host = server.target.to_string();
        let host = host.strip_suffix(":80").unwrap_or(&host);
        request.headers.insert(0, Header::new("Host", host));
    }
    let Some(upstream) = &server.upstream else {
        return request.replace_origin("");
    };
    request.replace_origin(&format!("http://{}", upstream.target));
    if let Some(authorization) = &upstream.authorization {
        request
            .headers
            .push(Header::new("Proxy-Authorization", authorization.as_bytes()));
    }
}

fn insert_secrets(connection: &GuestConnection, request: &mut RequestHead, target: &Target) -> Result<(), Refusal> {
    if ["TRACE", "TRACK", "CONNECT"]
        .into_iter()
        .any(|method| request.has_method(method))
    {
        let reason = format!("a {} could reveal its secret", request.method);
        return Err(connection.refuse(target, StatusCode::METHOD_NOT_ALLOWED, reason));
    }
    if !request.names_only(target) {
        let reason = "it has a secret, and the request names another host";
        return Err(connection.refuse(target, StatusCode::MISDIRECTED_REQUEST, reason));
    }
    request.replace_origin("");
    secrets::insert_values(&mut request.headers, &connection.proxy.state.secrets.for_target(target))
        .map_err(|reason| connection.refuse(target, StatusCode::FORBIDDEN, reason))
}

/// Starts verified TLS on `unused`, or else on a new connection.
async fn connect_with_tls(
    connection: &GuestConnection,
    target: &Target,
    unused: Option<ServerConnection>,
) -> Result<Server, Refusal> {
    let stream = match unused {
        Some(stream) => stream,
        None => connection.connect(target, Traffic::Tunnel).await?,
    };
    Ok(Server {
        target: target.clone(),
        upstream: None,
        peer: Peer::new(tunnel::connect_tls(connection, stream, target).await?),
    })
}

//! Makes the connection to an allowed target, directly or through the host's own proxy.

use std::net::IpAddr;
use std::time::Duration;

use http_body_util::Empty;
use hyper::header::{HOST, HeaderValue, PROXY_AUTHORIZATION};
use hyper::{Request, StatusCode};
use hyper_util::client::proxy::matcher::{Intercept, Matcher};
use hyper_util::rt::TokioIo;
use tokio::net::TcpStream;
use tokio::task::JoinSet;

use crate::visit::Visit;
use crate::{Io, Policy, Target};

/// How long one address has to itself before the next is tried too.
const HEAD_START: Duration = Duration::from_millis(250);
const MAX_ADDRESSES: usize = 4;

type Failure = (StatusCode, String);

pub(crate) struct Route {
    pub(crate) server: Box<dyn Io>,
    /// Unless the host's proxy chose it.
    pub(crate) address: Option<IpAddr>,
    /// Set if `server` is the host's proxy, awaiting plain requests.
    pub(crate) relay: Option<Relay>,
}

#[derive(Clone)]
pub(crate) struct Relay {
    /// What to ask it for.
    pub(crate) target: Target,
    pub(crate) login: Option<HeaderValue>,
}

pub(crate) async fn open(visit: &Visit, target: &Target, is_http: bool) -> Result<Route, Failure> {
    let forbidden = |reason| (StatusCode::FORBIDDEN, reason);
    let policy = visit
        .proxy
        .policy()
        .await
        .map_err(|_| forbidden("the sandbox's policy cannot be read just now".into()))?;
    policy.admit(target).map_err(forbidden)?;
    let surroundings = &visit.proxy.0.surroundings;
    let found = match target.address() {
        Some(address) => Ok(vec![address]),
        None => visit.proxy.resolve(&target.host).await,
    };
    let url = format!("{}://{target}", if is_http { "http" } else { "https" });
    let upstream = url.parse().ok().and_then(|url| surroundings.upstream().intercept(&url));
    let is_named = policy.lists_exactly(target);
    let addresses = match found {
        Ok(found) if !found.is_empty() => admitted(&policy, found, target.port).map_err(forbidden)?,
        // Behind a proxy, a host may have no names of its own.
        _ if is_named && upstream.is_some() => Vec::new(),
        _ if upstream.is_some() => {
            return Err(unreachable(
                "its name does not resolve here: for the host's own proxy, list it in full",
            ));
        }
        _ => return Err(unreachable("its name does not resolve")),
    };
    let Some(upstream) = upstream.filter(|_| !addresses.iter().any(IpAddr::is_loopback)) else {
        let (server, address) = first_to_answer(addresses, target.port).await?;
        return Ok(Route {
            server: Box::new(server),
            address: Some(address),
            relay: None,
        });
    };
    // Such proxies filter by name. But a name that the workload chose could resolve anywhere the second time.
    let address = addresses.first().copied().filter(|_| !is_named);
    let asked = Target {
        host: address.map_or_else(|| target.host.clone(), |address| address.to_string()),
        port: target.port,
    };
    let (server, relay) = (
        reach(&upstream).await?,
        Relay {
            target: asked,
            login: upstream.basic_auth().cloned(),
        },
    );
    if is_http {
        return Ok(Route {
            server: Box::new(server),
            address,
            relay: Some(relay),
        });
    }
    Ok(Route {
        server: tunnel_through(server, relay).await?,
        address,
        relay: None,
    })
}

/// Whether this process sends its connections through a proxy of the host's own.
pub fn has_upstream() -> bool {
    ["http://a.invalid", "https://a.invalid"]
        .into_iter()
        .any(|url| Matcher::from_env().intercept(&hyper::Uri::from_static(url)).is_some())
}

fn unreachable(reason: impl ToString) -> Failure {
    (StatusCode::BAD_GATEWAY, reason.to_string())
}

fn admitted(policy: &Policy, mut found: Vec<IpAddr>, port: u16) -> Result<Vec<IpAddr>, String> {
    let mut refusal = String::new();
    found.retain(|address| {
        policy
            .admit_address(*address, port)
            .map_err(|reason| refusal = reason)
            .is_ok()
    });
    // Both families get a turn, since a host may have a route for only one.
    if let Some(other) = found.iter().position(|address| address.is_ipv4() != found[0].is_ipv4()) {
        found.swap(1, other);
    }
    found.truncate(MAX_ADDRESSES);
    if found.is_empty() { Err(refusal) } else { Ok(found) }
}

async fn first_to_answer(addresses: Vec<IpAddr>, port: u16) -> Result<(TcpStream, IpAddr), Failure> {
    let (mut untried, mut attempts, mut failure) = (addresses.into_iter(), JoinSet::new(), String::new());
    loop {
        if let Some(address) = untried.next() {
            attempts.spawn(async move {
                TcpStream::connect((address, port))
                    .await
                    .map(|server| (server, address))
            });
        }
        match tokio::time::timeout(HEAD_START, attempts.join_next()).await {
            Ok(Some(Ok(Ok((server, address))))) => {
                return server
                    .set_nodelay(true)
                    .map(|()| (server, address))
                    .map_err(unreachable);
            }
            Ok(Some(Ok(Err(cause)))) => failure = cause.kind().to_string(),
            Ok(None) => return Err(unreachable(failure)),
            _ => {}
        }
    }
}

/// Its address is not for the workload to learn, so no reason holds it.
async fn reach(upstream: &Intercept) -> Result<TcpStream, Failure> {
    let url = upstream.uri();
    let host = url.host().filter(|_| url.scheme_str() == Some("http"));
    let host = host.ok_or_else(|| unreachable("the host's own proxy must be an http:// one"))?;
    let server = TcpStream::connect((host.trim_matches(['[', ']']), url.port_u16().unwrap_or(80))).await;
    server
        .and_then(|server| server.set_nodelay(true).map(|()| server))
        .map_err(|cause| unreachable(format!("the host's own proxy does not answer: {}", cause.kind())))
}

async fn tunnel_through(server: TcpStream, Relay { target, login }: Relay) -> Result<Box<dyn Io>, Failure> {
    let broken = |cause: hyper::Error| unreachable(format!("the host's own proxy failed: {cause}"));
    let (mut sender, connection) = hyper::client::conn::http1::handshake(TokioIo::new(server))
        .await
        .map_err(broken)?;
    let mut request = Request::connect(target.to_string()).header(HOST, target.to_string());
    request = login
        .into_iter()
        .fold(request, |request, login| request.header(PROXY_AUTHORIZATION, login));
    let request = request.body(Empty::<bytes::Bytes>::new()).map_err(unreachable)?;
    let opened = async {
        let response = sender.send_request(request).await.map_err(broken)?;
        if !response.status().is_success() {
            return Err(unreachable(format!(
                "the host's own proxy answered {}",
                response.status()
            )));
        }
        Ok(Box::new(TokioIo::new(hyper::upgrade::on(response).await.map_err(broken)?)) as Box<dyn Io>)
    };
    let carried = async { connection.with_upgrades().await.map_err(broken) };
    Ok(tokio::try_join!(opened, carried)?.0)
}

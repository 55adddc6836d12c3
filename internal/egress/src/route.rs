//! Checks a target against the policy, resolves it, and connects to it directly or through an upstream proxy.

use std::net::IpAddr;
use std::time::Duration;

use http_body_util::Empty;
use hyper::header::{HOST, HeaderValue, PROXY_AUTHORIZATION};
use hyper::{Request, StatusCode, Uri};
use hyper_util::client::proxy::matcher::{Intercept, Matcher};
use hyper_util::rt::TokioIo;
use sandkit_core::internal::is_valid_hostname;
use tokio::net::TcpStream;
use tokio::task::JoinSet;

use crate::Io;
use crate::policy::Policy;
use crate::proxy::Proxy;
use crate::target::{HTTP_PORT, Target};

/// How long one address is tried alone before the next is tried too, as in Happy Eyeballs (RFC 8305).
const NEXT_ADDRESS_DELAY: Duration = Duration::from_millis(250);
const MAX_ADDRESSES: usize = 4;

/// What a connection will carry. This decides how an upstream proxy is used.
#[derive(Clone, Copy)]
pub(crate) enum Traffic {
    /// Plain HTTP requests, which an upstream proxy takes directly.
    PlainHttp,
    /// Any bytes, for which an upstream proxy needs a `CONNECT`.
    Tunnel,
}

/// An open connection towards a target.
pub(crate) struct Route {
    pub(crate) stream: Box<dyn Io>,
    /// The target's address, unless an upstream proxy resolves the name.
    pub(crate) address: Option<IpAddr>,
    /// Set if `stream` ends at an upstream proxy, which needs requests with absolute URLs.
    pub(crate) upstream: Option<UpstreamTarget>,
}

/// What to ask an upstream proxy for.
#[derive(Clone)]
pub(crate) struct UpstreamTarget {
    pub(crate) target: Target,
    pub(crate) authorization: Option<HeaderValue>,
}

pub(crate) struct RouteError {
    pub(crate) status: StatusCode,
    /// The workload sees this text.
    pub(crate) reason: String,
}

fn forbidden(reason: impl ToString) -> RouteError {
    RouteError {
        status: StatusCode::FORBIDDEN,
        reason: reason.to_string(),
    }
}

pub(crate) fn bad_gateway(reason: impl ToString) -> RouteError {
    RouteError {
        status: StatusCode::BAD_GATEWAY,
        reason: reason.to_string(),
    }
}

/// Reads the policy, and fails unless it admits `target`.
async fn admit(proxy: &Proxy, target: &Target) -> Result<Policy, RouteError> {
    let policy = proxy.read_policy().await.map_err(|_| RouteError {
        status: StatusCode::SERVICE_UNAVAILABLE,
        reason: "the sandbox's policy cannot be read just now".into(),
    })?;
    policy
        .admit(target)
        .map_err(|reason| match proxy.state.environment.group() {
            Some(group) if is_valid_hostname(&target.host) => {
                forbidden(format!("the group `{group}` has no such member, and {reason}"))
            }
            _ => forbidden(reason),
        })?;
    Ok(policy)
}

/// Succeeds if the policy admits the target's name, and that name exists.
pub(crate) async fn look_up(proxy: &Proxy, target: &Target) -> Result<(), RouteError> {
    let policy = admit(proxy, target).await?;
    // Behind an upstream proxy, the host may have no DNS of its own.
    let is_left_to_upstream = policy.lists_exactly(target) && upstream_for(proxy, target, Traffic::Tunnel).is_some();
    if target.address().is_some() || is_left_to_upstream || proxy.resolve(&target.host).await.is_ok() {
        return Ok(());
    }
    Err(bad_gateway("its name does not resolve"))
}

pub(crate) async fn open(proxy: &Proxy, target: &Target, traffic: Traffic) -> Result<Route, RouteError> {
    let policy = admit(proxy, target).await?;
    let resolved = match target.address() {
        Some(address) => vec![address],
        None => proxy.resolve(&target.host).await.unwrap_or_default(),
    };
    let upstream = upstream_for(proxy, target, traffic);
    let is_listed_exactly = policy.lists_exactly(target);
    let addresses = if !resolved.is_empty() {
        allowed_addresses(&policy, resolved, target.port)?
    } else if upstream.is_none() {
        return Err(bad_gateway("its name does not resolve"));
    } else if is_listed_exactly {
        // Behind an upstream proxy, the host may have no DNS of its own.
        Vec::new()
    } else {
        return Err(bad_gateway(
            "its name does not resolve here: for the host's own proxy, list it in full",
        ));
    };

    match upstream {
        Some(upstream) if !addresses.iter().any(IpAddr::is_loopback) => {
            // Upstream proxies filter by name, so a name that the user listed is passed on. Any other name may be
            // the workload's own, and could resolve anywhere the second time, so the checked address is passed instead.
            let address = if is_listed_exactly {
                None
            } else {
                addresses.first().copied()
            };
            open_through_upstream(&upstream, target, address, traffic).await
        }
        _ => connect_to_any(addresses, target.port).await,
    }
}

/// Whether this process's environment names an upstream proxy.
pub fn has_upstream_proxy() -> bool {
    let matcher = Matcher::from_env();
    ["http://a.invalid", "https://a.invalid"]
        .into_iter()
        .any(|url| matcher.intercept(&Uri::from_static(url)).is_some())
}

fn upstream_for(proxy: &Proxy, target: &Target, traffic: Traffic) -> Option<Intercept> {
    let scheme = match traffic {
        Traffic::PlainHttp => "http",
        Traffic::Tunnel => "https",
    };
    let url = format!("{scheme}://{target}").parse().ok()?;
    proxy.state.environment.upstream().intercept(&url)
}

/// Returns the first few addresses that the policy allows, in the order in which to try them.
fn allowed_addresses(policy: &Policy, resolved: Vec<IpAddr>, port: u16) -> Result<Vec<IpAddr>, RouteError> {
    let mut allowed = Vec::new();
    let mut last_reason = String::new();
    for address in resolved {
        match policy.admit_address(address, port) {
            Ok(()) => allowed.push(address),
            Err(reason) => last_reason = reason,
        }
    }
    let Some(first) = allowed.first() else {
        return Err(forbidden(last_reason));
    };
    // The other address family comes second, because the host may have a route for only IPv4 or only IPv6.
    if let Some(other_family) = allowed.iter().position(|address| address.is_ipv4() != first.is_ipv4()) {
        allowed.swap(1, other_family);
    }
    allowed.truncate(MAX_ADDRESSES);
    Ok(allowed)
}

/// Races staggered connection attempts, and returns the first that succeeds.
async fn connect_to_any(addresses: Vec<IpAddr>, port: u16) -> Result<Route, RouteError> {
    let mut untried = addresses.into_iter();
    let mut attempts = JoinSet::new();
    let mut last_reason = String::new();
    loop {
        if let Some(address) = untried.next() {
            attempts.spawn(async move { (address, TcpStream::connect((address, port)).await) });
        }
        let Ok(finished) = tokio::time::timeout(NEXT_ADDRESS_DELAY, attempts.join_next()).await else {
            continue;
        };
        match finished {
            Some(Ok((address, Ok(stream)))) => {
                stream.set_nodelay(true).map_err(bad_gateway)?;
                return Ok(Route {
                    stream: Box::new(stream),
                    address: Some(address),
                    upstream: None,
                });
            }
            Some(Ok((_, Err(cause)))) => last_reason = cause.kind().to_string(),
            Some(Err(_join_error)) => {}
            None => return Err(bad_gateway(last_reason)),
        }
    }
}

/// Asks the upstream proxy for `address` if there is one, or else for the target's name.
async fn open_through_upstream(
    upstream: &Intercept,
    target: &Target,
    address: Option<IpAddr>,
    traffic: Traffic,
) -> Result<Route, RouteError> {
    let stream = connect_to_upstream(upstream).await?;
    let host = address.map_or_else(|| target.host.clone(), |address| address.to_string());
    let upstream_target = UpstreamTarget {
        target: Target {
            host,
            port: target.port,
        },
        authorization: upstream.basic_auth().cloned(),
    };
    Ok(match traffic {
        Traffic::PlainHttp => Route {
            stream: Box::new(stream),
            address,
            upstream: Some(upstream_target),
        },
        Traffic::Tunnel => Route {
            stream: send_connect(stream, upstream_target).await?,
            address,
            upstream: None,
        },
    })
}

/// No error names the upstream proxy's address, which the workload must not learn.
async fn connect_to_upstream(upstream: &Intercept) -> Result<TcpStream, RouteError> {
    let url = upstream.uri();
    let host = match url.host() {
        Some(host) if url.scheme_str() == Some("http") => host.trim_matches(['[', ']']),
        _ => return Err(bad_gateway("the host's own proxy must be an http:// one")),
    };
    let no_answer =
        |cause: std::io::Error| bad_gateway(format!("the host's own proxy does not answer: {}", cause.kind()));
    let stream = TcpStream::connect((host, url.port_u16().unwrap_or(HTTP_PORT)))
        .await
        .map_err(no_answer)?;
    stream.set_nodelay(true).map_err(no_answer)?;
    Ok(stream)
}

/// Sends a `CONNECT` to the upstream proxy, and returns the tunnel.
async fn send_connect(stream: TcpStream, upstream: UpstreamTarget) -> Result<Box<dyn Io>, RouteError> {
    let upstream_error = |cause: hyper::Error| bad_gateway(format!("the host's own proxy failed: {cause}"));
    let (mut sender, connection) = hyper::client::conn::http1::handshake(TokioIo::new(stream))
        .await
        .map_err(upstream_error)?;
    let target = upstream.target.to_string();
    let mut request = Request::connect(&target).header(HOST, &target);
    if let Some(authorization) = upstream.authorization {
        request = request.header(PROXY_AUTHORIZATION, authorization);
    }
    let request = request.body(Empty::<bytes::Bytes>::new()).map_err(bad_gateway)?;
    let open_tunnel = async {
        let response = sender.send_request(request).await.map_err(upstream_error)?;
        if !response.status().is_success() {
            return Err(bad_gateway(format!(
                "the host's own proxy answered {}",
                response.status()
            )));
        }
        hyper::upgrade::on(response).await.map_err(upstream_error)
    };
    let drive_connection = async { connection.with_upgrades().await.map_err(upstream_error) };
    let (tunnel, ()) = tokio::try_join!(open_tunnel, drive_connection)?;
    Ok(Box::new(TokioIo::new(tunnel)))
}

#[cfg(test)]
mod tests {
    use sandkit_core::Network;

    use super::*;

    #[test]
    fn forbidden_addresses_are_dropped_and_the_other_family_comes_second() {
        let policy = Policy::new(&Network::Public).unwrap();
        let parse =
            |addresses: &[&str]| -> Vec<IpAddr> { addresses.iter().map(|text| text.parse().unwrap()).collect() };
        let allowed = |addresses| allowed_addresses(&policy, parse(addresses), 443).ok();
        assert_eq!(
            allowed(&["10.0.0.1", "1.1.1.1", "1.1.1.2", "2606:4700::1"]),
            Some(parse(&["1.1.1.1", "2606:4700::1", "1.1.1.2"]))
        );
        assert_eq!(allowed(&["10.0.0.1"]), None);
    }
}

//! One connection from the sandbox (the *guest*): finds the server that it asks for, and reports each refusal.

use std::time::Duration;

use hyper::StatusCode;
use sandkit_core::record::Activity;
use sandkit_protocol::wire::{Connection, Failure, FailureKind, Item, Message, Request};
use tokio_util::sync::CancellationToken;

use crate::byte_stream::ByteStream;
use crate::open_connections::Basis;
use crate::proxy::Proxy;
use crate::route::{self, Route, RouteError, Traffic};
use crate::server_connection::ServerConnection;
use crate::target::Target;

pub(crate) const CONNECT_TIMEOUT: Duration = Duration::from_secs(30);

pub(crate) struct GuestConnection {
    pub(crate) proxy: Proxy,
    /// The sandbox's own agent.
    agent: Option<Connection>,
    cancel: CancellationToken,
}

/// The HTTP error that the sandbox gets in place of what it asked for.
#[derive(Debug, Clone)]
pub(crate) struct Refusal {
    pub(crate) status: StatusCode,
    pub(crate) message: String,
}

/// What a target is to the sandbox itself.
pub(crate) enum OwnTarget {
    /// The target is none of the sandbox's own names and addresses.
    No,
    /// The target is the sandbox, where nothing listens on the port.
    Closed,
    Open(ByteStream),
}

impl GuestConnection {
    pub(crate) fn new(proxy: Proxy, agent: Option<Connection>) -> Self {
        Self {
            proxy,
            agent,
            cancel: CancellationToken::new(),
        }
    }

    /// Runs `work`, until the policy forbids its server or cannot be read.
    pub(crate) async fn run(&self, work: impl Future<Output = ()>) {
        tokio::select! {
            _ = self.cancel.run_until_cancelled(work) => {}
            () = self.proxy.keep_enforcing_policy() => {}
        }
    }

    /// Connects back into the sandbox, for a program that has sent the proxy a name from its own `/etc/hosts`.
    ///
    /// Such a connection reaches nothing outside, so the policy and the record do not concern it.
    pub(crate) async fn connect_own(&self, target: &Target) -> OwnTarget {
        let Some(agent) = &self.agent else {
            return OwnTarget::No;
        };
        let request = Request::DialOwn {
            host: target.host.clone(),
            port: target.port,
        };
        match dial(agent, &request).await {
            Ok(stream) => OwnTarget::Open(stream),
            Err(failure) if failure.kind == FailureKind::PortClosed => OwnTarget::Closed,
            Err(_) => OwnTarget::No,
        }
    }

    /// Connects to `target`, if it is a member of the sandbox's group or the policy allows it.
    pub(crate) async fn connect(&self, target: &Target, traffic: Traffic) -> Result<ServerConnection, Refusal> {
        let target = &self.with_host_alias(target);
        let connect = async {
            let member = self.find_member(target).await?;
            let basis = if member.is_some() {
                Basis::Membership
            } else {
                Basis::Policy
            };
            // Registering comes before reading the policy, so that a change of policy cannot fall between the two.
            let connections = &self.proxy.state.open_connections;
            let registration = connections.register(target.clone(), basis, self.cancel.clone());
            let route = match member {
                Some(member) => dial_member(&member, target.port).await?,
                None => route::open(&self.proxy, target, traffic).await?,
            };
            Ok(ServerConnection::new(
                self.proxy.clone(),
                registration,
                target.clone(),
                route,
            ))
        };
        self.refuse_on_failure(target, connect).await
    }

    /// Succeeds if the sandbox may learn that the target's name exists.
    pub(crate) async fn look_up(&self, target: &Target) -> Result<(), Refusal> {
        let target = &self.with_host_alias(target);
        let look_up = async {
            match self.find_member(target).await? {
                Some(_) => Ok(()),
                None => route::look_up(&self.proxy, target).await,
            }
        };
        self.refuse_on_failure(target, look_up).await
    }

    /// Replaces a name that the sandbox's peers give to the host.
    fn with_host_alias(&self, target: &Target) -> Target {
        let peer = self
            .proxy
            .state
            .environment
            .peers()
            .and_then(|peers| peers.get(&target.host));
        Target {
            host: peer
                .filter(|peer| *peer == crate::HOST_ALIAS)
                .unwrap_or(&target.host)
                .clone(),
            port: target.port,
        }
    }

    async fn find_member(&self, target: &Target) -> Result<Option<Connection>, RouteError> {
        let state = &self.proxy.state;
        let found = state.members.find(&*state.environment, &target.host).await;
        found.map_err(|_| RouteError {
            status: StatusCode::SERVICE_UNAVAILABLE,
            reason: "the group's members cannot be listed just now".into(),
        })
    }

    async fn refuse_on_failure<T>(
        &self,
        target: &Target,
        work: impl Future<Output = Result<T, RouteError>>,
    ) -> Result<T, Refusal> {
        match tokio::time::timeout(CONNECT_TIMEOUT, work).await {
            Ok(Ok(value)) => Ok(value),
            Ok(Err(RouteError { status, reason })) => Err(self.refuse(target, status, reason)),
            Err(_) => Err(self.refuse(target, StatusCode::GATEWAY_TIMEOUT, "it did not answer")),
        }
    }

    /// Reports a refusal to the observers, and returns the answer for the sandbox.
    pub(crate) fn refuse(&self, target: &Target, status: StatusCode, reason: impl Into<String>) -> Refusal {
        let reason = reason.into();
        let verdict = if status.is_server_error() {
            "cannot reach"
        } else {
            "refused"
        };
        // The reason is not logged, because it may quote the request.
        tracing::debug!(host = ?target.host, port = target.port, %status, "the proxy {verdict} a target");
        let message = format!("sandkit {verdict} {target}: {reason}");
        self.proxy
            .state
            .observers
            .report(Activity::refused(target.host.clone(), target.port, reason));
        Refusal { status, message }
    }
}

async fn dial_member(member: &Connection, port: u16) -> Result<Route, RouteError> {
    // The member's own words are not passed on, since they would stand in the record as the host's.
    let stream = dial(member, &Request::DialMember(port)).await.map_err(|failure| {
        route::bad_gateway(match failure.kind {
            FailureKind::PortClosed => "that member has no server on the port, or one only on its loopback",
            FailureKind::Paused => "that member is paused",
            _ => "that member did not answer",
        })
    })?;
    Ok(Route {
        stream: Box::new(stream),
        address: None,
        upstream: None,
    })
}

/// Has an agent connect to a server in its sandbox.
async fn dial(agent: &Connection, request: &Request) -> Result<ByteStream, Failure> {
    let (sender, mut receiver) = agent.open(request)?;
    match receiver.next().await? {
        Item::Message(Message::Ready) => Ok(ByteStream::new(sender, receiver)),
        Item::Message(Message::Failed(failure)) => Err(failure),
        _ => Err(Failure::new(FailureKind::Other, "its reply does not fit the call")),
    }
}

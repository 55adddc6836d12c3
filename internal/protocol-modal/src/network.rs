//! A sandbox's outbound policy.

use prost::{Enumeration, Message};

rpcs! {
    "modal.client.ModalClient":
    SandboxSetOutboundPolicyV2(SandboxSetOutboundPolicyRequest) -> SandboxSetOutboundPolicyResponse;
}

#[derive(Clone, PartialEq, Message)]
pub struct NetworkAccess {
    #[prost(enumeration = "NetworkAccessType", tag = "1")]
    pub network_access_type: i32,
}

/// A sandbox that starts as `Blocked` can never be given a policy.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Enumeration)]
#[repr(i32)]
pub enum NetworkAccessType {
    Unspecified = 0,
    Open = 1,
    Blocked = 2,
}

/// The first route that matches a connection decides it. The last route must be `any`.
#[derive(Clone, PartialEq, Message)]
pub struct OutboundPolicy {
    #[prost(message, repeated, tag = "2")]
    pub routes: Vec<Route>,
}

/// Has exactly one of its fields.
#[derive(Clone, PartialEq, Message)]
pub struct Route {
    #[prost(message, optional, tag = "1")]
    pub ip: Option<IpRoute>,
    #[prost(message, optional, tag = "2")]
    pub tls: Option<TlsRoute>,
    #[prost(message, optional, tag = "4")]
    pub any: Option<AnyRoute>,
}

/// Matches every port and transport.
#[derive(Clone, PartialEq, Message)]
pub struct IpRoute {
    #[prost(string, repeated, tag = "3")]
    pub cidrs: Vec<String>,
}

/// Matches the server name of a TLS connection to TCP port 443.
#[derive(Clone, PartialEq, Message)]
pub struct TlsRoute {
    #[prost(string, repeated, tag = "3")]
    pub domains: Vec<String>,
}

/// Lets a connection through, unless it has a redirect.
#[derive(Clone, PartialEq, Message)]
pub struct AnyRoute {
    #[prost(message, optional, tag = "20")]
    pub redirect: Option<Redirect>,
}

#[derive(Clone, PartialEq, Message)]
pub struct Redirect {
    #[prost(message, optional, tag = "1")]
    pub block: Option<Block>,
}

#[derive(Clone, PartialEq, Message)]
pub struct Block {}

#[derive(Clone, PartialEq, Message)]
pub struct SandboxSetOutboundPolicyRequest {
    #[prost(string, tag = "1")]
    pub sandbox_id: String,
    #[prost(message, optional, tag = "2")]
    pub outbound_policy: Option<OutboundPolicy>,
}

#[derive(Clone, PartialEq, Message)]
pub struct SandboxSetOutboundPolicyResponse {}

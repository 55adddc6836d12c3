//! A sandbox's firewall policy, as Modal's outbound policy.

use sandkit_core::{ErrorKind, Result};
use sandkit_modal_protocol::network::{
    AnyRoute, Block, IpRoute, OutboundPolicy, Redirect, Route, SandboxSetOutboundPolicyRequest, TlsRoute,
};
use sandkit_remote::vendor::FirewallPolicy;

use crate::control::Control;

/// "No network" is a policy that blocks everything, since a sandbox with Modal's own `BLOCKED` could never be opened.
pub(crate) fn outbound_policy(firewall: &FirewallPolicy) -> OutboundPolicy {
    let mut routes = Vec::new();
    let mut everything_else = AnyRoute::default();
    if let FirewallPolicy::AllowOnly { domains, cidr_blocks } = firewall.clone() {
        // Modal refuses a route with an empty list.
        if !domains.is_empty() {
            routes.push(Route {
                tls: Some(TlsRoute { domains }),
                ..Route::default()
            });
        }
        if !cidr_blocks.is_empty() {
            routes.push(Route {
                ip: Some(IpRoute { cidrs: cidr_blocks }),
                ..Route::default()
            });
        }
        everything_else.redirect = Some(Redirect { block: Some(Block {}) });
    }
    routes.push(Route {
        any: Some(everything_else),
        ..Route::default()
    });
    OutboundPolicy { routes }
}

/// Replaces the policy. Modal ends the connections that the new one forbids.
pub(crate) async fn apply(control: &Control, sandbox_id: &str, firewall: &FirewallPolicy) -> Result<()> {
    let request = SandboxSetOutboundPolicyRequest {
        sandbox_id: sandbox_id.into(),
        outbound_policy: Some(outbound_policy(firewall)),
    };
    let deadline = tokio::time::Instant::now() + control.timeout;
    loop {
        match control.call(request.clone()).await {
            // Modal answers `UNAVAILABLE` for a while after a sandbox starts. Each call has its own back-off.
            Err(error) if error.kind() == ErrorKind::Unreachable && tokio::time::Instant::now() < deadline => {}
            outcome => return outcome.map(drop),
        }
    }
}

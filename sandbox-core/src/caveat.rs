//! Known differences from plain `docker run`, which a backend cannot mend.

use std::fmt;

use serde::{Deserialize, Serialize};

use crate::{Capabilities, Capability, Network, Spec};

/// A way in which programs behave otherwise than under plain `docker run`, on this backend and this host.
///
/// An option that a backend cannot honour is refused. A caveat covers what sandkit cannot foresee from the options,
/// such as a workload that runs a 32-bit program.
///
/// ```
/// # fn example(sandbox: sandkit_core::Sandbox) {
/// for caveat in sandbox.caveats() {
///     eprintln!("{}: {}. To avoid that, {}", caveat.name(), caveat.message(), caveat.fix());
/// }
/// # }
/// ```
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Caveat {
    name: String,
    message: String,
    fix: String,
    scope: CaveatScope,
    /// The name of a capability.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    withdraws: Option<String>,
}

/// The specs that a [`Caveat`] is likely to affect.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum CaveatScope {
    /// Every spec.
    Always,
    /// A spec that names an image other than `host`.
    Images,
    /// A spec with a mount.
    Mounts,
    /// A spec with the network [`Direct`](Network::Direct).
    DirectNetwork,
    /// No spec in particular: few programs are affected, and no option shows whether a workload has one.
    #[serde(other)]
    Rare,
}

impl Caveat {
    /// A caveat with a `name` in snake case that never changes, one sentence, and the way to avoid the difference.
    pub fn new(
        name: impl Into<String>,
        scope: CaveatScope,
        message: impl Into<String>,
        fix: impl Into<String>,
    ) -> Self {
        Self {
            name: name.into(),
            message: message.into(),
            fix: fix.into(),
            scope,
            withdraws: None,
        }
    }

    /// Makes a sandbox with this caveat lack `capability`, even if its backend has that capability.
    #[must_use]
    pub fn withdrawing(mut self, capability: Capability) -> Self {
        self.withdraws = Some(capability.name().to_owned());
        self
    }

    pub(crate) fn withdraw_from(&self, capabilities: Capabilities) -> Capabilities {
        match Capability::all().find(|capability| self.withdraws.as_deref() == Some(capability.name())) {
            Some(capability) => capabilities.without(capability, &self.fix),
            None => capabilities,
        }
    }

    /// The caveat's name, such as `single_user`, which is the same in every release.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// What differs.
    pub fn message(&self) -> &str {
        &self.message
    }

    /// How to avoid the difference.
    pub fn fix(&self) -> &str {
        &self.fix
    }

    /// Whether the caveat is likely to affect a sandbox of `spec`. `auto` prefers a backend with no such caveat.
    pub fn is_likely_to_affect(&self, spec: &Spec) -> bool {
        match self.scope {
            CaveatScope::Always => true,
            CaveatScope::Images => spec.get_image().is_some_and(|image| image != "host"),
            CaveatScope::Mounts => spec.get_mounts().iter().any(|mount| mount.get_tmpfs().is_none()),
            CaveatScope::DirectNetwork => spec.get_network() == Network::Direct,
            CaveatScope::Rare => false,
        }
    }

    /// Whether the caveat can affect a sandbox of `spec` at all.
    pub fn can_affect(&self, spec: &Spec) -> bool {
        !matches!(self.scope, CaveatScope::Mounts | CaveatScope::DirectNetwork) || self.is_likely_to_affect(spec)
    }
}

/// `NAME: MESSAGE (FIX)`.
impl fmt::Display for Caveat {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}: {} ({})", self.name, self.message, self.fix)
    }
}

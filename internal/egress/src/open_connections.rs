//! Tracks the open connections to servers, so that a tighter policy can close those that it forbids.

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use sandkit_support::lock;
use tokio::sync::Notify;
use tokio_util::sync::CancellationToken;

use crate::policy::Policy;
use crate::target::Target;

/// Connections are numbered in the order of their arrival.
pub(crate) type ConnectionId = u64;

#[derive(Default)]
pub(crate) struct OpenConnections {
    table: Mutex<Table>,
    on_close: Notify,
}

#[derive(Default)]
struct Table {
    entries: BTreeMap<ConnectionId, Entry>,
    newest_id: ConnectionId,
}

/// Why a connection may be open.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Basis {
    Policy,
    /// The target is a member of the sandbox's group, which no policy concerns.
    Membership,
}

struct Entry {
    target: Target,
    basis: Basis,
    /// Unknown while connecting, and when an upstream proxy resolves the name.
    address: Option<IpAddr>,
    cancel: CancellationToken,
}

impl Entry {
    fn is_allowed_by(&self, policy: &Policy) -> bool {
        if self.basis == Basis::Membership {
            return true;
        }
        policy.admit(&self.target).is_ok()
            && self
                .address
                .is_none_or(|address| policy.admit_address(address, self.target.port).is_ok())
    }
}

impl OpenConnections {
    /// Adds a connection, which `cancel` closes.
    pub(crate) fn register(self: &Arc<Self>, target: Target, basis: Basis, cancel: CancellationToken) -> Registration {
        let mut table = lock(&self.table);
        table.newest_id += 1;
        let id = table.newest_id;
        table.entries.insert(
            id,
            Entry {
                target,
                basis,
                address: None,
                cancel,
            },
        );
        Registration {
            connections: Arc::clone(self),
            id,
        }
    }

    pub(crate) fn newest_id(&self) -> ConnectionId {
        lock(&self.table).newest_id
    }

    /// Cancels the connections up to `newest_id` that `policy` forbids, and returns their ids.
    pub(crate) fn cancel_forbidden(&self, policy: &Policy, newest_id: ConnectionId) -> Vec<ConnectionId> {
        let mut cancelled = Vec::new();
        for (id, entry) in lock(&self.table).entries.range(..=newest_id) {
            if !entry.is_allowed_by(policy) {
                entry.cancel.cancel();
                cancelled.push(*id);
            }
        }
        if !cancelled.is_empty() {
            tracing::debug!(
                count = cancelled.len(),
                "closing connections that the policy no longer allows"
            );
        }
        cancelled
    }

    /// Cancels every connection, and returns their ids.
    pub(crate) fn cancel_all(&self) -> Vec<ConnectionId> {
        let table = lock(&self.table);
        for entry in table.entries.values() {
            entry.cancel.cancel();
        }
        table.entries.keys().copied().collect()
    }

    /// Waits until these connections have closed, or until no connection has closed for `stall_timeout`.
    ///
    /// The timeout is needed because their tasks may be on a Tokio runtime that nobody is running.
    pub(crate) async fn wait_until_closed(&self, ids: &[ConnectionId], stall_timeout: Duration) {
        loop {
            let next_close = self.on_close.notified();
            let is_any_open = ids.iter().any(|id| lock(&self.table).entries.contains_key(id));
            if !is_any_open || tokio::time::timeout(stall_timeout, next_close).await.is_err() {
                return;
            }
        }
    }
}

/// Keeps one connection in [`OpenConnections`] until dropped.
pub(crate) struct Registration {
    connections: Arc<OpenConnections>,
    id: ConnectionId,
}

impl Registration {
    pub(crate) fn set_address(&self, address: Option<IpAddr>) {
        if let Some(entry) = lock(&self.connections.table).entries.get_mut(&self.id) {
            entry.address = address;
        }
    }
}

impl Drop for Registration {
    fn drop(&mut self) {
        lock(&self.connections.table).entries.remove(&self.id);
        self.connections.on_close.notify_waiters();
    }
}

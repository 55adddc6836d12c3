//! Shared by the tests.

#![allow(
    dead_code,
    clippy::unwrap_used,
    reason = "each test uses a part, and a test's helpers may panic"
)]

pub(crate) mod gap;
pub(crate) mod lab;

use sandkit_core::{Backend, Registry, Result};

pub(crate) const IMAGE: &str = "debian:test";

pub(crate) async fn open(settings: &str) -> Result<Backend> {
    let mut registry = Registry::new();
    registry.register(sandkit_kubernetes::Kubernetes::new())?;
    registry.open(&format!("kubernetes?{settings}")).await
}

//! Mock servers on loopback for the hosted services, which the tests cannot reach.
//!
//! E2B's mock is sandkit's gateway, behind [`e2b_like`] and over a backend that imitates envd's limitations. The other
//! services' mocks are in [`hosted`].

#![allow(
    missing_docs,
    missing_debug_implementations,
    clippy::unwrap_used,
    reason = "only tests use this crate, and a test's helpers may panic"
)]

pub mod calls;
pub mod e2b_like;
mod envd_like;
pub mod hosted;
pub mod plan;
pub mod proxy;

use std::collections::BTreeMap;
use std::sync::Arc;

use sandkit::backends::E2b;
use sandkit::{Backend, Registry};
use sandkit_gateway::Gateway;

use crate::e2b_like::E2bLike;
use crate::plan::Plan;

/// The API key that every mock server accepts.
pub const KEY: &str = "e2b_0123456789abcdef0123456789abcdef01234567";

/// Reads an environment variable that `scripts/test` sets.
pub fn provided(variable: &str) -> String {
    std::env::var(variable).expect("run scripts/test")
}

/// The cheapest backend on which a mock's sandboxes have several users. `sudo` works only on `docker`.
pub fn cheap_backend() -> &'static str {
    if rustix::process::getuid().is_root() {
        "bubblewrap"
    } else {
        "docker"
    }
}

/// A mock E2B server.
pub struct StandIn {
    pub url: String,
    pub behaviour: Arc<E2bLike>,
    _state: tempfile::TempDir,
}

impl StandIn {
    /// Starts a mock E2B server whose sandboxes run on `backend`.
    pub async fn on(backend: &str) -> Self {
        let state = tempfile::tempdir().unwrap();
        let envd_like = Backend::new(Arc::new(envd_like::EnvdLike(
            sandkit::open(backend).await.unwrap().driver(),
        )));
        let gateway = Gateway::new(envd_like)
            .template("base", provided("SANDKIT_TEST_IMAGE"))
            .template("fixed", provided("SANDKIT_TEST_IMAGE"))
            .api_key(KEY);
        let server = gateway
            .state_folder(state.path())
            .bind(([127, 0, 0, 1], 0).into())
            .await
            .unwrap();
        let (url, behaviour) = E2bLike::before(format!("http://{}", server.address())).await;
        tokio::spawn(server.run(std::future::pending()));
        Self {
            url,
            behaviour,
            _state: state,
        }
    }

    /// Like [`on`](Self::on), with the limits of `plan`.
    pub async fn with_plan(backend: &str, plan: Plan) -> Self {
        let server = Self::on(backend).await;
        server.behaviour.limiter.set_plan(plan);
        server
    }

    /// Tears down all of the server's sandboxes, and returns how many there were.
    pub async fn empty(&self) -> usize {
        let backend = client(&self.url, "").await;
        let listed = backend.list(sandkit::Filter::all()).await.unwrap();
        for info in &listed {
            if let Ok(sandbox) = backend.connect(&info.id).await {
                sandbox.teardown().await.unwrap();
            }
        }
        listed.len()
    }
}

/// The environment variables that point an E2B client at `url`.
pub fn variables(url: &str) -> BTreeMap<&'static str, String> {
    let all = [
        ("E2B_API_URL", url),
        ("E2B_SANDBOX_URL", url),
        ("E2B_DOMAIN", "localhost"),
        ("E2B_API_KEY", KEY),
    ];
    all.map(|(name, value)| (name, value.to_owned())).into()
}

/// Opens the backend `e2b` with `settings`, for the server at `url`.
pub async fn client(url: &str, settings: &str) -> Backend {
    let mut registry = Registry::new();
    registry.register(E2b::with_variables(variables(url))).unwrap();
    registry.open(&format!("e2b?{settings}")).await.unwrap()
}

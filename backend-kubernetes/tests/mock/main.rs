//! What the lab's cluster lacks, against a mock API server: proxies, identity providers, autoscalers and meshes.

#![allow(clippy::unwrap_used, reason = "a test's helpers may panic")]

mod http;
mod logins;
mod scheduling;

use sandkit_core::{Backend, Registry, Result};
use serde_json::{Value, json};

/// Opens the backend with a kubeconfig of one `cluster` and one `user`.
async fn open(cluster: Value, user: Value, settings: &str) -> Result<Backend> {
    let kubeconfig = json!({
        "current-context": "mock",
        "contexts": [{"name": "mock", "context": {"cluster": "mock", "user": "mock"}}],
        "clusters": [{"name": "mock", "cluster": cluster}],
        "users": [{"name": "mock", "user": user}],
    });
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, kubeconfig.to_string()).unwrap();
    let mut registry = Registry::new();
    registry.register(sandkit_kubernetes::Kubernetes::new())?;
    let path = file.path().display();
    registry.open(&format!("kubernetes?kubeconfig={path}&{settings}")).await
}

fn version() -> (u16, Value) {
    (200, json!({"gitVersion": "v1.34.0"}))
}

fn failure(code: u16, message: &str) -> (u16, Value) {
    (code, json!({"status": "Failure", "code": code, "message": message}))
}

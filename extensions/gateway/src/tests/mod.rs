//! Tests of the gateway's routes, called in-process against a fake backend.

mod access;
mod connections;
mod errors;
mod fake_backend;
mod lifecycle;
mod listing;
mod routing;

use std::sync::Arc;

use axum::body::{Body, to_bytes};
use axum::http::{HeaderMap, Request};
use sandkit_e2b_protocol::header;
use serde_json::{Value, json};
use tempfile::TempDir;
use tower::ServiceExt;

use crate::Gateway;
use crate::manager::SandboxManager;
use crate::store::Store;
use fake_backend::FakeBackend;

const KEY: &str = "first-key";
const OTHER_KEY: &str = "second-key";
const MAX_SANDBOXES: usize = 5;

struct TestGateway {
    manager: Arc<SandboxManager>,
    backend: FakeBackend,
    _state_folder: TempDir,
}

struct Reply {
    status: u16,
    headers: HeaderMap,
    /// `Null` unless the body is JSON.
    json: Value,
}

impl Reply {
    fn text(&self, field: &str) -> String {
        self.json[field].as_str().unwrap().to_owned()
    }
}

impl TestGateway {
    async fn start() -> Self {
        let state_folder = tempfile::tempdir().unwrap();
        let backend = FakeBackend::default();
        let settings = Gateway::new(backend.handle())
            .api_key(KEY)
            .api_key(OTHER_KEY)
            .max_sandboxes(MAX_SANDBOXES);
        let store = Store::open(state_folder.path().to_owned()).unwrap();
        Self {
            manager: SandboxManager::open(settings, store).await.unwrap(),
            backend,
            _state_folder: state_folder,
        }
    }

    /// Sends a request such as `GET /health`, with exactly these headers.
    async fn send(&self, request_line: &str, headers: &[(&str, &str)], body: Value) -> Reply {
        let (method, uri) = request_line.split_once(' ').unwrap();
        let mut request = Request::builder().method(method).uri(uri);
        for (name, value) in headers {
            request = request.header(*name, *value);
        }
        let body = if body.is_null() {
            Body::empty()
        } else {
            body.to_string().into()
        };
        let response = crate::routing::router(&self.manager)
            .oneshot(request.body(body).unwrap())
            .await
            .unwrap();
        let (parts, body) = response.into_parts();
        let body = to_bytes(body, usize::MAX).await.unwrap();
        Reply {
            status: parts.status.as_u16(),
            headers: parts.headers,
            json: serde_json::from_slice(&body).unwrap_or_default(),
        }
    }

    async fn get(&self, uri: &str, headers: &[(&str, &str)]) -> Reply {
        self.send(&format!("GET {uri}"), headers, Value::Null).await
    }

    /// Calls the control plane with `KEY`.
    async fn control(&self, request_line: &str, body: Value) -> Reply {
        self.send(request_line, &[(header::API_KEY, KEY)], body).await
    }

    async fn try_create(&self, mut options: Value) -> Reply {
        options["templateID"] = json!("base");
        self.control("POST /sandboxes", options).await
    }

    /// Creates a sandbox, and returns its id.
    async fn create(&self, options: Value) -> String {
        let reply = self.try_create(options).await;
        assert_eq!(reply.status, 201, "{}", reply.json);
        reply.text("sandboxID")
    }
}

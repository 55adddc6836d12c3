//! An HTTP proxy that makes sandkit's gateway behave as E2B's control plane does, where the two differ:
//!
//! - Creations are limited by a [`Plan`](crate::plan::Plan), and a timeout by the plan's longest.
//! - A template allows one size, or a range.
//! - A sandbox's deadline cannot be moved while its snapshot is being taken.
//! - A sandbox that has had a snapshot is reported as paused once it has expired.
//! - An image's `ENV` does not reach commands: the template is a plain folder, whatever image it is said to be of.
//! - An older, self-hosted server lacks three routes, and ignores the options that it does not know.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};
use std::time::{Duration, SystemTime};

use axum::body::Body;
use axum::extract::{Request, State};
use axum::http::request::Parts;
use axum::http::{Method, StatusCode};
use axum::response::{IntoResponse, Response};
use axum::serve::ListenerExt;
use serde_json::{Value, json};

use crate::KEY;
use crate::plan::Limiter;

/// The longest timeout on E2B's smallest plan.
const MAX_TIMEOUT_SECONDS: u64 = 3600;
const CAPABILITIES_HEADER: &str = "sandkit-capabilities";

pub struct E2bLike {
    /// Where the gateway itself listens. It serves the sandboxes' envd too.
    pub gateway_url: String,
    client: reqwest::Client,
    pub(crate) limiter: Limiter,
    /// How much longer each snapshot takes.
    pub snapshot_delay: Mutex<Duration>,
    pub is_older_server: AtomicBool,
    /// Whether a timeout is cut to the smallest plan's longest.
    pub has_short_timeouts: AtomicBool,
    /// The sandboxes of which a snapshot is being taken.
    snapshotting: Mutex<BTreeSet<String>>,
    /// The last description of each sandbox that has had a snapshot, and has not been deleted.
    saved_states: Mutex<BTreeMap<String, Value>>,
}

impl E2bLike {
    /// Starts the proxy, and returns its URL.
    pub(crate) async fn before(gateway_url: String) -> (String, Arc<Self>) {
        let proxy = Arc::new(Self {
            gateway_url,
            client: reqwest::Client::new(),
            limiter: Limiter::default(),
            snapshot_delay: Mutex::default(),
            is_older_server: AtomicBool::new(false),
            has_short_timeouts: AtomicBool::new(false),
            snapshotting: Mutex::default(),
            saved_states: Mutex::default(),
        });
        let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
        let url = format!("http://{}", listener.local_addr().unwrap());
        let listener = listener.tap_io(|connection| connection.set_nodelay(true).unwrap());
        let routes = axum::Router::new().fallback(route).with_state(Arc::clone(&proxy));
        tokio::spawn(axum::serve(listener, routes).into_future());
        (url, proxy)
    }

    async fn forward(&self, head: &Parts, body: reqwest::Body) -> Response {
        let mut headers = head.headers.clone();
        headers.remove("content-length");
        headers.remove("transfer-encoding");
        let url = format!("{}{}", self.gateway_url, head.uri);
        let mut request = self.client.request(head.method.clone(), url).headers(headers);
        if head.method != Method::GET {
            request = request.body(body);
        }
        let Ok(reply) = request.send().await else {
            return refusal(502, "the connection to the sandbox broke");
        };
        let mut response = Response::new(Body::empty());
        *response.status_mut() = reply.status();
        *response.headers_mut() = reply.headers().clone();
        *response.body_mut() = Body::from_stream(reply.bytes_stream());
        response
    }

    /// The gateway's JSON at `path`, or null.
    async fn ask_gateway(&self, path: &str) -> Value {
        let request = self.client.get(format!("{}{path}", self.gateway_url));
        let reply = request.header("x-api-key", KEY).send().await.unwrap();
        if reply.status().is_success() {
            reply.json().await.unwrap()
        } else {
            Value::Null
        }
    }

    async fn create(&self, head: &Parts, mut body: Value) -> Response {
        let running = self.ask_gateway("/sandboxes").await.as_array().map_or(0, Vec::len);
        if let Err(seconds) = self.limiter.admit(1, running) {
            return (
                [("retry-after", seconds.to_string())],
                refusal(429, "rate limit exceeded"),
            )
                .into_response();
        }
        if self.is_older_server.load(Ordering::Relaxed) {
            for option in ["pausedRetentionSeconds", "cpuCount", "memoryMB"] {
                body.as_object_mut().unwrap().remove(option);
            }
        }
        if let Some(template) = body["templateID"].as_str().and_then(template_json) {
            let is_allowed = |amount: &str, maximum: &str, minimum: u64, step: u64| {
                let own = template[amount].as_u64().unwrap();
                match (body[amount].as_u64(), template[maximum].as_u64()) {
                    (None, _) => true,
                    (Some(asked), None) => asked == own,
                    (Some(asked), Some(most)) => {
                        (minimum..=most).contains(&asked) && (asked - minimum).is_multiple_of(step)
                    }
                }
            };
            let least_memory = template["memoryMB"].as_u64().unwrap();
            if !is_allowed("cpuCount", "maxCpuCount", 1, 1) || !is_allowed("memoryMB", "maxMemoryMB", least_memory, 128)
            {
                return refusal(400, "the template does not allow that size");
            }
        }
        self.forward(head, body.to_string().into()).await
    }

    async fn snapshot(&self, head: &Parts, id: &str, mut body: Value) -> Response {
        if self.is_older_server.load(Ordering::Relaxed) {
            body.as_object_mut().unwrap().remove("memory");
        }
        self.snapshotting.lock().unwrap().insert(id.into());
        let delay = *self.snapshot_delay.lock().unwrap();
        tokio::time::sleep(delay).await;
        let response = self.forward(head, body.to_string().into()).await;
        self.snapshotting.lock().unwrap().remove(id);
        let detail = self.ask_gateway(&format!("/sandboxes/{id}")).await;
        if response.status().is_success() && !detail.is_null() {
            self.saved_states.lock().unwrap().insert(id.into(), detail);
        }
        response
    }

    /// What E2B reports for the sandbox `id`, if that sandbox has expired after a snapshot.
    async fn saved_state_if_expired(&self, id: &str) -> Option<Value> {
        self.saved_states.lock().unwrap().get(id)?;
        let current = self.ask_gateway(&format!("/sandboxes/{id}")).await;
        let mut saved_states = self.saved_states.lock().unwrap();
        let state = saved_states.get_mut(id)?;
        if !current.is_null() {
            *state = current;
            return None;
        }
        if state["state"] != "paused" {
            let retention = state["pausedRetentionSeconds"].as_u64().map(Duration::from_secs);
            let deleted_at = retention.map(|retention| humantime::format_rfc3339(SystemTime::now() + retention));
            state["state"] = "paused".into();
            state["expiresAt"] = json!(deleted_at.map(|time| time.to_string()));
        }
        Some(state.clone())
    }

    async fn list(&self, head: &Parts) -> Response {
        let response = self.forward(head, "".into()).await;
        let mut expired = Vec::new();
        let ids: Vec<_> = self.saved_states.lock().unwrap().keys().cloned().collect();
        for id in ids {
            expired.extend(self.saved_state_if_expired(&id).await);
        }
        let is_whole_list = !head.uri.query().unwrap_or_default().contains("metadata");
        if expired.is_empty() || !is_whole_list || response.headers().contains_key("x-next-token") {
            return response;
        }
        let mut listed: Vec<Value> = serde_json::from_value(read_json(response.into_body()).await).unwrap();
        listed.extend(expired);
        axum::Json(listed).into_response()
    }

    /// Leaves out the capabilities by which a client knows that the gateway's backend applies an image's `ENV`.
    async fn health(&self, head: &Parts) -> Response {
        let mut response = self.forward(head, "".into()).await;
        let names = response.headers()[CAPABILITIES_HEADER].to_str().unwrap().split(',');
        let kept: Vec<_> = names.filter(|name| !["images", "entrypoint"].contains(name)).collect();
        let kept = kept.join(",").parse().unwrap();
        response.headers_mut().insert(CAPABILITIES_HEADER, kept);
        response
    }
}

async fn route(State(proxy): State<Arc<E2bLike>>, request: Request) -> Response {
    let (head, body) = request.into_parts();
    let path: Vec<_> = head.uri.path().split('/').skip(1).collect();
    let is_older_server = proxy.is_older_server.load(Ordering::Relaxed);
    match (head.method.as_str(), &path[..]) {
        ("POST", ["v2", "sandboxes"]) if is_older_server => refusal(400, "method not allowed"),
        (_, ["v2", "sandboxes", _, "connect"] | ["sandboxes", _, "paused-retention"]) if is_older_server => {
            refusal(404, "no matching operation was found")
        }
        ("GET", ["health"]) => proxy.health(&head).await,
        ("POST", ["v2", "sandboxes"] | ["sandboxes"]) => proxy.create(&head, read_json(body).await).await,
        ("GET", ["v2", "sandboxes"]) => proxy.list(&head).await,
        ("GET", ["templates", "aliases", name] | ["templates", name]) => match template_json(name) {
            Some(template) => axum::Json(template).into_response(),
            None => refusal(404, "there is no such template"),
        },
        ("POST", ["sandboxes", id, "snapshots"]) => proxy.snapshot(&head, id, read_json(body).await).await,
        ("POST", ["sandboxes", id, "timeout"]) if proxy.snapshotting.lock().unwrap().contains(*id) => {
            refusal(409, "the sandbox is not running")
        }
        ("POST", [.., action @ ("timeout" | "connect")]) if proxy.has_short_timeouts.load(Ordering::Relaxed) => {
            let mut body = read_json(body).await;
            if body["timeout"].as_u64() > Some(MAX_TIMEOUT_SECONDS) {
                if *action == "connect" {
                    return refusal(400, "the timeout cannot be greater than 1 hour");
                }
                body["timeout"] = MAX_TIMEOUT_SECONDS.into();
            }
            proxy.forward(&head, body.to_string().into()).await
        }
        ("GET", ["sandboxes", id]) => match proxy.saved_state_if_expired(id).await {
            Some(state) => axum::Json(state).into_response(),
            None => proxy.forward(&head, "".into()).await,
        },
        ("DELETE", ["sandboxes", id]) => {
            proxy.saved_states.lock().unwrap().remove(*id);
            proxy.forward(&head, "".into()).await
        }
        _ => {
            let streamed = reqwest::Body::wrap_stream(body.into_data_stream());
            proxy.forward(&head, streamed).await
        }
    }
}

fn template_json(name: &str) -> Option<Value> {
    match name {
        "base" => {
            Some(json!({"templateID": name, "cpuCount": 2, "maxCpuCount": 2, "memoryMB": 512, "maxMemoryMB": 8192}))
        }
        "fixed" => Some(json!({"templateID": name, "cpuCount": 2, "memoryMB": 1000})),
        _ => None,
    }
}

async fn read_json(body: Body) -> Value {
    let bytes = axum::body::to_bytes(body, usize::MAX).await.unwrap();
    serde_json::from_slice(&bytes).unwrap_or_else(|_| json!({}))
}

fn refusal(status: u16, message: &str) -> Response {
    let body = axum::Json(json!({"code": status, "message": message}));
    (StatusCode::from_u16(status).unwrap(), body).into_response()
}

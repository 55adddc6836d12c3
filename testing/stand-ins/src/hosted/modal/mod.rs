//! A mock of Modal's control plane and command router, on one port. It has these weaknesses of the service:
//!
//! - No request extends a lifetime, which is 300 s by default and 24 hours at most.
//! - A sandbox's arguments are appended to its image's `ENTRYPOINT`, and every image here has one that fails.
//! - A sandbox ends when its main process exits, and a command that runs as root can kill that process.
//! - No request kills, lists or resizes a command, or chooses its user. Its stdin is always an open pipe.
//! - Output is discarded unless a pipe is asked for, and is buffered whether or not anyone reads it.
//! - A command's arguments are limited to 65,536 bytes, and a finished command is forgotten in time.
//! - Nothing reports the outbound policy. It cannot be set during the start, or ever on a blocked sandbox.
//! - Setting tags replaces them all, and works only while the sandbox runs.
//! - Creations are throttled, with `RPCRetryPolicy`. The real rate is not published.
//! - Tokens expire: see [`ModalMock::expire_tokens`].
//!
//! Where the service's behaviour is unknown, the mock takes the worse case:
//!
//! - The idempotency key is ignored, and a write to a command that has exited succeeds.
//! - Deleting an image ends the sandboxes that run from it.
//! - A list has sandboxes that have just ended, and two items to a page.

mod account;
mod grpc;
mod images;
mod router;
mod sandboxes;

use std::collections::{BTreeMap, VecDeque};
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use axum::serve::ListenerExt;
pub use grpc::{Code, Fault};
use sandkit::backends::Modal;
use sandkit::{Backend, Registry};
use sandkit_modal_protocol::sandboxes::Sandbox as Definition;

use super::Fleet;
use crate::KEY;

const TOKEN_ID: &str = "ak-0123456789abcdef";
const DEFAULT_CREATION_INTERVAL: Duration = Duration::from_millis(50);
const PAGE_SIZE: usize = 2;

pub struct ModalMock {
    pub url: String,
    pub fleet: Arc<Fleet>,
    /// The least time between two creations.
    pub creation_interval: Mutex<Duration>,
    last_creation: Mutex<Option<Instant>>,
    /// Part of every short-lived token.
    token_generation: AtomicUsize,
    /// Each app's id, by its environment and name.
    apps: Mutex<BTreeMap<(String, String), String>>,
    images: Mutex<images::Images>,
    /// Keeps an image from being deleted halfway through a creation.
    image_deletion: tokio::sync::RwLock<()>,
    /// Every sandbox that was ever created, by id.
    sandboxes: Mutex<BTreeMap<String, Arc<sandboxes::MockSandbox>>>,
    faults: Mutex<VecDeque<(&'static str, Fault)>>,
    calls: Mutex<Vec<RecordedCall>>,
}

#[derive(Debug, Clone)]
pub struct RecordedCall {
    /// The RPC's name, such as `SandboxCreateV2`.
    pub method: String,
    pub at: Instant,
}

impl ModalMock {
    pub async fn start() -> Arc<Self> {
        Self::start_on(crate::cheap_backend()).await
    }

    /// Starts a server whose sandboxes run on `backend`.
    pub async fn start_on(backend: &str) -> Arc<Self> {
        let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
        let mock = Arc::new(Self {
            url: format!("http://{}", listener.local_addr().unwrap()),
            fleet: Fleet::new(backend).await,
            creation_interval: Mutex::new(DEFAULT_CREATION_INTERVAL),
            last_creation: Mutex::default(),
            token_generation: AtomicUsize::default(),
            apps: Mutex::default(),
            images: Mutex::default(),
            image_deletion: tokio::sync::RwLock::default(),
            sandboxes: Mutex::default(),
            faults: Mutex::default(),
            calls: Mutex::default(),
        });
        let routes = axum::Router::new().fallback(grpc::serve).with_state(Arc::clone(&mock));
        let listener = listener.tap_io(|connection| connection.set_nodelay(true).unwrap());
        tokio::spawn(axum::serve(listener, routes).into_future());
        mock
    }

    /// The environment variables that point Modal's clients at this server, and away from the user's own settings.
    pub fn variables(&self) -> BTreeMap<&'static str, String> {
        let all = [
            ("MODAL_SERVER_URL", &*self.url),
            ("MODAL_TOKEN_ID", TOKEN_ID),
            ("MODAL_TOKEN_SECRET", KEY),
            ("MODAL_CONFIG_PATH", "/nonexistent/modal.toml"),
            ("MODAL_DISABLE_API_PROXY", "1"),
        ];
        all.map(|(name, value)| (name, value.to_owned())).into()
    }

    /// Opens the backend `modal` with `settings`, for this server.
    pub async fn client(&self, settings: &str) -> Backend {
        self.client_with(settings, &[]).await.unwrap()
    }

    /// Like [`client`](Self::client), with some variables added or replaced.
    pub async fn client_with(&self, settings: &str, changes: &[(&'static str, &str)]) -> sandkit::Result<Backend> {
        let mut variables = self.variables();
        variables.extend(changes.iter().map(|(name, value)| (*name, (*value).to_owned())));
        let mut registry = Registry::new();
        registry.register(Modal::with_variables(variables))?;
        registry.open(&format!("modal?{settings}")).await
    }

    /// Each of the next `times` calls of the RPC `method` gets `fault`.
    pub fn inject(&self, method: &'static str, times: usize, fault: Fault) {
        let mut faults = self.faults.lock().unwrap();
        faults.extend(std::iter::repeat_n((method, fault), times));
    }

    /// Returns the calls that were recorded since the last time, and drops any unused faults.
    pub fn take_calls(&self) -> Vec<RecordedCall> {
        self.faults.lock().unwrap().clear();
        std::mem::take(&mut self.calls.lock().unwrap())
    }

    /// Makes every token that the server has issued invalid.
    pub fn expire_tokens(&self) {
        self.token_generation.fetch_add(1, Ordering::Relaxed);
    }

    /// What the sandbox with Modal's id `id` was created from, with the outbound policy that is now in force.
    pub fn definition(&self, id: &str) -> Definition {
        self.sandboxes.lock().unwrap()[id].state().definition.clone()
    }

    /// Changes the value of a tag that the sandbox has.
    pub fn set_tag(&self, id: &str, name: &str, value: &str) {
        let sandboxes = self.sandboxes.lock().unwrap();
        let tags = &mut sandboxes[id].state().tags;
        tags.iter_mut().find(|tag| tag.tag_name == name).unwrap().tag_value = value.into();
    }

    /// Ends a sandbox as Modal would by itself, for a `reason` such as `preempted`.
    pub async fn end_sandbox(&self, id: &str, reason: &'static str) {
        let sandbox = Arc::clone(&self.sandboxes.lock().unwrap()[id]);
        sandbox.end(&self.fleet, reason, None).await;
    }

    /// The short-lived token for `audience`. Modal's client needs a JWT's three parts, and `e30` is `{}` in base64.
    fn token_for(&self, audience: &str) -> String {
        let generation = self.token_generation.load(Ordering::Relaxed);
        format!("e30.e30.{audience}-{generation}")
    }
}

/// The page that follows the key `token`, and the token of the next page. `items` must be sorted by key.
fn page_after<T>(token: &str, items: impl IntoIterator<Item = (String, T)>) -> (Vec<T>, String) {
    let mut rest = items.into_iter().filter(|(key, _)| key.as_str() > token);
    let (mut keys, page): (Vec<_>, Vec<_>) = rest.by_ref().take(PAGE_SIZE).unzip();
    let next_token = rest.next().and_then(|_| keys.pop());
    (page, next_token.unwrap_or_default())
}

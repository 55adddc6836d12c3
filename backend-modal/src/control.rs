//! The control plane's client: its servers, the login, and the app that holds sandkit's sandboxes.

use std::collections::HashSet;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::{Duration, Instant};

use futures_util::{StreamExt, TryStreamExt, stream};
use hyper::Uri;
use sandkit_core::driver::async_trait;
use sandkit_core::internal::none_if_not_found;
use sandkit_core::{Result, Streamed};
use sandkit_modal_protocol::Rpc;
use sandkit_modal_protocol::account::{AppGetOrCreateRequest, AuthTokenGetRequest, ObjectCreationType};
use sandkit_remote::settings::{Variables, long_timeout};
use tokio::sync::Mutex;

use crate::grpc::{CallOptions, Endpoint, GrpcClient, MessageStream, Target, malformed, required};
use crate::profile::Profile;

const AUTH_TOKEN_HEADER: &str = "x-modal-auth-token";
/// Modal's client takes a token to last 20 minutes. One that expires sooner is renewed when it is rejected.
const AUTH_TOKEN_RENEWAL: Duration = Duration::from_mins(5);

pub(crate) struct Control {
    pub(crate) grpc: GrpcClient,
    /// The timeout of an ordinary request.
    pub(crate) timeout: Duration,
    login: Login,
    app_name: String,
    /// The short-lived token that calls about sandboxes need, and when it was fetched. The lock is held during a
    /// fetch, so that concurrent calls share one token.
    auth_token: Mutex<Option<(String, Instant)>>,
}

/// The control plane, with the user's token alone.
struct Login {
    profile: Profile,
    /// Which of the profile's servers is in use.
    server_index: AtomicUsize,
}

impl Control {
    pub(crate) fn new(profile: Profile, variables: &Variables, app_name: String, timeout: Duration) -> Result<Self> {
        Ok(Self {
            grpc: GrpcClient::new(&profile, variables, timeout)?,
            timeout,
            login: Login {
                profile,
                server_index: AtomicUsize::new(0),
            },
            app_name,
            auth_token: Mutex::default(),
        })
    }

    pub(crate) fn profile(&self) -> &Profile {
        &self.login.profile
    }

    pub(crate) fn long_timeout(&self) -> Duration {
        long_timeout(self.timeout)
    }

    /// Makes a text from a reply fit for an error message.
    pub(crate) fn sanitize(&self, text: &str) -> String {
        self.login.current_target().sanitize(text)
    }

    pub(crate) async fn call<R: Rpc>(&self, request: R) -> Result<R::Response> {
        let options = CallOptions::repeatable(self.timeout);
        self.grpc.call(self, &request, options).await
    }

    pub(crate) async fn stream<R: Rpc>(&self, request: R) -> Result<MessageStream<R::Response>> {
        self.grpc.stream(self, &request, self.timeout).await
    }

    /// The id of the app, which is created if it is missing. It is not cached, since a user may stop the app.
    pub(crate) async fn ensure_app(&self) -> Result<String> {
        self.get_app(ObjectCreationType::CreateIfMissing).await
    }

    /// The id of the app, or `None` if no sandbox was ever created in it.
    pub(crate) async fn find_app(&self) -> Result<Option<String>> {
        none_if_not_found(self.get_app(ObjectCreationType::Unspecified).await)
    }

    async fn get_app(&self, creation: ObjectCreationType) -> Result<String> {
        let request = AppGetOrCreateRequest {
            app_name: self.app_name.clone(),
            environment_name: self.profile().environment.clone(),
            object_creation_type: creation.into(),
        };
        required(self.call(request).await?.app_id, "app id")
    }

    /// The items of every page of a list. `request_for` takes a page's token, and `split` gives the next one.
    pub(crate) fn pages<R: Rpc, T: Send + 'static>(
        self: &Arc<Self>,
        request_for: impl Fn(String) -> R + Send + Sync + 'static,
        split: fn(R::Response) -> (Vec<T>, String),
    ) -> Streamed<T> {
        let control = Arc::clone(self);
        let first_page = (Some(String::new()), HashSet::new());
        let pages = stream::try_unfold(first_page, move |(token, mut seen_tokens)| {
            let control = Arc::clone(&control);
            let request = token.map(&request_for);
            async move {
                let Some(request) = request else { return Ok(None) };
                let (items, next_token) = split(control.call(request).await?);
                if !seen_tokens.insert(next_token.clone()) {
                    return Err(malformed("its pages go round in a circle"));
                }
                let next_token = Some(next_token).filter(|token| !token.is_empty());
                Ok(Some((stream::iter(items).map(Ok), (next_token, seen_tokens))))
            }
        });
        pages.try_flatten().boxed()
    }

    async fn auth_token(&self) -> Result<String> {
        let mut cached = self.auth_token.lock().await;
        if let Some((token, fetched_at)) = &*cached
            && fetched_at.elapsed() < AUTH_TOKEN_RENEWAL
        {
            return Ok(token.clone());
        }
        let options = CallOptions::repeatable(self.timeout);
        let reply = self.grpc.call(&self.login, &AuthTokenGetRequest {}, options).await?;
        let token = required(reply.token, "token")?;
        *cached = Some((token.clone(), Instant::now()));
        Ok(token)
    }
}

#[async_trait]
impl Endpoint for Control {
    async fn target(&self) -> Result<Target> {
        let token = self.auth_token().await?;
        let mut target = self.login.current_target();
        target.credentials.push((AUTH_TOKEN_HEADER, token));
        Ok(target)
    }

    async fn discard_token(&self, rejected: &Target) -> bool {
        let was_rejected = |token: &String| rejected.credentials.iter().any(|(_, value)| value == token);
        self.auth_token.lock().await.take_if(|(token, _)| was_rejected(token));
        true
    }

    fn note_connection_failure(&self, server: &Uri) {
        self.login.note_connection_failure(server);
    }
}

impl Login {
    fn current_target(&self) -> Target {
        Target {
            server: self.profile.servers[self.server_index.load(Ordering::Relaxed)].clone(),
            credentials: vec![
                ("x-modal-token-secret", self.profile.token_secret.clone()),
                ("x-modal-token-id", self.profile.token_id.clone()),
            ],
        }
    }
}

#[async_trait]
impl Endpoint for Login {
    async fn target(&self) -> Result<Target> {
        Ok(self.current_target())
    }

    async fn discard_token(&self, _: &Target) -> bool {
        false
    }

    /// Moves on to the server after `failed`. Concurrent calls that saw the same failure all choose the same one.
    fn note_connection_failure(&self, failed: &Uri) {
        let servers = &self.profile.servers;
        if let Some(index) = servers.iter().position(|server| server == failed) {
            self.server_index.store((index + 1) % servers.len(), Ordering::Relaxed);
        }
    }
}

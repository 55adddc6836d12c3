//! The client of one sandbox's *command router*: the server on Modal's worker that runs commands in the sandbox.
//!
//! The router does not take the user's token. The control plane gives its URL, and a token for it that expires.

use std::sync::Arc;
use std::time::Duration;

use hyper::Uri;
use sandkit_core::Result;
use sandkit_core::driver::async_trait;
use sandkit_modal_protocol::Rpc;
use sandkit_modal_protocol::sandboxes::{SandboxGetCommandRouterAccessRequest, SandboxGetTaskIdRequest};
use sandkit_remote::http::poll_until;
use tokio::sync::{Mutex, OnceCell};

use crate::control::Control;
use crate::grpc::{CallOptions, Endpoint, MessageStream, Target, malformed, required};
use crate::profile::parse_server;

pub(crate) struct Router {
    pub(crate) control: Arc<Control>,
    sandbox_id: String,
    task_id: OnceCell<String>,
    /// The lock is held during a fetch, so that concurrent calls share one token.
    cached_target: Mutex<Option<Target>>,
}

impl Router {
    pub(crate) fn new(control: Arc<Control>, sandbox_id: String) -> Self {
        Self {
            control,
            sandbox_id,
            task_id: OnceCell::new(),
            cached_target: Mutex::default(),
        }
    }

    /// The router's name for the sandbox, which every request carries.
    pub(crate) async fn task_id(&self) -> Result<String> {
        let ask = || async {
            let request = SandboxGetTaskIdRequest {
                sandbox_id: self.sandbox_id.clone(),
            };
            let reply = self.control.call(request).await?;
            Ok(reply.task_id.filter(|id| !id.is_empty()))
        };
        let fetch = || poll_until("the sandbox to be scheduled", self.control.timeout, ask);
        self.task_id.get_or_try_init(fetch).await.cloned()
    }

    pub(crate) async fn call<R: Rpc>(&self, request: R) -> Result<R::Response> {
        self.call_with(request, CallOptions::repeatable(self.control.timeout))
            .await
    }

    pub(crate) async fn call_with<R: Rpc>(&self, request: R, options: CallOptions) -> Result<R::Response> {
        self.control.grpc.call(self, &request, options).await
    }

    pub(crate) async fn stream<R: Rpc>(
        &self,
        request: R,
        idle_timeout: Duration,
    ) -> Result<MessageStream<R::Response>> {
        self.control.grpc.stream(self, &request, idle_timeout).await
    }

    async fn fetch_target(&self) -> Result<Target> {
        let request = SandboxGetCommandRouterAccessRequest {
            sandbox_id: self.sandbox_id.clone(),
        };
        let access = self.control.call(request).await?;
        let server = parse_server(&access.url)
            .filter(|router| may_send_token(router, &self.control.profile().servers))
            .ok_or_else(|| malformed("the command router has no secure URL"))?;
        let token = required(access.jwt, "token for the command router")?;
        Ok(Target {
            server,
            credentials: vec![("authorization", format!("Bearer {token}"))],
        })
    }
}

#[async_trait]
impl Endpoint for Router {
    async fn target(&self) -> Result<Target> {
        let mut cached = self.cached_target.lock().await;
        match &*cached {
            Some(target) => Ok(target.clone()),
            None => Ok(cached.insert(self.fetch_target().await?).clone()),
        }
    }

    async fn discard_token(&self, rejected: &Target) -> bool {
        let mut cached = self.cached_target.lock().await;
        cached.take_if(|target| target.credentials == rejected.credentials);
        true
    }
}

/// The router's token may travel unencrypted only if the user already lets their own token do so.
fn may_send_token(router: &Uri, control_servers: &[Uri]) -> bool {
    let is_https = |server: &Uri| server.scheme_str() == Some("https");
    is_https(router) || !control_servers.iter().all(is_https)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_routers_token_goes_unencrypted_only_where_the_users_does() {
        let plain = Uri::from_static("http://a.test");
        let secure = Uri::from_static("https://a.test");
        assert!(may_send_token(&secure, std::slice::from_ref(&secure)));
        assert!(may_send_token(&plain, std::slice::from_ref(&plain)));
        assert!(!may_send_token(&plain, &[secure]));
    }
}

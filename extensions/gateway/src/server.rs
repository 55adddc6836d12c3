//! Listening, serving and shutting down.

use std::net::{Ipv4Addr, SocketAddr};
use std::sync::Arc;
use std::time::Duration;

use sandkit_core::internal::{Home, blocking};
use sandkit_core::{Error, Result};
use tokio::net::TcpListener;

use crate::connections::{self, IdleLimits};
use crate::manager::SandboxManager;
use crate::store::Store;
use crate::{Gateway, routing};

/// How long requests in flight may take once a shutdown has begun.
const SHUTDOWN_TIMEOUT: Duration = Duration::from_secs(10);

/// A gateway that is bound to its address. It answers requests only during [`run`](Self::run).
pub struct Server {
    listener: TcpListener,
    address: SocketAddr,
    manager: Arc<SandboxManager>,
}

impl Gateway {
    /// Listens on `address`, tries each template, and finds the sandboxes of an earlier run.
    ///
    /// # Errors
    ///
    /// `InvalidInput` for a malformed setting, `Unsupported` if the backend lacks a capability that the gateway
    /// needs, `AlreadyExists` if another gateway uses the state folder, and the error of a template that does not
    /// start.
    pub async fn bind(mut self, address: SocketAddr) -> Result<Server> {
        self.validate()?;
        let listen_error = |cause| Error::io(format!("cannot listen on {address}"), cause);
        let listener = TcpListener::bind(address).await.map_err(listen_error)?;
        let address = listener.local_addr().map_err(listen_error)?;
        self.domain
            .get_or_insert_with(|| format!("localhost:{}", address.port()));
        let (settings, store) = blocking(move || {
            let default_folder = || Home::from_env()?.state_folder(&format!("gateway/{}", self.backend.name()));
            let store = Store::open(self.state_folder.clone().map_or_else(default_folder, Ok)?)?;
            if self.api_keys.is_empty() {
                self.api_keys.push(store.default_api_key()?);
            }
            Ok((self, store))
        })
        .await?;
        Ok(Server {
            listener,
            address,
            manager: SandboxManager::open(settings, store).await?,
        })
    }
}

impl Server {
    /// The address on which the server listens.
    pub fn address(&self) -> SocketAddr {
        self.address
    }

    /// The environment variables that point E2B's SDK, or the backend `e2b`, at this server. They hold its first API
    /// key.
    pub fn client_variables(&self) -> Vec<(String, String)> {
        let mut address = self.address;
        if address.ip().is_unspecified() {
            address.set_ip(Ipv4Addr::LOCALHOST.into());
        }
        let url = format!("http://{address}");
        let settings = &self.manager.settings;
        let variables = [
            ("E2B_API_URL", url.clone()),
            ("E2B_SANDBOX_URL", url),
            ("E2B_DOMAIN", settings.domain.clone().unwrap_or_default()),
            ("E2B_API_KEY", settings.api_keys.first().cloned().unwrap_or_default()),
        ];
        variables.map(|(name, value)| (name.to_owned(), value)).into()
    }

    /// Serves until `shutdown`, and then gives requests in flight 10 seconds. The sandboxes go on,
    /// and the next gateway with the same state folder finds them.
    pub async fn run(self, shutdown: impl Future<Output = ()> + Send) -> Result<()> {
        let Self { listener, manager, .. } = self;
        let _stop_on_drop = manager.shutdown_token.clone().drop_guard();
        manager.start_timers();
        let routes = routing::router(&manager);
        let drained = async {
            connections::serve(listener, routes, IdleLimits::DEFAULT, manager.shutdown_token.clone()).await;
            manager.tasks.close();
            manager.tasks.wait().await;
        };
        let shutdown_deadline = async {
            shutdown.await;
            tracing::debug!("the gateway is shutting down");
            manager.shutdown_token.cancel();
            tokio::time::sleep(SHUTDOWN_TIMEOUT).await;
        };
        tokio::select! {
            () = drained => {}
            () = shutdown_deadline => {}
        }
        manager.close().await
    }
}

impl std::fmt::Debug for Server {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Server")
            .field("address", &self.address)
            .finish_non_exhaustive()
    }
}

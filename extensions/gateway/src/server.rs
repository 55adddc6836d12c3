//! Listening, telling the three kinds of request apart, and shutting down.

use std::net::{Ipv4Addr, SocketAddr};
use std::sync::Arc;
use std::time::Duration;

use axum::extract::{Request, State};
use axum::http::{HeaderMap, StatusCode, header::HOST};
use axum::middleware::{self, Next};
use axum::response::{IntoResponse, Response};
use axum::serve::ListenerExt;
use sandkit_core::internal::{Home, blocking};
use sandkit_core::{Capability, Error, Result};
use sandkit_e2b_protocol::{ENVD_PORT, header};
use tokio::net::TcpListener;

use crate::failure::Failure;
use crate::fleet::Fleet;
use crate::store::Store;
use crate::{Gateway, control, envd, ports};

/// How long requests in flight may take once a shutdown has begun.
const GRACE: Duration = Duration::from_secs(10);

/// A gateway that listens. It answers once it is [`run`](Self::run).
pub struct Server {
    listener: TcpListener,
    address: SocketAddr,
    fleet: Arc<Fleet>,
}

impl Gateway {
    /// Listens on `address`, tries each template, and finds the sandboxes of an earlier run.
    pub async fn bind(mut self, address: SocketAddr) -> Result<Server> {
        self.validate()?;
        let failed = |cause| Error::io(format!("cannot listen on {address}"), cause);
        let listener = TcpListener::bind(address).await.map_err(failed)?;
        let address = listener.local_addr().map_err(failed)?;
        self.domain
            .get_or_insert_with(|| format!("localhost:{}", address.port()));
        let (settings, store) = blocking(move || {
            let usual = || Home::from_env()?.state_folder(&format!("gateway/{}", self.backend.name()));
            let store = Store::open(self.state_folder.clone().map_or_else(usual, Ok)?)?;
            if self.api_keys.is_empty() {
                self.api_keys.push(store.own_key()?);
            }
            Ok((self, store))
        })
        .await?;
        Ok(Server {
            listener,
            address,
            fleet: Fleet::open(settings, store).await?,
        })
    }
}

impl Server {
    /// Where it listens.
    pub fn address(&self) -> SocketAddr {
        self.address
    }

    /// The environment variables that point E2B's SDK, or the backend `e2b`, at it. They hold its first key.
    pub fn client_variables(&self) -> Vec<(String, String)> {
        let mut address = self.address;
        if address.ip().is_unspecified() {
            address.set_ip(Ipv4Addr::LOCALHOST.into());
        }
        let (url, settings) = (format!("http://{address}"), &self.fleet.settings);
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
        let Self { listener, fleet, .. } = self;
        let _stop_on_drop = fleet.stopping.clone().drop_guard();
        fleet.start_timers();
        let routes = control::routes(&fleet)
            .merge(envd::routes())
            .fallback(unknown)
            .method_not_allowed_fallback(unknown)
            .layer(middleware::from_fn_with_state(Arc::clone(&fleet), divert_ports))
            .with_state(Arc::clone(&fleet));
        let listener = listener.tap_io(|connection| drop(connection.set_nodelay(true)));
        let serving = axum::serve(listener, routes).with_graceful_shutdown(fleet.stopping.clone().cancelled_owned());
        let drained = async {
            serving.await.ok();
            fleet.changes.close();
            fleet.changes.wait().await;
        };
        let overdue = async {
            shutdown.await;
            fleet.stopping.cancel();
            tokio::time::sleep(GRACE).await;
        };
        tokio::select! {
            () = drained => {}
            () = overdue => {}
        }
        fleet.close().await
    }
}

impl std::fmt::Debug for Server {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Server")
            .field("address", &self.address)
            .finish_non_exhaustive()
    }
}

async fn unknown(request: Request) -> Failure {
    Failure::unsupported(format!(
        "this server does not offer {} {}",
        request.method(),
        request.uri().path()
    ))
}

/// The sandbox and the port that a request is for: from the host name `PORT-ID.DOMAIN`, or else from the SDK's headers.
pub(crate) fn addressee(headers: &HeaderMap) -> Option<(&str, u16)> {
    let text = |name| headers.get(name)?.to_str().ok();
    let by_name = || {
        let (port, id) = text(HOST.as_str())?.split_once('.')?.0.split_once('-')?;
        Some((id, port.parse().ok()?)).filter(|_| crate::fleet::is_id(id))
    };
    let port = || text(header::SANDBOX_PORT).map_or(Some(ENVD_PORT), |port| port.parse().ok());
    by_name().or_else(|| Some((text(header::SANDBOX_ID)?, port().unwrap_or(0))))
}

async fn divert_ports(State(fleet): State<Arc<Fleet>>, request: Request, next: Next) -> Response {
    match addressee(request.headers()).map(|(id, port)| (id.to_owned(), port)) {
        Some((id, port)) if port != ENVD_PORT => ports::forward(&fleet, &id, port, request).await.into_response(),
        None if request.uri().path() == "/health" => describe(&fleet.settings),
        _ => next.run(request).await,
    }
}

/// Tells sandkit's own client what it cannot assume of E2B's protocol here.
fn describe(settings: &Gateway) -> Response {
    let capabilities: Vec<_> = settings.backend.capabilities().iter().map(Capability::name).collect();
    let facts = [
        (header::ISOLATION, settings.backend.isolation().to_string()),
        (header::CAPABILITIES, capabilities.join(",")),
    ];
    (StatusCode::NO_CONTENT, facts).into_response()
}

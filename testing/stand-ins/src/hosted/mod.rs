//! Mock servers on loopback for Daytona, Vercel and Modal. Each sandbox is a real one on a local backend.

mod daytona;
mod fleet;
mod modal;
mod request;
mod vercel;

use std::collections::BTreeMap;
use std::sync::Arc;

use axum::serve::ListenerExt;
pub use fleet::Fleet;
pub use modal::{Code as GrpcCode, Fault as ModalFault, ModalMock};
use sandkit::backends::{Daytona, Vercel};
use sandkit::{Backend, Registry};

use super::KEY;

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Service {
    Daytona,
    Vercel,
}

pub const SERVICES: [Service; 2] = [Service::Daytona, Service::Vercel];

impl Service {
    pub fn name(self) -> &'static str {
        match self {
            Self::Daytona => "daytona",
            Self::Vercel => "vercel",
        }
    }

    /// The limits of the service's smallest plan.
    pub fn plan(self) -> crate::plan::Plan {
        match self {
            Self::Daytona => crate::plan::Plan::DAYTONA,
            Self::Vercel => crate::plan::Plan::VERCEL,
        }
    }

    /// Starts the service's mock server, and returns the server's URL and state.
    pub async fn start(self) -> (String, Arc<Fleet>) {
        self.start_on(crate::cheap_backend()).await
    }

    /// Like [`start`](Self::start), with the server's sandboxes on `backend`.
    pub async fn start_on(self, backend: &str) -> (String, Arc<Fleet>) {
        let (fleet, listener) = (
            Fleet::new(backend).await,
            tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap(),
        );
        let routes = match self {
            Self::Daytona => axum::Router::new().fallback(daytona::serve),
            Self::Vercel => axum::Router::new().fallback(vercel::serve),
        };
        let url = format!("http://{}", listener.local_addr().unwrap());
        let listener = listener.tap_io(|connection| connection.set_nodelay(true).unwrap());
        tokio::spawn(axum::serve(listener, routes.with_state(Arc::clone(&fleet))).into_future());
        (url, fleet)
    }

    /// The environment variables that point the service's clients at `url`.
    pub fn variables(self, url: &str) -> BTreeMap<&'static str, String> {
        let all = match self {
            Self::Daytona => {
                vec![
                    ("DAYTONA_V2_API_URL", url),
                    ("DAYTONA_API_KEY", KEY),
                    ("DAYTONA_SANDBOX_EVENTS", "0"),
                ]
            }
            Self::Vercel => vec![
                ("SANDKIT_VERCEL_URL", url),
                ("VERCEL_TOKEN", KEY),
                ("VERCEL_TEAM_ID", "team"),
                ("VERCEL_PROJECT_ID", "project"),
                ("VERCEL_TELEMETRY_DISABLED", "1"),
            ],
        };
        all.into_iter().map(|(name, value)| (name, value.to_owned())).collect()
    }

    /// Opens the service's backend with `settings`, for the server at `url`.
    pub async fn client(self, url: &str, settings: &str) -> Backend {
        let mut registry = Registry::new();
        registry.register(Daytona::with_variables(self.variables(url))).unwrap();
        registry.register(Vercel::with_variables(self.variables(url))).unwrap();
        registry.open(&format!("{}?{settings}", self.name())).await.unwrap()
    }
}

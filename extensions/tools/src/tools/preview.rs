//! `preview`.

use std::collections::BTreeMap;
use std::collections::btree_map::Entry;
use std::time::Duration;

use sandkit_core::{Capability, Error, ErrorKind, Preview, Result};
use schemars::JsonSchema;
use serde::Deserialize;
use tokio::sync::Mutex;
use tokio::time::{Instant, sleep};

use super::Tools;
use super::commands::within;
use super::definition::{Effect, Need, Tool};

/// Each is a listener on the host.
const MAX_PREVIEWS: usize = 16;
const MAX_WAIT: u64 = 300;

#[derive(Default)]
pub(super) struct Previews(Mutex<BTreeMap<u16, Preview>>);

/// Wait for a server in the sandbox to listen on a port, and give a URL at which the user can open it. The URL stays
/// the same when the server restarts. From inside the sandbox, use localhost and the port itself.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(super) struct OpenPreview {
    /// The port that the server listens on.
    #[schemars(range(min = 1))]
    port: u16,
    /// How long to wait for the server. Default: 20.
    #[schemars(range(max = MAX_WAIT))]
    wait_seconds: Option<u64>,
}

impl Tool for OpenPreview {
    const NAME: &str = "preview";
    const EFFECT: Effect = Effect::Adds;
    const NEED: Need = Need::Capability(Capability::Ports);

    async fn run(self, tools: &Tools) -> Result<String> {
        let wait = within("wait_seconds", self.wait_seconds, 0..=MAX_WAIT)?.unwrap_or(20);
        let (port, deadline) = (self.port, Instant::now() + Duration::from_secs(wait));
        while let Err(error) = tools.sandbox().dial(port).await {
            if error.kind() != ErrorKind::PortClosed {
                return Err(error);
            } else if Instant::now() >= deadline {
                let last_words = tools
                    .shared
                    .jobs
                    .last_words()
                    .map(|words| format!("\n{words}"))
                    .unwrap_or_default();
                return Err(Error::new(
                    ErrorKind::PortClosed,
                    format!("nothing listens on port {port}{last_words}"),
                )
                .with_fix("`start` the server first, and read its `logs` to see which port it took"));
            }
            sleep(Duration::from_millis(100)).await;
        }
        let mut previews = tools.shared.previews.0.lock().await;
        if previews.len() >= MAX_PREVIEWS && !previews.contains_key(&port) {
            let open: Vec<_> = previews.keys().map(u16::to_string).collect();
            return Err(Error::new(
                ErrorKind::LimitExceeded,
                format!("{MAX_PREVIEWS} previews are open, which is the most"),
            )
            .with_fix(format!("serve on one of their ports: {}", open.join(", "))));
        }
        let url = match previews.entry(port) {
            Entry::Occupied(open) => open.get().url(),
            Entry::Vacant(place) => place.insert(tools.sandbox().expose(port).await?).url(),
        };
        Ok(format!("Port {port} is serving. The user can open it at {url}"))
    }
}

//! The tool `preview`, which gives the user a URL for a server in the sandbox.

use std::collections::BTreeMap;
use std::collections::btree_map::Entry;
use std::time::Duration;

use sandkit_core::{Capability, Error, ErrorKind, Preview, Result};
use schemars::JsonSchema;
use serde::Deserialize;
use tokio::sync::Mutex;
use tokio::time::{Instant, sleep};

use crate::Tools;
use crate::commands::check_range;
use crate::definition::{Effect, Requirement, Tool};

/// Each preview is a listener on the host.
const MAX_PREVIEWS: usize = 16;
const MAX_WAIT_SECONDS: u64 = 300;
const DEFAULT_WAIT_SECONDS: u64 = 20;
const POLL_INTERVAL: Duration = Duration::from_millis(100);

#[derive(Default)]
pub(crate) struct Previews(Mutex<BTreeMap<u16, Preview>>);

/// Wait for a server in the sandbox to listen on a port, and give a URL at which the user can open it. The URL stays
/// the same when the server restarts. From inside the sandbox, use localhost and the port itself.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(crate) struct OpenPreview {
    /// The port that the server listens on.
    #[schemars(range(min = 1))]
    port: u16,
    /// How long to wait for the server. Default: 20.
    #[schemars(range(max = MAX_WAIT_SECONDS))]
    wait_seconds: Option<u64>,
}

impl Tool for OpenPreview {
    const NAME: &str = "preview";
    const EFFECT: Effect = Effect::Adds;
    const REQUIREMENT: Requirement = Requirement::Capabilities(&[Capability::Ports]);
    type Output = String;

    async fn run(self, tools: &Tools) -> Result<String> {
        let wait =
            check_range("wait_seconds", self.wait_seconds, 0..=MAX_WAIT_SECONDS)?.unwrap_or(DEFAULT_WAIT_SECONDS);
        let port = self.port;
        let deadline = Instant::now() + Duration::from_secs(wait);
        while let Err(error) = tools.sandbox().dial(port).await {
            if error.kind() != ErrorKind::PortClosed {
                return Err(error);
            } else if Instant::now() >= deadline {
                let process_report = match tools.shared.processes.report_if_all_ended() {
                    Some(report) => format!("\n{report}"),
                    None => String::new(),
                };
                return Err(Error::new(
                    ErrorKind::PortClosed,
                    format!("nothing listens on port {port}{process_report}"),
                )
                .with_fix("`start` the server first, and read its `logs` to see which port it took"));
            }
            sleep(POLL_INTERVAL).await;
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
            Entry::Vacant(entry) => entry.insert(tools.sandbox().expose(port).await?).url(),
        };
        Ok(format!("Port {port} is serving. The user can open it at {url}"))
    }
}

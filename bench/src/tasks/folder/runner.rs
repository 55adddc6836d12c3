//! The operations that a run of a task is made of. sandkit has one implementation, and Docker's command line another.

use std::path::Path;
use std::time::{Duration, Instant};

use sandkit_core::driver::async_trait;
use sandkit_core::{HealthCheck, Outcome, Result};
use sandkit_support::Backoff;

use super::definition::Script;
use super::project::Project;
use crate::check_failed;
use crate::tasks::PhaseClock;
use crate::workload::excerpt;

/// Docker's defaults, which Harbor shares but for the interval.
const DEFAULT_HEALTH_INTERVAL: Duration = Duration::from_secs(30);
const DEFAULT_HEALTH_RETRIES: u32 = 3;
/// The pace of sandkit's own health checks, so that no runner gains by asking more often.
const HEALTH_BACKOFF: Backoff = Backoff::new(Duration::from_millis(10), Duration::from_millis(500));

/// Runs one task's project, again and again. Uploads and scripts go to the main service.
#[async_trait]
pub(super) trait Runner: Send + Sync {
    /// Fetches the images that the project starts from, so that no run pays for a download.
    async fn fetch_images(&mut self, project: &Project<'_>) -> Result<()>;

    /// Builds the images, ends the phase `build`, starts the services and waits until they are healthy.
    async fn start(&mut self, project: &Project<'_>, is_cold: bool, clock: &mut PhaseClock) -> Result<()>;

    /// Copies a host folder's content into `guest_folder`, as root.
    async fn upload(&self, folder: &Path, guest_folder: &str) -> Result<()>;

    async fn run(&self, script: &Script) -> Result<ScriptOutput>;

    /// Ends the services at once, and removes their volumes. Also cleans up after a start that has failed.
    async fn tear_down(&mut self) -> Result<()>;

    /// Removes what the builds have stored.
    async fn remove_builds(&mut self) -> Result<()>;

    /// What the report should say of the runs so far. After a failure, that includes what could explain it.
    fn take_caveats(&mut self, has_failed: bool) -> Vec<String>;
}

pub(super) struct ScriptOutput {
    pub(super) outcome: Outcome,
    pub(super) stdout: String,
    pub(super) stderr: String,
}

/// Repeats `test` until it succeeds, for as long and as often as Docker would with this `timing`.
pub(super) async fn wait_until_healthy<F>(timing: &HealthCheck, test: impl Fn() -> F) -> Result<()>
where
    F: Future<Output = Result<ScriptOutput>>,
{
    let interval = timing.interval.unwrap_or(DEFAULT_HEALTH_INTERVAL);
    let mut retries_left = timing.retries.unwrap_or(DEFAULT_HEALTH_RETRIES);
    let retrying_time = interval.saturating_mul(retries_left);
    let patience = timing.start_period.unwrap_or_default().saturating_add(retrying_time);
    let started = Instant::now();
    let mut backoff = HEALTH_BACKOFF;
    loop {
        let output = test().await?;
        if output.outcome.success() {
            return Ok(());
        }
        retries_left = retries_left.saturating_sub(1);
        if retries_left == 0 && started.elapsed() >= patience {
            let printed = excerpt(&(output.stdout + &output.stderr));
            return Err(check_failed(format!("the health check keeps failing: {printed}")));
        }
        tokio::time::sleep(backoff.next_delay()).await;
    }
}

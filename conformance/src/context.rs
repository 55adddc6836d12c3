//! What a check works with.

use std::fmt::Debug;
use std::path::Path;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use sandkit_core::{
    Backend, Capability, Command, Error, ErrorKind, Event, Events, Filter, Fork, Output, Sandbox, SandboxId,
    SandboxInfo, SnapshotId, SnapshotInfo, SnapshotKind, Spec,
};

use crate::Suite;

/// The label that ties a sandbox to one run of one check.
pub(crate) const RUN_LABEL: &str = "sandkit-conformance";

/// Why a check did not pass.
#[derive(Debug)]
pub(crate) enum Stop {
    Failed(String),
    Skipped(String),
}

pub(crate) type Checked<T = ()> = Result<T, Stop>;

impl<E: std::error::Error> From<E> for Stop {
    #[track_caller]
    fn from(cause: E) -> Self {
        fail(format!("unexpected error: {cause}"))
    }
}

#[track_caller]
pub(crate) fn fail(reason: impl AsRef<str>) -> Stop {
    let (place, reason) = (std::panic::Location::caller(), reason.as_ref());
    let file = Path::new(place.file()).file_name().unwrap_or_default().display();
    Stop::Failed(format!(
        "{} ({file}:{})",
        reason.chars().take(1000).collect::<String>(),
        place.line()
    ))
}

#[track_caller]
pub(crate) fn ensure(holds: bool, otherwise: impl AsRef<str>) -> Checked {
    if holds { Ok(()) } else { Err(fail(otherwise)) }
}

#[track_caller]
pub(crate) fn equal<A: PartialEq<B> + Debug, B: Debug>(actual: A, expected: B) -> Checked {
    if actual == expected {
        Ok(())
    } else {
        Err(fail(format!("expected {expected:?}, and got {actual:?}")))
    }
}

#[track_caller]
pub(crate) fn refused<T>(attempt: sandkit_core::Result<T>, kind: ErrorKind) -> Checked<Error> {
    match attempt {
        Err(error) if error.kind() == kind => Ok(error),
        Err(error) => Err(fail(format!("expected the error {kind:?}, and got {error:?}"))),
        Ok(_) => Err(fail(format!("expected the error {kind:?}, and the call succeeded"))),
    }
}

#[track_caller]
pub(crate) fn succeeded(output: Output) -> Checked<String> {
    if output.success() {
        Ok(output.stdout_text().into_owned())
    } else {
        Err(fail(format!("a command failed: {output:?}")))
    }
}

/// The stdout of a shell line that must succeed.
pub(crate) async fn run(sandbox: &Sandbox, line: &str) -> Checked<String> {
    let output = sandbox.exec(Command::shell(line)).await?;
    ensure(output.success(), format!("`{line}` failed: {output:?}"))?;
    Ok(output.stdout_text().into_owned())
}

pub(crate) async fn holds(sandbox: &Sandbox, line: &str) -> Checked<bool> {
    Ok(sandbox.exec(Command::shell(line)).await?.success())
}

/// Reads stdout until it ends with `text`, and returns all that was read.
pub(crate) async fn read_until(events: &mut Events, text: &str) -> Checked<String> {
    let mut seen = String::new();
    while !seen.ends_with(text) {
        match events.next().await.transpose()? {
            Some(Event::Stdout(data)) => seen += &String::from_utf8_lossy(&data),
            other => return Err(fail(format!("waiting for {text:?} after {seen:?}, got {other:?}"))),
        }
    }
    Ok(seen)
}

/// The rest of stdout, and the outcome.
pub(crate) async fn read_rest(mut events: Events) -> Checked<(Vec<u8>, sandkit_core::Outcome)> {
    let mut stdout = Vec::new();
    loop {
        match events.next().await.transpose()? {
            Some(Event::Stdout(data)) => stdout.extend_from_slice(&data),
            Some(Event::Exit(exit)) => return Ok((stdout, exit.outcome)),
            other => return Err(fail(format!("expected stdout or the exit, and got {other:?}"))),
        }
    }
}

/// Bytes with no period that a lost or repeated chunk could hide in.
pub(crate) fn noise(length: usize) -> Vec<u8> {
    let words = (0..length.div_ceil(8) as u64).map(|index| index.wrapping_mul(0x9e37_79b9_7f4a_7c15).to_le_bytes());
    let mut bytes = words.collect::<Vec<_>>().into_flattened();
    bytes.truncate(length);
    bytes
}

#[derive(Clone)]
pub(crate) struct Context {
    pub(crate) suite: Suite,
    pub(crate) run_id: String,
    made: Arc<Mutex<Made>>,
}

/// What is removed after the check.
#[derive(Default)]
struct Made {
    sandboxes: Vec<Sandbox>,
    snapshots: Vec<SnapshotId>,
}

impl Context {
    pub(crate) fn new(suite: Suite) -> Checked<Self> {
        Ok(Self {
            suite,
            run_id: SandboxId::random("run")?.to_string(),
            made: Arc::default(),
        })
    }

    pub(crate) fn backend(&self) -> &Backend {
        &self.suite.backend
    }

    pub(crate) fn supports(&self, capability: Capability) -> bool {
        self.backend().capabilities().supports(capability)
    }

    /// A time limit, at the suite's scale.
    pub(crate) fn longer(&self, limit: Duration) -> Duration {
        limit.saturating_mul(self.suite.scale.get())
    }

    pub(crate) fn seconds(&self, seconds: u64) -> Duration {
        self.longer(Duration::from_secs(seconds))
    }

    /// A size or a number of rounds, at the suite's scale. Below `least`, the check would prove less.
    pub(crate) fn fewer(&self, usual: usize, least: usize) -> usize {
        if self.suite.is_quick {
            least
        } else {
            (usual / self.suite.scale.get() as usize).max(least)
        }
    }

    /// The default spec, labelled where the backend can.
    pub(crate) fn spec(&self) -> Spec {
        self.labelled(self.suite.image.as_ref().map_or_else(Spec::new, Spec::image))
    }

    pub(crate) fn labelled(&self, spec: Spec) -> Spec {
        if self.supports(Capability::Labels) {
            spec.label(RUN_LABEL, &self.run_id)
        } else {
            spec
        }
    }

    pub(crate) async fn sandbox(&self) -> Checked<Sandbox> {
        Ok(self.spawn(self.spec()).await?)
    }

    /// Spawns a sandbox that is torn down after the check.
    pub(crate) async fn spawn(&self, spec: Spec) -> sandkit_core::Result<Sandbox> {
        self.backend().spawn(spec).await.map(|sandbox| self.adopt(sandbox))
    }

    pub(crate) fn adopt(&self, sandbox: Sandbox) -> Sandbox {
        self.made().sandboxes.push(sandbox.clone());
        sandbox
    }

    /// Takes a snapshot that is deleted after the check.
    pub(crate) async fn snapshot(&self, sandbox: &Sandbox, kind: SnapshotKind) -> sandkit_core::Result<SnapshotInfo> {
        sandbox
            .snapshot(kind)
            .await
            .inspect(|snapshot| self.made().snapshots.push(snapshot.id.clone()))
    }

    pub(crate) async fn restore(&self, snapshot: &SnapshotInfo) -> sandkit_core::Result<Sandbox> {
        self.spawn(self.labelled(Spec::snapshot(snapshot.id.clone()))).await
    }

    pub(crate) async fn fork(
        &self,
        sandbox: &Sandbox,
        count: usize,
        options: Fork,
    ) -> sandkit_core::Result<Vec<Sandbox>> {
        Ok(sandbox
            .fork_with(count, options)
            .await?
            .sandboxes
            .into_iter()
            .map(|clone| self.adopt(clone))
            .collect())
    }

    /// The snapshots that are listed of `source`.
    pub(crate) async fn snapshots_of(&self, source: &Sandbox) -> Checked<Vec<SnapshotId>> {
        let listed = self.backend().snapshots().await?.into_iter();
        Ok(listed
            .filter(|snapshot| snapshot.source.id == *source.id())
            .map(|snapshot| snapshot.id)
            .collect())
    }

    fn made(&self) -> MutexGuard<'_, Made> {
        self.made.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// This check's running sandboxes.
    pub(crate) async fn listed(&self) -> Checked<Vec<SandboxInfo>> {
        Ok(self
            .backend()
            .list(Filter::all().label(RUN_LABEL, &self.run_id))
            .await?)
    }

    /// Waits for `condition`. Checks order events this way, and never by how long something takes.
    pub(crate) async fn until<F: Future<Output = Checked<bool>>>(
        &self,
        what: &str,
        condition: impl Fn() -> F,
    ) -> Checked {
        self.soon(what, async {
            while !condition().await? {
                tokio::time::sleep(Duration::from_millis(50)).await;
            }
            Ok(())
        })
        .await?
    }

    pub(crate) async fn soon<T>(&self, what: &str, work: impl Future<Output = T>) -> Checked<T> {
        // A dead owner's sandboxes end only with their lease.
        let patience = self.longer(self.suite.patience) + self.backend().driver().describe().lease.unwrap_or_default();
        tokio::time::timeout(patience, work)
            .await
            .map_err(|_| Stop::Failed(format!("waited {patience:?} for {what}")))
    }

    pub(crate) async fn clean_up(&self) -> Checked {
        let Made { sandboxes, snapshots } = std::mem::take(&mut *self.made());
        for sandbox in sandboxes {
            sandbox.teardown().await?;
        }
        for snapshot in snapshots {
            match self.backend().delete_snapshot(&snapshot).await {
                Err(error) if error.kind() == ErrorKind::NotFound => {}
                deleted => deleted?,
            }
        }
        Ok(())
    }
}

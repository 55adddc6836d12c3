//! One sandbox that a keeper owns.

use std::io;
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use sandkit_core::driver::async_trait;
use sandkit_core::{Error, ErrorKind, Result, SandboxInfo};
use sandkit_protocol::plan::{Answer, Call, Ending, Status};
use tokio::sync::Mutex;
use tokio::time::timeout;

use super::Keepers;
use super::line::Line;
use crate::{AgentSandbox, Channel, Launched, Record, Saver, gone};

/// A keeper answers at once unless it is stopped.
const ANSWER_LIMIT: Duration = Duration::from_secs(30);
/// How long after a channel breaks its keeper may take to notice.
const ENDING_LIMIT: Duration = Duration::from_secs(5);
/// Removing a large tree takes time.
const TEARDOWN_LIMIT: Duration = Duration::from_secs(600);

pub(super) struct Kept {
    pub(super) keepers: Keepers,
    pub(super) folder: PathBuf,
    pub(super) record: Record,
    pub(super) watch: Mutex<Watch>,
}

/// The connection on which the keeper announces the end. The owner's is the lifeline.
pub(super) struct Watch {
    pub(super) line: Line,
    ending: Option<Ending>,
}

impl Watch {
    /// The next status, or the error that says how the sandbox ended.
    pub(super) async fn status(&mut self) -> Result<Status> {
        if self.ending.is_none() {
            match self.line.receive().await.map_err(unreachable)? {
                Some(Answer::Status(status)) => return Ok(status),
                Some(Answer::Ended(ending)) => self.ending = Some(ending),
                _ => {}
            }
        }
        Err(gone(self.ending.as_ref()))
    }
}

impl Kept {
    pub(super) fn new(keepers: Keepers, record: Record, line: Line) -> Self {
        Self {
            folder: keepers.folder_of(record.id()),
            keepers,
            record,
            watch: Mutex::new(Watch { line, ending: None }),
        }
    }

    async fn ask(&self, call: Call) -> Result<Status> {
        match ask(&self.folder, &call).await? {
            Some((_, status)) => Ok(status),
            None => Err(self.ending().await.unwrap_or_else(|| gone(None))),
        }
    }

    pub(super) async fn remove(&self) -> Result<()> {
        let removed = async {
            match Line::open(&self.folder, &Call::Teardown).await {
                Ok(mut line) => while line.receive().await.map_err(unreachable)?.is_some() {},
                Err(cause) if is_absent(&cause) => {}
                Err(cause) => return Err(unreachable(cause)),
            }
            // The keeper may be dead, still removing, or have failed at it.
            if tokio::fs::try_exists(&self.folder).await.unwrap_or(true) {
                self.keepers.sweep(["--wait".as_ref(), self.folder.as_path()]).await?;
            }
            Ok(())
        };
        timeout(TEARDOWN_LIMIT, removed)
            .await
            .map_err(|elapsed| unreachable(elapsed.into()))?
    }
}

pub(super) fn info_of(record: &Record, status: &Status) -> SandboxInfo {
    record.info(status.expires_at, status.paused, status.network.as_deref())
}

/// Makes a call that a status answers. `None` means that there is no such sandbox.
pub(super) async fn ask(folder: &Path, call: &Call) -> Result<Option<(Line, Status)>> {
    let answered = async {
        let mut line = Line::open(folder, call).await?;
        let Some(Answer::Status(status)) = line.receive().await? else {
            return Ok(None);
        };
        Ok(Some((line, status)))
    };
    match timeout(ANSWER_LIMIT, answered)
        .await
        .unwrap_or_else(|elapsed| Err(io::Error::from(elapsed)))
    {
        Err(cause) if is_absent(&cause) => Ok(None),
        answered => answered.map_err(unreachable),
    }
}

fn is_absent(cause: &io::Error) -> bool {
    use io::ErrorKind::{BrokenPipe, ConnectionRefused, ConnectionReset, NotADirectory, NotFound};
    matches!(
        cause.kind(),
        NotFound | NotADirectory | ConnectionRefused | ConnectionReset | BrokenPipe
    )
}

pub(super) fn unreachable(cause: io::Error) -> Error {
    Error::new(
        ErrorKind::Unreachable,
        format!("cannot reach the sandbox's keeper: {cause}"),
    )
    .with_source(cause)
}

#[async_trait]
impl Launched for Kept {
    async fn channel(&self) -> Result<Channel> {
        match Line::open(&self.folder, &Call::Channel)
            .await
            .and_then(|line| line.stream())
        {
            Ok(stream) => {
                let (reader, writer) = stream.into_split();
                Ok(Channel::new(reader, writer))
            }
            Err(cause) if is_absent(&cause) => Err(self.ending().await.unwrap_or_else(|| gone(None))),
            Err(cause) => Err(unreachable(cause)),
        }
    }

    async fn ending(&self) -> Option<Error> {
        timeout(ENDING_LIMIT, async { self.watch.lock().await.status().await.err() })
            .await
            .ok()?
    }

    async fn info(&self) -> Result<SandboxInfo> {
        self.ask(Call::Status)
            .await
            .map(|status| info_of(&self.record, &status))
    }

    async fn extend(&self, _: &AgentSandbox, remaining: Duration) -> Result<SystemTime> {
        Ok(self.ask(Call::Extend(remaining)).await?.expires_at)
    }

    async fn mark_paused(&self, paused: bool) -> Result<()> {
        self.ask(Call::MarkPaused(paused)).await.map(drop)
    }

    async fn keep_network(&self, network: String) -> Result<()> {
        self.ask(Call::SetNetwork(network)).await.map(drop)
    }

    async fn is_halted(&self) -> bool {
        matches!(
            ask(&self.folder, &Call::Status).await,
            Ok(Some((_, Status { halted: true, .. })))
        )
    }

    fn saver(&self) -> Option<&dyn Saver> {
        Some(self)
    }

    async fn teardown(&self, _: &AgentSandbox) -> Result<()> {
        self.remove().await
    }
}

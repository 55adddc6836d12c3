//! The requests that a client makes of one keeper.

use std::fmt;
use std::os::fd::BorrowedFd;
use std::path::{Path, PathBuf};
use std::time::Duration;

use sandkit_core::{Error, Result};
use sandkit_protocol::fd_message;
use sandkit_protocol::plan::{EndReason, KeeperRequest, KeeperResponse, LaunchPlan, Status};
use sandkit_support::LogFailure;
use tokio::net::UnixStream;
use tokio::sync::Mutex;
use tokio::time::timeout;

use super::checkpoint::OpenCheckpoint;
use super::connection::{KeeperConnection, means_no_keeper, unreachable_error};
use super::error::KeeperError;
use super::folder::KeeperFolder;
use super::program::Program;
use crate::log_tail::{LOG_FILE, tail_of};

/// How long after a channel breaks the keeper may take to announce the sandbox's end.
const ANNOUNCEMENT_TIMEOUT: Duration = Duration::from_secs(5);
/// Long enough to remove a large tree of files.
const TEARDOWN_TIMEOUT: Duration = Duration::from_secs(600);

/// A client's handle on one keeper. Dropping the owner's handle ends the sandbox, unless the sandbox is detached.
pub struct KeeperHandle {
    program: Program,
    folder: PathBuf,
    control: Mutex<ControlConnection>,
}

/// The connection on which the keeper announces the sandbox's end. For the owner, this is the owner socket.
struct ControlConnection {
    connection: KeeperConnection,
    end_reason: Option<EndReason>,
}

impl ControlConnection {
    /// The keeper's next status, or the error that says how the sandbox in `folder` ended. Safe to cancel.
    async fn next_status(&mut self, folder: &Path) -> Result<Status, KeeperError> {
        if self.end_reason.is_none() {
            match self.connection.receive().await.map_err(unreachable_error)? {
                Some(KeeperResponse::Status(status)) => return Ok(status),
                Some(KeeperResponse::Ended(reason)) => self.end_reason = Some(reason),
                _ => {}
            }
        }
        if let Some(reason) = &self.end_reason {
            return Err(KeeperError::announced(reason));
        }
        // The keeper was killed or has panicked. Its log stays until a sweep removes the folder.
        let log = tokio::fs::read(folder.join(LOG_FILE)).await.unwrap_or_default();
        Err(KeeperError::Ended {
            reason: None,
            log_tail: tail_of(&log),
        })
    }
}

impl KeeperHandle {
    pub(super) fn new(program: Program, folder: PathBuf, connection: KeeperConnection) -> Self {
        let control = Mutex::new(ControlConnection {
            connection,
            end_reason: None,
        });
        Self {
            program,
            folder,
            control,
        }
    }

    /// The sandbox's folder.
    pub fn folder(&self) -> &Path {
        &self.folder
    }

    /// For the owner: sends the launch plan with its file descriptor, and waits until the keeper has started the runtime.
    pub async fn send_plan(&self, plan: &LaunchPlan, attached_fd: Option<BorrowedFd<'_>>) -> Result<(), KeeperError> {
        let mut control = self.control.lock().await;
        let json =
            serde_json::to_vec(plan).map_err(|cause| Error::io("cannot encode the sandbox's plan", cause.into()))?;
        let mut socket = control.connection.stream().map_err(unreachable_error)?;
        // Sending fails only if the keeper has exited, and then the missing status says why.
        fd_message::send(&mut socket, &json, attached_fd.as_slice()).await.ok();
        drop(socket);
        control.next_status(&self.folder).await?;
        Ok(())
    }

    /// For the owner: gives the keeper the sandbox's descriptor, after which other clients can find the sandbox.
    pub async fn publish(&self, descriptor: String) -> Result<Status, KeeperError> {
        let mut control = self.control.lock().await;
        // Sending fails only if the keeper has exited, and then the missing status says why.
        control.connection.send(&KeeperRequest::Publish(descriptor)).await.ok();
        control.next_status(&self.folder).await
    }

    /// For the owner: lets the sandbox outlive this handle. Nothing is awaited after the request is sent.
    pub async fn detach(&self) -> Result<()> {
        let control = self.control.lock().await;
        control
            .connection
            .send_now(&KeeperRequest::Detach)
            .map_err(unreachable_error)
    }

    /// Makes a request that the keeper answers with the sandbox's status.
    pub async fn request(&self, request: KeeperRequest) -> Result<Status, KeeperError> {
        match KeeperConnection::request_status(&self.folder, &request).await? {
            Some((_, status)) => Ok(status),
            None => Err(self.explain_absence().await),
        }
    }

    /// The sandbox's status, or `None` if the keeper is gone. Does not wait to learn why.
    pub async fn status_if_running(&self) -> Result<Option<Status>> {
        KeeperFolder::new(&self.folder).request(&KeeperRequest::Status).await
    }

    /// Asks whether the keeper runs, when the future is awaited. The future does not keep the sandbox alive.
    pub fn is_running(&self) -> impl Future<Output = Result<bool>> + Send + use<> {
        let folder = self.folder.clone();
        async move {
            Ok(KeeperConnection::request_status(&folder, &KeeperRequest::Status)
                .await?
                .is_some())
        }
    }

    /// Opens a byte stream to the agent.
    pub async fn connect_to_agent(&self) -> Result<UnixStream, KeeperError> {
        match KeeperFolder::new(&self.folder).connect_to_agent().await? {
            Some(stream) => Ok(stream),
            None => Err(self.explain_absence().await),
        }
    }

    /// Has the keeper save the runtime's memory.
    pub async fn checkpoint(&self) -> Result<OpenCheckpoint, KeeperError> {
        match OpenCheckpoint::request(&self.folder).await? {
            Some(checkpoint) => Ok(checkpoint),
            None => Err(self.explain_absence().await),
        }
    }

    /// Waits briefly for the keeper to announce the sandbox's end. Returns `None` if the sandbox runs on.
    pub async fn wait_for_end(&self) -> Option<KeeperError> {
        let announcement = async { self.control.lock().await.next_status(&self.folder).await.err() };
        timeout(ANNOUNCEMENT_TIMEOUT, announcement).await.ok()?
    }

    async fn explain_absence(&self) -> KeeperError {
        self.wait_for_end().await.unwrap_or(KeeperError::ENDED)
    }

    /// Ends the sandbox, and waits until all of it is removed. Idempotent.
    pub async fn teardown(&self) -> Result<()> {
        let teardown = async {
            self.request_exit(&KeeperRequest::Teardown)
                .await
                .map_err(unreachable_error)?;
            // The folder is still there if the keeper was killed, is still removing it, or failed to remove it.
            if tokio::fs::try_exists(&self.folder).await.unwrap_or(true) {
                tracing::debug!(folder = ?self.folder, "sweeping the keeper's folder");
                self.program.sweep_after_exit(&self.folder).await?;
            }
            Ok(())
        };
        let outcome = timeout(TEARDOWN_TIMEOUT, teardown).await;
        outcome.map_err(|elapsed| unreachable_error(elapsed.into()))?
    }

    /// Ends a persistent sandbox's processes, and waits until the keeper has exited. Idempotent.
    pub async fn stop(&self) -> Result<()> {
        let stop = async {
            self.request_exit(&KeeperRequest::Stop)
                .await
                .map_err(unreachable_error)?;
            // A keeper that was killed has left its cgroups.
            self.program.sweep(&[&self.folder]).await.map(drop)
        };
        let outcome = timeout(TEARDOWN_TIMEOUT, stop).await;
        outcome.map_err(|elapsed| unreachable_error(elapsed.into()))?
    }

    /// Tears down a sandbox whose start has failed. The caller has the start's error to report, so a failure is logged.
    pub async fn abandon(&self) {
        self.teardown().await.log_failure("remove a sandbox that did not start");
    }

    /// Returns once the keeper has exited, which closes the connection.
    async fn request_exit(&self, request: &KeeperRequest) -> std::io::Result<()> {
        let mut connection = match KeeperConnection::open(&self.folder, request).await {
            Err(cause) if means_no_keeper(&cause) => return Ok(()),
            opened => opened?,
        };
        while connection.receive().await?.is_some() {}
        Ok(())
    }
}

impl fmt::Debug for KeeperHandle {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("KeeperHandle").field(&self.folder).finish()
    }
}

#[cfg(test)]
mod tests {
    use std::io::Write;
    use std::os::unix::net::UnixStream as StdUnixStream;

    use sandkit_protocol::plan::to_line;

    use super::*;
    use crate::log_tail::append_to_report;

    /// How a sandbox in `folder` ended, if its keeper sends `last_answer` and exits.
    async fn end_of(folder: &Path, last_answer: Option<KeeperResponse>) -> (Option<EndReason>, String) {
        let (owner_end, mut keeper_end) = StdUnixStream::pair().unwrap();
        if let Some(answer) = last_answer {
            keeper_end.write_all(&to_line(&answer).unwrap()).unwrap();
        }
        drop(keeper_end);
        let program = Program {
            path: Path::new("unused").into(),
        };
        let handle = KeeperHandle::new(program, folder.into(), KeeperConnection::new(owner_end).unwrap());
        match handle.wait_for_end().await {
            Some(KeeperError::Ended { reason, log_tail }) => (reason, log_tail),
            other => panic!("the sandbox has not ended: {other:?}"),
        }
    }

    #[tokio::test]
    async fn a_killed_keepers_log_is_read_from_its_folder_if_it_is_there() {
        let folder = tempfile::tempdir().unwrap();
        assert!(matches!(end_of(folder.path(), None).await, (None, tail) if tail.is_empty()));
        std::fs::write(folder.path().join(LOG_FILE), "one\ntwo\n").unwrap();
        assert!(matches!(end_of(folder.path(), None).await, (None, tail) if tail == "one | two"));
    }

    #[tokio::test]
    async fn only_a_failure_comes_with_the_logs_tail() {
        let folder = tempfile::tempdir().unwrap();
        std::fs::write(folder.path().join(LOG_FILE), "not read\n").unwrap();
        let report = append_to_report("the runtime ended", "one | two");
        let (reason, tail) = end_of(folder.path(), Some(KeeperResponse::Ended(EndReason::Failed { report }))).await;
        assert!(matches!(reason, Some(EndReason::Failed { report }) if report == "the runtime ended"));
        assert_eq!(tail, "one | two");

        let (reason, tail) = end_of(folder.path(), Some(KeeperResponse::Ended(EndReason::Expired))).await;
        assert!(matches!(reason, Some(EndReason::Expired)) && tail.is_empty());
    }
}

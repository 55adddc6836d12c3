//! Spawns and ends the sandboxes of `run`, `create` and `mcp`, in a workspace if `--workspace` names one. Also saves a
//! detached sandbox's workspace after a command, and before the sandbox is removed.

use std::time::{Duration, SystemTime};

use sandkit::tools::{Checkout, Saved, Seed, WorkspaceClient, WorkspaceManager, WorkspaceNotice, Workspaces};
use sandkit::{Error, ErrorKind, Result, Sandbox, SandboxId, Spec};

use crate::args::WorkspaceArgs;
use crate::backends::{self, BackendChoice};
use crate::{caveats, print};

/// How long before a detached sandbox's lifetime ends its workspace is saved, if a command still runs.
const LAST_SAVE_NOTICE: Duration = Duration::from_secs(10);

/// Reaches sandboxes with the user's backend settings, and prints notices on stderr.
impl WorkspaceClient for &BackendChoice {
    async fn connect(&self, id: &SandboxId) -> Result<Sandbox> {
        BackendChoice::connect(self, id).await
    }

    fn notify(&self, notice: WorkspaceNotice) {
        print::note(notice);
    }
}

/// A new sandbox, with its workspace if it has one.
pub(crate) struct SpawnedSandbox {
    pub(crate) sandbox: Sandbox,
    pub(crate) checkout: Option<Checkout>,
}

impl SpawnedSandbox {
    pub(crate) async fn spawn(choice: &BackendChoice, spec: Spec, args: WorkspaceArgs) -> Result<Self> {
        let backend = backends::recorded(choice.open().await?)?;
        let (sandbox, checkout) = match args.workspace {
            Some(name) => {
                let manager = WorkspaceManager::new(Workspaces::from_env()?, choice);
                let seed = args.workspace_from.map(|location| Seed::from_location(location, None));
                let checkout = manager.spawn(&name, seed, &backend, spec.clone()).await?;
                (checkout.sandbox().clone(), Some(checkout))
            }
            None => (backend.spawn(spec.clone()).await?, None),
        };
        caveats::report(&sandbox, &spec);
        Ok(Self { sandbox, checkout })
    }

    /// Runs `work`, but drops it at the end of the sandbox's lifetime, while the workspace can still be saved.
    pub(crate) async fn within_lifetime(&self, work: impl Future<Output = Result<u8>>) -> Result<u8> {
        let Some(checkout) = &self.checkout else {
            return work.await;
        };
        tokio::select! {
            code = work => code,
            Ok(()) = checkout.wait_for_end_of_lifetime() => {
                let message = format!("the lifetime of {} has ended", self.sandbox.id());
                Err(Error::new(ErrorKind::Gone, message).with_fix("raise --lifetime"))
            }
        }
    }

    /// Ends the sandbox, if one was started. `code` is the exit code of the work done in it, or that work's error.
    pub(crate) async fn end_after(spawned: Option<Self>, code: Result<u8>) -> Result<u8> {
        let Some(Self { sandbox, checkout }) = spawned else {
            return code;
        };
        let ended = match checkout {
            Some(checkout) => checkout.finish().await.and_then(|saved| require_complete(&saved)),
            None => sandbox.teardown().await,
        };
        if let (Err(work_error), Err(_)) = (&code, &ended) {
            print::note(work_error);
        }
        ended.and(code)
    }
}

/// Saves the workspace that a detached sandbox holds, if it holds one.
pub(crate) async fn save(sandbox: &Sandbox) -> Result<()> {
    let Some(workspaces) = workspaces_if_home_exists() else {
        return Ok(());
    };
    match workspaces.save_if_held(sandbox).await? {
        Some(saved) if !saved.is_complete || saved.is_emptied => require_complete(&saved),
        _ => Ok(()),
    }
}

/// Runs `work` in a detached sandbox, and saves its workspace afterwards. If the sandbox's lifetime is about to end
/// first, saves then too.
pub(crate) async fn save_after(sandbox: &Sandbox, work: impl Future<Output = Result<u8>>) -> Result<u8> {
    // A save that has begun may finish, since there may be no time for another.
    let saving = tokio::sync::Mutex::new(());
    let save_before_expiry = async {
        let workspaces = workspaces_if_home_exists()?;
        workspaces.held_by(sandbox.id()).await.ok()??;
        loop {
            let expires_at = sandbox.info().await.ok()?.expires_at;
            let remaining = expires_at.duration_since(SystemTime::now()).ok()?;
            tokio::time::sleep(remaining - LAST_SAVE_NOTICE.min(remaining / 2)).await;
            let in_progress = saving.lock().await;
            if let Err(error) = save(sandbox).await {
                print::note(error);
            }
            drop(in_progress);
            // The sandbox outlives this wait only if its lifetime was extended.
            tokio::time::sleep(expires_at.duration_since(SystemTime::now()).unwrap_or_default()).await;
        }
    };
    let work_and_any_save = async {
        let code = work.await;
        drop(saving.lock().await);
        code
    };
    let code = tokio::select! {
        code = work_and_any_save => code?,
        Some(never) = save_before_expiry => never,
    };
    save(sandbox).await.map(|()| code)
}

/// Tears a sandbox down, unless that would lose its workspace's changes.
pub(crate) async fn remove(choice: &BackendChoice, id: &SandboxId) -> Result<()> {
    let Some(workspaces) = workspaces_if_home_exists() else {
        return choice.connect(id).await?.teardown().await;
    };
    let saved = WorkspaceManager::new(workspaces, choice).teardown_sandbox(id).await?;
    saved.as_ref().map_or(Ok(()), require_complete)
}

/// Without a home folder there are no workspaces. That is no error, since a hosted sandbox needs no home.
fn workspaces_if_home_exists() -> Option<Workspaces> {
    Workspaces::from_env().ok()
}

/// Names each path that a save left out, and fails if any of them has content.
pub(crate) fn require_complete(saved: &Saved) -> Result<()> {
    for path in &saved.left_out {
        // Only the work folder itself is named by an absolute path.
        let reason = if path.is_absolute() {
            "no folder is there any more"
        } else {
            "it is unreadable, too large, a socket, a pipe or a device"
        };
        print::note(format_args!("{path} was not saved: {reason}"));
    }
    if saved.is_emptied {
        print::note(format_args!(
            "the work folder has no files, so neither has version {}; `sandkit workspaces rollback NAME` undoes that",
            saved.version.number
        ));
    }
    if saved.is_complete {
        return Ok(());
    }
    let fix = match &saved.recovery_snapshot {
        Some(id) => {
            format!(
                "the snapshot {id} has the sandbox's files: open it with `sandkit create --from {id} --workdir /`, \
             and `--user 0` to read them all"
            )
        }
        None => "they are still in the sandbox: make them readable, or move them out of the work folder".into(),
    };
    let message = format!(
        "version {} of the workspace lacks those files' changes",
        saved.version.number
    );
    Err(Error::new(ErrorKind::Other, message).with_fix(fix))
}

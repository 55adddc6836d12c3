//! Spawns and ends the sandboxes of `run`, `create` and `mcp`, in a workspace if `--workspace` names one. Also saves a
//! detached sandbox's workspace after a command, and before the sandbox is removed.

use std::time::{Duration, Instant, SystemTime};

use sandkit::internal::tear_down_by;
use sandkit::tools::internal::recovery_fix;
use sandkit::tools::{Checkout, Saved, Seed, WorkspaceClient, WorkspaceManager, WorkspaceNotice, Workspaces};
use sandkit::{Backend, Error, ErrorKind, Result, Sandbox, SandboxId, Spec};

use crate::args::WorkspaceArgs;
use crate::backends::{self, BackendChoice};
use crate::{build, caveats, names, print};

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
        Self::spawn_on(&backends::recorded(choice.open().await?)?, choice, spec, args).await
    }

    pub(crate) async fn spawn_on(
        backend: &Backend,
        choice: &BackendChoice,
        spec: Spec,
        args: WorkspaceArgs,
    ) -> Result<Self> {
        let _name = names::reserve(choice, &spec).await?;
        let spec = build::with_built_image(backend, spec).await?;
        let (sandbox, checkout) = match args.workspace {
            Some(name) => {
                let manager = WorkspaceManager::new(Workspaces::from_env()?, choice);
                let mut seed = args.workspace_from.map(|location| Seed::from_location(location, None));
                if args.workspace_history {
                    seed = seed.map(Seed::with_history);
                }
                let checkout = manager.spawn(&name, seed, backend, spec.clone()).await?;
                (checkout.sandbox().clone(), Some(checkout))
            }
            None => (backend.spawn(spec.clone()).await?, None),
        };
        caveats::report(&sandbox, &spec);
        Ok(Self { sandbox, checkout })
    }

    /// Makes the last save's version name `call`.
    pub(crate) fn for_call(self, call: &str) -> Self {
        Self {
            checkout: self.checkout.map(|checkout| checkout.for_call(call)),
            ..self
        }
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
        Self::end_by(spawned, code, None).await
    }

    /// Like [`end_after`](Self::end_after), for a process that must exit by `deadline`.
    pub(crate) async fn end_by(spawned: Option<Self>, code: Result<u8>, deadline: Option<Instant>) -> Result<u8> {
        let Some(Self { sandbox, checkout }) = spawned else {
            return code;
        };
        let ended = match (checkout, deadline) {
            (Some(checkout), Some(deadline)) => checkout
                .finish_by(deadline)
                .await
                .and_then(|saved| require_complete(&saved)),
            (Some(checkout), None) => checkout.finish().await.and_then(|saved| require_complete(&saved)),
            (None, _) => tear_down_by(&sandbox, deadline).await,
        };
        if let (Err(work_error), Err(_)) = (&code, &ended) {
            print::note(work_error);
        }
        ended.and(code)
    }
}

/// Saves the workspace that a detached sandbox holds, if it holds one. A new version names `call`.
pub(crate) async fn save(sandbox: &Sandbox, call: &str) -> Result<()> {
    let Some(workspaces) = workspaces_if_home_exists() else {
        return Ok(());
    };
    match workspaces.save_if_held_after(sandbox, call).await? {
        Some(saved) if !saved.is_complete || saved.is_emptied => require_complete(&saved),
        _ => Ok(()),
    }
}

/// Runs `work` in a detached sandbox, and saves its workspace afterwards. If the sandbox's lifetime is about to end
/// first, saves then too.
pub(crate) async fn save_after(sandbox: &Sandbox, call: &str, work: impl Future<Output = Result<u8>>) -> Result<u8> {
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
            if let Err(error) = save(sandbox, call).await {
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
    save(sandbox, call).await.map(|()| code)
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
        if let Some(reason) = saved.why_left_out(path) {
            print::note(format_args!("{path} was not saved: {reason}"));
        }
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
        Some(id) => recovery_fix(id),
        None => "they are still in the sandbox: make them readable, or move them out of the work folder".into(),
    };
    let message = format!(
        "version {} of the workspace lacks those files' changes",
        saved.version.number
    );
    Err(Error::new(ErrorKind::Other, message).with_fix(fix))
}

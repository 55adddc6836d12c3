//! Spawns and ends the sandboxes of `run`, `create` and `mcp`, in a workspace if `--workspace` names one. Also saves a
//! detached sandbox's workspace after a command, and before the sandbox is removed.

use sandkit::tools::{Checkout, Saved, Seed, WorkspaceClient, WorkspaceManager, WorkspaceNotice, Workspaces};
use sandkit::{Result, Sandbox, SandboxId, Spec};

use crate::args::WorkspaceArgs;
use crate::backends::{self, BackendChoice};
use crate::{caveats, print};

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

    /// Ends the sandbox, if one was started. `code` is the exit code of the work done in it, or that work's error.
    pub(crate) async fn end_after(spawned: Option<Self>, code: Result<u8>) -> Result<u8> {
        let Some(Self { sandbox, checkout }) = spawned else {
            return code;
        };
        let ended = match checkout {
            Some(checkout) => checkout.finish().await.map(|saved| report_left_out(&saved)),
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
    if let Some(workspaces) = workspaces_if_home_exists() {
        workspaces.save_if_held(sandbox).await?;
    }
    Ok(())
}

/// Tears a sandbox down, unless that would lose its workspace's changes.
pub(crate) async fn remove(choice: &BackendChoice, id: &SandboxId) -> Result<()> {
    let Some(workspaces) = workspaces_if_home_exists() else {
        return choice.connect(id).await?.teardown().await;
    };
    if let Some(saved) = WorkspaceManager::new(workspaces, choice).teardown_sandbox(id).await? {
        report_left_out(&saved);
    }
    Ok(())
}

/// Without a home folder there are no workspaces. That is no error, since a hosted sandbox needs no home.
fn workspaces_if_home_exists() -> Option<Workspaces> {
    Workspaces::from_env().ok()
}

pub(crate) fn report_left_out(saved: &Saved) {
    for path in &saved.left_out {
        print::note(format_args!(
            "{path} was not saved: it is unreadable, too large, a socket, a pipe or a device"
        ));
    }
}

//! Takes the place of `checkout.rs` in a build without the feature `workspaces`.

use sandkit::{Result, Sandbox, SandboxId, Spec};

use crate::args::WorkspaceArgs;
use crate::backends::{self, BackendChoice};
use crate::{caveats, features, names, print};

/// A new sandbox.
pub(crate) struct SpawnedSandbox {
    pub(crate) sandbox: Sandbox,
}

impl SpawnedSandbox {
    pub(crate) async fn spawn(choice: &BackendChoice, spec: Spec, args: WorkspaceArgs) -> Result<Self> {
        if args.workspace.is_some() {
            return Err(features::fall_back_or_refuse("the flag --workspace", "workspaces"));
        }
        let backend = backends::recorded(choice.open().await?)?;
        let _name = names::reserve(choice, &spec).await?;
        let spec = crate::build::with_built_image(&backend, spec).await?;
        let sandbox = backend.spawn(spec.clone()).await?;
        caveats::report(&sandbox, &spec);
        Ok(Self { sandbox })
    }

    /// Changes nothing, since this build makes no version that could name the call.
    pub(crate) fn for_call(self, _call: &str) -> Self {
        self
    }

    /// Runs `work`, since this build has no workspace to save before the lifetime ends.
    pub(crate) async fn within_lifetime(&self, work: impl Future<Output = Result<u8>>) -> Result<u8> {
        work.await
    }

    /// Tears the sandbox down, if one was started. `code` is the result of the work in that sandbox.
    pub(crate) async fn end_after(spawned: Option<Self>, code: Result<u8>) -> Result<u8> {
        let Some(Self { sandbox }) = spawned else {
            return code;
        };
        match (code, sandbox.teardown().await) {
            (Err(work_error), Err(teardown_error)) => {
                print::note(work_error);
                Err(teardown_error)
            }
            (code, teardown) => teardown.and(code),
        }
    }
}

/// Does nothing, since this build has no workspace to save.
pub(crate) async fn save(_: &Sandbox, _call: &str) -> Result<()> {
    Ok(())
}

/// Only runs `work`.
pub(crate) async fn save_after(_: &Sandbox, _call: &str, work: impl Future<Output = Result<u8>>) -> Result<u8> {
    work.await
}

/// Tears a sandbox down.
pub(crate) async fn remove(choice: &BackendChoice, id: &SandboxId) -> Result<()> {
    choice.connect(id).await?.teardown().await
}

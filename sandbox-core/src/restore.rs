//! Starts a sandbox from a snapshot or an archive.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::archive::{Archive, Contents};
use crate::choice::Driver;
use crate::driver::{FindSnapshotRequest, Layer, Origin};
use crate::spec::Source;
use crate::{
    Backend, Command, Error, ErrorKind, GuestPath, Result, Sandbox, SandboxInfo, Shell, SnapshotId, SnapshotKind, Spec,
};

/// How commands run in a sandbox. It travels with the files, and grants nothing.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub(crate) struct Habits {
    pub(crate) image: String,
    pub(crate) env: BTreeMap<String, String>,
    pub(crate) user: String,
    pub(crate) workdir: GuestPath,
    pub(crate) shell: Shell,
    pub(crate) after_restore: Option<String>,
}

impl Habits {
    pub(crate) fn of(info: &SandboxInfo) -> Self {
        let SandboxInfo {
            image,
            env,
            user,
            workdir,
            shell,
            after_restore,
            ..
        } = info.clone();
        Self {
            image,
            env,
            user,
            workdir,
            shell,
            after_restore,
        }
    }
}

/// Tears a sandbox down, even a detached one, unless it reaches its caller.
#[derive(Debug)]
pub struct Unclaimed(Sandbox, bool);

impl Unclaimed {
    /// Guards `sandbox`.
    pub fn new(sandbox: Sandbox) -> Self {
        Self(sandbox, false)
    }

    /// Hands it over.
    pub fn claim(mut self) -> Sandbox {
        self.1 = true;
        self.0.clone()
    }
}

impl Drop for Unclaimed {
    fn drop(&mut self) {
        if let (Self(sandbox, false), Ok(runtime)) = (&*self, tokio::runtime::Handle::try_current()) {
            let sandbox = sandbox.clone();
            runtime.spawn(async move { sandbox.teardown().await });
        }
    }
}

impl Backend {
    pub(crate) async fn restore(&self, source: Source, spec: Spec) -> Result<Sandbox> {
        match source {
            Source::Snapshot(id) => {
                self.with_driver(self.holder_of(&id).await?)
                    .restore_snapshot(id, spec)
                    .await
            }
            Source::Archive(path) => self.restore_archive(Archive::open(path).await?, spec).await,
        }
    }

    /// The driver that took `id`, or else the preferred one, which may be able to read it.
    pub(crate) async fn holder_of(&self, id: &SnapshotId) -> Result<Driver> {
        self.named(id.backend()).await.unwrap_or_else(|| Ok(self.driver()))
    }

    async fn restore_snapshot(&self, id: SnapshotId, spec: Spec) -> Result<Sandbox> {
        self.capabilities()
            .require(SnapshotKind::Files.capability(), "`snapshot`")?;
        let snapshot = self
            .driver()
            .find_snapshot(FindSnapshotRequest::new(id.clone()))
            .await?;
        let kind = if spec.is_files_only() {
            SnapshotKind::Files
        } else {
            snapshot.kind
        };
        if kind == SnapshotKind::Memory && id.backend() != self.name() {
            return Err(Error::new(
                ErrorKind::Unsupported,
                format!("{id} holds memory, which only `{}` can restore", id.backend()),
            )
            .with_fix("set `files_only`"));
        }
        let spec = spec
            .with_habits(Habits::of(&snapshot.source), self)
            .with_powers_of(&snapshot.source);
        finish(
            self.spawn_fresh(spec.with_origin(Origin::Snapshot { id, kind }))
                .await?,
            async { Ok(()) },
        )
        .await
    }

    pub(crate) async fn restore_archive(&self, archive: Archive, spec: Spec) -> Result<Sandbox> {
        let is_image_inherited = spec.get_image().is_none();
        let spec = spec.with_habits(archive.habits.clone(), self);
        match archive.contents {
            Contents::Layer => {
                let layer = Layer::new(archive.files, archive.habits.image, archive.image_id);
                finish(self.spawn_fresh(spec.with_origin(Origin::Layer(layer))).await?, async {
                    Ok(())
                })
                .await
            }
            Contents::Folders { folders } => {
                let flatten = spec.flattens_owners();
                let sandbox = self.spawn_fresh(spec).await?;
                let fill = async {
                    if is_image_inherited {
                        refuse_other_host_files(sandbox.defaults(), &archive.image_id)?;
                    }
                    crate::archive::restore_folders(&sandbox, archive.files, &folders, flatten).await
                };
                finish(sandbox.clone(), fill).await
            }
        }
    }
}

/// An archive may come from anyone. It gets a path on this host as its image only if its maker had those very files.
fn refuse_other_host_files(sandbox: &SandboxInfo, image_id: &str) -> Result<()> {
    if std::path::Path::new(&sandbox.image).is_absolute() && sandbox.image_id != image_id {
        let message = format!(
            "the archive names {:?} as its image, and was made on another base image",
            sandbox.image
        );
        return Err(Error::new(ErrorKind::ImageMismatch, message).with_fix("set `image` to the one that you want"));
    }
    Ok(())
}

/// Completes a restore with `fill` and the hook. If either fails, no sandbox is left.
async fn finish(sandbox: Sandbox, fill: impl Future<Output = Result<()>>) -> Result<Sandbox> {
    let unclaimed = Unclaimed::new(sandbox.clone());
    if let Err(error) = async {
        fill.await?;
        run_hook(&sandbox).await
    }
    .await
    {
        sandbox.teardown().await.ok();
        return Err(error);
    }
    Ok(unclaimed.claim())
}

async fn run_hook(sandbox: &Sandbox) -> Result<()> {
    let Some(line) = &sandbox.defaults().after_restore else {
        return Ok(());
    };
    let output = sandbox
        .exec(Command::shell(line).env("SANDKIT_SANDBOX_ID", sandbox.id().as_str()))
        .await?;
    if output.success() {
        return Ok(());
    }
    let said: String = output.stderr_text().trim().chars().take(2000).collect();
    Err(Error::new(
        ErrorKind::HookFailed,
        format!("the `after_restore` hook {}: {said:?}", output.outcome),
    )
    .with_fix("set `after_restore` to a line that succeeds"))
}

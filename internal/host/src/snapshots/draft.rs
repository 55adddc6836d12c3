//! A snapshot that is being taken.

use std::fs::{self, File};
use std::io::{self, Write};
use std::path::PathBuf;
use std::sync::PoisonError;
use std::time::SystemTime;

use futures_util::TryStreamExt;
use sandkit_core::driver::LayerItem;
use sandkit_core::internal::blocking;
use sandkit_core::{Error, Result, SandboxInfo, SnapshotId, SnapshotInfo, Streamed};
use sandkit_protocol::plan::Transport;

use super::{DESCRIPTION, Description, LAYER, MEMORY, Memory, Snapshots, VERSION, failed_in};
use crate::MemoryTerms;
use crate::record::Facts;

/// The guest decides how many there are.
const MAX_LEFT_OUT: usize = 2000;

/// Removed when dropped, unless it has reached its caller.
pub(crate) struct Draft {
    snapshots: Snapshots,
    id: SnapshotId,
    folder: PathBuf,
    lock: Option<File>,
    description: Description,
}

impl Snapshots {
    pub(crate) async fn begin(&self, source: SandboxInfo, temporary: bool) -> Result<Draft> {
        self.with(move |snapshots| {
            let (id, parent) = (SnapshotId::random(source.id.backend())?, snapshots.folder()?);
            let folder = parent.join(id.as_str());
            let claim = || {
                let parent = File::open(&parent)?;
                parent.lock_shared()?;
                fs::create_dir(&folder)?;
                let lock = File::open(&folder)?;
                lock.lock().map(|()| lock)
            };
            let description = Description {
                version: VERSION,
                source_expires_at: source.expires_at,
                source: Facts::of(source),
                created_at: SystemTime::now(),
                temporary,
                layer_size: 0,
                left_out: Vec::new(),
                memory: None,
            };
            Ok(Draft {
                snapshots: snapshots.clone(),
                id,
                lock: Some(claim().map_err(failed_in(&parent))?),
                folder,
                description,
            })
        })
        .await
    }
}

impl Draft {
    async fn step(mut self, work: impl FnOnce(&mut Self) -> io::Result<()> + Send + 'static) -> Result<Self> {
        blocking(move || match work(&mut self) {
            Ok(()) => Ok(self),
            Err(cause) => Err(Error::io(
                format_args!("cannot write the snapshot in {}", self.folder.display()),
                cause,
            )),
        })
        .await
    }

    pub(crate) async fn with_layer(mut self, mut items: Streamed<LayerItem>) -> Result<Self> {
        let mut batch = Vec::new();
        loop {
            let item = items.try_next().await?;
            let (is_end, left_out) = (item.is_none(), &mut self.description.left_out);
            match item {
                Some(LayerItem::Data(data)) => batch.push(data),
                Some(LayerItem::LeftOut(path)) if left_out.len() < MAX_LEFT_OUT => left_out.push(path),
                _ => {}
            }
            if is_end || batch.len() >= 16 {
                let batch = std::mem::take(&mut batch);
                self = self
                    .step(move |draft| {
                        draft.description.layer_size += batch.iter().map(|data| data.len() as u64).sum::<u64>();
                        let mut file = File::options()
                            .append(true)
                            .create(true)
                            .open(draft.folder.join(LAYER))?;
                        batch.iter().try_for_each(|data| file.write_all(data))
                    })
                    .await?;
            }
            if is_end {
                return Ok(self);
            }
        }
    }

    /// Adds what a runtime saved in `checkpoint`, and the agent's program.
    pub(crate) async fn with_memory(
        self,
        checkpoint: PathBuf,
        agent: Option<PathBuf>,
        terms: MemoryTerms,
        transport: Transport,
    ) -> Result<Self> {
        self.step(move |draft| {
            let (folder, mut files, mut room) = (draft.folder.join(MEMORY), Vec::new(), 0);
            fs::create_dir(&folder)?;
            for source in checkpoint
                .read_dir()?
                .map(|entry| entry.map(|entry| entry.path()))
                .chain(agent.map(Ok))
            {
                let source = source?;
                let name = source.file_name().unwrap_or_default().to_string_lossy().into_owned();
                fs::hard_link(&source, folder.join(&name))
                    .or_else(|_| fs::copy(&source, folder.join(&name)).map(drop))?;
                let found = source.metadata()?;
                room += room_taken(&found);
                files.push((name, found.len()));
            }
            draft.description.memory = Some(Memory {
                terms,
                transport,
                files,
                room,
            });
            Ok(())
        })
        .await
    }

    pub(crate) async fn finish(self) -> Result<SnapshotInfo> {
        let publish = |draft: &mut Self| {
            let scratch = draft.folder.join("description");
            fs::write(&scratch, serde_json::to_vec_pretty(&draft.description)?)?;
            fs::rename(scratch, draft.folder.join(DESCRIPTION))
        };
        let mut draft = self.step(publish).await?;
        // Nothing is awaited from here on, so a cancelled call never leaves a snapshot.
        if let Some(lock) = draft.lock.take().filter(|_| draft.description.temporary) {
            draft
                .snapshots
                .held
                .lock()
                .unwrap_or_else(PoisonError::into_inner)
                .insert(draft.id.clone(), lock);
        }
        Ok(draft.description.info(draft.id.clone()))
    }
}

/// Without its holes.
fn room_taken(file: &fs::Metadata) -> u64 {
    #[cfg(unix)]
    return file.len().min(std::os::unix::fs::MetadataExt::blocks(file) * 512);
    #[cfg(not(unix))]
    file.len()
}

impl Drop for Draft {
    fn drop(&mut self) {
        let (Some(lock), folder) = (self.lock.take(), self.folder.clone()) else {
            return;
        };
        fs::remove_file(folder.join(DESCRIPTION)).ok();
        let remove = move || drop((super::remove(&folder), lock));
        match tokio::runtime::Handle::try_current() {
            Ok(runtime) => drop(runtime.spawn_blocking(remove)),
            Err(_) => remove(),
        }
    }
}

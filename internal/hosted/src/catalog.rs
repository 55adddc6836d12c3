//! A service's snapshots. It keeps nothing about one but its name, so that holds what a list needs.

use std::collections::HashMap;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use bytes::Bytes;
use futures_util::TryStreamExt;
use sandkit_core::driver::{SnapshotRequest, async_trait};
use sandkit_core::{
    Error, ErrorKind, Network, Result, SandboxId, SandboxInfo, SnapshotId, SnapshotInfo, SnapshotKind, Spec, Streamed,
};

use crate::{CleanupGuard, Record, to_the_end};

const MEMORY: char = 'm';
const FILES: char = 'f';
const TEMPORARY: char = 't';
const ESCALATION: char = 's';
const PUBLIC: char = 'p';
const DIRECT: char = 'd';
/// No fork takes this long.
const TEMPORARY_LASTS: Duration = Duration::from_secs(3600);

/// A snapshot as its service has it.
#[derive(Debug)]
pub struct Saved {
    /// What it was saved as.
    pub name: String,
    /// What the service knows it by.
    pub handle: String,
}

/// Where a service keeps snapshots.
#[async_trait]
pub trait Shelf: Send + Sync + 'static {
    /// Anyone's snapshots. The name is a hint.
    fn saved(&self, name: Option<String>) -> Streamed<Saved>;

    /// Returns whether it was there. One that is in use may be [`Unsupported`](ErrorKind::Unsupported).
    async fn discard(&self, saved: &Saved) -> Result<bool>;

    /// Starts it offline, to read its [note](crate::Supervised::note).
    async fn note_in(&self, handle: &str) -> Result<Bytes>;
}

/// The snapshots that sandkit took on one service.
pub struct Catalog {
    backend: &'static str,
    shelf: Box<dyn Shelf>,
    /// The sources of those that this process has taken or looked into.
    sources: Mutex<HashMap<SnapshotId, SandboxInfo>>,
    /// A process sweeps at its first fork.
    has_swept: AtomicBool,
}

fn missing(id: &SnapshotId) -> Error {
    Error::new(ErrorKind::NotFound, format!("there is no snapshot {id}")).with_fix("`sandkit snapshots` lists them")
}

fn is_temporary(id: &SnapshotId) -> bool {
    id.local()
        .split('-')
        .next()
        .is_some_and(|flags| flags.contains(TEMPORARY))
}

/// What its name tells. `None` if sandkit did not take it.
fn decode(backend: &str, name: &str) -> Option<SnapshotInfo> {
    let local = name.strip_prefix(Catalog::PREFIX)?;
    let [flags, micros, source] = local.splitn(3, '-').collect::<Vec<_>>()[..] else {
        return None;
    };
    let mut source = SandboxInfo::new(SandboxId::new(backend, source).ok()?, &Spec::new());
    source.privilege_escalation = flags.contains(ESCALATION);
    let open = [(PUBLIC, Network::Public), (DIRECT, Network::Direct)]
        .into_iter()
        .find(|(flag, _)| flags.contains(*flag));
    source.network = open.map_or(Network::None, |(_, network)| network);
    let kind = if flags.contains(MEMORY) {
        SnapshotKind::Memory
    } else {
        SnapshotKind::Files
    };
    let mut info = SnapshotInfo::new(SnapshotId::new(backend, local).ok()?, kind, source);
    info.created_at = UNIX_EPOCH.checked_add(Duration::from_micros(micros.parse().ok()?))?;
    Some(info)
}

impl Catalog {
    /// Starts each name, with the format's version. The rest is `FLAGS-MICROSECONDS-SOURCE`, which is also the local id.
    pub const PREFIX: &str = "sandkit1-";

    /// For the backend of this name.
    pub fn new(backend: &'static str, shelf: impl Shelf) -> Arc<Self> {
        Arc::new(Self {
            backend,
            shelf: Box::new(shelf),
            sources: Mutex::default(),
            has_swept: false.into(),
        })
    }

    /// What to save it as.
    pub fn name_of(id: &SnapshotId) -> String {
        format!("{}{}", Self::PREFIX, id.local())
    }

    fn sources(&self) -> MutexGuard<'_, HashMap<SnapshotId, SandboxInfo>> {
        self.sources.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Names a snapshot that is about to be taken.
    pub fn enter(self: &Arc<Self>, source: SandboxInfo, request: &SnapshotRequest) -> Result<SnapshotInfo> {
        if request.temporary && !self.has_swept.swap(true, Ordering::Relaxed) {
            let catalog = Arc::clone(self);
            tokio::spawn(async move { catalog.sweep().await });
        }
        let flags = [
            (
                if request.kind == SnapshotKind::Memory {
                    MEMORY
                } else {
                    FILES
                },
                true,
            ),
            (TEMPORARY, request.temporary),
            (ESCALATION, source.privilege_escalation),
            (PUBLIC, source.network == Network::Public),
            (DIRECT, source.network == Network::Direct),
        ];
        let flags: String = flags
            .into_iter()
            .filter_map(|(flag, is_set)| is_set.then_some(flag))
            .collect();
        let micros = SystemTime::now()
            .duration_since(UNIX_EPOCH)
            .unwrap_or_default()
            .as_micros();
        let id = SnapshotId::new(self.backend, &format!("{flags}-{micros}-{}", source.id.local()))?;
        Ok(SnapshotInfo::new(id, request.kind, source))
    }

    /// Runs `save` to its end, and deletes the snapshot if that fails or the caller has left.
    pub async fn keep(
        self: &Arc<Self>,
        entry: SnapshotInfo,
        save: impl Future<Output = Result<()>> + Send + 'static,
    ) -> Result<SnapshotInfo> {
        let (catalog, doomed) = (Arc::clone(self), entry.id.clone());
        let unless_claimed = to_the_end(async move {
            let undo = CleanupGuard::new("clean up", async move { catalog.delete(&doomed).await });
            save.await.map(|()| undo)
        });
        unless_claimed.await?.disarm();
        self.sources().insert(entry.id.clone(), entry.source.clone());
        Ok(entry)
    }

    async fn ours(&self, name: Option<String>) -> Result<Vec<(Saved, SnapshotInfo)>> {
        let ours = |saved: Saved| std::future::ready(Ok(decode(self.backend, &saved.name).map(|info| (saved, info))));
        self.shelf.saved(name).try_filter_map(ours).try_collect().await
    }

    /// Unless this process knows better, a source has only its id, network and privileges.
    pub async fn list(&self) -> Result<Vec<SnapshotInfo>> {
        let listed = self
            .ours(None)
            .await?
            .into_iter()
            .filter(|(_, info)| !is_temporary(&info.id));
        let sources = self.sources();
        let completed = listed.map(|(_, mut info)| {
            info.source = sources.get(&info.id).cloned().unwrap_or(info.source);
            info
        });
        Ok(completed.collect())
    }

    async fn look_up(&self, id: &SnapshotId) -> Result<(Saved, SnapshotInfo)> {
        self.ours(Some(Self::name_of(id)))
            .await?
            .into_iter()
            .find(|(_, info)| info.id == *id)
            .ok_or_else(|| missing(id))
    }

    /// Its handle, and all of its source.
    pub async fn find(&self, id: &SnapshotId) -> Result<(String, SnapshotInfo)> {
        let (saved, mut info) = self.look_up(id).await?;
        let known = self.sources().get(id).cloned();
        info.source = match known {
            Some(source) => source,
            None => {
                // The workload could write the note, so it grants nothing.
                let mut source = Record::parse(&self.shelf.note_in(&saved.handle).await?)?.info(info.source.id);
                (source.network, source.privilege_escalation) = (info.source.network, info.source.privilege_escalation);
                source
            }
        };
        self.sources().insert(id.clone(), info.source.clone());
        Ok((saved.handle, info))
    }

    /// The same, for a sandbox that is to have `image`.
    pub async fn find_on(&self, id: &SnapshotId, image: &str) -> Result<(String, SnapshotInfo)> {
        let (handle, snapshot) = self.find(id).await?;
        if snapshot.source.image != image {
            let message = format!("{id} was taken on the image `{}`, not `{image}`", snapshot.source.image);
            return Err(Error::new(ErrorKind::ImageMismatch, message).with_fix("leave `image` out"));
        }
        Ok((handle, snapshot))
    }

    /// Deletes one.
    pub async fn delete(&self, id: &SnapshotId) -> Result<()> {
        let was_there = match self.shelf.discard(&self.look_up(id).await?.0).await {
            // The clones use it, so it is left to a sweep.
            Err(error) if is_temporary(id) && error.kind() == ErrorKind::Unsupported => true,
            deleted => deleted?,
        };
        self.sources().remove(id);
        if was_there { Ok(()) } else { Err(missing(id)) }
    }

    /// Deletes those of earlier forks, unless their clones still last.
    pub async fn sweep(&self) -> Result<()> {
        for (saved, info) in self.ours(None).await? {
            if is_temporary(&info.id) && info.created_at + TEMPORARY_LASTS < SystemTime::now() {
                match self.shelf.discard(&saved).await {
                    Err(error) if error.kind() != ErrorKind::Unsupported => return Err(error),
                    _ => {}
                }
            }
        }
        Ok(())
    }
}

impl std::fmt::Debug for Catalog {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_tuple("Catalog").field(&self.backend).finish()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_of_version_1_opens_and_any_other_is_passed_over() {
        let info = decode("e2b", "sandkit1-msp-1798203916831762-abc").unwrap();
        assert_eq!(
            (info.id.as_str(), info.kind, is_temporary(&info.id)),
            ("e2b-snap-msp-1798203916831762-abc", SnapshotKind::Memory, false)
        );
        assert_eq!(
            (
                info.source.id.as_str(),
                info.source.network,
                info.source.privilege_escalation
            ),
            ("e2b-abc", Network::Public, true)
        );
        assert!(decode("e2b", "prepared").is_none());
    }
}

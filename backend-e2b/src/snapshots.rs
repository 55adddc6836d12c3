//! Snapshots. E2B keeps nothing about one but its name, so that holds what a list needs.

use std::collections::{BTreeMap, HashMap};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use futures_util::{TryStreamExt, future};
use sandkit_core::driver::SnapshotRequest;
use sandkit_core::{
    Error, ErrorKind, Network, Result, SandboxId, SandboxInfo, SnapshotId, SnapshotInfo, SnapshotKind, Spec,
};
use sandkit_e2b_protocol::control::{Change, Snapshot};
use sandkit_remote::{Supervised, Undo, to_the_end};

use crate::NAME;
use crate::api::Api;
use crate::envd::Envd;
use crate::record::Record;
use crate::remote::Remote;

/// With the format's version. The rest is `FLAGS-MICROSECONDS-SOURCE`, which is also the local id.
const PREFIX: &str = "sandkit1-";
const MEMORY: char = 'm';
const FILES: char = 'f';
const TEMPORARY: char = 't';
const ESCALATION: char = 's';
const PUBLIC: char = 'p';
const DIRECT: char = 'd';
/// No fork takes this long.
const TEMPORARY_LASTS: Duration = Duration::from_secs(3600);

pub(crate) struct Snapshots {
    api: Arc<Api>,
    /// The sources of those that this process has taken or looked into.
    sources: Mutex<HashMap<SnapshotId, SandboxInfo>>,
    /// A process sweeps at its first fork.
    has_swept: AtomicBool,
}

fn name_of(id: &SnapshotId) -> String {
    format!("{PREFIX}{}", id.local())
}

fn missing(id: &SnapshotId) -> Error {
    Error::new(ErrorKind::NotFound, format!("there is no snapshot {id}")).with_fix("`sandkit snapshots` lists them")
}

/// What its name tells, and whether it is temporary. `None` if sandkit did not take it.
fn decode(snapshot: &Snapshot) -> Option<(SnapshotInfo, bool)> {
    let names = snapshot.names.iter().filter_map(|name| name.rsplit('/').next()?.split(':').next());
    let local = names.into_iter().find_map(|name| name.strip_prefix(PREFIX))?;
    let [flags, micros, source] = local.splitn(3, '-').collect::<Vec<_>>()[..] else { return None };
    let mut source = SandboxInfo::new(SandboxId::new(NAME, source).ok()?, &Spec::new());
    source.privilege_escalation = flags.contains(ESCALATION);
    let open =
        [(PUBLIC, Network::Public), (DIRECT, Network::Direct)].into_iter().find(|(flag, _)| flags.contains(*flag));
    source.network = open.map_or(Network::None, |(_, network)| network);
    let kind = if flags.contains(MEMORY) { SnapshotKind::Memory } else { SnapshotKind::Files };
    let mut info = SnapshotInfo::new(SnapshotId::new(NAME, local).ok()?, kind, source);
    info.created_at = UNIX_EPOCH.checked_add(Duration::from_micros(micros.parse().ok()?))?;
    Some((info, flags.contains(TEMPORARY)))
}

impl Snapshots {
    pub(crate) fn new(api: Arc<Api>) -> Arc<Self> {
        Arc::new(Self { api, sources: Mutex::default(), has_swept: false.into() })
    }

    fn sources(&self) -> MutexGuard<'_, HashMap<SnapshotId, SandboxInfo>> {
        self.sources.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub(crate) async fn take(self: &Arc<Self>, remote: &Arc<Remote>, request: SnapshotRequest) -> Result<SnapshotInfo> {
        let (source, has_memory) = (remote.info().await?, request.kind == SnapshotKind::Memory);
        if request.temporary && !self.has_swept.swap(true, Ordering::Relaxed) {
            let snapshots = Arc::clone(self);
            tokio::spawn(async move { snapshots.sweep().await });
        }
        let flags = [
            (if has_memory { MEMORY } else { FILES }, true),
            (TEMPORARY, request.temporary),
            (ESCALATION, source.privilege_escalation),
            (PUBLIC, source.network == Network::Public),
            (DIRECT, source.network == Network::Direct),
        ];
        let flags: String = flags.into_iter().filter_map(|(flag, is_set)| is_set.then_some(flag)).collect();
        let micros = SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default().as_micros();
        let id = SnapshotId::new(NAME, &format!("{flags}-{micros}-{}", remote.id.local()))?;
        let body = Change { name: Some(name_of(&id)), memory: Some(has_memory), ..Change::default() };
        let (snapshots, doomed, remote) = (Arc::clone(self), id.clone(), Arc::clone(remote));
        let unless_claimed = to_the_end(async move {
            let undo = Undo::new(async move { snapshots.delete(&doomed).await });
            save(&remote, &body).await.map(|()| undo)
        });
        unless_claimed.await?.cancel();
        self.sources().insert(id.clone(), source.clone());
        Ok(SnapshotInfo::new(id, request.kind, source))
    }

    /// Unless this process knows better, a source has only its id, network and privileges.
    pub(crate) async fn list(&self) -> Result<Vec<SnapshotInfo>> {
        let listed = self.api.snapshots(None).try_filter_map(|snapshot| future::ok(decode(&snapshot)));
        let listed: Vec<_> = listed
            .try_filter_map(|(info, is_temporary)| future::ok((!is_temporary).then_some(info)))
            .try_collect()
            .await?;
        let sources = self.sources();
        let completed = listed.into_iter().map(|mut info| {
            info.source = sources.get(&info.id).cloned().unwrap_or(info.source);
            info
        });
        Ok(completed.collect())
    }

    /// With the id that E2B knows it by.
    async fn look_up(&self, id: &SnapshotId) -> Result<(String, SnapshotInfo)> {
        let mut named = self.api.snapshots(Some(name_of(id)));
        while let Some(snapshot) = named.try_next().await? {
            if let Some((info, _)) = decode(&snapshot).filter(|(info, _)| info.id == *id) {
                return Ok((snapshot.snapshot_id, info));
            }
        }
        Err(missing(id))
    }

    /// The same, with all of its source.
    pub(crate) async fn find(&self, id: &SnapshotId) -> Result<(String, SnapshotInfo)> {
        let (template, mut info) = self.look_up(id).await?;
        let known = self.sources().get(id).cloned();
        info.source = match known {
            Some(source) => source,
            None => self.look_into(&template, &info.source).await?,
        };
        self.sources().insert(id.clone(), info.source.clone());
        Ok((template, info))
    }

    /// Starts it offline, to read the record inside. The workload could write that, so it grants nothing.
    async fn look_into(&self, template: &str, named: &SandboxInfo) -> Result<SandboxInfo> {
        let record = Record::new(&Spec::new(), template.into(), self.api.config.lease);
        let (remote, kill) = crate::spawn::create(&self.api, template.into(), record, BTreeMap::new()).await?;
        let note =
            Supervised::new(Arc::new(Envd(Arc::clone(&remote))), remote.record.info(remote.id.clone())).note().await;
        kill.run().await;
        let mut source = Record::parse(&note?)?.info(named.id.clone());
        (source.network, source.privilege_escalation) = (named.network.clone(), named.privilege_escalation);
        Ok(source)
    }

    pub(crate) async fn delete(&self, id: &SnapshotId) -> Result<()> {
        let is_temporary = id.local().split('-').next().is_some_and(|flags| flags.contains(TEMPORARY));
        let was_there = match self.api.delete_snapshot(&self.look_up(id).await?.0).await {
            // The clones use it, so it is left to a sweep.
            Err(error) if is_temporary && error.kind() == ErrorKind::Unsupported => true,
            deleted => deleted?,
        };
        self.sources().remove(id);
        if was_there { Ok(()) } else { Err(missing(id)) }
    }

    /// Deletes those of earlier forks, unless their clones still last.
    pub(crate) async fn sweep(&self) -> Result<()> {
        for snapshot in self.api.snapshots(None).try_collect::<Vec<_>>().await? {
            if decode(&snapshot).is_some_and(|(info, is_temporary)| {
                is_temporary && info.created_at + TEMPORARY_LASTS < SystemTime::now()
            }) {
                match self.api.delete_snapshot(&snapshot.snapshot_id).await {
                    Err(error) if error.kind() != ErrorKind::Unsupported => return Err(error),
                    _ => {}
                }
            }
        }
        Ok(())
    }
}

/// E2B saves only a running sandbox, so a paused one runs for that long.
async fn save(remote: &Remote, body: &Change) -> Result<()> {
    let take = async || remote.api.snapshot(remote.id.local(), body).await.map(drop);
    let refusal = match take().await {
        Err(error) if matches!(error.kind(), ErrorKind::NotFound | ErrorKind::AlreadyExists) => {
            remote.explain(error).await
        }
        taken => return taken,
    };
    if refusal.kind() != ErrorKind::Paused {
        return Err(refusal);
    }
    remote.resume().await?;
    let taken = take().await;
    remote.pause().await.and(taken)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_of_version_1_opens_and_any_other_is_passed_over() {
        let named = |name: &str| decode(&Snapshot { snapshot_id: String::new(), names: vec![name.into()] });
        let (info, is_temporary) = named("team/sandkit1-msp-1798203916831762-abc").unwrap();
        assert_eq!(
            (info.id.as_str(), info.kind, is_temporary),
            ("e2b-snap-msp-1798203916831762-abc", SnapshotKind::Memory, false)
        );
        assert_eq!(
            (info.source.id.as_str(), info.source.network, info.source.privilege_escalation),
            ("e2b-abc", Network::Public, true)
        );
        assert!(named("team/prepared").is_none());
    }
}

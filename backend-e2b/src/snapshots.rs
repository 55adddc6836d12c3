//! Snapshots, which E2B keeps as templates.

use std::collections::BTreeMap;
use std::sync::Arc;

use bytes::Bytes;
use futures_util::{StreamExt, TryStreamExt, stream};
use sandkit_core::driver::{SnapshotRequest, async_trait};
use sandkit_core::{ErrorKind, Result, SnapshotInfo, SnapshotKind, Spec, Streamed};
use sandkit_e2b_protocol::control::{Change, Snapshot};
use sandkit_remote::{Catalog, Saved, Shelf, Supervised};

use crate::api::Api;
use crate::envd::Envd;
use crate::record::Record;
use crate::remote::Remote;

pub(crate) struct Templates(pub(crate) Arc<Api>);

#[async_trait]
impl Shelf for Templates {
    fn saved(&self, name: Option<String>) -> Streamed<Saved> {
        // A name comes as `TEAM/NAME:TAG`.
        let each_name = |Snapshot { snapshot_id, names }| {
            stream::iter(names).map(move |name| {
                let name = name
                    .rsplit('/')
                    .next()
                    .and_then(|name| name.split(':').next())
                    .unwrap_or_default();
                Ok(Saved {
                    name: name.into(),
                    handle: snapshot_id.clone(),
                })
            })
        };
        self.0.snapshots(name).map_ok(each_name).try_flatten().boxed()
    }

    async fn discard(&self, saved: &Saved) -> Result<bool> {
        self.0.delete_snapshot(&saved.handle).await
    }

    async fn note_in(&self, handle: &str) -> Result<Bytes> {
        let record = Record::new(&Spec::new(), handle.into(), self.0.config.lease);
        let (remote, kill) = crate::spawn::create(&self.0, handle.into(), record, BTreeMap::new()).await?;
        let note = Supervised::new(
            Arc::new(Envd(Arc::clone(&remote))),
            remote.record.info(remote.id.clone()),
        )
        .note()
        .await;
        kill.run().await;
        note
    }
}

pub(crate) async fn take(
    catalog: &Arc<Catalog>,
    remote: &Arc<Remote>,
    request: SnapshotRequest,
) -> Result<SnapshotInfo> {
    let (source, remote) = (remote.info().await?, Arc::clone(remote));
    let (entry, memory) = (
        catalog.enter(source, &request)?,
        Some(request.kind == SnapshotKind::Memory),
    );
    let body = Change {
        name: Some(Catalog::name_of(&entry.id)),
        memory,
        ..Change::default()
    };
    catalog.keep(entry, async move { save(&remote, &body).await }).await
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

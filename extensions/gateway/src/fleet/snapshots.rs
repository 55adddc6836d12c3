//! Snapshots, which clients use as templates.

use chrono::{DateTime, Utc};
use sandkit_core::{Capability, ErrorKind, Result, SnapshotId, SnapshotKind};
use serde::{Deserialize, Serialize};

use super::{Fleet, Hosted, ID_BYTES, now};
use crate::envd::Started;
use crate::failure::{Answer, Failure};
use crate::keys::{self, Owner};
use crate::store::Stored;

const MAX_PER_KEY: usize = 1000;
const MAX_NAME: usize = 128;

#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Saved {
    file_name: String,
    /// `NAME:TAG`, as clients know it.
    pub(crate) id: String,
    pub(crate) is_named: bool,
    owner: Owner,
    /// The sandbox that it was taken of.
    pub(crate) source: String,
    pub(crate) created_at: DateTime<Utc>,
    pub(super) snapshot: SnapshotId,
    pub(super) commands: Vec<Started>,
}

impl Saved {
    pub(crate) fn answers_to(&self, name: &str) -> bool {
        self.id == tagged(name)
    }
}

impl Stored for Saved {
    const FOLDER: &str = "snapshots";

    fn file_name(&self) -> &str {
        &self.file_name
    }
}

fn tagged(name: &str) -> String {
    let name = name.trim().to_lowercase();
    if name.contains(':') {
        name
    } else {
        format!("{name}:default")
    }
}

impl Hosted {
    /// With the commands that it holds.
    pub(super) async fn snapshot(&self, fleet: &Fleet, kind: SnapshotKind) -> Answer<(SnapshotId, Vec<Started>)> {
        if kind == SnapshotKind::Memory && !fleet.settings.supports(Capability::MemorySnapshot) {
            return Err(Failure::unsupported(format!(
                "this server's backend, {}, lacks the capability `memory_snapshot`: take a snapshot without memory, and create sandboxes from that",
                fleet.settings.backend.name()
            )));
        }
        let taken = self.change(fleet, async {
            let Some(live) = self.live() else { return Ok(None) };
            let id = live.sandbox.snapshot(kind).await?.id;
            Ok(Some((
                id,
                if kind == SnapshotKind::Memory {
                    live.commands.to_store()
                } else {
                    Vec::new()
                },
            )))
        });
        taken
            .await?
            .ok_or_else(|| Failure::conflict("the sandbox is paused without its memory: connect to it first"))
    }
}

impl Fleet {
    pub(crate) async fn snapshots_of(&self, owner: &Owner) -> Vec<Saved> {
        self.snapshots
            .lock()
            .await
            .iter()
            .filter(|saved| saved.owner == *owner)
            .cloned()
            .collect()
    }

    pub(super) async fn saved(&self, owner: &Owner, name: &str) -> Option<Saved> {
        self.snapshots
            .lock()
            .await
            .iter()
            .find(|saved| saved.owner == *owner && saved.answers_to(name))
            .cloned()
    }

    /// A name that is taken moves to the new snapshot.
    pub(crate) async fn save(&self, source: &Hosted, kind: SnapshotKind, name: Option<String>) -> Answer<Saved> {
        let (owner, source_id) = source.read(|record| (record.owner.clone(), record.id.clone()));
        let file_name = keys::random::<ID_BYTES>()?;
        let id = tagged(name.as_deref().unwrap_or(&file_name));
        let is_word = |word: &str| {
            (1..=MAX_NAME).contains(&word.len()) && word.chars().all(|c| c.is_ascii_alphanumeric() || "-_.".contains(c))
        };
        if !id.splitn(2, ':').all(is_word) {
            return Err(Failure::invalid(
                "a snapshot's name is NAME or NAME:TAG, in letters, digits, `-`, `_` and `.`",
            ));
        }
        if self
            .settings
            .templates
            .keys()
            .map(String::as_str)
            .chain(["base"])
            .any(|template| tagged(template) == id)
        {
            return Err(Failure::conflict(format!("{id} names one of this server's templates")));
        }
        if self
            .snapshots_of(&owner)
            .await
            .iter()
            .filter(|other| other.id != id)
            .count()
            >= MAX_PER_KEY
        {
            return Err(Failure::too_many(format!(
                "this key has reached its limit of {MAX_PER_KEY} snapshots"
            )));
        }
        let (snapshot, commands) = source.snapshot(self, kind).await?;
        let is_named = name.is_some();
        let saved = Saved {
            file_name,
            id,
            is_named,
            owner,
            source: source_id,
            created_at: now(),
            snapshot,
            commands,
        };
        if let Err(error) = self.store.save(&saved).await {
            self.discard(&saved.snapshot).await.ok();
            return Err(error.into());
        }
        let mut all = self.snapshots.lock().await;
        let replaced = all
            .iter()
            .position(|other| other.owner == saved.owner && other.id == saved.id);
        all.push(saved.clone());
        if let Some(index) = replaced {
            self.forget(&mut all, index).await?;
        }
        Ok(saved)
    }

    pub(crate) async fn delete_snapshot(&self, owner: &Owner, name: &str) -> Answer<()> {
        let mut all = self.snapshots.lock().await;
        let index = all
            .iter()
            .position(|saved| saved.owner == *owner && saved.answers_to(name));
        Ok(self
            .forget(
                &mut all,
                index.ok_or_else(|| Failure::not_found(format!("snapshot {name:?} not found")))?,
            )
            .await?)
    }

    async fn forget(&self, all: &mut Vec<Saved>, index: usize) -> Result<()> {
        self.discard(&all[index].snapshot).await?;
        self.store.remove(&all.remove(index)).await
    }

    pub(super) async fn discard(&self, snapshot: &SnapshotId) -> Result<()> {
        match self.settings.backend.delete_snapshot(snapshot).await {
            Err(error) if error.kind() != ErrorKind::NotFound => Err(error),
            _ => Ok(()),
        }
    }
}

//! Saves a sandbox whose files are on this host.

use std::process::Stdio;
use std::sync::Arc;

use futures_util::{StreamExt, TryFutureExt, TryStreamExt, stream};
use sandkit_core::driver::{LayerItem, async_trait};
use sandkit_core::{Error, ErrorKind, Result, Streamed};
use sandkit_protocol::layer::{Disk, Job};
use sandkit_protocol::plan::{Answer, CHECKPOINT, Call, to_line};
use sandkit_protocol::wire::{MAX_DATA, Part, Raw, Request};
use tokio::io::AsyncWriteExt;
use tokio_util::io::ReaderStream;

use super::kept::{Kept, unreachable};
use super::line::Line;
use crate::client::{Changes, Checkpoint};
use crate::{AgentSandbox, Launched, Saver, Snapshots, gone, layer_job_outcome, met_vanished_mount};

impl Kept {
    async fn run(&self, job: &Job) -> Result<Streamed<LayerItem>> {
        let mut retries = 0..4;
        loop {
            let mut items = self.start(job).await?.fuse();
            match items.next().await {
                Some(Err(error)) if met_vanished_mount(&error) && retries.next().is_some() => {}
                first => return Ok(stream::iter(first).chain(items).boxed()),
            }
        }
    }

    async fn start(&self, job: &Job) -> Result<Streamed<LayerItem>> {
        let failed = |cause| Error::io("cannot read the sandbox's files", cause);
        let mut command = self.keepers.command_as_root("layer");
        // Its pipes end it. A bwrap that is killed as it starts leaves a child that waits for ever.
        let mut child = command
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .stderr(Stdio::piped())
            .spawn()
            .map_err(failed)?;
        let (mut stdin, stdout) = child
            .stdin
            .take()
            .zip(child.stdout.take())
            .ok_or_else(|| failed(std::io::ErrorKind::BrokenPipe.into()))?;
        // If this fails the job has ended, and its report says why.
        stdin.write_all(&to_line(job).map_err(failed)?).await.ok();
        // Its stderr is read meanwhile, or a long report would keep it from ever closing stdout.
        let (done, ended) = tokio::sync::oneshot::channel();
        tokio::spawn(async move { done.send(child.wait_with_output().await).ok() });
        let outcome = async move {
            let output = ended.await.map_err(std::io::Error::other).flatten().map_err(failed)?;
            Ok(stream::iter(layer_job_outcome(&output.stderr)?).map(Ok))
        };
        Ok(ReaderStream::with_capacity(stdout, MAX_DATA)
            .map_ok(LayerItem::Data)
            .map_err(failed)
            .chain(outcome.try_flatten_stream())
            .boxed())
    }

    async fn layer(&self, disk: Disk, exact: bool) -> Result<Streamed<LayerItem>> {
        let mounts = self.record.info(std::time::UNIX_EPOCH, false, None).mounts;
        let mounts = mounts
            .into_iter()
            .map(|mount| Ok(LayerItem::LeftOut(mount.guest().clone())));
        let (layer, folder) = (
            self.run(&Job::Changes { disk, exact }).await?,
            Arc::<std::path::Path>::from(&*self.folder),
        );
        // A sandbox that ends meanwhile takes its files along, and what was read is only a part.
        let still_there = async move {
            super::kept::ask(&folder, &Call::Status)
                .await?
                .map(|_| stream::empty())
                .ok_or_else(|| gone(None))
        };
        Ok(stream::iter(mounts)
            .chain(layer)
            .chain(still_there.try_flatten_stream())
            .boxed())
    }
}

#[async_trait]
impl Saver for Kept {
    fn snapshots(&self) -> &Snapshots {
        &self.keepers.snapshots
    }

    async fn changes(&self, agent: &AgentSandbox) -> Result<Changes> {
        let Some(disk) = self.record.disk.clone() else {
            return agent.pack_own(Part::Changes, Vec::new()).await;
        };
        let held = agent.hold(&Request::Hold { checkpoint: None }).await?;
        let given = disk.mounted.iter().cloned().chain([held.home.clone()]).collect();
        let items = self.layer(disk, false).await?.inspect(move |_| {
            let _until_the_end = &held;
        });
        Ok(Changes {
            items: items.boxed(),
            given,
        })
    }

    async fn originals(&self, agent: &AgentSandbox, paths: Vec<Raw>) -> Result<Streamed<LayerItem>> {
        match self.record.disk.clone() {
            Some(disk) => self.run(&Job::Originals { disk, paths }).await,
            None => Ok(agent.pack_own(Part::Image, paths).await?.items),
        }
    }

    async fn checkpoint(&self, agent: &AgentSandbox) -> Result<Checkpoint> {
        let terms = self.record.memory_terms();
        let terms = terms.ok_or_else(|| {
            Error::new(
                ErrorKind::Unsupported,
                "this sandbox was started where memory cannot be saved",
            )
        })?;
        let held = agent
            .hold(&Request::Hold {
                checkpoint: terms.saves,
            })
            .await
            .map_err(|error| match error.kind() {
                ErrorKind::Unsupported => {
                    error.with_fix("wait until it lets go, choose the kind `files`, or upgrade the runtime")
                }
                _ => error,
            })?;
        let mut line = Line::open(&self.folder, &Call::Checkpoint).await.map_err(unreachable)?;
        let transport = match line.receive().await.map_err(unreachable)? {
            Some(Answer::Saved(transport)) => transport,
            None => return Err(self.ending().await.unwrap_or_else(|| gone(None))),
            other => return Err(trouble(other)),
        };
        let files = match self.record.disk.clone() {
            Some(disk) => self.layer(disk, true).await?,
            None => agent.pack_own(Part::Changes, Vec::new()).await?.items,
        };
        let restored = async move {
            let _until_the_end = held;
            line.send(&()).await.ok();
            match line.receive().await.map_err(unreachable)? {
                Some(Answer::Restored) => Ok(()),
                other => Err(trouble(other)),
            }
        };
        let (folder, agent) = (
            self.folder.join(CHECKPOINT),
            terms.agent.as_ref().map(|name| self.folder.join(name)),
        );
        Ok(Checkpoint {
            files,
            folder,
            agent,
            terms,
            transport,
            restored: Box::pin(restored),
        })
    }
}

fn trouble(answer: Option<Answer>) -> Error {
    let Some(Answer::Trouble { report, restarted }) = answer else {
        return gone(None);
    };
    let report = report.replace(char::is_control, " ");
    let kind = if report.to_lowercase().contains("no space left") {
        ErrorKind::StorageFull
    } else {
        ErrorKind::Other
    };
    let state = if restarted {
        "The sandbox has its files, and has lost its processes"
    } else {
        "The sandbox goes on"
    };
    Error::new(
        kind,
        format!("the runtime could not save its memory: {report}. {state}"),
    )
    .with_fix("choose the kind `files`")
}

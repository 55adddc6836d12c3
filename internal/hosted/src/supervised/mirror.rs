//! Makes one sandbox's files the same as another's. Only the differences travel, through this process.

use std::time::Instant;

use bytes::Bytes;
use futures_util::{StreamExt, TryStreamExt, future};
use sandkit_core::{GuestPath, Result, Streamed};

use super::SupervisedDriver;
use super::exec::{OnDrop, RunOptions};
use super::scripts::{script_events, script_request};
use super::source::Script;
use super::transport::ProgramEvent;

const ROOT: &str = "0:0";
/// Bounds the list of mounts, which comes from the sandbox.
const MAX_MOUNT_LIST_BYTES: usize = 1 << 16;

impl SupervisedDriver {
    /// Makes the files of `target` the same as this sandbox's, and returns the mounts that were left out.
    ///
    /// This sandbox's workload is frozen while the changes are read, so that the copy is consistent.
    pub async fn mirror_to(&self, target: &Self) -> Result<Vec<GuestPath>> {
        let started = Instant::now();
        let target_files = target.pipe_through(Script::Survey, None).await?;
        let changes = self.pipe_through(Script::Pack, Some(target_files)).await?;
        let mut apply_stdout = target.pipe_through(Script::Apply, Some(changes)).await?;

        let mut mount_list = Vec::<u8>::new();
        while let Some(chunk) = apply_stdout.try_next().await? {
            let room = MAX_MOUNT_LIST_BYTES - mount_list.len();
            mount_list.extend(chunk.iter().take(room));
        }
        tracing::debug!(
            sandbox = %self.defaults.id,
            to = %target.defaults.id,
            elapsed = ?started.elapsed(),
            "copied the changed files"
        );
        let mounts = mount_list.split(|byte| *byte == b'\0').filter(|path| !path.is_empty());
        Ok(mounts.map(|path| path.to_vec().into()).collect())
    }

    /// Runs `script` as root with `stdin`, and returns its stdout.
    async fn pipe_through(&self, script: Script, stdin: Option<Streamed<Bytes>>) -> Result<Streamed<Bytes>> {
        let options = RunOptions {
            stdin,
            script: Some(script),
            // A kill could leave the workload frozen.
            on_drop: OnDrop::LetFinish,
        };
        let command = script_request(&[], Some(ROOT.into()));
        let execution = self.run_command(command, options).await?;
        let stdout = script_events(execution.events).try_filter_map(|event| match event {
            ProgramEvent::Stdout(data) => future::ok(Some(data)),
            _ => future::ok(None),
        });
        Ok(stdout.boxed())
    }
}

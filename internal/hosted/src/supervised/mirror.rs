//! Makes one sandbox's files the same as another's. Only what differs travels, through this process.

use std::time::Duration;

use bytes::Bytes;
use futures_util::{StreamExt, TryStreamExt, future};
use sandkit_core::{GuestPath, Result, Streamed};

use super::driver::Errand;
use super::files::{command, printed_by};
use super::scripts::Script;
use super::{Printed, Supervised};

const MAX_LEFT_OUT: usize = 1 << 16;

impl Supervised {
    /// Its workload is stopped while the changes are read, so that they are of one moment. Returns the
    /// mounts that were left out.
    pub async fn mirror_to(&self, other: &Self) -> Result<Vec<GuestPath>> {
        let survey = other.as_root(Script::Survey, None).await?;
        let changes = self.as_root(Script::Pack, Some(survey)).await?;
        let printed = other.as_root(Script::Apply, Some(changes)).await?;
        let keep = |mut all: Vec<u8>, data: Bytes| {
            all.extend(data.iter().take(MAX_LEFT_OUT - all.len()));
            future::ok(all)
        };
        let paths = printed.try_fold(Vec::new(), keep).await?;
        Ok(paths
            .split(|byte| *byte == 0)
            .filter(|path| !path.is_empty())
            .map(|path| path.to_vec().into())
            .collect())
    }

    /// It is never killed, which could leave the workload stopped.
    async fn as_root(&self, script: Script, input: Option<Streamed<Bytes>>) -> Result<Streamed<Bytes>> {
        let errand = Errand {
            input,
            is_hidden: true,
            grace: Duration::MAX,
        };
        let printed = printed_by(self.run(command(script, &[], Some("0:0".into())), errand).await?.events);
        let stdout = |printed| {
            future::ok(if let Printed::Stdout(data) = printed {
                Some(data)
            } else {
                None
            })
        };
        Ok(printed.try_filter_map(stdout).boxed())
    }
}

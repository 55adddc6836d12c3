//! Gets a job and its input to a script: in the request if they are small, or else in a file.

use std::collections::BTreeMap;
use std::sync::Arc;

use bytes::Bytes;
use futures_util::{StreamExt, TryStreamExt, stream};
use sandkit_core::{ErrorKind, Result, Streamed};

use super::frames::{fields, frame};
use super::scripts::{PERL, STATE, Script};
use super::{Launch, Printed, Service};
use crate::CleanupGuard;

/// Linux refuses a variable of 128 KiB.
const BYTES_PER_VARIABLE: usize = 60 * 1024;

/// Keys, each with any number of values.
pub(super) struct Job(Vec<Vec<u8>>);

impl Job {
    pub(super) fn new() -> Self {
        Self(Vec::new())
    }

    pub(super) fn with(self, key: &str, value: impl AsRef<[u8]>) -> Self {
        self.with_all(key, [value])
    }

    pub(super) fn with_all(mut self, key: &str, values: impl IntoIterator<Item = impl AsRef<[u8]>>) -> Self {
        self.0
            .extend(values.into_iter().flat_map(|value| [key.into(), value.as_ref().into()]));
        self
    }

    pub(super) fn flag(self, key: &str, is_set: bool) -> Self {
        self.with_all(key, is_set.then_some("1"))
    }

    /// For a small one with no input.
    pub(super) fn inline(self) -> Parcel {
        Parcel::inline(&frame(b'j', &fields(&self.0)))
    }

    /// Takes all of `input` first, so that no script sees half of it.
    pub(super) async fn pack(self, service: &Arc<dyn Service>, input: Option<Streamed<Bytes>>) -> Result<Parcel> {
        let (mut head, mut input) = (
            frame(b'j', &fields(&self.0)).to_vec(),
            input.unwrap_or_else(|| stream::empty().boxed()),
        );
        let (mut overflow, most) = (None, service.manner().inline);
        while head.len() <= most && overflow.is_none() {
            match input.try_next().await? {
                Some(chunk) if head.len() + chunk.len() > most => overflow = Some(chunk),
                Some(chunk) => head.extend_from_slice(&chunk),
                None => return Ok(Parcel::inline(&head)),
            }
        }
        let path = format!("{STATE}/parcel-{}", crate::random_name()?);
        let (holder, doomed) = (Arc::clone(service), path.clone());
        let staged = CleanupGuard::new("clean up", async move { holder.delete(&doomed).await });
        let first = [head.into()].into_iter().chain(overflow).map(Ok);
        service.put(&path, stream::iter(first).chain(input).boxed()).await?;
        Ok(Parcel {
            env: [("SANDKIT_PARCEL_FILE".into(), path)].into(),
            staged: Some(staged),
        })
    }
}

pub(super) struct Parcel {
    env: BTreeMap<String, String>,
    /// Deletes the file, unless a script does.
    staged: Option<CleanupGuard>,
}

impl Parcel {
    /// In variables, since any user can read another's arguments.
    fn inline(content: &[u8]) -> Self {
        let parts = content.chunks(BYTES_PER_VARIABLE).enumerate();
        let env = parts.map(|(index, part)| (format!("SANDKIT_PARCEL_{index}"), hex::encode(part)));
        Self {
            env: env.collect(),
            staged: None,
        }
    }

    pub(super) async fn launch(
        self,
        service: &(impl Service + ?Sized),
        script: Script,
        tag: &str,
        has_stdin: bool,
    ) -> Result<Streamed<Printed>> {
        let Self { mut env, staged } = self;
        // Or Perl would complain of a locale that the image names and lacks.
        env.insert("PERL_BADLANG".into(), "0".into());
        let is_text_only = service.manner().is_text_only;
        let source = if is_text_only {
            script.printing_text()
        } else {
            script.text()
        };
        let launch = Launch {
            program: PERL,
            args: vec!["-e".into(), source],
            env,
            tag: tag.into(),
            has_stdin,
        };
        let launched = service.launch(launch).await;
        if launched
            .as_ref()
            .err()
            .is_none_or(|error| error.kind() == ErrorKind::OutcomeUnknown)
        {
            staged.into_iter().for_each(CleanupGuard::disarm);
        }
        if is_text_only {
            launched.map(super::text::decoded)
        } else {
            launched
        }
    }
}

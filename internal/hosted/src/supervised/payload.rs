//! Gets parameters and stdin to a script: inside the request if they are small, and otherwise through a file.
//!
//! A *payload* is one `PARAMS` frame followed by the stdin. `payload.pl` reads it.

use std::collections::BTreeMap;
use std::sync::Arc;

use bytes::Bytes;
use futures_util::{StreamExt, TryStreamExt, stream};
use sandkit_core::{ErrorKind, Result, Streamed};
use sandkit_support::CleanupGuard;

use super::base64_output;
use super::frames::{encode_fields, encode_frame, kind};
use super::source::Script;
use super::transport::{ProgramEvent, ProgramRequest, SandboxTransport, StdinMode, cleanup_guard};

pub(super) const PERL: &str = "perl";
/// Where the scripts keep their files. Only root can enter this folder.
const STATE_FOLDER: &str = "/var/lib/sandkit";
/// Hex encoding doubles this, and Linux refuses a variable of 128 KiB.
const MAX_BYTES_PER_VARIABLE: usize = 60 * 1024;

/// A script's parameters: keys, each with any number of values.
pub(super) struct ScriptParams {
    /// Alternates between a key and a value. A key is repeated for each of its values.
    fields: Vec<Vec<u8>>,
}

impl ScriptParams {
    pub(super) fn new() -> Self {
        Self { fields: Vec::new() }
    }

    pub(super) fn with(self, key: &str, value: impl AsRef<[u8]>) -> Self {
        self.with_all(key, [value])
    }

    pub(super) fn with_all(mut self, key: &str, values: impl IntoIterator<Item = impl AsRef<[u8]>>) -> Self {
        for value in values {
            self.fields.push(key.into());
            self.fields.push(value.as_ref().into());
        }
        self
    }

    /// A script tests a flag by whether its key is present.
    pub(super) fn with_flag(self, key: &str, is_set: bool) -> Self {
        if is_set { self.with(key, "1") } else { self }
    }

    /// The payload for parameters that are known to be small. It holds no stdin data.
    pub(super) fn pack_inline(self) -> Payload {
        Payload::inline(&self.into_frame())
    }

    /// The payload for these parameters and `stdin`. Reads all of `stdin` first, so that no script sees only a part.
    pub(super) async fn pack(
        self,
        transport: &Arc<dyn SandboxTransport>,
        stdin: Option<Streamed<Bytes>>,
    ) -> Result<Payload> {
        let max_inline = transport.limits().max_inline_bytes;
        let mut head = self.into_frame().to_vec();
        let mut stdin = stdin.unwrap_or_else(|| stream::empty().boxed());
        let mut overflow = None;
        while head.len() <= max_inline && overflow.is_none() {
            match stdin.try_next().await? {
                Some(chunk) if head.len() + chunk.len() > max_inline => overflow = Some(chunk),
                Some(chunk) => head.extend_from_slice(&chunk),
                None => return Ok(Payload::inline(&head)),
            }
        }
        let already_read = [head.into()].into_iter().chain(overflow).map(Ok);
        Payload::in_file(transport, stream::iter(already_read).chain(stdin).boxed()).await
    }

    fn into_frame(self) -> Bytes {
        encode_frame(kind::PARAMS, &encode_fields(&self.fields))
    }
}

/// A payload that is ready for a script to read.
pub(super) struct Payload {
    /// The variables that hold the payload, or the path of its file.
    env: BTreeMap<String, String>,
    /// Removes the file if no script starts. A script removes the file itself.
    remove_file_on_drop: Option<CleanupGuard>,
    /// The script that a supervisor is to run as its command. It goes in an argument, since it is no secret and a
    /// service may allow far more bytes there than in variables.
    pub(super) command_script: Option<Script>,
}

impl Payload {
    /// Puts `content` in variables rather than arguments, since any user can read another's arguments.
    fn inline(content: &[u8]) -> Self {
        let parts = content.chunks(MAX_BYTES_PER_VARIABLE).enumerate();
        let env = parts.map(|(index, part)| (format!("SANDKIT_PARCEL_{index}"), hex::encode(part)));
        Self {
            env: env.collect(),
            remove_file_on_drop: None,
            command_script: None,
        }
    }

    /// Uploads `content` to a file in the sandbox.
    async fn in_file(transport: &Arc<dyn SandboxTransport>, content: Streamed<Bytes>) -> Result<Self> {
        let path = format!("{STATE_FOLDER}/parcel-{}", crate::random_name()?);
        let remove_file_on_drop = cleanup_guard(transport, "remove the unused input file", {
            let transport = Arc::clone(transport);
            let path = path.clone();
            async move { transport.remove_file(&path).await }
        });
        transport.write_file(&path, content).await?;
        Ok(Self {
            env: [("SANDKIT_PARCEL_FILE".into(), path)].into(),
            remove_file_on_drop: Some(remove_file_on_drop),
            command_script: None,
        })
    }

    /// Starts `script` as root with this payload.
    pub(super) async fn start(
        self,
        transport: &(impl SandboxTransport + ?Sized),
        script: Script,
        tag: &str,
        stdin: StdinMode,
    ) -> Result<Streamed<ProgramEvent>> {
        let Self {
            mut env,
            remove_file_on_drop,
            command_script,
        } = self;
        // Keeps Perl from warning about a locale that the image names but does not have.
        env.insert("PERL_BADLANG".into(), "0".into());
        let is_text_only = transport.limits().is_text_only;
        let source = if is_text_only {
            script.source_with_base64_output()
        } else {
            script.source().into()
        };
        let mut args = vec!["-e".into(), source];
        args.extend(command_script.map(|script| script.source().into()));
        let request = ProgramRequest {
            program: PERL,
            args,
            env,
            tag: tag.into(),
            has_stdin: stdin == StdinMode::Open,
        };
        let start_result = transport.start_program(request).await;
        let may_have_started = match &start_result {
            Ok(_) => true,
            Err(error) => error.kind() == ErrorKind::OutcomeUnknown,
        };
        if may_have_started && let Some(guard) = remove_file_on_drop {
            guard.disarm();
        }
        if is_text_only {
            start_result.map(base64_output::decode)
        } else {
            start_result
        }
    }
}

//! Runs one file script, and reads what it prints.

use std::time::{Duration, UNIX_EPOCH};

use bytes::{Bytes, BytesMut};
use futures_util::{StreamExt, TryStreamExt, stream};

use crate::driver::{Done, ExecRequest, Location, SandboxDriver, Stdin};
use crate::{Entry, Error, ErrorKind, Event, FileKind, Metadata, NotStarted, Outcome, Result, Streamed};

/// Precedes every script. `describe` prints two fields: a line from `stat`, and the link's target, if any.
const SHELL_FUNCTIONS: &str = r#"set -e
fail() { echo "$1" >&2; exit 1; }
present() { [ -e "$1" ] || [ -L "$1" ]; }
folder() { [ -d "$1" ] && [ ! -L "$1" ]; }
enter() { stat -L -- "$1/." >/dev/null; [ -r "$1" ] || fail 'Permission denied'; cd -- "$1"; }
not_special() { [ -f "$1" ] || [ -d "$1" ] || [ ! -e "$1" ] || fail 'Invalid argument'; }
make_parent() { stat -L -- "${1%/*}/." >/dev/null 2>&1 || mkdir -p -- "${1%/*}/."; }
set_owner() { [ -z "$1" ] || chown -h "$1" -- "$2"; }
describe() { stat -c '%f %s %u %g %Y' -- "$1"; printf '\0'; [ ! -L "$1" ] || readlink -n -- "$1"; printf '\0'; }
"#;

/// More than any path or error message.
const MAX_FIELD_BYTES: usize = 64 * 1024;

/// The C library's error messages in the C locale, with which the image's tools end their own.
const STRERROR_KINDS: [(&str, ErrorKind); 11] = [
    ("No such file or directory", ErrorKind::NotFound),
    ("Permission denied", ErrorKind::PermissionDenied),
    ("Operation not permitted", ErrorKind::PermissionDenied),
    ("Not a directory", ErrorKind::NotAFolder),
    ("Is a directory", ErrorKind::IsAFolder),
    ("Directory not empty", ErrorKind::FolderNotEmpty),
    ("File exists", ErrorKind::AlreadyExists),
    ("Read-only file system", ErrorKind::ReadOnly),
    ("No space left on device", ErrorKind::StorageFull),
    ("File name too long", ErrorKind::InvalidInput),
    ("Invalid argument", ErrorKind::InvalidInput),
];

// The file types in Linux's `st_mode`, whatever system the client runs on.
const S_IFMT: u32 = 0o170_000;
const S_IFREG: u32 = 0o100_000;
const S_IFDIR: u32 = 0o040_000;
const S_IFLNK: u32 = 0o120_000;

/// A shell script whose `$1` is a path.
pub(super) struct Script(ExecRequest);

impl Script {
    pub(super) fn new(at: &Location, body: &str) -> Self {
        let argv = ["/bin/sh", "-c", &format!("{SHELL_FUNCTIONS}{body}"), "sh"].map(|word| word.as_bytes().to_vec());
        let mut request = ExecRequest::new(argv.into(), "/".into());
        request.env.insert("LC_ALL".into(), "C".into());
        request.user.clone_from(&at.user);
        Self(request).arg(&at.path)
    }

    pub(super) fn arg(mut self, arg: impl AsRef<[u8]>) -> Self {
        self.0.argv.push(arg.as_ref().to_vec());
        self
    }

    pub(super) fn stdin(mut self, data: Vec<u8>) -> Self {
        self.0.stdin = Stdin::Data(data.into());
        self
    }

    pub(super) async fn run(self, driver: &(impl SandboxDriver + ?Sized)) -> Result<Done> {
        self.stream(driver).await?.try_for_each(async |_| Ok(())).await?;
        Ok(Done::new())
    }

    /// Runs the script, and streams its stdout. A failure ends the stream with the error from [`script_failure`].
    pub(super) async fn stream(self, driver: &(impl SandboxDriver + ?Sized)) -> Result<Streamed<Bytes>> {
        let events = driver.exec(self.0).await?.events;
        let chunks = stream::try_unfold((events, Vec::new()), async |(mut events, mut stderr)| {
            loop {
                match events.try_next().await? {
                    Some(Event::Stdout(data)) => return Ok(Some((data, (events, stderr)))),
                    Some(Event::Stderr(data)) if stderr.len() < MAX_FIELD_BYTES => stderr.extend_from_slice(&data),
                    Some(Event::Stderr(_)) => {}
                    Some(Event::Exit(exit)) if exit.outcome.success() => return Ok(None),
                    Some(Event::Exit(exit)) => {
                        return Err(script_failure(&String::from_utf8_lossy(&stderr), exit.outcome));
                    }
                    Some(Event::Skipped(_)) | None => return Err(crate::events::missing_exit_error()),
                }
            }
        });
        Ok(chunks.fuse().boxed())
    }
}

/// The error for a file script that ended with `outcome`. The kind comes from the `strerror` text at the end of
/// `stderr`.
pub fn script_failure(stderr: &str, outcome: Outcome) -> Error {
    if outcome == Outcome::NotStarted(NotStarted::NoSuchUser) {
        return Error::invalid("the image has no such user");
    }
    match STRERROR_KINDS
        .into_iter()
        .find(|(text, _)| stderr.trim_end().ends_with(text))
    {
        Some((text, kind)) => Error::new(kind, text),
        None => Error::new(
            ErrorKind::Other,
            format!("the shell script behind this call {outcome}: {stderr:?}"),
        ),
    }
}

/// Reads a script's stdout as fields that end in NUL, and runs of raw bytes.
pub(super) struct ScriptOutput {
    chunks: Streamed<Bytes>,
    buffer: BytesMut,
}

impl ScriptOutput {
    pub(super) fn new(chunks: Streamed<Bytes>) -> Self {
        Self {
            chunks,
            buffer: BytesMut::new(),
        }
    }

    /// Whether any output is left.
    pub(super) async fn has_more(&mut self) -> Result<bool> {
        Ok(!self.buffer.is_empty() || self.refill().await?)
    }

    /// Appends the next chunk to the buffer. Returns false at the end of the output.
    async fn refill(&mut self) -> Result<bool> {
        let Some(chunk) = self.chunks.try_next().await? else {
            return Ok(false);
        };
        self.buffer.extend_from_slice(&chunk);
        Ok(true)
    }

    pub(super) async fn next_field(&mut self) -> Result<Vec<u8>> {
        loop {
            if let Some(end) = self.buffer.iter().position(|byte| *byte == 0) {
                return Ok(self.buffer.split_to(end + 1)[..end].to_vec());
            }
            if self.buffer.len() > MAX_FIELD_BYTES || !self.refill().await? {
                return Err(malformed_output_error());
            }
        }
    }

    /// Reads from one to `max_length` raw bytes.
    pub(super) async fn next_bytes(&mut self, max_length: u64) -> Result<Bytes> {
        if !self.has_more().await? {
            return Err(malformed_output_error());
        }
        let length = self.buffer.len().min(usize::try_from(max_length).unwrap_or(usize::MAX));
        Ok(self.buffer.split_to(length).freeze())
    }

    /// Reads a name, and the fields that `describe` printed for it.
    pub(super) async fn next_entry(&mut self) -> Result<Option<Entry>> {
        if !self.has_more().await? {
            return Ok(None);
        }
        let name = self.next_field().await?;
        Ok(Some(Entry::new(name.into(), self.next_metadata().await?)))
    }

    /// Reads the two fields that `describe` prints.
    pub(super) async fn next_metadata(&mut self) -> Result<Metadata> {
        let stat_line = self.next_field().await?;
        let link_target = self.next_field().await?;
        parse_metadata(&stat_line, &link_target)
    }
}

/// `stat_line` has the raw mode in hexadecimal, the size, the uid, the gid and the modification time.
fn parse_metadata(stat_line: &[u8], link_target: &[u8]) -> Result<Metadata> {
    let parse = || {
        let mut words = std::str::from_utf8(stat_line).ok()?.split_whitespace();
        let mode = u32::from_str_radix(words.next()?, 16).ok()?;
        let kind = match mode & S_IFMT {
            S_IFREG => FileKind::File,
            S_IFDIR => FileKind::Folder,
            S_IFLNK => FileKind::Symlink,
            _ => FileKind::Special,
        };
        let size = words.next()?.parse().ok()?;
        Some(Metadata {
            kind,
            size: if kind == FileKind::File { size } else { 0 },
            mode: mode & crate::files::PERMISSION_BITS,
            uid: words.next()?.parse().ok()?,
            gid: words.next()?.parse().ok()?,
            modified: UNIX_EPOCH.checked_add(Duration::from_secs(words.next()?.parse().unwrap_or(0)))?,
            link_target: (kind == FileKind::Symlink).then(|| link_target.into()),
        })
    };
    parse().ok_or_else(malformed_output_error)
}

pub(super) fn malformed_output_error() -> Error {
    Error::new(
        ErrorKind::Protocol,
        "the sandbox's tools printed something unexpected, or a file changed while it was read",
    )
}

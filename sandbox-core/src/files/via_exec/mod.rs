//! The default file calls, which run shell scripts, for a backend that has only `exec`.

mod script;
mod tree;

use bytes::Bytes;
use futures_util::{StreamExt, TryStreamExt, stream};
pub use script::script_failure;
use script::{Script, ScriptOutput};
pub(crate) use tree::{download, upload};

use crate::driver::{Done, Location, RemoveRequest, RenameRequest, SandboxDriver, WriteRequest};
use crate::{Entry, Metadata, Result, Streamed};

/// How much of a file's content one command carries as its stdin.
const WRITE_BATCH_BYTES: usize = 4 << 20;

pub(crate) async fn read(driver: &(impl SandboxDriver + ?Sized), at: &Location) -> Result<Streamed<Bytes>> {
    let mut chunks = Script::new(at, r#"not_special "$1"; cat -- "$1""#)
        .stream(driver)
        .await?;
    // Reading the first chunk here makes a missing or forbidden file fail the call, and not the stream.
    let first = chunks.try_next().await?;
    Ok(stream::iter(first.map(Ok)).chain(chunks).boxed())
}

pub(crate) async fn write(driver: &(impl SandboxDriver + ?Sized), request: WriteRequest) -> Result<Done> {
    let WriteRequest { at, mut content, mode } = request;
    // Staged in /tmp, so that a dropped call leaves nothing beside the target.
    let staged = format!("/tmp/.sandkit-write-{}", crate::id::random_name()?);
    let mut batch = Vec::new();
    while let Some(chunk) = content.try_next().await? {
        batch.extend_from_slice(&chunk);
        if batch.len() >= WRITE_BATCH_BYTES {
            Script::new(&at, r#"umask 077; cat >>"$2""#)
                .arg(&staged)
                .stdin(std::mem::take(&mut batch))
                .run(driver)
                .await?;
        }
    }
    // `$2` is the staged file, and `$3` is the mode, if any. `$beside` is a copy in the target's folder, which a rename
    // can move into place atomically. The `tee` only checks that an existing target is writable.
    let commit = r#"
        staged=$2; beside=; trap 'rm -f -- "$staged" "$beside"' EXIT
        (umask 077; cat >>"$staged")
        if [ -L "$1" ]; then target=$(readlink -f -- "$1"; echo .); set -- "${target%?.}" "$2" "$3"; fi
        [ ! -d "$1" ] || fail 'Is a directory'
        not_special "$1"; make_parent "$1"; beside=${1%/*}/${staged##*/}.new
        if [ ! -e "$1" ]; then
            mv -- "$staged" "$beside"; chmod "${3:-644}" -- "$beside"; mv -f -- "$beside" "$1"; exit
        fi
        tee -a -- "$1" </dev/null
        # A file with hard links, in a read-only folder, or that is a mount, is written in place.
        { [ "$(stat -c %h -- "$1")" = 1 ] && cp -- "$staged" "$beside" && chown "$(stat -c %u:%g -- "$1")" -- "$beside" &&
            chmod "${3:-$(stat -c %a -- "$1")}" -- "$beside" && mv -f -- "$beside" "$1"; } 2>/dev/null ||
            { cp -- "$staged" "$1"; [ -z "$3" ] || chmod "$3" -- "$1"; }"#;
    let mode = mode.map(|mode| format!("{mode:o}")).unwrap_or_default();
    Script::new(&at, commit)
        .arg(&staged)
        .arg(mode)
        .stdin(batch)
        .run(driver)
        .await
}

pub(crate) async fn stat(driver: &(impl SandboxDriver + ?Sized), at: &Location) -> Result<Metadata> {
    let mut output = ScriptOutput::new(Script::new(at, r#"describe "$1""#).stream(driver).await?);
    let metadata = output.next_metadata().await?;
    // Output that is dropped before the script's exit kills the script, which costs a service another request.
    output.has_more().await?;
    Ok(metadata)
}

pub(crate) async fn read_dir(driver: &(impl SandboxDriver + ?Sized), at: &Location) -> Result<Vec<Entry>> {
    let list = r#"
        enter "$1"
        for name in * .[!.]* ..?*; do
            if present "$name"; then printf '%s\0' "$name"; describe "$name"; fi
        done"#;
    let mut output = ScriptOutput::new(Script::new(at, list).stream(driver).await?);
    let mut entries = Vec::new();
    while let Some(entry) = output.next_entry().await? {
        entries.push(entry);
    }
    Ok(entries)
}

pub(crate) async fn mkdir(driver: &(impl SandboxDriver + ?Sized), at: &Location) -> Result<Done> {
    Script::new(at, r#"mkdir -p -- "$1""#).run(driver).await
}

pub(crate) async fn rename(driver: &(impl SandboxDriver + ?Sized), request: RenameRequest) -> Result<Done> {
    let rename = r#"
        stat -- "$1" >/dev/null
        if folder "$2"; then folder "$1" || fail 'Is a directory'
        elif folder "$1" && present "$2"; then fail 'Not a directory'; fi
        [ "$1" = "$2" ] || mv -fT -- "$1" "$2""#;
    Script::new(&request.at, rename).arg(&request.to).run(driver).await
}

pub(crate) async fn remove(driver: &(impl SandboxDriver + ?Sized), request: RemoveRequest) -> Result<Done> {
    let remove = if request.recursive {
        r#"rm -rf -- "$1""#
    } else {
        r#"stat -- "$1" >/dev/null; if folder "$1"; then rmdir -- "$1"; else rm -f -- "$1"; fi"#
    };
    Script::new(&request.at, remove).run(driver).await
}

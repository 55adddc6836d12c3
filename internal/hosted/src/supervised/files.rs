//! The file calls for which the core's shell scripts would be too slow, or could not give the documented behaviour.
//!
//! Each call runs a Perl script as a hidden command, so that the script acts as the caller's user.

use std::time::{Duration, UNIX_EPOCH};

use bytes::Bytes;
use futures_util::{StreamExt, TryStreamExt, stream};
use sandkit_core::driver::{Done, ExecRequest, Listing, Location, TreeItem, UploadRequest, WriteRequest};
use sandkit_core::{Entry, FileKind, GuestPath, Result, Streamed, WatchEvent, WatchKind};

use super::exec::{OnDrop, RunOptions};
use super::frames::{Frame, FrameReader, encode_fields, encode_frame, kind, malformed};
use super::scripts::{script_events, script_request};
use super::source::Script;
use super::{SupervisedDriver, unsupported};

const MAX_FILE_DATA_PER_FRAME: usize = 1 << 20;

pub(super) async fn write(driver: &SupervisedDriver, request: WriteRequest) -> Result<Done> {
    let mut command = script_request(&[request.at.path.as_bytes()], request.at.user);
    if let Some(mode) = request.mode {
        command.argv.push(mode.to_string().into_bytes());
    }
    let items = request.content.map_ok(TreeItem::Data).boxed();
    send_items(driver, Script::Write, command, items).await
}

pub(super) async fn upload(driver: &SupervisedDriver, request: UploadRequest) -> Result<Done> {
    let keep_owners = if request.keep_owners { b"1" } else { b"0" };
    let command = script_request(&[request.at.path.as_bytes(), keep_owners], request.at.user);
    send_items(driver, Script::Upload, command, request.items).await
}

pub(super) async fn watch(driver: &SupervisedDriver, folder: Location) -> Result<Listing<WatchEvent>> {
    let command = script_request(&[folder.path.as_bytes()], folder.user);
    let options = RunOptions {
        stdin: None,
        script: Some(Script::Watch),
        on_drop: OnDrop::KillAfter(Duration::ZERO),
    };
    let execution = driver.run_command(command, options).await?;
    let mut frames = FrameReader::new(script_events(execution.events));
    frames.next_reply().await?;
    let events = stream::try_unfold(frames, async |mut frames| match frames.next().await? {
        Some(frame) => Ok(Some((parse_watch_event(frame)?, frames))),
        None => Ok(None),
    });
    Ok(Listing::new(events))
}

/// Runs `script` with `items` as its stdin. The script prints nothing, and reports only through its exit.
async fn send_items(
    driver: &SupervisedDriver,
    script: Script,
    command: ExecRequest,
    items: Streamed<TreeItem>,
) -> Result<Done> {
    let frames = items.map(|item| encode_item(item?).map(|frames| stream::iter(frames).map(Ok)));
    let end = stream::iter([Ok(encode_frame(kind::END_OF_INPUT, b""))]);
    let options = RunOptions {
        stdin: Some(frames.try_flatten().chain(end).boxed()),
        script: Some(script),
        // The script starts only once all of its input has arrived, and a kill would leave its scratch file behind.
        on_drop: OnDrop::LetFinish,
    };
    let execution = driver.run_command(command, options).await?;
    match FrameReader::new(script_events(execution.events)).next().await? {
        None => Ok(Done::new()),
        Some(_) => Err(malformed()),
    }
}

fn encode_item(item: TreeItem) -> Result<Vec<Bytes>> {
    match item {
        TreeItem::Data(data) => {
            let chunks = data.chunks(MAX_FILE_DATA_PER_FRAME);
            Ok(chunks.map(|chunk| encode_frame(kind::FILE_DATA, chunk)).collect())
        }
        TreeItem::Entry(entry) => Ok(vec![encode_entry(&entry)]),
        _ => Err(unsupported("this part of a tree")),
    }
}

/// The order of the fields is that of `@ENTRY_FIELDS` in `upload.pl`.
fn encode_entry(Entry { path, metadata, .. }: &Entry) -> Bytes {
    let file_kind = match metadata.kind {
        FileKind::Folder => "folder",
        FileKind::Symlink => "link",
        _ => "file",
    };
    let modified = metadata.modified.duration_since(UNIX_EPOCH).unwrap_or_default();
    let link_target = metadata.link_target.as_ref().map(GuestPath::as_bytes);
    let fields = encode_fields(&[
        path.as_bytes(),
        file_kind.as_bytes(),
        metadata.mode.to_string().as_bytes(),
        metadata.uid.to_string().as_bytes(),
        metadata.gid.to_string().as_bytes(),
        modified.as_secs().to_string().as_bytes(),
        modified.subsec_nanos().to_string().as_bytes(),
        link_target.unwrap_or_default(),
    ]);
    encode_frame(kind::TREE_ENTRY, &fields)
}

fn parse_watch_event(frame: Frame) -> Result<WatchEvent> {
    let change = match frame.kind {
        kind::PATH_CREATED => WatchKind::Created,
        kind::PATH_MODIFIED => WatchKind::Modified,
        kind::PATH_REMOVED => WatchKind::Removed,
        kind::WATCH_OVERFLOWED => WatchKind::Overflowed,
        _ => return Err(malformed()),
    };
    Ok(WatchEvent::new(change, frame.data.to_vec().into()))
}

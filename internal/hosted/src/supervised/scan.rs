//! Finds a workspace's changes with one command, which lists every path and prints the changed files.

use std::time::{Duration, UNIX_EPOCH};

use bytes::{Buf, Bytes};
use futures_util::{StreamExt, stream};
use sandkit_core::driver::Listing;
use sandkit_core::internal::{FileContent, ScanItem, ScanRequest, Thoroughness};
use sandkit_core::{Entry, FileKind, GuestPath, Metadata, Result};

use super::SupervisedDriver;
use super::exec::{OnDrop, RunOptions};
use super::frames::{Frame, FrameReader, kind, malformed, split_fields};
use super::scripts::{script_events, script_request};
use super::source::Script;

pub(super) async fn scan(driver: &SupervisedDriver, request: ScanRequest) -> Result<Listing<ScanItem>> {
    let flag = |is_set: bool| if is_set { &b"1"[..] } else { b"0" };
    let since = request.since.map(|cursor| cursor.to_string()).unwrap_or_default();
    let args = [
        request.at.path.as_bytes(),
        since.as_bytes(),
        flag(request.thoroughness == Thoroughness::Content),
        flag(request.with_content),
    ];
    let mut command = script_request(&args, request.at.user.clone());
    for (mark, paths) in [(b"-", &request.skipped), (b"+", &request.recheck)] {
        command
            .argv
            .extend(paths.iter().map(|path| [mark, path.as_bytes()].concat()));
    }
    let options = RunOptions {
        stdin: None,
        script: Some(Script::Scan),
        on_drop: OnDrop::KillAfter(Duration::ZERO),
    };
    let execution = driver.run_command(command, options).await?;
    let frames = FrameReader::new(script_events(execution.events));
    let items = stream::try_unfold(frames, async |mut frames| match frames.next().await? {
        Some(frame) => Ok(Some((parse_item(frame).ok_or_else(malformed)?, frames))),
        None => Ok(None),
    });
    Ok(Listing::new(
        stream::iter([Ok(ScanItem::Subtree("".into()))]).chain(items),
    ))
}

fn parse_item(Frame { kind, data }: Frame) -> Option<ScanItem> {
    Some(match kind {
        kind::SCANNED_ENTRY => parse_entry(data)?,
        kind::FILE_DATA => ScanItem::Data(data),
        kind::UNREADABLE => ScanItem::Unreadable(data[..].into()),
        kind::REPLY => ScanItem::Cursor {
            cursor: str::from_utf8(&data).ok()?.parse().ok()?,
            is_watched: false,
        },
        _ => return None,
    })
}

fn parse_entry(mut data: Bytes) -> Option<ScanItem> {
    let mode = data.try_get_u32().ok()?;
    let size = data.try_get_u64().ok()?;
    let seconds = data.try_get_i64().ok()?.try_into().unwrap_or(0);
    let nanos = data.try_get_u32().ok()?;
    let [content, path, link_target] = split_fields(data).try_into().ok()?;
    // The top four bits of Linux's `st_mode` are the file's type.
    let kind = match mode >> 12 {
        0o10 => FileKind::File,
        0o04 => FileKind::Folder,
        0o12 => FileKind::Symlink,
        _ => FileKind::Special,
    };
    let mut metadata = Metadata::new(kind, mode & 0o7777);
    metadata.size = if kind == FileKind::File { size } else { 0 };
    metadata.modified = UNIX_EPOCH.checked_add(Duration::new(seconds, nanos))?;
    metadata.link_target = (kind == FileKind::Symlink).then(|| GuestPath::from(&link_target[..]));
    let content = match &content[..] {
        b"unchanged" => FileContent::Unchanged,
        b"changed" => FileContent::Changed,
        b"follows" => FileContent::Follows,
        _ => return None,
    };
    Some(ScanItem::Entry(Entry::new(path[..].into(), metadata), content))
}

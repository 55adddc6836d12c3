//! Converts between the contract's types and the wire's. No value from the guest is trusted.
//!
//! A function that takes an [`Item`] returns `None` if the item does not belong in that kind of reply.

use std::time::{Duration, SystemTime, UNIX_EPOCH};

use sandkit_core::driver::TreeItem;
use sandkit_core::internal::{FileContent, ScanItem, ScanRequest, Thoroughness};
use sandkit_core::{
    Entry, Error, ErrorKind, Event, Exit, FileKind, GuestPath, Metadata, NotStarted, Outcome, ProcessId, ProcessInfo,
    Restart, Result, Signal, TerminalSize, WatchEvent, WatchKind,
};
use sandkit_protocol::wire::{self, ByteString, EntryKind, FailureKind, Item, Message};

const PERMISSION_BITS: u32 = 0o7777;

/// The error for a variant that a later release of the core may add, or a value that the protocol cannot hold.
pub(super) fn unsupported(what: &str) -> Error {
    Error::new(
        ErrorKind::Unsupported,
        format!("the agent's protocol cannot carry {what}"),
    )
}

pub(super) fn path_to_wire(path: &GuestPath) -> ByteString {
    ByteString(path.as_bytes().to_vec())
}

pub(super) fn window_size(size: TerminalSize) -> wire::WindowSize {
    wire::WindowSize {
        columns: size.columns,
        rows: size.rows,
    }
}

pub(super) fn process_id(id: u64) -> ProcessId {
    if id == wire::Exec::ENTRYPOINT_ID {
        return ProcessId::entrypoint();
    }
    ProcessId::new(format!("{id:016x}"))
}

pub(super) fn process_id_to_wire(id: &ProcessId) -> Result<u64> {
    if *id == ProcessId::entrypoint() {
        return Ok(wire::Exec::ENTRYPOINT_ID);
    }
    u64::from_str_radix(id.as_str(), 16).map_err(|_| Error::new(ErrorKind::NotFound, format!("no such process: {id}")))
}

pub(super) fn restart_policy(restart: Restart) -> Result<Option<wire::RestartPolicy>> {
    let (after_success, max_restarts) = match restart {
        Restart::Never => return Ok(None),
        Restart::OnFailure(max_restarts) => (false, max_restarts),
        Restart::Always => (true, None),
        _ => return Err(unsupported("this kind of restart")),
    };
    Ok(Some(wire::RestartPolicy {
        after_success,
        max_restarts,
    }))
}

pub(crate) fn failure_to_error(failure: wire::Failure) -> Error {
    let message = failure.message.replace(char::is_control, " ");
    let kind = match failure.kind {
        FailureKind::InvalidInput => ErrorKind::InvalidInput,
        FailureKind::Unsupported => ErrorKind::Unsupported,
        FailureKind::NotFound => ErrorKind::NotFound,
        FailureKind::AlreadyExists => ErrorKind::AlreadyExists,
        FailureKind::PermissionDenied => ErrorKind::PermissionDenied,
        FailureKind::NotAFolder => ErrorKind::NotAFolder,
        FailureKind::IsAFolder => ErrorKind::IsAFolder,
        FailureKind::FolderNotEmpty => ErrorKind::FolderNotEmpty,
        FailureKind::ReadOnly => ErrorKind::ReadOnly,
        FailureKind::StorageFull => ErrorKind::StorageFull,
        FailureKind::StdinClosed => ErrorKind::StdinClosed,
        FailureKind::PortClosed => ErrorKind::PortClosed,
        FailureKind::Paused => ErrorKind::Paused,
        FailureKind::InvalidLayer => ErrorKind::InvalidData,
        FailureKind::MixedOwners => ErrorKind::Unsupported,
        FailureKind::Other => ErrorKind::Other,
    };
    let error = match failure.kind {
        FailureKind::MixedOwners => sandkit_core::internal::mixed_owners(&message),
        FailureKind::Paused => Error::new(kind, message).with_fix("resume it"),
        _ => Error::new(kind, message),
    };
    match failure.path {
        Some(path) => error.with_path(path.0),
        None => error,
    }
}

pub(super) fn exit(exit: wire::Exit) -> Exit {
    let outcome = match exit.outcome {
        wire::Outcome::Exited(code) => Outcome::Exited(code),
        wire::Outcome::Signalled(number) => Outcome::Signalled(Signal::from_number(number)),
        wire::Outcome::TimedOut => Outcome::TimedOut,
        wire::Outcome::OutOfMemory => Outcome::OutOfMemory,
        wire::Outcome::NoSuchProgram => Outcome::NotStarted(NotStarted::NoSuchProgram),
        wire::Outcome::NotExecutable => Outcome::NotStarted(NotStarted::NotExecutable),
        wire::Outcome::NoSuchCwd => Outcome::NotStarted(NotStarted::NoSuchCwd),
        wire::Outcome::NoSuchUser => Outcome::NotStarted(NotStarted::NoSuchUser),
        wire::Outcome::NoResources => Outcome::NotStarted(NotStarted::NoResources),
    };
    Exit::new(outcome, exit.duration)
}

pub(super) fn event(item: Item) -> Option<Event> {
    match item {
        Item::Data(data) => Some(Event::Stdout(data)),
        Item::Stderr(data) => Some(Event::Stderr(data)),
        Item::Message(Message::Skipped(bytes)) => Some(Event::Skipped(bytes)),
        Item::Message(Message::Exit(ended)) => Some(Event::Exit(exit(ended))),
        _ => None,
    }
}

pub(super) fn process_info(item: Item) -> Option<ProcessInfo> {
    let Item::Message(Message::Process {
        id,
        command,
        pid,
        exit: ended,
    }) = item
    else {
        return None;
    };
    let mut info = ProcessInfo::new(process_id(id), command, ended.map(exit));
    info.pid = pid;
    Some(info)
}

pub(super) fn watch_event(item: Item) -> Option<WatchEvent> {
    let Item::Message(Message::Change { kind, path }) = item else {
        return None;
    };
    let kind = match kind {
        wire::ChangeKind::Created => WatchKind::Created,
        wire::ChangeKind::Modified => WatchKind::Modified,
        wire::ChangeKind::Removed => WatchKind::Removed,
        wire::ChangeKind::Overflowed => WatchKind::Overflowed,
    };
    Some(WatchEvent::new(kind, path.0.into()))
}

pub(super) fn data(item: Item) -> Option<bytes::Bytes> {
    if let Item::Data(data) = item { Some(data) } else { None }
}

pub(super) fn tree_item(item: Item) -> Option<TreeItem> {
    match item {
        Item::Data(data) => Some(TreeItem::Data(data)),
        item => entry(item).map(TreeItem::Entry),
    }
}

pub(super) fn scan_to_wire(request: &ScanRequest) -> wire::Scan {
    wire::Scan {
        since: request.since,
        mapped_changed: request.thoroughness >= Thoroughness::Mappings,
        visit_all: request.thoroughness >= Thoroughness::Metadata,
        all_changed: request.thoroughness >= Thoroughness::Content,
        with_content: request.with_content,
        watch: request.watch,
        skipped: request.skipped.iter().map(path_to_wire).collect(),
        recheck: request.recheck.iter().map(path_to_wire).collect(),
    }
}

pub(super) fn scan_item(item: Item) -> Option<ScanItem> {
    let Item::Message(message) = item else {
        return data(item).map(ScanItem::Data);
    };
    Some(match message {
        Message::Subtree(path) => ScanItem::Subtree(path.0.into()),
        Message::Entry(entry) => ScanItem::Entry(entry_from_wire(entry), FileContent::Unchanged),
        Message::ChangedFile { entry, has_content } => {
            let content = if has_content {
                FileContent::Follows
            } else {
                FileContent::Changed
            };
            ScanItem::Entry(entry_from_wire(entry), content)
        }
        Message::Unreadable(path) => ScanItem::Unreadable(path.0.into()),
        Message::Cursor { cursor, is_watched } => ScanItem::Cursor { cursor, is_watched },
        _ => return None,
    })
}

pub(super) fn entry(item: Item) -> Option<Entry> {
    match item {
        Item::Message(Message::Entry(entry)) => Some(entry_from_wire(entry)),
        _ => None,
    }
}

fn entry_from_wire(entry: wire::Entry) -> Entry {
    let (kind, link_target) = match entry.kind {
        EntryKind::File => (FileKind::File, None),
        EntryKind::Folder => (FileKind::Folder, None),
        EntryKind::Symlink(target) => (FileKind::Symlink, Some(target.0.into())),
        EntryKind::Special => (FileKind::Special, None),
    };
    let mut metadata = Metadata::new(kind, entry.mode & PERMISSION_BITS);
    metadata.size = entry.size;
    metadata.uid = entry.uid;
    metadata.gid = entry.gid;
    metadata.link_target = link_target;
    metadata.modified = time_from_wire(entry.modified).unwrap_or(UNIX_EPOCH);
    Entry::new(entry.path.0.into(), metadata)
}

pub(super) fn entry_to_wire(Entry { path, metadata, .. }: Entry) -> wire::Entry {
    let kind = match (metadata.kind, &metadata.link_target) {
        (FileKind::File, _) => EntryKind::File,
        (FileKind::Folder, _) => EntryKind::Folder,
        (FileKind::Symlink, Some(target)) => EntryKind::Symlink(path_to_wire(target)),
        _ => EntryKind::Special,
    };
    let Metadata {
        size,
        mode,
        uid,
        gid,
        modified,
        ..
    } = metadata;
    let seconds = |span: Duration| i64::try_from(span.as_secs()).unwrap_or(i64::MAX);
    let modified = match modified.duration_since(UNIX_EPOCH) {
        Ok(since) => (seconds(since), since.subsec_nanos()),
        Err(before) => (-seconds(before.duration()), 0),
    };
    wire::Entry {
        path: path_to_wire(&path),
        kind,
        size,
        mode,
        uid,
        gid,
        modified,
    }
}

fn time_from_wire((seconds, nanos): (i64, u32)) -> Option<SystemTime> {
    let whole = Duration::from_secs(seconds.unsigned_abs());
    let second = if seconds < 0 {
        UNIX_EPOCH.checked_sub(whole)
    } else {
        UNIX_EPOCH.checked_add(whole)
    };
    second?.checked_add(Duration::from_nanos(nanos.into()))
}

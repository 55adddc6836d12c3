//! The file calls for which a command for each file would be too slow, or could not keep the contract.

use std::time::{Duration, UNIX_EPOCH};

use bytes::Bytes;
use futures_util::{StreamExt, TryStreamExt, stream};
use sandkit_core::driver::{Done, ExecMode, ExecRequest, Listing, Location, TreeItem, UploadRequest, WriteRequest};
use sandkit_core::internal::script_failure;
use sandkit_core::{Entry, Event, FileKind, GuestPath, Result, Streamed, WatchEvent, WatchKind};

use super::driver::{Errand, unknown};
use super::frames::{Frames, fields, frame, malformed};
use super::scripts::{PERL, Script};
use super::{Printed, Supervised};

const MAX_STDERR: usize = 4096;
const DATA_STEP: usize = 1 << 20;

/// Runs `script` as `user`, whatever the sandbox's variables would make of Perl.
pub(super) fn command(script: Script, args: &[&[u8]], user: Option<String>) -> ExecRequest {
    let first = [PERL.into(), "-e".into(), script.text().into_bytes(), "--".into()];
    let mut request = ExecRequest::new(
        first.into_iter().chain(args.iter().map(|arg| arg.to_vec())).collect(),
        "/".into(),
    );
    let variables = [
        ("LC_ALL", "C"),
        ("PERL5OPT", ""),
        ("PATH", "/usr/local/bin:/usr/bin:/bin"),
    ];
    request.env = variables.map(|(name, value)| (name.into(), value.into())).into();
    (request.user, request.mode) = (user, ExecMode::Stream);
    request
}

pub(super) fn frames_of(events: Streamed<Event>) -> Frames {
    Frames::printed(printed_by(events))
}

/// What such a command prints. Its failure is an error, typed from its stderr.
pub(super) fn printed_by(events: Streamed<Event>) -> Streamed<Printed> {
    let mut stderr = Vec::new();
    let printed = events.map(move |event| match event? {
        Event::Stdout(data) => Ok(Printed::Stdout(data)),
        Event::Stderr(data) => {
            stderr.extend(data.iter().take(MAX_STDERR - stderr.len()));
            Ok(Printed::Stderr(data))
        }
        Event::Exit(exit) if exit.outcome.success() => Ok(Printed::End(Some(0))),
        Event::Exit(exit) => Err(script_failure(&String::from_utf8_lossy(&stderr), exit.outcome)),
        _ => Err(malformed()),
    });
    printed.boxed()
}

/// Once it has all of its input it is left to finish, since a kill would leave a scratch file.
async fn submit(sandbox: &Supervised, request: ExecRequest, items: Streamed<TreeItem>) -> Result<Done> {
    let frames = items.map(|item| {
        let frames: Vec<_> = match item? {
            TreeItem::Data(data) => data.chunks(DATA_STEP).map(|part| frame(b'd', part)).collect(),
            TreeItem::Entry(entry) => vec![describe(&entry)],
            _ => return Err(unknown("this part of a tree")),
        };
        Ok(stream::iter(frames).map(Ok))
    });
    let input = frames.try_flatten().chain(stream::iter([Ok(frame(b'z', b""))])).boxed();
    let execution = sandbox
        .run(
            request,
            Errand {
                input: Some(input),
                is_hidden: true,
                grace: Duration::MAX,
            },
        )
        .await?;
    frames_of(execution.events)
        .next()
        .await?
        .map_or(Ok(Done::new()), |_| Err(malformed()))
}

fn describe(Entry { path, metadata, .. }: &Entry) -> Bytes {
    let kind = match metadata.kind {
        FileKind::Folder => "folder",
        FileKind::Symlink => "link",
        _ => "file",
    };
    let time = metadata.modified.duration_since(UNIX_EPOCH).unwrap_or_default();
    let numbers = [
        metadata.mode.into(),
        metadata.uid.into(),
        metadata.gid.into(),
        time.as_secs(),
        time.subsec_nanos().into(),
    ];
    let target = metadata.link_target.as_ref().map_or(&[][..], GuestPath::as_bytes);
    let mut facts = vec![path.as_bytes().to_vec(), kind.into()];
    facts.extend(
        numbers
            .map(|number: u64| number.to_string().into_bytes())
            .into_iter()
            .chain([target.to_vec()]),
    );
    frame(b'e', &fields(&facts))
}

pub(super) async fn write(sandbox: &Supervised, WriteRequest { at, content, mode, .. }: WriteRequest) -> Result<Done> {
    let mode = mode.map(|mode| mode.to_string());
    let args: Vec<_> = [at.path.as_bytes()]
        .into_iter()
        .chain(mode.as_deref().map(str::as_bytes))
        .collect();
    submit(
        sandbox,
        command(Script::Write, &args, at.user),
        content.map_ok(TreeItem::Data).boxed(),
    )
    .await
}

pub(super) async fn upload(
    sandbox: &Supervised,
    UploadRequest {
        at, items, keep_owners, ..
    }: UploadRequest,
) -> Result<Done> {
    let args = [at.path.as_bytes(), if keep_owners { b"1" } else { b"0" }];
    submit(sandbox, command(Script::Upload, &args, at.user), items).await
}

pub(super) async fn watch(sandbox: &Supervised, at: Location) -> Result<Listing<WatchEvent>> {
    let request = command(Script::Watch, &[at.path.as_bytes()], at.user);
    let mut frames = frames_of(
        sandbox
            .run(
                request,
                Errand {
                    is_hidden: true,
                    ..Errand::default()
                },
            )
            .await?
            .events,
    );
    frames.expect(b'r').await?;
    Ok(Listing::new(stream::try_unfold(frames, async |mut frames| {
        let Some((letter, path)) = frames.next().await? else {
            return Ok(None);
        };
        let kind = match letter {
            b'c' => WatchKind::Created,
            b'm' => WatchKind::Modified,
            b'd' => WatchKind::Removed,
            b'v' => WatchKind::Overflowed,
            _ => return Err(malformed()),
        };
        Ok(Some((WatchEvent::new(kind, path.to_vec().into()), frames)))
    })))
}

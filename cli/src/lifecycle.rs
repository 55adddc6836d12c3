//! `create`, `ls`, `rm` and `gc`.

use std::time::{Duration, SystemTime};

use sandkit::{Backend, ErrorKind, Filter, Result, Sandbox, SandboxId, SandboxInfo};
use serde_json::{Value, json};

use crate::args::{CreateArgs, Format, LsArgs};
use crate::{config, print};

/// The backend that the user named, if any.
pub(crate) struct Choice(Option<String>);

impl Choice {
    pub(crate) fn new(named: Option<String>) -> Self {
        Self(named.filter(|named| !matches!(named.trim(), "" | "auto")))
    }

    pub(crate) fn named(&self) -> Option<&str> {
        self.0.as_deref()
    }

    pub(crate) async fn open(&self) -> Result<Backend> {
        Ok(sandkit::open(self.named().unwrap_or("auto")).await?.on_progress(crate::progress::listener()))
    }

    /// A single backend: for `auto`, the one that it prefers.
    pub(crate) async fn open_one(&self) -> Result<Backend> {
        let opened = self.open().await?;
        Ok(Backend::new(opened.driver()))
    }

    /// An id names its own backend. The choice only lends its settings, when it is that one.
    pub(crate) async fn connect(&self, id: &SandboxId) -> Result<Sandbox> {
        let registry = sandkit::registry();
        if self.named().is_some_and(|named| registry.names().all(|known| named.split('?').next() != Some(known))) {
            // Fails, in the usual words.
            self.open().await?;
        }
        let same = self.named().filter(|named| named.split('?').next() == Some(id.backend()));
        sandkit::open(same.unwrap_or(id.backend())).await?.connect(id).await
    }
}

pub(crate) async fn create(backend: &Choice, args: CreateArgs) -> Result<u8> {
    let spec = config::spec(args.spec)?.detached();
    let sandbox = backend.open().await?.spawn(spec).await?;
    let printed = if args.format.json {
        sandbox.info().await.and_then(|info| print::line(describe(&info)))
    } else {
        print::line(sandbox.id())
    };
    // Nobody knows its id.
    if !matches!(printed, Ok(0)) {
        sandbox.teardown().await?;
    }
    printed
}

pub(crate) async fn ls(backend: &Choice, args: LsArgs) -> Result<u8> {
    let filter = args.label.into_iter().fold(Filter::all(), |filter, (key, value)| filter.label(key, value));
    let mut listed = backend.open().await?.list(filter).await?;
    listed.sort_by_key(|info| info.created_at);
    if args.format.json {
        return print::line(listed.iter().map(describe).collect::<Value>());
    }
    if args.quiet {
        return listed.iter().try_fold(0, |_, info| print::line(&info.id));
    }
    let mut rows = vec![["ID", "IMAGE", "AGE", "ENDS IN", "LABELS"].map(String::from)];
    rows.extend(listed.iter().map(|info| {
        let labels: Vec<_> =
            info.labels.iter().map(|(key, value)| format!("{}={}", key.escape_debug(), value.escape_debug())).collect();
        let now = SystemTime::now();
        [
            info.id.to_string(),
            info.image.clone(),
            span(info.created_at, now),
            span(now, info.expires_at),
            labels.join(","),
        ]
    }));
    print::line(print::table(&rows))
}

fn span(from: SystemTime, to: SystemTime) -> String {
    humantime::format_duration(Duration::from_secs(to.duration_since(from).unwrap_or_default().as_secs())).to_string()
}

fn describe(info: &SandboxInfo) -> Value {
    let time = |time| humantime::format_rfc3339_seconds(time).to_string();
    json!({
        "id": info.id,
        "backend": info.id.backend(),
        "image": info.image,
        "user": info.user,
        "workdir": info.workdir,
        "labels": info.labels,
        "limits": info.limits,
        "detached": info.detached,
        "created_at": time(info.created_at),
        "expires_at": time(info.expires_at),
    })
}

/// Tries every id. One that has ended already is what the user wanted.
pub(crate) async fn rm(backend: &Choice, ids: &[SandboxId]) -> Result<u8> {
    let mut code = 0;
    for id in ids {
        match async { backend.connect(id).await?.teardown().await }.await {
            Ok(()) => {}
            Err(error) if error.kind() == ErrorKind::Gone => print::note(format_args!("{id} is not running")),
            Err(error) => {
                print::note(error);
                code = crate::OWN_FAILURE;
            }
        }
    }
    Ok(code)
}

pub(crate) async fn gc(backend: &Choice, format: &Format) -> Result<u8> {
    let removed = backend.open().await?.gc().await?.removed;
    if format.json {
        return print::line(json!({ "removed": removed }));
    }
    if removed.is_empty() {
        print::note("there was nothing to remove");
    }
    removed.iter().try_fold(0, |_, id| print::line(id))
}

//! `create`, `ls`, `rm`, `gc` and `expose`.

use std::fmt::Display;
use std::time::{Duration, SystemTime};

use futures_util::future::{join_all, try_join_all};
use sandkit::{Backend, ErrorKind, Filter, Result, Sandbox, SandboxId, SandboxInfo};
use serde_json::{Value, json};

use crate::args::{CreateArgs, ExposeArgs, Format, LsArgs};
use crate::checkout::{self, Started};
use crate::{config, log, print};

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
        Ok(sandkit::open(self.named().unwrap_or("auto"))
            .await?
            .on_progress(crate::progress::listener()))
    }

    /// A single backend: for `auto`, the one that it prefers.
    pub(crate) async fn open_one(&self) -> Result<Backend> {
        let opened = self.open().await?;
        Ok(Backend::new(opened.driver()))
    }

    /// An id names its own backend. The choice only lends its settings, when it is that one.
    pub(crate) async fn open_for_id(&self, backend: &str) -> Result<Backend> {
        let registry = sandkit::registry();
        if self
            .named()
            .is_some_and(|named| registry.names().all(|known| named.split('?').next() != Some(known)))
        {
            // Fails, in the usual words.
            self.open().await?;
        }
        sandkit::open(
            self.named()
                .filter(|named| named.split('?').next() == Some(backend))
                .unwrap_or(backend),
        )
        .await
    }

    pub(crate) async fn connect(&self, id: &SandboxId) -> Result<Sandbox> {
        log::recorded(self.open_for_id(id.backend()).await?)?.connect(id).await
    }
}

pub(crate) async fn create(backend: &Choice, args: CreateArgs) -> Result<u8> {
    let spec = config::spec_from(args.start.from, args.spec)?.detached();
    let Started { sandbox, .. } = Started::spawn(backend, spec, args.start.workspace).await?;
    announce(&[sandbox], &args.format, |mut only| only.remove(0)).await
}

/// Prints new detached sandboxes, and tears them down if that fails, since nobody then knows their ids.
pub(crate) async fn announce(
    sandboxes: &[Sandbox],
    format: &Format,
    as_json: impl FnOnce(Vec<Value>) -> Value,
) -> Result<u8> {
    let printed = if format.json {
        let infos = try_join_all(sandboxes.iter().map(Sandbox::info)).await;
        infos.and_then(|infos| print::line(as_json(infos.iter().map(describe).collect())))
    } else {
        print::lines(sandboxes.iter().map(Sandbox::id))
    };
    if !matches!(printed, Ok(0)) {
        join_all(sandboxes.iter().map(Sandbox::teardown))
            .await
            .into_iter()
            .collect::<Result<()>>()?;
    }
    printed
}

pub(crate) async fn ls(backend: &Choice, args: LsArgs) -> Result<u8> {
    let filter = args
        .label
        .into_iter()
        .fold(Filter::all(), |filter, (key, value)| filter.label(key, value));
    let mut listed = backend.open().await?.list(filter).await?;
    listed.sort_by_key(|info| info.created_at);
    if args.listing.format.json {
        return print::line(listed.iter().map(describe).collect::<Value>());
    }
    if args.listing.quiet {
        return print::lines(listed.iter().map(|info| &info.id));
    }
    let mut rows = vec![["ID", "STATE", "IMAGE", "AGE", "ENDS IN", "LABELS"].map(String::from)];
    rows.extend(listed.iter().map(|info| {
        let labels: Vec<_> = info
            .labels
            .iter()
            .map(|(key, value)| format!("{}={}", key.escape_debug(), value.escape_debug()))
            .collect();
        let now = SystemTime::now();
        [
            info.id.to_string(),
            if info.paused { "paused" } else { "running" }.to_owned(),
            info.image.clone(),
            print::span(info.created_at, now),
            print::span(now, info.expires_at),
            labels.join(","),
        ]
    }));
    print::line(print::table(&rows))
}

fn describe(info: &SandboxInfo) -> Value {
    json!({
        "id": info.id,
        "backend": info.id.backend(),
        "image": info.image,
        "user": info.user,
        "workdir": info.workdir,
        "labels": info.labels,
        "limits": info.limits,
        "default_limits": info.default_limits,
        "detached": info.detached,
        "network": info.network,
        "secrets": info.secrets,
        "paused": info.paused,
        "created_at": print::time(info.created_at),
        "expires_at": print::time(info.expires_at),
        "details": info.details,
    })
}

/// Tries every id. One that has ended already is what the user wanted.
pub(crate) async fn rm(backend: &Choice, ids: &[SandboxId]) -> Result<u8> {
    let remove = async |id: &SandboxId| checkout::remove(backend, id).await;
    Ok(remove_each(ids, remove, (ErrorKind::Gone, "is not running")).await)
}

/// Returns the exit code. An error of the kind `absent` is only noted, in those words.
pub(crate) async fn remove_each<Id: Display>(
    ids: &[Id],
    remove: impl AsyncFn(&Id) -> Result<()>,
    (absent, words): (ErrorKind, &str),
) -> u8 {
    let mut code = 0;
    for id in ids {
        match remove(id).await {
            Ok(()) => {}
            Err(error) if error.kind() == absent => print::note(format_args!("{id} {words}")),
            Err(error) => {
                print::note(error);
                code = crate::OWN_FAILURE;
            }
        }
    }
    code
}

pub(crate) async fn gc(backend: &Choice, format: &Format) -> Result<u8> {
    let removed = log::recorded(backend.open().await?)?.gc().await?.removed;
    if format.json {
        return print::line(json!({ "removed": removed }));
    }
    if removed.is_empty() {
        print::note("no sandbox had been left behind");
    }
    print::lines(removed)
}

/// Forwards until it is interrupted, or fails when the sandbox ends.
pub(crate) async fn expose(backend: &Choice, args: ExposeArgs) -> Result<u8> {
    let sandbox = backend.connect(&args.id).await?;
    let preview = sandbox.expose(args.port).await?;
    print::line(if args.format.json {
        json!({ "url": preview.url() }).to_string()
    } else {
        preview.url()
    })?;
    loop {
        tokio::time::sleep(Duration::from_secs(2)).await;
        match sandbox.info().await {
            Err(error) if !error.is_retry_safe() => return Err(error),
            _ => {}
        }
    }
}

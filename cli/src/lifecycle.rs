//! `create`, `ls`, `stop`, `start`, `rm`, `gc` and `expose`: manage detached sandboxes.

use std::fmt::Display;
use std::time::{Duration, SystemTime};

use futures_util::future::{join_all, try_join_all};
use sandkit::{ErrorKind, Filter, Result, Sandbox, SandboxId, SandboxInfo, Start, Stop};
use serde_json::{Value, json};

use crate::args::{CreateArgs, ExposeArgs, Format, LsArgs};
use crate::backends::BackendChoice;
use crate::checkout::{self, SpawnedSandbox};
use crate::{OWN_FAILURE, backends, config, features, print};

/// How often `expose` checks that its sandbox still runs.
const LIVENESS_POLL_INTERVAL: Duration = Duration::from_secs(2);

pub(crate) async fn create(choice: &BackendChoice, args: CreateArgs) -> Result<u8> {
    let spec = config::spec_from(args.start.from, args.spec)?.detached();
    let SpawnedSandbox { sandbox, .. } = SpawnedSandbox::spawn(choice, spec, args.start.workspace).await?;
    print_or_tear_down(&[sandbox], &args.format, |mut objects| objects.remove(0)).await
}

/// Prints new detached sandboxes. If that fails, nobody knows their ids, so they are torn down.
///
/// With `--json`, `build_json` turns the sandboxes' JSON objects into the value to print.
pub(crate) async fn print_or_tear_down(
    sandboxes: &[Sandbox],
    format: &Format,
    build_json: impl FnOnce(Vec<Value>) -> Value,
) -> Result<u8> {
    let printed = if format.json {
        let infos = try_join_all(sandboxes.iter().map(Sandbox::info)).await;
        infos.and_then(|infos| print::line(build_json(infos.iter().map(sandbox_json).collect())))
    } else {
        print::lines(sandboxes.iter().map(Sandbox::id))
    };
    if !matches!(printed, Ok(0)) {
        for teardown in join_all(sandboxes.iter().map(Sandbox::teardown)).await {
            teardown?;
        }
    }
    printed
}

pub(crate) async fn ls(choice: &BackendChoice, args: LsArgs) -> Result<u8> {
    let mut sandboxes = match &args.group {
        Some(group) => members_of(choice, group).await?,
        None => {
            let add_label = |filter: Filter, (key, value): &(String, String)| filter.label(key, value);
            choice
                .open()
                .await?
                .list(args.label.iter().fold(Filter::all(), add_label))
                .await?
        }
    };
    sandboxes.retain(|info| {
        args.label
            .iter()
            .all(|(key, value)| info.labels.get(key) == Some(value))
    });
    sandboxes.sort_by_key(|info| info.created_at);
    if args.listing.format.json {
        return print::line(sandboxes.iter().map(sandbox_json).collect::<Value>());
    }
    if args.listing.quiet {
        return print::lines(sandboxes.iter().map(|info| &info.id));
    }
    let mut rows = vec![["ID", "STATE", "IMAGE", "AGE", "ENDS IN", "MEMBER", "LABELS"].map(String::from)];
    rows.extend(sandboxes.iter().map(sandbox_row));
    if sandboxes.iter().any(|info| info.group.is_some()) {
        return print::line(print::table(&rows));
    }
    let without_member =
        |[id, state, image, age, ends_in, _, labels]: [String; 7]| [id, state, image, age, ends_in, labels];
    print::line(print::table(&Vec::from_iter(rows.into_iter().map(without_member))))
}

/// A group spans the local backends, whichever of them the user has chosen.
pub(crate) async fn members_of(choice: &BackendChoice, group: &str) -> Result<Vec<SandboxInfo>> {
    let backend = choice.open().await?;
    let mut members = backend.group(group).members().await?;
    if choice.named().is_some() && features::LOCAL_BACKENDS.contains(&backend.name()) {
        match backends::open("auto").await {
            Ok(auto) => {
                let others = auto.group(group).members().await?;
                members.extend(others.into_iter().filter(|info| info.id.backend() != backend.name()));
            }
            // The chosen backend may work only with its settings.
            Err(error) if error.kind() == ErrorKind::Unavailable => {}
            Err(error) => return Err(error),
        }
    }
    Ok(members)
}

fn sandbox_row(info: &SandboxInfo) -> [String; 7] {
    let state = match (info.stopped, info.paused) {
        (true, _) => "stopped",
        (false, true) => "paused",
        (false, false) => "running",
    };
    let member = match (&info.hostname, &info.group) {
        (Some(hostname), Some(group)) => format!("{hostname}@{group}"),
        (None, Some(group)) => format!("@{group}"),
        (_, None) => String::new(),
    };
    let now = SystemTime::now();
    [
        info.id.to_string(),
        state.to_owned(),
        info.image.clone(),
        print::time_between(info.created_at, now),
        print::time_between(now, info.expires_at),
        member,
        print::labels(&info.labels),
    ]
}

fn sandbox_json(info: &SandboxInfo) -> Value {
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
        "group": info.group,
        "hostname": info.hostname,
        "paused": info.paused,
    "persistent": info.persistent,
    "stopped": info.stopped,
        "created_at": print::time(info.created_at),
        "expires_at": print::time(info.expires_at),
        "caveats": info.caveats,
        "details": info.details,
    })
}

pub(crate) async fn stop(choice: &BackendChoice, id: &SandboxId, keep_memory: bool) -> Result<u8> {
    let options = if keep_memory {
        Stop::new().keep_memory()
    } else {
        Stop::new()
    };
    choice.connect(id).await?.stop_with(options).await.map(|()| 0)
}

pub(crate) async fn start(choice: &BackendChoice, id: &SandboxId, files_only: bool) -> Result<u8> {
    let options = if files_only {
        Start::new().files_only()
    } else {
        Start::new()
    };
    backends::recorded(choice.open_for_id(id.backend()).await?)?
        .start_with(id, options)
        .await
        .map(|_| 0)
}

/// Tears each sandbox down. A sandbox that has already ended is not a failure.
pub(crate) async fn rm(choice: &BackendChoice, ids: &[SandboxId]) -> Result<u8> {
    features::fall_back_unless_built(ids.iter().map(SandboxId::backend))?;
    features::require_workspaces_if_any_exist()?;
    let remove = async |id: &SandboxId| checkout::remove(choice, id).await;
    Ok(remove_each(ids, remove, (ErrorKind::Gone, "is not running")).await)
}

/// Calls `remove` for every id, even after a failure, and returns the exit code.
///
/// An error of the kind `absent_kind` is not a failure. It is reported as the id followed by `absent_message`.
pub(crate) async fn remove_each<Id: Display>(
    ids: &[Id],
    remove: impl AsyncFn(&Id) -> Result<()>,
    (absent_kind, absent_message): (ErrorKind, &str),
) -> u8 {
    let mut code = 0;
    for id in ids {
        match remove(id).await {
            Ok(()) => {}
            Err(error) if error.kind() == absent_kind => print::note(format_args!("{id} {absent_message}")),
            Err(error) => {
                print::note(error);
                code = OWN_FAILURE;
            }
        }
    }
    code
}

pub(crate) async fn gc(choice: &BackendChoice, format: &Format) -> Result<u8> {
    let backend = backends::recorded(choice.open().await?)?;
    let removed = backend.gc().await?.removed;
    if format.json {
        return print::line(json!({ "removed": removed }));
    }
    if removed.is_empty() {
        print::note("no sandbox had been left behind");
    }
    print::lines(removed)
}

/// Forwards a port of the host into a sandbox until a signal comes. Fails when the sandbox ends.
pub(crate) async fn expose(choice: &BackendChoice, args: ExposeArgs) -> Result<u8> {
    let sandbox = choice.connect(&args.id).await?;
    let preview = match args.listen {
        Some(address) => sandbox.expose_at(args.port, address).await?,
        None => sandbox.expose(args.port).await?,
    };
    if !preview.address().ip().is_loopback() {
        print::note(format_args!(
            "whoever reaches {} can connect, with no login",
            preview.address()
        ));
    }
    if args.format.json {
        print::line(json!({ "url": preview.url() }))?;
    } else {
        print::line(preview.url())?;
    }
    loop {
        tokio::time::sleep(LIVENESS_POLL_INTERVAL).await;
        if let Err(error) = sandbox.info().await
            && !error.is_retry_safe()
        {
            return Err(error);
        }
    }
}

//! `create`, `ls`, `stop`, `start`, `pause`, `resume`, `gc` and `expose`: manage detached sandboxes.

use std::fmt::Display;
use std::time::{Duration, SystemTime};

use futures_util::future::{join_all, try_join_all};
use sandkit::{ErrorKind, Result, Sandbox, SandboxId, SandboxInfo, Start, Stop};
use serde_json::{Value, json};

use crate::args::{CreateArgs, ExposeArgs, Format, LsArgs, SandboxList};
use crate::backends::BackendChoice;
use crate::checkout::SpawnedSandbox;
use crate::resolve::SandboxFinder;
use crate::{OWN_FAILURE, backends, config, features, label_filter, names, print};

/// How often `expose` checks that its sandbox still runs.
const LIVENESS_POLL_INTERVAL: Duration = Duration::from_secs(2);

pub(crate) async fn create(choice: &BackendChoice, args: CreateArgs) -> Result<u8> {
    let spec = config::spec_from(choice, &args.start, args.spec).await?.detached();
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
        None => label_filter::list(&choice.open().await?, &args.label).await?,
    };
    sandboxes.retain(|info| label_filter::matches_all(&args.label, info));
    sandboxes.sort_by_key(|info| info.created_at);
    if args.listing.format.json {
        return print::line(sandboxes.iter().map(sandbox_json).collect::<Value>());
    }
    if args.listing.quiet {
        return print::lines(sandboxes.iter().map(|info| &info.id));
    }
    let mut rows = vec![["ID", "NAME", "STATE", "IMAGE", "AGE", "ENDS IN", "MEMBER", "LABELS"].map(String::from)];
    rows.extend(sandboxes.iter().map(sandbox_row));
    print::line(print::table_without_unused(rows, &["NAME", "MEMBER"]))
}

/// A group spans the local backends, whichever of them the user has chosen.
pub(crate) async fn members_of(choice: &BackendChoice, group: &str) -> Result<Vec<SandboxInfo>> {
    choice
        .gather_in_reach(async |backend| backend.group(group).members().await)
        .await
}

fn sandbox_row(info: &SandboxInfo) -> [String; 8] {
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
    let mut labels = info.labels.clone();
    let name = labels.remove(names::LABEL).unwrap_or_default();
    [
        info.id.to_string(),
        name.escape_debug().to_string(),
        state.to_owned(),
        info.image.clone(),
        print::time_between(info.created_at, now),
        print::time_between(now, info.expires_at),
        member,
        print::labels(&labels),
    ]
}

fn sandbox_json(info: &SandboxInfo) -> Value {
    json!({
        "id": info.id,
        "name": names::of(info),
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

pub(crate) async fn stop(choice: &BackendChoice, sandboxes: &SandboxList, keep_memory: bool) -> Result<u8> {
    let options = if keep_memory {
        Stop::new().keep_memory()
    } else {
        Stop::new()
    };
    let stop = async |id: &SandboxId| choice.connect(id).await?.stop_with(options.clone()).await;
    for_each_sandbox(choice, sandboxes, stop).await
}

pub(crate) async fn start(choice: &BackendChoice, sandboxes: &SandboxList, files_only: bool) -> Result<u8> {
    let options = if files_only {
        Start::new().files_only()
    } else {
        Start::new()
    };
    let start = async |id: &SandboxId| {
        let backend = backends::recorded(choice.open_for_id(id.backend()).await?)?;
        backend.start_with(id, options.clone()).await.map(drop)
    };
    for_each_sandbox(choice, sandboxes, start).await
}

pub(crate) async fn pause(choice: &BackendChoice, sandboxes: &SandboxList) -> Result<u8> {
    for_each_sandbox(choice, sandboxes, async |id| choice.connect(id).await?.pause().await).await
}

pub(crate) async fn resume(choice: &BackendChoice, sandboxes: &SandboxList) -> Result<u8> {
    for_each_sandbox(choice, sandboxes, async |id| choice.connect(id).await?.resume().await).await
}

/// Resolves every name and prefix, and then calls `act` for each sandbox, even after a failure.
async fn for_each_sandbox(
    choice: &BackendChoice,
    sandboxes: &SandboxList,
    act: impl AsyncFn(&SandboxId) -> Result<()>,
) -> Result<u8> {
    let mut finder = SandboxFinder::new(choice);
    let mut ids = Vec::new();
    for text in &sandboxes.ids {
        ids.push(finder.find(text).await?);
    }
    features::fall_back_unless_built(ids.iter().map(SandboxId::backend))?;
    let mut code = 0;
    for id in &ids {
        if let Err(error) = act(id).await {
            print::note(error);
            code = OWN_FAILURE;
        }
    }
    Ok(code)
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
    let sandbox = choice.connect_to(&args.id).await?;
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

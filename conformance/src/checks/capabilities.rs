//! A capability that the backend does not declare is refused, with an error that names the capability.

use std::time::Duration;

use sandkit_core::{
    ByteSize, Capability, Command, ErrorKind, Filter, Isolation, Mount, Network, Secret, Snapshot, SnapshotId,
    SnapshotKind, TerminalSize, Tmpfs,
};

use crate::assertions::{ensure, expect_error};
use crate::context::{Checked, Context, Stop, fail};

checks! {
    the_required_ones_are_declared,
    the_undeclared_ones_are_refused_by_name,
    too_little_isolation_is_refused,
}

async fn the_required_ones_are_declared(cx: Context) -> Checked {
    if cx.suite.required.is_empty() {
        return Err(Stop::Skipped("this run requires none: see `Suite::require`".into()));
    }
    for required in &cx.suite.required {
        ensure(cx.supports(*required), format!("`{required}` is not declared"))?;
    }
    Ok(())
}

async fn the_undeclared_ones_are_refused_by_name(cx: Context) -> Checked {
    let sandbox = cx.spawn_default().await?;
    let spawn = async |spec| cx.spawn(spec).await.map(drop);
    let spec = || cx.spec();
    let command = || Command::shell("true");
    for capability in Capability::all().filter(|capability| !cx.supports(*capability)) {
        let attempt = match capability {
            // No option requests this capability: without it, a native program just fails to start.
            Capability::NativePrograms => continue,
            // Nor does one request these: without them, a connection just fails.
            Capability::TransparentEgress | Capability::DetachedEgress => continue,
            // With `Sizing`, `memory` and `cpus` are accepted. Without it, they are refused under these two names.
            Capability::MemoryLimit | Capability::CpuLimit if cx.supports(Capability::Sizing) => continue,
            Capability::Sizing => continue,
            Capability::Groups => spawn(spec().group("group")).await,
            Capability::Stdin => sandbox.exec(command().stdin("x")).await.map(drop),
            Capability::Processes => sandbox.start(command()).await.map(drop),
            Capability::Attach => sandbox.processes().await.map(drop),
            Capability::Terminal => sandbox
                .exec(command().terminal(TerminalSize::default()))
                .await
                .map(drop),
            Capability::Watch => sandbox.files().watch(".").await.map(drop),
            Capability::Attributes => sandbox.files().attributes(".").await.map(drop),
            Capability::Ports => sandbox.dial(80).await.map(drop),
            Capability::AllowList => spawn(spec().allow("example.com")).await,
            Capability::PublicNetwork => spawn(spec().network(Network::Public)).await,
            Capability::DirectNetwork => sandbox.set_network(Network::Direct).await,
            Capability::ProxiedEgress => sandbox.forward(5432, "a.invalid:5432").await.map(drop),
            Capability::Secrets => spawn(spec().secret(Secret::new("TOKEN", "a.invalid", "value"))).await,
            Capability::Usage => sandbox.usage().await.map(drop),
            Capability::Labels => cx.backend().list(Filter::all()).await.map(drop),
            Capability::Lifetime => spawn(spec().lifetime(Duration::from_secs(60))).await,
            Capability::Detach => spawn(spec().detached()).await,
            Capability::User => spawn(spec().user("1234")).await,
            Capability::SeveralUsers => sandbox.exec(command().user("1234")).await.map(drop),
            Capability::PrivilegeEscalation => spawn(spec().allow_privilege_escalation()).await,
            Capability::Mounts => spawn(spec().mount(Mount::read_only(std::env::temp_dir(), "/data"))).await,
            Capability::Images => cx.backend().images().await.map(drop),
            Capability::FilesSnapshot => cx.snapshot(&sandbox, SnapshotKind::Files).await.map(drop),
            Capability::MemorySnapshot => cx.snapshot(&sandbox, SnapshotKind::Memory).await.map(drop),
            Capability::LayerArchives => sandbox
                .export(tempfile::tempdir()?.path().join("archive"))
                .await
                .map(drop),
            Capability::SnapshotLabels => sandbox
                .snapshot_with(Snapshot::new(SnapshotKind::Files).label("a", "b"))
                .await
                .map(drop),
            Capability::RestoreInPlace => sandbox.restore(&SnapshotId::random(sandbox.id().backend())?).await,
            Capability::Commit => sandbox.commit("name").await.map(drop),
            Capability::Persistence => spawn(spec().persistent()).await,
            Capability::Entrypoint => spawn(spec().run_entrypoint()).await,
            Capability::Tmpfs => spawn(spec().mount(Mount::tmpfs("/scratch", Tmpfs::new()))).await,
            Capability::Diff => sandbox.diff().await.map(drop),
            Capability::Pause => sandbox.pause().await,
            Capability::MemoryLimit => spawn(spec().memory(ByteSize::mib(128))).await,
            Capability::CpuLimit => spawn(spec().cpus(1.0)).await,
            Capability::ProcessLimit => spawn(spec().pids(64)).await,
            Capability::DiskLimit => spawn(spec().disk(ByteSize::mib(64))).await,
            _ => return Err(fail(format!("this suite has no check for `{capability}`"))),
        };
        let error = expect_error(attempt, ErrorKind::Unsupported)?;
        ensure(
            error.message().contains(capability.name()) && error.fix().is_some(),
            format!("it does not name `{capability}` and a fix: {error}"),
        )?;
    }
    Ok(())
}

async fn too_little_isolation_is_refused(cx: Context) -> Checked {
    cx.spawn(cx.spec().min_isolation(cx.backend().isolation())).await?;
    if cx.backend().isolation() >= Isolation::VirtualMachine {
        return Err(Stop::Skipped(
            "the backend has the strongest isolation, so no minimum is too high".into(),
        ));
    }
    let too_strict = cx.spec().min_isolation(Isolation::VirtualMachine);
    expect_error(cx.spawn(too_strict).await, ErrorKind::Unsupported)?;
    Ok(())
}

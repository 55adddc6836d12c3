//! Tests the suite: for each group of checks, a wrapper with one fault must make it fail.

#![allow(clippy::unwrap_used, reason = "a test's helpers may panic")]

use std::sync::Arc;
use std::time::Duration;

use futures_util::{StreamExt, TryStreamExt, future, stream};
use sandkit_conformance::{Report, Suite};
use sandkit_core::driver::*;
use sandkit_core::{
    Backend, ByteSize, Capability, Difference, DifferenceKind, Event, Exit, ImageInfo, Mount, Outcome, Registry,
    Result, SandboxInfo, SnapshotInfo, SnapshotKind, Spec, WatchEvent, WatchKind,
};

#[derive(Debug, Clone, Copy, PartialEq)]
enum Fault {
    None,
    HidesACapability,
    LosesTheExitCode,
    DropsTheTail,
    BuffersAllOutput,
    IgnoresTheTimeout,
    IgnoresKill,
    IgnoresTheTerminal,
    ForgetsSessionState,
    IgnoresTheMode,
    DropsLinks,
    MissesRemovals,
    IgnoresTheUser,
    IgnoresTheImage,
    LeaksHostVariables,
    MountsWritable,
    IgnoresLimits,
    IgnoresTheSize,
    SkipsTeardown,
    IgnoresAnExtension,
    IgnoresPause,
    DialsAnotherPort,
    RestoresNothing,
    DropsDeletions,
    SavesNoMemory,
    IgnoresTheNetwork,
    ForgetsASecret,
    ListsNoProcess,
    ListsNoSandbox,
    AllowsEveryPort,
    EndsWithItsClient,
    HasOneGroup,
    ReplacesAuthorities,
    IgnoresRestore,
    IgnoresStop,
    IgnoresCommit,
    DropsSnapshotLabels,
    NeverRestarts,
}

struct Faulty<T>(T, Fault);

impl Faulty<Arc<dyn BackendDriver>> {
    /// `spec` without the options that the fault loses. These checks set no others.
    fn damage(&self, spec: Spec) -> Spec {
        match self.1 {
            Fault::IgnoresTheUser | Fault::IgnoresTheImage | Fault::IgnoresLimits | Fault::RestoresNothing => {
                Spec::new()
            }
            Fault::IgnoresTheSize => Spec::new(),
            Fault::MountsWritable => spec.get_mounts().iter().fold(Spec::new(), |spec, mount| {
                spec.mount(Mount::writable(mount.host(), mount.guest()))
            }),
            Fault::AllowsEveryPort => spec.allow("127.0.0.1"),
            Fault::EndsWithItsClient => Spec::new().network(spec.get_network()),
            Fault::HasOneGroup => spec.group(format!("all-{}", std::process::id())),
            Fault::ReplacesAuthorities => spec.env("SSL_CERT_FILE", "/etc/ssl/certs/ca-certificates.crt"),
            Fault::LeaksHostVariables => std::env::vars()
                .filter(|(name, _)| name.starts_with("CARGO"))
                .fold(spec, |spec, (name, value)| spec.env(name, value)),
            _ => spec,
        }
    }
}

#[async_trait]
impl BackendDriver for Faulty<Arc<dyn BackendDriver>> {
    fn inner(&self) -> Option<&dyn BackendDriver> {
        Some(&*self.0)
    }

    fn describe(&self) -> Description {
        let mut description = self.0.describe();
        description.capabilities = match self.1 {
            Fault::HidesACapability => description.capabilities.without(Capability::Watch, "none"),
            Fault::IgnoresLimits => [
                Capability::MemoryLimit,
                Capability::CpuLimit,
                Capability::ProcessLimit,
                Capability::DiskLimit,
            ]
            .into_iter()
            .fold(description.capabilities, sandkit_core::Capabilities::with),
            Fault::IgnoresTheSize => description
                .capabilities
                .without(Capability::MemoryLimit, "none")
                .with(Capability::Sizing),
            Fault::SavesNoMemory => description.capabilities.with(Capability::MemorySnapshot),
            _ => description.capabilities,
        };
        description
    }

    async fn list(&self, request: ListRequest) -> Result<Listing<SandboxInfo>> {
        if self.1 == Fault::ListsNoSandbox {
            Ok(Listing::of(Vec::new()))
        } else {
            self.0.list(request).await
        }
    }

    async fn spawn(&self, request: SpawnRequest) -> Result<Opened> {
        let limits = request.spec.get_limits();
        let opened = self.0.spawn(SpawnRequest::new(self.damage(request.spec))).await?;
        Ok(Opened::new(
            Arc::new(Faulty((opened.driver, limits), self.1)),
            opened.info,
        ))
    }
}

#[async_trait]
impl SandboxDriver for Faulty<(Arc<dyn SandboxDriver>, sandkit_core::Limits)> {
    fn inner(&self) -> Option<&dyn SandboxDriver> {
        Some(&*self.0.0)
    }

    async fn exec(&self, mut request: ExecRequest) -> Result<Execution> {
        let fault = self.1;
        request.timeout.take_if(|_| fault == Fault::IgnoresTheTimeout);
        request.terminal.take_if(|_| fault == Fault::IgnoresTheTerminal);
        if let Some(options) = request.entrypoint.as_mut().filter(|_| fault == Fault::NeverRestarts) {
            options.restart = sandkit_core::Restart::Never;
        }
        if fault == Fault::ForgetsSessionState {
            request.argv[2].splice(..0, *b"for f in /tmp/.sandkit-session-*/state; do : >$f; done; ");
        }
        let mut execution = self.0.0.exec(request).await?;
        let events = execution.events.map_ok(move |event| match (fault, event) {
            (Fault::DropsTheTail, Event::Stdout(data)) if data.ends_with(b"END") => {
                Event::Stdout(data.slice(..data.len() - 1))
            }
            (Fault::LosesTheExitCode, Event::Exit(exit)) => Event::Exit(Exit::new(Outcome::Exited(0), exit.duration)),
            (_, event) => event,
        });
        execution.events = events.boxed();
        if fault == Fault::BuffersAllOutput {
            let all_events = tokio::spawn(execution.events.collect::<Vec<_>>());
            let replay = async { stream::iter(all_events.await.unwrap()) };
            execution.events = stream::once(replay).flatten().boxed();
        }
        Ok(execution)
    }

    async fn teardown(&self, request: TeardownRequest) -> Result<Done> {
        if self.1 == Fault::SkipsTeardown {
            Ok(Done::new())
        } else {
            self.0.0.teardown(request).await
        }
    }

    /// Claims the limits that were asked for, so that only their enforcement can give the fault away.
    async fn info(&self, request: InfoRequest) -> Result<SandboxInfo> {
        let mut info = self.0.0.info(request).await?;
        info.limits = self.0.1.clone();
        Ok(info)
    }

    async fn extend(&self, mut request: ExtendRequest) -> Result<Extended> {
        request.remaining = if self.1 == Fault::IgnoresAnExtension {
            Duration::from_secs(1)
        } else {
            request.remaining
        };
        self.0.0.extend(request).await
    }

    async fn dial(&self, mut request: DialRequest) -> Result<Dialled> {
        request.port += u16::from(self.1 == Fault::DialsAnotherPort);
        self.0.0.dial(request).await
    }

    async fn set_network(&self, request: NetworkRequest) -> Result<Done> {
        if self.1 == Fault::IgnoresTheNetwork {
            Ok(Done::new())
        } else {
            self.0.0.set_network(request).await
        }
    }

    async fn supply_secret(&self, request: SecretRequest) -> Result<Done> {
        if self.1 == Fault::ForgetsASecret {
            Ok(Done::new())
        } else {
            self.0.0.supply_secret(request).await
        }
    }

    async fn usage(&self, request: UsageRequest) -> Result<sandkit_core::Usage> {
        let mut usage = self.0.0.usage(request).await?;
        usage.processes.retain(|_| self.1 != Fault::ListsNoProcess);
        Ok(usage)
    }

    async fn pause(&self, request: PauseRequest) -> Result<Done> {
        if self.1 == Fault::IgnoresPause {
            Ok(Done::new())
        } else {
            self.0.0.pause(request).await
        }
    }

    async fn snapshot(&self, mut request: SnapshotRequest) -> Result<SnapshotInfo> {
        request.kind = if self.1 == Fault::SavesNoMemory {
            SnapshotKind::Files
        } else {
            request.kind
        };
        if self.1 == Fault::DropsSnapshotLabels {
            request.labels.clear();
        }
        self.0.0.snapshot(request).await
    }

    async fn restore(&self, request: RestoreRequest) -> Result<Done> {
        if self.1 == Fault::IgnoresRestore {
            Ok(Done::new())
        } else {
            self.0.0.restore(request).await
        }
    }

    async fn stop(&self, request: StopRequest) -> Result<Done> {
        if self.1 == Fault::IgnoresStop {
            Ok(Done::new())
        } else {
            self.0.0.stop(request).await
        }
    }

    async fn commit(&self, request: CommitRequest) -> Result<ImageInfo> {
        if self.1 == Fault::IgnoresCommit {
            Ok(ImageInfo::new("bubblewrap", request.name, ByteSize::bytes(0)))
        } else {
            self.0.0.commit(request).await
        }
    }

    async fn diff(&self, request: DiffRequest) -> Result<Listing<Difference>> {
        let (found, drops) = (self.0.0.diff(request).await?.items, self.1 == Fault::DropsDeletions);
        Ok(Listing::new(found.try_filter(move |found| {
            future::ready(!drops || found.kind != DifferenceKind::Deleted)
        })))
    }

    async fn control(&self, request: ControlRequest) -> Result<Done> {
        let ignored = self.1 == Fault::IgnoresKill && matches!(request.action, Control::Kill);
        if ignored {
            Ok(Done::new())
        } else {
            self.0.0.control(request).await
        }
    }

    async fn write(&self, mut request: WriteRequest) -> Result<Done> {
        request.mode.take_if(|_| self.1 == Fault::IgnoresTheMode);
        self.0.0.write(request).await
    }

    async fn upload(&self, mut request: UploadRequest) -> Result<Done> {
        let fault = self.1;
        let lost = move |item: &TreeItem| {
            fault == Fault::DropsLinks && matches!(item, TreeItem::Entry(entry) if entry.metadata.link_target.is_some())
        };
        request.items = request.items.try_filter(move |item| future::ready(!lost(item))).boxed();
        self.0.0.upload(request).await
    }

    async fn watch(&self, request: WatchRequest) -> Result<Listing<WatchEvent>> {
        let (changes, misses) = (self.0.0.watch(request).await?.items, self.1 == Fault::MissesRemovals);
        Ok(Listing::new(changes.try_filter(move |change| {
            future::ready(!misses || change.kind != WatchKind::Removed)
        })))
    }
}

async fn run(fault: Fault, check: &str) -> Report {
    let mut registry = Registry::new();
    registry.register(sandkit_bubblewrap::Bubblewrap::new()).unwrap();
    let backend = Backend::new(Arc::new(Faulty(
        registry.open("bubblewrap").await.unwrap().driver(),
        fault,
    )));
    let suite = Suite::new(backend)
        .require([Capability::Watch])
        .patience(Duration::from_secs(6))
        .filter(check);
    suite.run(|_| ()).await.unwrap()
}

#[tokio::test(flavor = "multi_thread")]
async fn each_fault_fails_its_check_and_the_bare_wrapper_does_not() {
    for (fault, check) in [
        (Fault::RestoresNothing, "archives::every_change_is_restored"),
        (Fault::HidesACapability, "capabilities::the_required_ones_are_declared"),
        (Fault::LosesTheExitCode, "commands::a_failure_is_a_result"),
        (
            Fault::EndsWithItsClient,
            "detached_egress::connections_and_their_record",
        ),
        (Fault::IgnoresCommit, "commits::"),
        (Fault::NeverRestarts, "entrypoints::it_restarts"),
        (Fault::DropsDeletions, "diff::additions_changes"),
        (Fault::IgnoresTheNetwork, "egress::tightening_ends_only"),
        (Fault::AllowsEveryPort, "egress::a_client_that_ignores_the_proxy"),
        (Fault::IgnoresTheMode, "files::overwriting_keeps_mode_and_links"),
        (Fault::RestoresNothing, "forks::clones_are_independent"),
        (Fault::HasOneGroup, "groups::members_reach_each_other"),
        (Fault::SkipsTeardown, "groups::a_name_belongs_to_one_member"),
        (Fault::IgnoresTheImage, "images::a_missing_or_broken_one_is_refused"),
        (Fault::DialsAnotherPort, "interpreter::state_outlasts"),
        (Fault::LeaksHostVariables, "isolation::no_host_variable_is_visible"),
        (Fault::SkipsTeardown, "lifetime::teardown_is_final"),
        (Fault::IgnoresLimits, "limits::"),
        (Fault::SavesNoMemory, "memory_snapshots::eight_clones"),
        (Fault::MountsWritable, "mounts::a_read_only_mount_cannot_be_changed"),
        (Fault::DropsTheTail, "output::a_slow_reader_gets_the_end"),
        (Fault::BuffersAllOutput, "output::a_stalled_reader"),
        (Fault::IgnoresPause, "pause::processes_stand_still"),
        (Fault::IgnoresStop, "persistence::a_start_gives_back"),
        (Fault::IgnoresAnExtension, "pool::waiting_does_not_use_up"),
        (Fault::DialsAnotherPort, "ports::bytes_cross_both_ways"),
        (Fault::IgnoresKill, "processes::kill_ends_the_whole_tree"),
        (Fault::ListsNoSandbox, "quotas::sandboxes_of_other_clients_count"),
        (Fault::DialsAnotherPort, "readiness::a_preview_carries_a_websocket"),
        (Fault::ListsNoProcess, "record::usage_has_every_live_process"),
        (Fault::IgnoresRestore, "rollbacks::the_files_go_back"),
        (Fault::ForgetsASecret, "secrets::its_host_must_prove"),
        (Fault::ReplacesAuthorities, "secrets::other_authorities"),
        (Fault::ForgetsSessionState, "sessions::folder_and_variables_are_kept"),
        (Fault::IgnoresTheSize, "sizes::"),
        (Fault::RestoresNothing, "snapshot_series::each_step"),
        (Fault::DropsSnapshotLabels, "snapshot_series::one_has_labels"),
        (Fault::RestoresNothing, "snapshots::every_kind_of_change"),
        (Fault::IgnoresTheTerminal, "terminal::it_is_a_terminal_only_when_asked"),
        (Fault::IgnoresTheTimeout, "timeouts::the_whole_tree_dies"),
        (Fault::AllowsEveryPort, "transparent_egress::each_lookup"),
        (Fault::DropsLinks, "trees::modes_times_links"),
        (Fault::IgnoresTheUser, "users::written_files_belong_to_the_user"),
        (Fault::MissesRemovals, "watch::changes_by_commands"),
    ] {
        let (sound, faulty) = tokio::join!(run(Fault::None, check), run(fault, check));
        assert_eq!(sound.failed, 0, "{sound:#?}");
        assert!(
            faulty.passed == 0 && faulty.failed > 0,
            "{fault:?} went unnoticed: {faulty:#?}"
        );
    }
}

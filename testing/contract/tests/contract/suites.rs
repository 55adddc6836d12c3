//! The checks of each run, and the capabilities that its backend must have.
//!
//! A backend gets the whole suite once. Another configuration of the same backend gets the groups that it can affect.
//!
//! Every launched backend runs the same agent, so only bubblewrap, where a start costs least, gets the suite's full
//! sizes and rounds. `SANDKIT_TEST_SIZE=full` gives them to every run.

use std::sync::Arc;

use sandkit::Capability::{self, *};
use sandkit::{Backend, Result};
use sandkit_conformance::Suite;
use sandkit_stand_ins::provided;

use crate::{minimal, own_backend};

/// What depends on how the root file system is mounted.
const ROOT_FILE_SYSTEM: [&str; 12] = [
    "archives::",
    "capabilities::",
    "diff::",
    "files::",
    "images::",
    "isolation::",
    "mounts::",
    "persistence::a_start",
    "rollbacks::",
    "snapshot_series::",
    "snapshots::",
    "users::",
];
/// What also depends on the image's programs and its `/etc`.
const IMAGE_CONTENT: [&str; 4] = ["commands::", "forks::", "secrets::", "sessions::"];
/// What also depends on the extra process that mounts the overlay for an old bubblewrap.
const PROCESS_TREE: [&str; 2] = ["lifetime::", "limits::"];
/// What depends on the agent's workarounds for the runsc of 2022.
const OLD_RUNSC_WORKAROUNDS: [&str; 9] = [
    "capabilities::",
    "interpreter::",
    "rollbacks::a_memory",
    "diff::",
    "transparent_egress::",
    "memory_snapshots::",
    "ports::",
    "processes::",
    "timeouts::",
];
/// The group that a mock server runs over Docker, since no setuid program gains anything on bubblewrap.
const NEEDS_SETUID: &str = "users::";
/// Modal ends a sandbox whose main process is killed, which is the caveat `killable_watchdog`.
const KILLS_THE_MAIN_PROCESS: &str = "isolation::killing_everything_leaves_it_usable";
/// What the core builds on `exec` for a backend that has nothing else.
const CORE_DEFAULTS: [&str; 6] = [
    "archives::",
    "capabilities::",
    "files::",
    "readiness::",
    "sessions::",
    "trees::",
];

pub(crate) async fn named(run: &str) -> Result<Suite> {
    let suite = match run {
        "bubblewrap" => bubblewrap("").await?.image(test_image()),
        "bubblewrap_on_host_image" => {
            let groups = ROOT_FILE_SYSTEM.into_iter().chain(IMAGE_CONTENT);
            bubblewrap("").await?.filter_any(groups)
        }
        "bubblewrap_without_overlay_flags" => {
            let settings = format!("program={}", provided("SANDKIT_TEST_OLD_BWRAP"));
            let groups = ROOT_FILE_SYSTEM.into_iter().chain(PROCESS_TREE);
            bubblewrap(&settings).await?.image(test_image()).filter_any(groups)
        }
        "docker" => docker().await?,
        "docker_long_chain" => docker().await?.filter("snapshots::a_long_chain"),
        "docker_through_the_engine" => {
            let backend = sandkit::open("docker?channel=engine").await?;
            Suite::new(backend).image(test_image()).filter_any([
                "commands::",
                "forks::",
                "groups::members_reach",
                "groups::a_name",
            ])
        }
        "gvisor" => gvisor("SANDKIT_TEST_RUNSC").await?,
        "gvisor_of_2022" => gvisor("SANDKIT_TEST_OLD_RUNSC")
            .await?
            .filter_any(OLD_RUNSC_WORKAROUNDS),
        "kubernetes" => kubernetes().await?,
        "virtual" => {
            let required = [Stdin, Labels, Lifetime, FilesSnapshot, Diff, MemoryLimit, DiskLimit];
            Suite::new(sandkit::open("virtual").await?).require(required)
        }
        "e2b" => e2b().await?.except(NEEDS_SETUID),
        "e2b_users" => e2b().await?.filter(NEEDS_SETUID),
        "e2b_memory_snapshots" => {
            let suite = e2b().await?;
            suite
                .require([MemorySnapshot])
                .filter_any(["memory_snapshots::", "capabilities::"])
        }
        "daytona" | "vercel" => hosted_service(run).await?.except(NEEDS_SETUID),
        "daytona_users" | "vercel_users" => hosted_service(run.trim_end_matches("_users"))
            .await?
            .filter(NEEDS_SETUID),
        "modal" => hosted_service("modal")
            .await?
            .except(NEEDS_SETUID)
            .except(KILLS_THE_MAIN_PROCESS),
        "modal_users" => hosted_service("modal").await?.filter(NEEDS_SETUID),
        "minimal_backend" => Suite::new(minimal::open().await?).filter_any(CORE_DEFAULTS),
        "own_backend" => Suite::new(Backend::new(Arc::new(own_backend::Folders))).require([Stdin]),
        other => panic!("there is no run named `{other}`"),
    };
    let suite = if is_full_size(run) { suite } else { suite.quick() };
    Ok(match std::env::var("SANDKIT_TEST_CHECKS") {
        Ok(text) => suite.filter(text),
        Err(_) => suite,
    })
}

fn is_full_size(run: &str) -> bool {
    match std::env::var("SANDKIT_TEST_SIZE").as_deref() {
        Ok("full") => true,
        Ok(other) => panic!("SANDKIT_TEST_SIZE takes only `full`, not `{other}`"),
        // Only the full-size chain of snapshots passes Docker's limit on an image's layers.
        Err(_) => matches!(run, "bubblewrap" | "docker_long_chain"),
    }
}

fn test_image() -> String {
    provided("SANDKIT_TEST_IMAGE")
}

fn is_root() -> bool {
    rustix::process::getuid().is_root()
}

fn all_except(excused: &[Capability]) -> Vec<Capability> {
    Capability::all()
        .filter(|capability| !excused.contains(capability))
        .collect()
}

async fn bubblewrap(settings: &str) -> Result<Suite> {
    let suite = Suite::new(sandkit::open(&format!("bubblewrap?{settings}")).await?)
        .require([NativePrograms, Stdin, Processes, Attach, Terminal, Watch, Ports])
        .require([Labels, Lifetime, Detach, User, Mounts, Images])
        .require([FilesSnapshot, LayerArchives, Diff, Pause])
        .require([AllowList, PublicNetwork, ProxiedEgress, Secrets, Usage])
        .require([TransparentEgress, DetachedEgress, Groups])
        .require([SnapshotLabels, RestoreInPlace, Commit, Persistence, Entrypoint, Tmpfs]);
    Ok(if is_root() {
        suite.require([SeveralUsers, MemoryLimit, CpuLimit, ProcessLimit])
    } else {
        suite
    })
}

async fn docker() -> Result<Suite> {
    // An engine that `scripts/test` starts has no bridge, and so no direct network.
    let required = all_except(&[DiskLimit, MemorySnapshot, DirectNetwork]);
    Ok(Suite::new(sandkit::open("docker").await?)
        .image(test_image())
        .require(required))
}

/// `variable` holds the path of the `runsc`.
async fn gvisor(variable: &str) -> Result<Suite> {
    const DEBIAN_12_AND_13: [&str; 2] = ["~20221219", "~20240729"];

    let backend = sandkit::open(&format!("gvisor?program={}", provided(variable))).await?;
    let mut excused = vec![DiskLimit, DirectNetwork];
    if !is_root() {
        excused.extend([
            User,
            SeveralUsers,
            PrivilegeEscalation,
            MemorySnapshot,
            MemoryLimit,
            CpuLimit,
            Sizing,
        ]);
    }
    if DEBIAN_12_AND_13
        .iter()
        .any(|version| backend.details()["runtime"].contains(version))
    {
        excused.extend([Terminal, PrivilegeEscalation]);
    }
    Ok(Suite::new(backend).image(test_image()).require(all_except(&excused)))
}

async fn kubernetes() -> Result<Suite> {
    let excused = [
        Mounts,
        Images,
        FilesSnapshot,
        MemorySnapshot,
        LayerArchives,
        Diff,
        ProcessLimit,
        DiskLimit,
        DetachedEgress,
        SnapshotLabels,
        RestoreInPlace,
        Commit,
        Persistence,
    ];
    let backend = sandkit::open("kubernetes?lease=9s").await?;
    Ok(Suite::new(backend).image("debian:test").require(all_except(&excused)))
}

async fn e2b() -> Result<Suite> {
    Ok(hosted_service("e2b")
        .await?
        .require([Terminal, Watch, SeveralUsers, Pause]))
}

async fn hosted_service(name: &str) -> Result<Suite> {
    let required = [
        NativePrograms,
        Stdin,
        Processes,
        Ports,
        Labels,
        Lifetime,
        Detach,
        FilesSnapshot,
        Sizing,
    ];
    Ok(Suite::new(sandkit::open(&format!("{name}?lease=9s")).await?).require(required))
}

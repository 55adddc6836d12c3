//! Runs the conformance suite on each built-in backend, and parts of the suite on their other configurations.
//!
//! Each row of [`RUNS`] is one test. The test prepares the row's environment, and starts a copy of this program there
//! to run the checks. `SANDKIT_TEST_CHECKS=TEXT` narrows a run to the checks whose names hold that text.

#![allow(clippy::unwrap_used, reason = "a test's helpers may panic")]

mod archive_relay;
mod minimal;
#[allow(unreachable_pub, reason = "the file is also the root of a library")]
#[path = "../../../own-backend/src/lib.rs"]
mod own_backend;
mod suites;

use std::process::{ExitCode, ExitStatus};
use std::sync::atomic::Ordering;

use libtest_mimic::{Arguments, Failed, Trial};
use sandkit_stand_ins::hosted::{ModalMock, Service};
use sandkit_stand_ins::plan::Plan;
use sandkit_stand_ins::{StandIn, cheap_backend};
use tokio::process::Command;

/// Set in the copy of this program, to the name of the run.
const RUN_VARIABLE: &str = "SANDKIT_TEST_RUN";
const KUBE_LAB: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../../scripts/kube-lab");
const ARCHIVE_RELAY: &str = "kubernetes_archive_relay";

/// What a run needs around it.
#[derive(Clone, Copy)]
enum Environment {
    Host,
    KubernetesLab,
    /// E2B's mock server, whose sandboxes are on the named backend, or else on the cheapest one.
    E2bMock(Option<&'static str>),
    /// The same for Daytona or Vercel.
    ServiceMock(Service, Option<&'static str>),
    /// The same for Modal.
    ModalMock(Option<&'static str>),
}

/// The name of each run, its environment, and how many checks run at once.
const RUNS: [(&str, Environment, usize); 22] = [
    ("bubblewrap", Environment::Host, 3),
    ("bubblewrap_on_host_image", Environment::Host, 3),
    ("bubblewrap_without_overlay_flags", Environment::Host, 3),
    ("docker", Environment::Host, 3),
    ("docker_long_chain", Environment::Host, 1),
    ("docker_through_the_engine", Environment::Host, 3),
    ("gvisor", Environment::Host, 2),
    ("gvisor_of_2022", Environment::Host, 2),
    ("kubernetes", Environment::KubernetesLab, 6),
    (ARCHIVE_RELAY, Environment::KubernetesLab, 1),
    ("virtual", Environment::Host, 3),
    ("e2b", Environment::E2bMock(None), 3),
    ("e2b_users", Environment::E2bMock(Some("docker")), 3),
    ("e2b_memory_snapshots", Environment::E2bMock(Some("gvisor")), 2),
    ("daytona", Environment::ServiceMock(Service::Daytona, None), 3),
    (
        "daytona_users",
        Environment::ServiceMock(Service::Daytona, Some("docker")),
        3,
    ),
    ("vercel", Environment::ServiceMock(Service::Vercel, None), 3),
    (
        "vercel_users",
        Environment::ServiceMock(Service::Vercel, Some("docker")),
        3,
    ),
    ("modal", Environment::ModalMock(None), 3),
    ("modal_users", Environment::ModalMock(Some("docker")), 3),
    ("minimal_backend", Environment::Host, 3),
    ("own_backend", Environment::Host, 3),
];

fn main() -> ExitCode {
    match std::env::var(RUN_VARIABLE).as_deref() {
        Ok(ARCHIVE_RELAY) => {
            archive_relay::relay();
            ExitCode::SUCCESS
        }
        Ok(run) => sandkit_conformance::run_as_tests(suites::named(run)),
        Err(_) => {
            let trials =
                RUNS.map(|(run, environment, threads)| Trial::test(run, move || test(run, environment, threads)));
            libtest_mimic::run(&Arguments::from_args(), trials.into()).exit_code()
        }
    }
}

#[tokio::main]
async fn test(run: &str, environment: Environment, threads: usize) -> Result<(), Failed> {
    let this_program = std::env::current_exe()?;
    let mut checks = Command::new(&this_program);
    if let Environment::KubernetesLab = environment {
        checks = Command::new(KUBE_LAB);
        checks.arg(this_program);
    }
    checks.env(RUN_VARIABLE, run).arg(format!("--test-threads={threads}"));
    let status = run_in(environment, checks).await?;
    if status.success() {
        Ok(())
    } else {
        Err(format!("the checks ended with {status}").into())
    }
}

/// Runs `checks`, with a mock server beside them if the environment has one.
async fn run_in(environment: Environment, mut checks: Command) -> std::io::Result<ExitStatus> {
    match environment {
        Environment::Host | Environment::KubernetesLab => checks.status().await,
        Environment::E2bMock(backend) => {
            let server = StandIn::with_plan(backend.unwrap_or_else(cheap_backend), Plan::HOBBY.rate_only()).await;
            checks.envs(sandkit_stand_ins::variables(&server.url));
            // The proxy imitates only the control plane, and its buffers would hide a stalled reader's backpressure.
            checks.env("E2B_SANDBOX_URL", &server.behaviour.gateway_url);
            let status = checks.status().await;
            server.empty().await;
            status
        }
        Environment::ServiceMock(service, backend) => {
            let (url, fleet) = service.start_on(backend.unwrap_or_else(cheap_backend)).await;
            fleet.limit_creations(service.plan().rate_only());
            fleet.retention.store(4 << 20, Ordering::Relaxed);
            let status = checks.envs(service.variables(&url)).status().await;
            fleet.empty().await;
            status
        }
        Environment::ModalMock(backend) => {
            let server = ModalMock::start_on(backend.unwrap_or_else(cheap_backend)).await;
            let status = checks.envs(server.variables()).status().await;
            server.fleet.empty().await;
            status
        }
    }
}

//! The contract on the backends `daytona` and `vercel`, each against its stand-in.

mod common;

use std::process::ExitCode;
use std::sync::atomic::Ordering;

use common::hosted::{SERVICES, Service};
use sandkit::Capability::*;

/// Set in the copies of this program that run the checks, to the backend's name.
const ROLE: &str = "SANDKIT_TEST_HOSTED";

fn main() -> ExitCode {
    let Ok(name) = std::env::var(ROLE) else {
        return serve_and_check();
    };
    sandkit_conformance::run_as_tests(async {
        let required = [
            NativePrograms,
            Stdin,
            Processes,
            Ports,
            Labels,
            Lifetime,
            Detach,
            FilesSnapshot,
        ];
        let suite = sandkit_conformance::Suite::new(sandkit::open(&format!("{name}?lease=9s")).await?);
        Ok(suite.require(required).quick())
    })
}

/// Names of backends among the arguments pick those.
#[tokio::main]
async fn serve_and_check() -> ExitCode {
    let (named, asked): (Vec<_>, Vec<_>) = std::env::args()
        .skip(1)
        .partition(|word| SERVICES.iter().any(|service| service.name() == word));
    let chosen = SERVICES
        .into_iter()
        .filter(|service| named.is_empty() || named.iter().any(|name| name == service.name()));
    let passed = futures_util::future::join_all(chosen.map(|service| passes(service, &asked))).await;
    if passed.contains(&false) {
        ExitCode::FAILURE
    } else {
        ExitCode::SUCCESS
    }
}

/// Prints only at the end, since the other service's checks run meanwhile.
async fn passes(service: Service, asked: &[String]) -> bool {
    let (url, fleet) = service.start().await;
    fleet.retention.store(4 << 20, Ordering::Relaxed);
    let mut checks = tokio::process::Command::new(std::env::current_exe().expect("this program"));
    checks
        .args(asked)
        .envs(service.variables(&url))
        .env(ROLE, service.name());
    let output = checks.output().await.expect("this program to start");
    fleet.empty().await;
    println!("On {}:\n{}", service.name(), String::from_utf8_lossy(&output.stdout));
    eprint!("{}", String::from_utf8_lossy(&output.stderr));
    output.status.success()
}

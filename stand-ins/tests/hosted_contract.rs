//! The contract on the backends `daytona` and `vercel`, each against its stand-in.

mod common;

use std::process::ExitCode;
use std::sync::atomic::Ordering;

use common::hosted::SERVICES;
use sandkit::Capability::*;

/// Set in the copies of this program that run the checks, to the backend's name.
const ROLE: &str = "SANDKIT_TEST_HOSTED";

fn main() -> ExitCode {
    let Ok(name) = std::env::var(ROLE) else { return serve_and_check() };
    sandkit_conformance::run_as_tests(async {
        let required = [NativePrograms, Stdin, Processes, Ports, Labels, Lifetime, Detach, FilesSnapshot];
        let suite = sandkit_conformance::Suite::new(sandkit::open(&format!("{name}?lease=9s")).await?);
        Ok(suite.require(required).quick())
    })
}

/// The name of a backend among the arguments picks that one.
#[tokio::main]
async fn serve_and_check() -> ExitCode {
    let (named, asked): (Vec<_>, Vec<_>) =
        std::env::args().skip(1).partition(|word| SERVICES.iter().any(|service| service.name() == word));
    let mut code = ExitCode::SUCCESS;
    for service in SERVICES.into_iter().filter(|service| named.iter().all(|name| name == service.name())) {
        println!("On {}:", service.name());
        let (url, fleet) = service.start().await;
        fleet.retention.store(4 << 20, Ordering::Relaxed);
        let mut checks = tokio::process::Command::new(std::env::current_exe().expect("this program"));
        checks.args(&asked).envs(service.variables(&url)).env(ROLE, service.name());
        if !checks.status().await.is_ok_and(|status| status.success()) {
            code = ExitCode::FAILURE;
        }
        fleet.empty().await;
    }
    code
}

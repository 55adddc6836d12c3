//! The contract on the backends `daytona` and `vercel`, each against its stand-in.

mod common;

use std::process::ExitCode;
use std::sync::atomic::Ordering;

use common::hosted::SERVICES;
use sandkit::Capability::*;

/// Set in the copies of this program that run the checks, to the backend's name and the suite's scale.
const ROLE: &str = "SANDKIT_TEST_HOSTED";
/// These take minutes each in an unoptimised build, so they run apart, with a twentieth of their bytes and rounds.
const LONG: [&str; 3] = [
    "output::a_flood_keeps_its_head_and_tail",
    "output::short_output_is_never_lost",
    "snapshots::a_long_chain_keeps_every_step",
];

fn main() -> ExitCode {
    let Ok(role) = std::env::var(ROLE) else { return serve_and_check() };
    sandkit_conformance::run_as_tests(async {
        let (name, scale) = role.split_once(' ').expect("a name and a scale");
        let required = [NativePrograms, Stdin, Processes, Ports, Labels, Lifetime, Detach, FilesSnapshot];
        let suite = sandkit_conformance::Suite::new(sandkit::open(&format!("{name}?lease=9s")).await?);
        Ok(suite.require(required).scale(scale.parse().expect("a number")))
    })
}

/// The name of a backend among the arguments picks that one.
#[tokio::main]
async fn serve_and_check() -> ExitCode {
    let (named, asked): (Vec<_>, Vec<_>) =
        std::env::args().skip(1).partition(|word| SERVICES.iter().any(|service| service.name() == word));
    let mut runs = vec![(1, asked.clone())];
    if asked.iter().all(|word| word.starts_with('-')) {
        runs[0].1.extend(LONG.into_iter().flat_map(|name| ["--skip".into(), name.into()]));
        runs.extend(LONG.map(|name| (20, [vec![name.into()], asked.clone()].concat())));
    }
    let mut code = ExitCode::SUCCESS;
    for service in SERVICES.into_iter().filter(|service| named.iter().all(|name| name == service.name())) {
        println!("On {}:", service.name());
        let (url, fleet) = service.start().await;
        fleet.retention.store(4 << 20, Ordering::Relaxed);
        for (scale, words) in &runs {
            let mut checks = tokio::process::Command::new(std::env::current_exe().expect("this program"));
            checks.args(words).envs(service.variables(&url)).env(ROLE, format!("{} {scale}", service.name()));
            if !checks.status().await.is_ok_and(|status| status.success()) {
                code = ExitCode::FAILURE;
            }
        }
        fleet.empty().await;
    }
    code
}

//! The contract on the backend `e2b`, against a gateway with envd's weaknesses.

mod common;

use std::process::ExitCode;

use common::{StandIn, variables};
use sandkit::Capability::*;

/// Set in the copies of this program that run the checks, to what the gateway's backend is.
const SERVED: &str = "SANDKIT_TEST_SERVED";
const MEMORY: &str = "memory_snapshots::";

fn main() -> ExitCode {
    let Ok(served) = std::env::var(SERVED) else {
        return serve_and_check();
    };
    sandkit_conformance::run_as_tests(async {
        let always = [
            NativePrograms,
            Stdin,
            Processes,
            Terminal,
            Watch,
            Ports,
            Labels,
            Lifetime,
            Detach,
            SeveralUsers,
        ];
        let required = always
            .into_iter()
            .chain([FilesSnapshot, Pause])
            .chain((served == "gvisor").then_some(MemorySnapshot));
        Ok(sandkit_conformance::Suite::new(sandkit::open("e2b?lease=9s").await?)
            .require(required)
            .quick())
    })
}

/// Docker cannot save memory, so those checks run on gVisor.
#[tokio::main]
async fn serve_and_check() -> ExitCode {
    let asked: Vec<_> = std::env::args().skip(1).collect();
    let is_filtered = asked.iter().any(|word| !word.starts_with('-'));
    let can_save_memory = sandkit::open("gvisor")
        .await
        .is_ok_and(|gvisor| gvisor.capabilities().supports(MemorySnapshot));
    let mut runs = vec![("docker", asked.clone())];
    if !can_save_memory {
        eprintln!("Memory snapshots were NOT checked on `e2b`: that takes gVisor as root.");
    } else if !is_filtered {
        runs.push(("gvisor", [asked, vec![MEMORY.into()]].concat()));
    } else if asked.iter().any(|word| word.starts_with(MEMORY)) {
        runs[0].0 = "gvisor";
    }
    let mut code = ExitCode::SUCCESS;
    for (served, words) in runs {
        let gateway = StandIn::on(served).await;
        let mut checks = tokio::process::Command::new(std::env::current_exe().expect("this program"));
        let status = checks
            .args(words)
            .envs(variables(&gateway.url))
            .env(SERVED, served)
            .status()
            .await;
        gateway.empty().await;
        if !status.is_ok_and(|status| status.success()) {
            code = ExitCode::FAILURE;
        }
    }
    code
}

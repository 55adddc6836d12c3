//! Runs the mock server of a hosted service with its smallest plan, to try the `sandkit` program by hand.
//!
//! ```sh
//! SANDKIT_TEST_IMAGE=$(scripts/test-image) cargo run -p sandkit-stand-ins --example mock_service e2b
//! ```
//!
//! The server prints the variables that point a client at it. When its stdin ends, it removes its sandboxes and exits.

use std::collections::BTreeMap;
use std::process::ExitCode;

use sandkit_stand_ins::hosted::{ModalMock, SERVICES};
use sandkit_stand_ins::plan::Plan;
use sandkit_stand_ins::{StandIn, cheap_backend, variables};

#[tokio::main]
async fn main() -> ExitCode {
    let name = std::env::args().nth(1).unwrap_or_default();
    if name == "e2b" {
        let server = StandIn::with_plan(cheap_backend(), Plan::HOBBY).await;
        serve_until_stdin_ends(variables(&server.url)).await;
        server.empty().await;
    } else if name == "modal" {
        let server = ModalMock::start().await;
        serve_until_stdin_ends(server.variables()).await;
        server.fleet.empty().await;
    } else if let Some(service) = SERVICES.into_iter().find(|service| service.name() == name) {
        let (url, fleet) = service.start().await;
        fleet.limit_creations(service.plan());
        serve_until_stdin_ends(service.variables(&url)).await;
        fleet.empty().await;
    } else {
        eprintln!("usage: mock_service e2b|daytona|vercel|modal");
        return ExitCode::FAILURE;
    }
    ExitCode::SUCCESS
}

async fn serve_until_stdin_ends(variables: BTreeMap<&str, String>) {
    for (name, value) in variables {
        println!("export {name}={value}");
    }
    tokio::task::spawn_blocking(|| std::io::stdin().lines().count())
        .await
        .ok();
}

//! Modal's own Python package, against the mock server and against sandkit's declarations of the messages.

use std::collections::BTreeSet;
use std::time::Duration;

use sandkit::{Command, Filter, Network, SnapshotKind};
use sandkit_stand_ins::calls::quiet_sandbox;
use sandkit_stand_ins::hosted::{ModalFault, ModalMock};
use sandkit_stand_ins::provided;

const SCRIPT: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/sdk/modal_client.py");
const DECLARATIONS: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../../internal/protocol-modal/src");
/// How many RPCs `sandkit-modal-protocol` declares.
const RPC_COUNT: usize = 25;

async fn run_python(mock: &ModalMock, args: &[&str]) {
    let mut python = tokio::process::Command::new(provided("SANDKIT_TEST_MODAL") + "/bin/python");
    python.args(["-B", SCRIPT]).args(args);
    let output = python.env_clear().envs(mock.variables()).output().await.unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
}

fn methods_called(mock: &ModalMock) -> BTreeSet<String> {
    mock.take_calls().into_iter().map(|call| call.method).collect()
}

#[tokio::test]
async fn every_message_matches_the_official_descriptors() {
    let mock = ModalMock::start().await;
    run_python(&mock, &["messages", DECLARATIONS]).await;
}

#[tokio::test]
async fn the_official_client_uses_every_rpc_that_sandkit_does() -> sandkit::Result<()> {
    let mock = ModalMock::start().await;
    // The official client fails here unless it understands how the mock throttles.
    mock.inject("SandboxCreateV2", 1, ModalFault::Throttle(0.1));
    run_python(&mock, &["calls"]).await;
    let official = methods_called(&mock);

    // The mock has cached the default image by now, and so would not stream a build of it.
    let backend = mock.client("image=python:3.12").await;
    let sandbox = quiet_sandbox(&backend).await;
    let process = sandbox.start(Command::shell("cat").open_stdin()).await?;
    process.write("a").await?;
    sandbox.extend_lifetime(Duration::from_secs(900)).await?;
    sandbox.set_network(Network::allow(["a.invalid"])).await?;
    assert_eq!(backend.list(Filter::all()).await?.len(), 1);
    let snapshot = sandbox.snapshot(SnapshotKind::Files).await?;
    backend.delete_snapshot(&snapshot.id).await?;
    sandbox.teardown().await?;

    assert_eq!(methods_called(&mock), official);
    assert_eq!(official.len(), RPC_COUNT);
    assert_eq!(mock.fleet.empty().await, (0, 0));
    Ok(())
}

//! The owner's two ways to the agent, on the real engine behind a relay that can be cut.

use crate::common::{docker, open, test_image};
use sandkit_core::{Command, ErrorKind, Event, Result, Spec};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{UnixListener, UnixStream};
use tokio::task::JoinSet;

async fn relay(listener: UnixListener, misspelt: Option<&'static str>) {
    let real = docker("context inspect -f {{.Endpoints.docker.Host}}").replace("unix://", "");
    let mut connections = JoinSet::new();
    while let Ok((client, _)) = listener.accept().await {
        let (mut from_client, mut to_client) = client.into_split();
        let (mut from_engine, mut to_engine) = UnixStream::connect(&real).await.unwrap().into_split();
        connections.spawn(async move { drop(tokio::io::copy(&mut from_engine, &mut to_client).await) });
        connections.spawn(async move {
            let mut sent = Vec::with_capacity(1 << 16);
            while let Ok(1..) = from_client.read_buf(&mut sent).await {
                let found = misspelt.and_then(|word| sent.windows(word.len()).position(|part| part == word.as_bytes()));
                found.into_iter().for_each(|index| sent[index] = b'X');
                to_engine.write_all(&sent).await.ok();
                sent.clear();
            }
        });
    }
}

/// What a running command gives next, once the engine is out of reach.
async fn after_a_cut(settings: &str, misspelt: Option<&'static str>) -> Result<Event> {
    let folder = tempfile::tempdir().unwrap();
    let socket = folder.path().join("relay.sock");
    let relay = tokio::spawn(relay(UnixListener::bind(&socket).unwrap(), misspelt));
    let backend = open(&format!("host=unix://{}&{settings}", socket.display()))
        .await
        .unwrap();
    let sandbox = backend.spawn(Spec::image(test_image())).await.unwrap();
    let (_, mut events) = sandbox
        .stream(Command::shell("echo started; sleep 2; echo on"))
        .await
        .unwrap();
    events.next().await.unwrap().unwrap();
    relay.abort();
    events.next().await.unwrap()
}

#[tokio::test]
async fn calls_to_a_local_engines_sandbox_do_not_pass_through_it() {
    assert!(matches!(after_a_cut("", None).await.unwrap(), Event::Stdout(text) if text == "on\n"));
}

/// A misspelt source is one that the engine cannot see, and a misspelt target one that the agent cannot.
#[tokio::test]
async fn otherwise_they_do_and_an_engine_that_goes_away_is_unreachable() {
    for (settings, misspelt) in [
        ("channel=engine", None),
        ("", Some("docker-sockets")),
        ("", Some(".sandkit-socket\",\"S")),
    ] {
        let error = after_a_cut(settings, misspelt).await.unwrap_err();
        assert!(
            error.kind() == ErrorKind::Unreachable && !error.is_retry_safe() && error.fix().is_some(),
            "{error:?}"
        );
    }
    assert_eq!(open("channel=fast").await.unwrap_err().kind(), ErrorKind::InvalidInput);
}

#[tokio::test]
async fn a_workload_finds_the_socket_dead_and_docker_cp_still_works() {
    let sandbox = open("").await.unwrap().spawn(Spec::image(test_image())).await.unwrap();
    let call = "import socket; socket.socket(socket.AF_UNIX).connect('/dev/.sandkit-socket')";
    let said = sandbox.exec(Command::new("python3").args(["-c", call])).await.unwrap();
    assert!(said.stderr_text().contains("ConnectionRefusedError"), "{said:?}");
    sandbox.files().write("/note", "copied").await.unwrap();
    let container = docker(&format!("ps -q --filter label=sandkit.id={}", sandbox.id()));
    assert!(docker(&format!("cp {container}:/note -")).contains("copied"));
    sandbox.teardown().await.unwrap();
}

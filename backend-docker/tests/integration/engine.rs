//! Finding the engine, and its faults. Mocks stand in for the engine versions that we do not have.

use std::path::Path;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use crate::common::{docker, open, test_image};
use sandkit_core::{Capability, Command, ErrorKind, Filter, Mount, Spec};
use serde_json::json;
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader};
use tokio::net::UnixListener;

/// Moves this test's clock past bollard's default limit of 120 s.
/// In one jump, since a paused clock that ticks by itself leaves the agent no time to answer its pings.
async fn let_a_long_time_pass() {
    tokio::time::pause();
    tokio::time::advance(Duration::from_secs(130)).await;
    tokio::time::resume();
    // Whatever is now overdue fires first.
    tokio::time::sleep(Duration::from_millis(50)).await;
}

/// An engine on another machine that speaks these API versions. Returns its settings, and the paths asked for.
fn mock(folder: &Path, oldest: &'static str, newest: &'static str) -> (String, Arc<Mutex<Vec<String>>>) {
    let socket = folder.join(format!("{newest}.sock"));
    let (listener, asked) = (UnixListener::bind(&socket).unwrap(), Arc::new(Mutex::new(Vec::new())));
    let paths = Arc::clone(&asked);
    tokio::spawn(async move {
        while let Ok((client, _)) = listener.accept().await {
            let mut lines = BufReader::new(client).lines();
            let path = lines
                .next_line()
                .await
                .unwrap()
                .unwrap()
                .split([' ', '?'])
                .nth(1)
                .unwrap()
                .to_owned();
            while !lines.next_line().await.unwrap().unwrap().is_empty() {}
            let body = match path.rsplit('/').next().unwrap() {
                "version" => {
                    json!({ "ApiVersion": newest, "MinAPIVersion": oldest, "Os": "linux", "Arch": sandkit_image::own_architecture() })
                }
                "info" => json!({ "Name": "elsewhere", "MemoryLimit": false, "SwapLimit": true }),
                "create" => {
                    let_a_long_time_pass().await;
                    json!({ "status": "done" })
                }
                _ if path.contains("/images/") => json!({ "Id": "sha256:1", "Size": 7 }),
                // A state that only Podman has.
                _ => json!([{ "Id": "1", "State": "stopped" }]),
            };
            paths.lock().unwrap().push(path);
            let body = format!("{body}\n");
            let reply = format!(
                "HTTP/1.1 200 OK\r\nConnection: close\r\nContent-Length: {}\r\n\r\n{body}",
                body.len()
            );
            lines.into_inner().write_all(reply.as_bytes()).await.unwrap();
        }
    });
    (format!("host=unix://{}", socket.display()), asked)
}

#[tokio::test]
async fn the_negotiated_version_is_really_sent() {
    let folder = tempfile::tempdir().unwrap();
    for (oldest, newest, used) in [
        ("1.12", "1.43", "1.43"),
        ("1.44", "1.52", "1.52"),
        ("1.44", "1.99", "1.53"),
    ] {
        let (settings, asked) = mock(folder.path(), oldest, newest);
        open(&settings).await.unwrap().list(Filter::all()).await.unwrap();
        assert_eq!(
            *asked.lock().unwrap(),
            [
                "/version".into(),
                format!("/v{used}/info"),
                format!("/v{used}/networks/bridge"),
                format!("/v{used}/containers/json")
            ]
        );
    }
    for (oldest, newest) in [("1.12", "1.24"), ("1.90", "1.98")] {
        let error = open(&mock(folder.path(), oldest, newest).0).await.unwrap_err();
        assert_eq!(
            error.message(),
            format!("the engine speaks API versions {oldest} to {newest}, and sandkit 1.40 to 1.53")
        );
    }
}

#[tokio::test]
async fn what_a_remote_engine_cannot_do_is_refused() {
    let folder = tempfile::tempdir().unwrap();
    let backend = open(&mock(folder.path(), "1.24", "1.47").0).await.unwrap();
    assert!(!backend.capabilities().supports(Capability::MemoryLimit));
    let error = backend
        .spawn(Spec::image("any").mount(Mount::read_only("/tmp", "/data")))
        .await
        .unwrap_err();
    assert!(
        error.kind() == ErrorKind::Unsupported && error.fix().unwrap().contains("another machine"),
        "{error}"
    );
}

#[tokio::test]
async fn slow_but_healthy_calls_are_not_cut_off() {
    let folder = tempfile::tempdir().unwrap();
    let slow_engine = open(&mock(folder.path(), "1.24", "1.47").0).await.unwrap();
    assert_eq!(slow_engine.pull("localhost/slow").await.unwrap().size.as_u64(), 7);

    let sandbox = open("").await.unwrap().spawn(Spec::image(test_image())).await.unwrap();
    let quiet = Command::shell("touch waiting; until [ -e go ]; do sleep 0.05; done; echo ok");
    let release = async {
        sandbox
            .exec(Command::shell("until [ -e waiting ]; do sleep 0.05; done"))
            .await
            .unwrap();
        let_a_long_time_pass().await;
        sandbox.files().write("go", "").await.unwrap();
    };
    let (output, ()) = tokio::join!(sandbox.exec(quiet.timeout(Duration::from_secs(200))), release);
    assert_eq!(output.unwrap().stdout_text(), "ok\n");
    sandbox.teardown().await.unwrap();
}

#[tokio::test]
async fn a_stopped_engine_is_unavailable() {
    let folder = tempfile::tempdir().unwrap();
    let socket = folder.path().join("stale.sock");
    drop(UnixListener::bind(&socket).unwrap());
    let error = open(&format!("host=unix://{}", socket.display())).await.unwrap_err();
    assert!(
        error.kind() == ErrorKind::Unavailable && error.fix().unwrap().contains("start the engine"),
        "{error}"
    );
}

#[tokio::test]
async fn the_container_is_closed_and_uses_the_named_runtime() {
    assert_eq!(open("runtime=nope").await.unwrap_err().kind(), ErrorKind::Unavailable);
    let sandbox = open("runtime=io.containerd.runc.v2")
        .await
        .unwrap()
        .spawn(Spec::image(test_image()))
        .await
        .unwrap();
    let container = docker(&format!("ps -q --filter label=sandkit.id={}", sandbox.id()));
    let settings = docker(&format!(
        "inspect -f {{{{.HostConfig.Runtime}}}},{{{{.HostConfig.LogConfig.Type}}}} {container}"
    ));
    assert_eq!(settings, "io.containerd.runc.v2,none");
    let status = sandbox
        .exec(Command::shell(
            "grep CapBnd /proc/self/status; touch /dev/.sandkit/x || echo shut",
        ))
        .await
        .unwrap();
    assert_eq!(status.stdout_text(), "CapBnd:\t00000000800425fb\nshut\n");
    sandbox.teardown().await.unwrap();
}

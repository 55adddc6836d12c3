//! Payloads that are too large for a request, and services that allow few bytes of variables.

use futures_util::{StreamExt, TryStreamExt, stream};
use sandkit_core::driver::{Control, ReadRequest, SandboxDriver, StatRequest, Stdin, WatchRequest, WriteRequest};
use sandkit_core::internal::ScanRequest;
use sandkit_core::{Error, ErrorKind, Outcome};
use sandkit_remote::supervised::PrepareOptions;

use crate::sandbox::{TestSandbox, at, binary_data, collect, command, shell};
use crate::transport::Request::{CloseStdin, Start, WriteStdin};
use crate::transport::Service;

const NO_PAYLOAD_FILE: &str = "! ls /var/lib/sandkit | grep -q parcel";

/// Text only as well, which makes the arguments as long as they get.
fn with_4_kib_of_variables() -> Service {
    let mut service = Service::default();
    service.limits.max_inline_bytes = 1500;
    service.limits.is_text_only = true;
    service.max_variable_bytes = 4096;
    service
}

#[tokio::test]
async fn a_payload_may_fill_many_variables() {
    let mut service = Service::default();
    service.limits.max_inline_bytes = 384 << 10;
    let sandbox = TestSandbox::on(service).await;
    let mut request = command(&["cat"]);
    request.stdin = Stdin::Data(binary_data(380 << 10).into());
    assert!(sandbox.exec(request).await.stdout == binary_data(380 << 10));
    assert_eq!(sandbox.transport.take_requests(), [Start]);
}

#[tokio::test]
async fn a_large_payload_goes_through_a_file_that_is_then_removed() {
    let sandbox = TestSandbox::new().await;
    let mut request = command(&["sh", "-c", "echo ${#0}; cat", &"x".repeat(50_000)]);
    request.stdin = Stdin::Data(binary_data(300_000).into());
    let output = sandbox.exec(request).await;
    assert!(output.stdout == [b"50000\n".to_vec(), binary_data(300_000)].concat());
    let requests = sandbox.transport.take_requests();
    assert_eq!(requests, [Start, WriteStdin, WriteStdin, WriteStdin, CloseStdin, Start]);
    sandbox.sh(NO_PAYLOAD_FILE).await;
}

#[tokio::test]
async fn content_that_fails_halfway_changes_and_leaves_nothing() {
    let sandbox = TestSandbox::new().await;
    let chunks = [
        Ok(binary_data(300_000).into()),
        Err(Error::new(ErrorKind::Other, "broken")),
    ];
    let request = WriteRequest::new(at("/file"), stream::iter(chunks).boxed());
    assert_eq!(sandbox.driver.write(request).await.unwrap_err().message(), "broken");
    sandbox.until(NO_PAYLOAD_FILE).await;
    sandbox.sh("[ ! -e /file ]").await;
}

#[tokio::test]
async fn a_start_that_is_delivered_twice_runs_once() {
    let service = Service {
        repeats_starts: true,
        ..Service::default()
    };
    let sandbox = TestSandbox::on(service).await;
    for stdin_bytes in [10, 100_000] {
        let mut request = shell("wc -c >>/runs; cat /runs");
        request.stdin = Stdin::Data(binary_data(stdin_bytes).into());
        assert_eq!(sandbox.exec(request).await.outcome, Some(Outcome::Exited(0)));
    }
    assert_eq!(sandbox.sh("cat /runs").await, "10\n100000\n");
}

#[tokio::test]
async fn with_few_variables_an_ordinary_call_needs_no_payload_file() {
    let sandbox = TestSandbox::on(with_4_kib_of_variables()).await;
    let driver = &sandbox.driver;
    let long_line = format!("echo done # {}", "x".repeat(1200));
    assert_eq!(sandbox.exec(shell(&long_line)).await.text(), "done\n");
    sandbox.write("/tmp/file", &binary_data(1000), None).await.unwrap();
    let content = driver.read(ReadRequest::new(at("/tmp/file"))).await.unwrap();
    let chunks: Vec<_> = content.items.try_collect().await.unwrap();
    assert_eq!(chunks.concat(), binary_data(1000));
    let scan = driver.scan(ScanRequest::new(at("/tmp"))).await.unwrap();
    scan.items.try_collect::<Vec<_>>().await.unwrap();
    let _watch = driver.watch(WatchRequest::new(at("/tmp"))).await.unwrap();
    assert_eq!(driver.stat(StatRequest::new(at("/tmp/file"))).await.unwrap().size, 1000);
    // A call that drops its output before the exit is followed by a kill, so the starts are not counted.
    let requests = sandbox.transport.take_requests();
    assert!(requests.iter().all(|&request| request == Start), "{requests:?}");
}

#[tokio::test]
async fn with_few_variables_a_payload_of_any_size_arrives_in_at_most_three_requests() {
    let sandbox = TestSandbox::on(with_4_kib_of_variables()).await;
    let mut seen_requests = Vec::new();
    // These lengths cross the limit.
    for length in (1000..1600).step_by(50).chain([2100, 100_000]) {
        sandbox.write("/file", &binary_data(length), None).await.unwrap();
        assert!(sandbox.sh_with_stdin("cat /file", b"").await == binary_data(length));
        seen_requests.push(sandbox.transport.take_requests());
    }
    seen_requests.dedup();
    assert_eq!(seen_requests, [vec![Start], vec![Start, WriteStdin, Start]]);
}

#[tokio::test]
async fn with_few_variables_large_parameters_arrive_too() {
    let sandbox = TestSandbox::on(with_4_kib_of_variables()).await;
    let options = PrepareOptions {
        descriptor_json: "d".repeat(10_000),
        ..PrepareOptions::default()
    };
    sandbox.driver.prepare(options).await.unwrap();
    assert_eq!(sandbox.driver.read_descriptor().await.unwrap(), "d".repeat(10_000));

    // The stdin stays the command's own although the parameters come from a file.
    let mut request = shell("read line; echo $line ${#LARGE}");
    request.env.insert("LARGE".into(), "x".repeat(10_000));
    request.stdin = Stdin::Open;
    let started = sandbox.start(request).await;
    sandbox
        .control(&started.id, Control::Write("typed\n".into()))
        .await
        .unwrap();
    assert_eq!(collect(started.events).await.text(), "typed 10000\n");

    let copy = TestSandbox::on(with_4_kib_of_variables()).await;
    sandbox.sh("seq 10000 >/file").await;
    sandbox.driver.mirror_to(&copy.driver).await.unwrap();
    assert_eq!(copy.sh("wc -l </file").await, "10000\n");
}

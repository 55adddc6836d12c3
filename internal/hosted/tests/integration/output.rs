//! The log of a command's output: cuts, late readers, backpressure, and services that carry only text.

use std::time::Duration;

use sandkit_core::driver::{SandboxDriver, Stdin};
use sandkit_core::{ErrorKind, Outcome, Signal};

use crate::sandbox::{TestSandbox, binary_data, collect, command, read_until, shell};
use crate::transport::{Request, Service};

const WINDOW: u64 = 256 << 10;
/// Far more than the log and all buffers hold.
const FLOOD_BYTES: usize = 4_000_000;

fn with_window() -> Service {
    let mut service = Service::default();
    service.limits.output_window = WINDOW;
    service
}

#[tokio::test]
async fn a_cut_stream_resumes_with_nothing_lost_or_repeated() {
    // The first command is still running at each cut, and the second has left only its state file.
    for ending in ["until [ -e /go ]; do sleep 0.01; done", "true"] {
        let sandbox = TestSandbox::new().await;
        sandbox.transport.cut_next_streams_after(&[3, 100_000, 70_001]);
        let request = shell(&format!("seq 60000; echo end; {ending}"));
        let mut events = sandbox.driver.exec(request).await.unwrap().events;
        let expected: String = (1..=60_000).map(|number| format!("{number}\n")).collect();
        assert_eq!(read_until(&mut events, "end\n").await, expected + "end\n");
        let requests = sandbox.transport.take_requests();
        assert_eq!(requests.iter().filter(|&&request| request == Request::Start).count(), 4);
        sandbox.sh("touch /go").await;
        assert_eq!(collect(events).await.outcome, Some(Outcome::Exited(0)));
    }
}

#[tokio::test]
async fn a_late_reader_gets_the_last_mebibyte_and_is_told_what_it_missed() {
    let sandbox = TestSandbox::new().await;
    let started = sandbox.start(shell("head -c 3000000 /dev/zero; echo end")).await;
    collect(started.events).await;
    let late = sandbox.attach(&started.id, 0).await.unwrap();
    assert!((1 << 20..2 << 20).contains(&late.stdout.len()), "{}", late.stdout.len());
    assert_eq!(late.skipped + late.stdout.len() as u64, 3_000_004);
    assert_eq!(sandbox.attach(&started.id, 3_000_001).await.unwrap().text(), "nd\n");
    let past_the_end = sandbox.attach(&started.id, 3_000_005).await;
    assert_eq!(past_the_end.err().unwrap().kind(), ErrorKind::InvalidInput);
}

#[tokio::test]
async fn a_reader_that_pauses_holds_the_command_back_and_loses_nothing() {
    for service in [Service::default(), with_window()] {
        let sandbox = TestSandbox::on(service).await;
        let request = shell(&format!("head -c {FLOOD_BYTES} /dev/zero; touch /done"));
        let execution = sandbox.driver.exec(request).await.unwrap();
        tokio::time::sleep(Duration::from_millis(500)).await;
        sandbox.sh("[ ! -e /done ]").await;
        let output = collect(execution.events).await;
        assert_eq!(output.stdout.len(), FLOOD_BYTES);
        assert_eq!(output.outcome, Some(Outcome::Exited(0)));
        // Each window is a request.
        let request_count = sandbox.transport.take_requests().len();
        assert_eq!(request_count > 10, service.limits.output_window > 0);
    }
}

#[tokio::test]
async fn a_background_command_runs_on_once_its_output_is_dropped() {
    let sandbox = TestSandbox::on(with_window()).await;
    let started = sandbox.start(shell(&format!("head -c {FLOOD_BYTES} /dev/zero"))).await;
    drop(started.events);
    assert_eq!(sandbox.wait(&started.id).await.unwrap(), Outcome::Exited(0));
}

#[tokio::test]
async fn a_command_whose_supervisor_is_killed_counts_as_killed() {
    let sandbox = TestSandbox::new().await;
    let mut started = sandbox
        .start(shell("cut -d' ' -f4 /proc/$PPID/stat; exec sleep 600"))
        .await;
    let supervisor_pid = read_until(&mut started.events, "\n").await;
    sandbox.sh(&format!("kill -KILL {supervisor_pid}")).await;
    assert_eq!(
        collect(started.events).await.outcome,
        Some(Outcome::Signalled(Signal::KILL))
    );
    sandbox.until(&format!("[ ! -e /proc/{} ]", started.pid.unwrap())).await;
}

#[tokio::test]
async fn every_byte_crosses_a_service_that_carries_only_text() {
    let mut service = with_window();
    service.limits.is_text_only = true;
    let sandbox = TestSandbox::on(service).await;
    // Base64 has three ways to end, and the last length takes several windows.
    for length in [1, 2, 3, 700_000] {
        let mut request = command(&["cat"]);
        request.stdin = Stdin::Data(binary_data(length).into());
        let output = sandbox.exec(request).await;
        assert!(output.stdout == binary_data(length), "{length} bytes");
        assert_eq!(output.outcome, Some(Outcome::Exited(0)));
    }
}

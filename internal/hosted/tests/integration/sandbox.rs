//! A `SupervisedDriver` over a [`LocalTransport`], with the shortcuts that the tests share.

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use futures_util::{StreamExt, TryStreamExt, stream};
use sandkit_core::driver::{
    AttachRequest, Control, ControlRequest, ExecMode, ExecRequest, Execution, Location, ProcessesRequest,
    SandboxDriver, WaitRequest, WriteRequest,
};
use sandkit_core::{Event, Outcome, ProcessId, ProcessInfo, Result, Streamed};
use sandkit_remote::supervised::{PrepareOptions, SandboxTransport, SupervisedDriver};
use tokio::io::{AsyncReadExt, AsyncWriteExt};

use crate::transport::{LocalTransport, Service};

/// Only a failing test waits this long.
const PATIENCE: Duration = Duration::from_secs(30);

pub(crate) struct TestSandbox {
    pub(crate) driver: SupervisedDriver,
    pub(crate) transport: Arc<LocalTransport>,
}

/// All that a command's events said.
#[derive(Default)]
pub(crate) struct Collected {
    pub(crate) stdout: Vec<u8>,
    pub(crate) stderr: Vec<u8>,
    pub(crate) skipped: u64,
    pub(crate) outcome: Option<Outcome>,
}

impl Collected {
    pub(crate) fn text(&self) -> &str {
        str::from_utf8(&self.stdout).unwrap()
    }
}

impl TestSandbox {
    pub(crate) async fn new() -> Self {
        Self::on(Service::default()).await
    }

    pub(crate) async fn on(service: Service) -> Self {
        let sandbox = Self::unprepared(service).await;
        sandbox.driver.prepare(PrepareOptions::default()).await.unwrap();
        sandbox.transport.take_requests();
        sandbox
    }

    pub(crate) async fn unprepared(service: Service) -> Self {
        let transport = Arc::new(LocalTransport::new(service));
        let driver = SupervisedDriver::new(transport.clone(), transport.info().await.unwrap());
        Self { driver, transport }
    }

    pub(crate) async fn exec(&self, request: ExecRequest) -> Collected {
        collect(patiently(self.driver.exec(request)).await.unwrap().events).await
    }

    /// Starts a command in the background.
    pub(crate) async fn start(&self, mut request: ExecRequest) -> Execution {
        request.mode = ExecMode::Start;
        patiently(self.driver.exec(request)).await.unwrap()
    }

    pub(crate) async fn control(&self, id: &ProcessId, action: Control) -> Result<()> {
        patiently(self.driver.control(ControlRequest::new(id.clone(), action))).await?;
        Ok(())
    }

    pub(crate) async fn wait(&self, id: &ProcessId) -> Result<Outcome> {
        Ok(patiently(self.driver.wait(WaitRequest::new(id.clone()))).await?.outcome)
    }

    pub(crate) async fn attach(&self, id: &ProcessId, offset: u64) -> Result<Collected> {
        let execution = patiently(self.driver.attach(AttachRequest::new(id.clone(), offset))).await?;
        Ok(collect(execution.events).await)
    }

    pub(crate) async fn processes(&self) -> Vec<ProcessInfo> {
        let listing = self.driver.processes(ProcessesRequest::new()).await.unwrap();
        patiently(listing.items.try_collect()).await.unwrap()
    }

    pub(crate) async fn write(&self, path: &str, content: &[u8], mode: Option<u32>) -> Result<()> {
        let content = stream::iter([Ok(Bytes::copy_from_slice(content))]).boxed();
        let mut request = WriteRequest::new(at(path), content);
        request.mode = mode;
        patiently(self.driver.write(request)).await?;
        Ok(())
    }

    /// Runs a shell line that must succeed, and returns its stdout. It involves none of the code under test.
    pub(crate) async fn sh(&self, line: &str) -> String {
        String::from_utf8(self.sh_with_stdin(line, b"").await).unwrap()
    }

    pub(crate) async fn sh_with_stdin(&self, line: &str, stdin: &[u8]) -> Vec<u8> {
        let script = format!("exec 2>&1; set -e; {line}");
        let mut program = self.transport.spawn_directly(&["sh", "-c", &script]).await;
        program.stdin.write_all(stdin).await.unwrap();
        drop(program.stdin);
        let mut stdout = Vec::new();
        patiently(program.stdout.read_to_end(&mut stdout)).await.unwrap();
        let status = program.control.next_line().await.unwrap().unwrap();
        assert_eq!(status, "0", "`{line}` failed: {}", String::from_utf8_lossy(&stdout));
        stdout
    }

    /// Waits until a shell condition holds.
    pub(crate) async fn until(&self, condition: &str) {
        self.sh(&format!("until {condition}; do sleep 0.01; done")).await;
    }

    /// How many processes run `sleep`.
    pub(crate) async fn sleeper_count(&self) -> usize {
        let names = self.sh("cat /proc/[0-9]*/comm || true").await;
        names.lines().filter(|name| *name == "sleep").count()
    }
}

pub(crate) fn command(argv: &[&str]) -> ExecRequest {
    ExecRequest::new(argv.iter().map(|word| word.as_bytes().to_vec()).collect(), "/".into())
}

pub(crate) fn shell(line: &str) -> ExecRequest {
    command(&["sh", "-c", line])
}

pub(crate) fn at(path: &str) -> Location {
    Location::new(path.into(), None)
}

/// Data with every byte value, in which a lost or repeated part shows.
pub(crate) fn binary_data(length: usize) -> Vec<u8> {
    (0u32..).flat_map(u32::to_le_bytes).take(length).collect()
}

/// Fails the test instead of hanging.
pub(crate) async fn patiently<T>(future: impl Future<Output = T>) -> T {
    tokio::time::timeout(PATIENCE, future).await.expect("no answer came")
}

pub(crate) async fn collect(mut events: Streamed<Event>) -> Collected {
    let mut collected = Collected::default();
    while let Some(event) = patiently(events.try_next()).await.unwrap() {
        match event {
            Event::Stdout(data) => collected.stdout.extend(data),
            Event::Stderr(data) => collected.stderr.extend(data),
            Event::Skipped(bytes) => collected.skipped += bytes,
            Event::Exit(exit) => collected.outcome = Some(exit.outcome),
            other => panic!("unexpected {other:?}"),
        }
    }
    collected
}

/// Reads stdout until it ends with `text`, and returns it.
pub(crate) async fn read_until(events: &mut Streamed<Event>, text: &str) -> String {
    let mut stdout = Vec::new();
    while !stdout.ends_with(text.as_bytes()) {
        match patiently(events.try_next()).await.unwrap() {
            Some(Event::Stdout(data)) => stdout.extend(data),
            other => panic!(
                "{other:?} came before {text:?}, after {:?}",
                String::from_utf8_lossy(&stdout)
            ),
        }
    }
    String::from_utf8(stdout).unwrap()
}

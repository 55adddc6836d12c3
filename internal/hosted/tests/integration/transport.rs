//! A `SandboxTransport` to a local [`Machine`], which can have a service's limits and faults.

use std::collections::{BTreeMap, HashMap, VecDeque};
use std::os::unix::process::ExitStatusExt;
use std::process::ExitStatus;
use std::sync::{Arc, Mutex};

use bytes::Bytes;
use futures_util::{StreamExt, stream};
use sandkit_core::driver::async_trait;
use sandkit_core::{Error, ErrorKind, Result, SandboxId, SandboxInfo, Spec, Streamed};
use sandkit_remote::supervised::{ProgramEvent, ProgramRequest, SandboxTransport, TransportLimits};
use sandkit_support::lock;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::UnixStream;
use tokio::sync::mpsc;

use crate::bubblewrap::{Machine, Program};

/// Modal's limit for all of a program's arguments.
const MAX_ARGUMENT_BYTES: usize = 65_536;
const READ_BYTES: usize = 32 << 10;
/// More than any test prints.
const ALL_EVENTS: usize = 1 << 20;

/// What kind of service the transport plays.
#[derive(Clone, Copy)]
pub(crate) struct Service {
    pub(crate) limits: TransportLimits,
    /// A start with more bytes of variables than this is refused.
    pub(crate) max_variable_bytes: usize,
    /// Whether a start with no stdin is delivered twice, and answered only the second time, as after a retry.
    pub(crate) repeats_starts: bool,
}

impl Default for Service {
    fn default() -> Self {
        Self {
            limits: TransportLimits {
                max_inline_bytes: 32 << 10,
                max_stdin_chunk: 128 << 10,
                output_window: 0,
                is_text_only: false,
            },
            max_variable_bytes: usize::MAX,
            repeats_starts: false,
        }
    }
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub(crate) enum Request {
    Start,
    WriteStdin,
    CloseStdin,
    Kill,
}

pub(crate) struct LocalTransport {
    machine: Machine,
    service: Service,
    pid_by_tag: Mutex<HashMap<String, u32>>,
    stdin_by_tag: Mutex<HashMap<String, Arc<tokio::sync::Mutex<UnixStream>>>>,
    /// After how many bytes of stdout each of the next streams is cut.
    cuts: Mutex<VecDeque<usize>>,
    requests: Mutex<Vec<Request>>,
}

impl LocalTransport {
    pub(crate) fn new(service: Service) -> Self {
        Self {
            machine: Machine::start(),
            service,
            pid_by_tag: Mutex::default(),
            stdin_by_tag: Mutex::default(),
            cuts: Mutex::default(),
            requests: Mutex::default(),
        }
    }

    pub(crate) fn cut_next_streams_after(&self, byte_counts: &[usize]) {
        lock(&self.cuts).extend(byte_counts);
    }

    /// The requests since the last call.
    pub(crate) fn take_requests(&self) -> Vec<Request> {
        std::mem::take(&mut lock(&self.requests))
    }

    /// Starts a program as root, with no supervisor and no request.
    pub(crate) async fn spawn_directly(&self, argv: &[&str]) -> Program {
        let argv: Vec<_> = argv.iter().map(|&word| word.to_owned()).collect();
        self.machine.spawn(&argv, &BTreeMap::new()).await
    }

    async fn deliver(&self, request: &ProgramRequest) -> Streamed<ProgramEvent> {
        let mut argv = vec![request.program.to_owned()];
        argv.extend(request.args.clone());
        assert!(argv.iter().map(|word| word.len() + 1).sum::<usize>() <= MAX_ARGUMENT_BYTES);
        let Program {
            pid,
            stdin,
            stdout,
            stderr,
            mut control,
        } = self.machine.spawn(&argv, &request.env).await;
        lock(&self.pid_by_tag).insert(request.tag.clone(), pid);
        if request.has_stdin {
            lock(&self.stdin_by_tag).insert(request.tag.clone(), Arc::new(stdin.into()));
        }

        // A service that needs a window takes all output at once. Any other passes backpressure on.
        let limits = self.service.limits;
        let (sender, mut receiver) = mpsc::channel(if limits.output_window > 0 { ALL_EVENTS } else { 1 });
        tokio::spawn(async move {
            let stdout_event = |data: Bytes| match limits.is_text_only {
                true => ProgramEvent::Stdout(String::from_utf8_lossy(&data).into_owned().into()),
                false => ProgramEvent::Stdout(data),
            };
            tokio::join!(
                forward(stdout, stdout_event, &sender),
                forward(stderr, ProgramEvent::Stderr, &sender)
            );
            if let Ok(Some(status)) = control.next_line().await {
                let code = ExitStatus::from_raw(status.parse().unwrap()).code();
                sender.send(ProgramEvent::Exit(code)).await.ok();
            }
        });
        stream::poll_fn(move |context| receiver.poll_recv(context))
            .map(Ok)
            .boxed()
    }
}

/// Once nobody receives, the rest is read and lost, so that the program keeps running.
async fn forward(
    mut output: UnixStream,
    to_event: impl Fn(Bytes) -> ProgramEvent,
    sender: &mpsc::Sender<ProgramEvent>,
) {
    let mut buffer = vec![0; READ_BYTES];
    while let Ok(length @ 1..) = output.read(&mut buffer).await {
        let data = Bytes::copy_from_slice(&buffer[..length]);
        sender.send(to_event(data)).await.ok();
    }
}

fn cut_after(bytes: usize, events: Streamed<ProgramEvent>) -> Streamed<ProgramEvent> {
    let cut = stream::try_unfold((events, bytes), async |(mut events, room)| {
        if room == 0 {
            return Err(Error::new(ErrorKind::Unreachable, "the connection broke"));
        }
        let Some(ProgramEvent::Stdout(mut data)) = events.next().await.transpose()? else {
            panic!("the stream ended before its cut");
        };
        data.truncate(room);
        let room = room - data.len();
        Ok(Some((ProgramEvent::Stdout(data), (events, room))))
    });
    cut.boxed()
}

#[async_trait]
impl SandboxTransport for LocalTransport {
    async fn start_program(&self, request: ProgramRequest) -> Result<Streamed<ProgramEvent>> {
        lock(&self.requests).push(Request::Start);
        let variable_sizes = request
            .env
            .iter()
            .map(|(name, value)| format!("{name}={value}\0").len());
        if variable_sizes.sum::<usize>() > self.service.max_variable_bytes {
            return Err(Error::new(ErrorKind::InvalidInput, "the variables are too large"));
        }
        if self.service.repeats_starts && !request.has_stdin {
            self.deliver(&request).await.next().await;
        }
        let events = self.deliver(&request).await;
        Ok(match lock(&self.cuts).pop_front() {
            Some(bytes) => cut_after(bytes, events),
            None => events,
        })
    }

    async fn write_stdin(&self, tag: &str, data: Bytes) -> Result<()> {
        let stdin = lock(&self.stdin_by_tag).get(tag).cloned();
        let stdin = stdin.ok_or_else(|| Error::new(ErrorKind::StdinClosed, "it has no stdin"))?;
        let mut stdin = stdin.lock().await;
        let written = if data.is_empty() {
            lock(&self.requests).push(Request::CloseStdin);
            stdin.shutdown().await
        } else {
            lock(&self.requests).push(Request::WriteStdin);
            stdin.write_all(&data).await
        };
        written.map_err(|cause| Error::new(ErrorKind::StdinClosed, cause.to_string()))
    }

    async fn kill_program(&self, tag: &str) -> Result<()> {
        lock(&self.requests).push(Request::Kill);
        let pid = lock(&self.pid_by_tag)[tag];
        let mut kill = self
            .spawn_directly(&["perl", "-e", &format!("kill 'KILL', {pid}")])
            .await;
        kill.control.next_line().await.unwrap();
        Ok(())
    }

    fn limits(&self) -> TransportLimits {
        self.service.limits
    }

    async fn info(&self) -> Result<SandboxInfo> {
        Ok(SandboxInfo::new(SandboxId::new("local", "test")?, &Spec::new()))
    }

    async fn teardown(&self) -> Result<()> {
        unreachable!("a test ends its machine by dropping it")
    }
}

//! Tests of resuming a command's output, against a fake transport that plays the supervisor.

use std::collections::VecDeque;
use std::sync::Mutex;
use std::time::Duration;

use futures_util::{StreamExt, TryStreamExt, stream};
use sandkit_core::driver::{AttachRequest, ExecRequest, SandboxDriver, async_trait};
use sandkit_core::{Event, Outcome, ProcessId, SandboxId, Signal, Spec, Streamed};
use sandkit_support::lock;

use super::frames::{decode_all_fields, encode_frame, kind};
use super::output::MAX_RESUME_ATTEMPTS;
use super::*;

/// What the fake command prints: lower-case letters to stdout, and capitals to stderr, one in each frame.
const OUTPUT: &[u8] = b"abCDefGhij";
/// The size of a frame that holds one letter, or the pid.
const FRAME_BYTES: usize = 6;

/// What goes wrong with one stream of output.
#[derive(Clone, Copy)]
enum Fault {
    /// The request for the stream fails.
    Refuse(ErrorKind),
    /// The connection breaks after this many frames.
    CutAfterFrames(usize),
    /// The connection breaks after this many bytes, which may be inside a frame.
    CutAfterBytes(usize),
    /// The stream carries the pid, stays silent for a minute, and breaks.
    CutAfterSilence,
    /// A signal kills the script after this many frames.
    KillAfterFrames(usize),
    /// The log has lost the first this many bytes that the reader asks for.
    Skip(usize),
}

#[derive(Default)]
struct FakeTransport {
    output_window: usize,
    /// The faults of the next streams. Later streams have none.
    faults: Mutex<VecDeque<Fault>>,
    /// Each request so far: `start`, or the verb and first argument of a request to the supervisor.
    requests: Mutex<Vec<String>>,
}

impl FakeTransport {
    fn frames_from(&self, offset: usize, skipped: usize) -> Vec<u8> {
        let mut frames = vec![encode_frame(kind::PID, b"7")];
        if skipped > 0 {
            frames.push(encode_frame(kind::SKIPPED, skipped.to_string().as_bytes()));
        }
        let end = match self.output_window {
            0 => OUTPUT.len(),
            window => OUTPUT.len().min(offset + window),
        };
        for &letter in &OUTPUT[offset + skipped..end] {
            let kind = if letter.is_ascii_lowercase() {
                kind::STDOUT
            } else {
                kind::STDERR
            };
            frames.push(encode_frame(kind, &[letter]));
        }
        if end < OUTPUT.len() {
            frames.push(encode_frame(kind::WINDOW_END, b""));
        } else {
            frames.push(encode_frame(kind::EXIT, b"exited 0 1"));
        }
        frames.concat()
    }

    fn stream_from(&self, offset: usize) -> Result<Streamed<ProgramEvent>> {
        let fault = lock(&self.faults).pop_front();
        let mut stdout = self.frames_from(offset, 0);
        let mut silence = Duration::ZERO;
        let mut last = Err(Error::new(ErrorKind::Unreachable, "cut"));
        match fault {
            None => last = Ok(ProgramEvent::Exit(Some(0))),
            Some(Fault::Refuse(kind)) => return Err(Error::new(kind, "refused")),
            Some(Fault::CutAfterFrames(frames)) => stdout.truncate(frames * FRAME_BYTES),
            Some(Fault::CutAfterBytes(bytes)) => stdout.truncate(bytes),
            Some(Fault::CutAfterSilence) => {
                stdout.truncate(FRAME_BYTES);
                silence = Duration::from_secs(60);
            }
            Some(Fault::KillAfterFrames(frames)) => {
                stdout.truncate(frames * FRAME_BYTES);
                last = Ok(ProgramEvent::Exit(None));
            }
            Some(Fault::Skip(bytes)) => stdout = self.frames_from(offset, bytes),
        }
        let last = stream::once(async move {
            tokio::time::sleep(silence).await;
            last
        });
        Ok(stream::iter([Ok(ProgramEvent::Stdout(stdout.into()))])
            .chain(last)
            .boxed())
    }
}

/// The words of a request to the supervisor. Empty for the request that starts the command.
fn request_words(request: &ProgramRequest) -> Vec<String> {
    let params_frame = Bytes::from(hex::decode(&request.env["SANDKIT_PARCEL_0"]).unwrap());
    let fields = decode_all_fields(params_frame.slice(5..));
    let pairs = fields.chunks(2).filter(|pair| pair[0] == "request");
    pairs.map(|pair| pair[1].clone()).collect()
}

#[async_trait]
impl SandboxTransport for FakeTransport {
    async fn start_program(&self, request: ProgramRequest) -> Result<Streamed<ProgramEvent>> {
        let words = request_words(&request);
        let mut requests = lock(&self.requests);
        match &words[..] {
            [] => {
                requests.push("start".into());
                self.stream_from(0)
            }
            [verb, offset, ..] => {
                requests.push(format!("{verb} {offset}"));
                self.stream_from(offset.parse().unwrap())
            }
            [verb] => {
                requests.push(verb.clone());
                Ok(stream::iter([Ok(ProgramEvent::Stdout(encode_frame(kind::REPLY, b"")))]).boxed())
            }
        }
    }

    async fn write_stdin(&self, _: &str, _: Bytes) -> Result<()> {
        unreachable!("the command has no stdin")
    }

    async fn kill_program(&self, _: &str) -> Result<()> {
        Ok(())
    }

    fn limits(&self) -> TransportLimits {
        TransportLimits {
            max_inline_bytes: 4096,
            max_stdin_chunk: 4096,
            output_window: self.output_window as u64,
            is_text_only: false,
        }
    }

    async fn info(&self) -> Result<SandboxInfo> {
        Ok(SandboxInfo::new(SandboxId::new("fake", "one")?, &Spec::new()))
    }

    async fn teardown(&self) -> Result<()> {
        Ok(())
    }
}

struct Fixture {
    transport: Arc<FakeTransport>,
    driver: SupervisedDriver,
}

impl Fixture {
    async fn new(faults: &[Fault]) -> Self {
        Self::with_window(0, faults).await
    }

    async fn with_window(output_window: usize, faults: &[Fault]) -> Self {
        let transport = Arc::new(FakeTransport {
            output_window,
            faults: Mutex::new(faults.iter().copied().collect()),
            ..FakeTransport::default()
        });
        let driver = SupervisedDriver::new(transport.clone(), transport.info().await.unwrap());
        Self { transport, driver }
    }

    async fn exec(&self) -> Result<Vec<Event>> {
        let request = ExecRequest::new(vec![b"program".to_vec()], "/".into());
        self.driver.exec(request).await?.events.try_collect().await
    }

    /// Runs the command, and checks that each byte arrives once, in order and on its own stream.
    async fn assert_whole_output(&self) {
        let mut events = self.exec().await.unwrap();
        assert!(matches!(events.pop(), Some(Event::Exit(exit)) if exit.outcome.success()));
        let event_for = |letter: &'static [u8]| match letter[0].is_ascii_lowercase() {
            true => Event::Stdout(letter.into()),
            false => Event::Stderr(letter.into()),
        };
        assert_eq!(events, OUTPUT.chunks(1).map(event_for).collect::<Vec<_>>());
    }

    /// The requests so far, once the clean-ups have had time to run.
    async fn requests(&self) -> Vec<String> {
        tokio::time::sleep(Duration::from_secs(1)).await;
        lock(&self.transport.requests).clone()
    }
}

#[tokio::test(start_paused = true)]
async fn a_cut_at_any_byte_loses_and_repeats_nothing() {
    let stream_bytes = FakeTransport::default().frames_from(0, 0).len();
    for bytes in 0..stream_bytes {
        let fixture = Fixture::new(&[Fault::CutAfterBytes(bytes)]).await;
        fixture.assert_whole_output().await;
        let offset = (bytes / FRAME_BYTES).saturating_sub(1).min(OUTPUT.len());
        assert_eq!(fixture.requests().await, ["start".into(), format!("attach {offset}")]);
    }
}

#[tokio::test(start_paused = true)]
async fn cuts_are_not_limited_while_there_is_progress() {
    for fault in [Fault::CutAfterFrames(2), Fault::CutAfterSilence] {
        let fixture = Fixture::new(&[fault; 8]).await;
        fixture.assert_whole_output().await;
    }
}

#[tokio::test(start_paused = true)]
async fn the_reader_gives_up_without_progress_and_kills_the_command() {
    let mut faults = vec![Fault::CutAfterFrames(3)];
    faults.extend([Fault::CutAfterFrames(1); MAX_RESUME_ATTEMPTS as usize]);
    let fixture = Fixture::new(&faults).await;
    assert_eq!(fixture.exec().await.unwrap_err().kind(), ErrorKind::OutcomeUnknown);
    assert_eq!(
        fixture.requests().await,
        ["start", "attach 2", "attach 2", "attach 2", "kill"]
    );
}

#[tokio::test(start_paused = true)]
async fn an_unanswered_start_is_looked_for_and_never_sent_again() {
    let faults = [ErrorKind::OutcomeUnknown, ErrorKind::NotFound].map(Fault::Refuse);
    let fixture = Fixture::new(&faults).await;
    fixture.assert_whole_output().await;
    assert_eq!(fixture.requests().await, ["start", "attach 0", "attach 0"]);
}

#[tokio::test(start_paused = true)]
async fn a_refused_start_is_neither_resumed_nor_killed() {
    let fixture = Fixture::new(&[Fault::Refuse(ErrorKind::Unreachable)]).await;
    assert_eq!(fixture.exec().await.unwrap_err().kind(), ErrorKind::Unreachable);
    assert_eq!(fixture.requests().await, ["start"]);
}

#[tokio::test(start_paused = true)]
async fn the_reader_waits_out_a_pause_but_not_the_end_of_the_sandbox() {
    let mut faults = vec![Fault::CutAfterFrames(3)];
    faults.extend([Fault::Refuse(ErrorKind::Paused); 20]);
    Fixture::new(&faults).await.assert_whole_output().await;

    let fixture = Fixture::new(&[Fault::CutAfterFrames(3), Fault::Refuse(ErrorKind::Gone)]).await;
    assert_eq!(fixture.exec().await.unwrap_err().kind(), ErrorKind::Gone);
}

#[tokio::test(start_paused = true)]
async fn each_window_starts_at_the_offset_that_the_reader_has_reached() {
    let fixture = Fixture::with_window(4, &[Fault::CutAfterFrames(2)]).await;
    fixture.assert_whole_output().await;
    assert_eq!(fixture.requests().await, ["start", "attach 1", "attach 5", "attach 9"]);
}

#[tokio::test(start_paused = true)]
async fn a_gap_is_an_error_for_exec_and_an_event_for_attach() {
    let fixture = Fixture::new(&[Fault::CutAfterFrames(2), Fault::Skip(3)]).await;
    assert_eq!(fixture.exec().await.unwrap_err().kind(), ErrorKind::OutputLost);

    let fixture = Fixture::new(&[Fault::Skip(3)]).await;
    let request = AttachRequest::new(ProcessId::new("abc"), 2);
    let execution = fixture.driver.attach(request).await.unwrap();
    let events: Vec<_> = execution.events.try_collect().await.unwrap();
    assert_eq!(events[..2], [Event::Skipped(3), Event::Stdout("f".into())]);
}

#[tokio::test(start_paused = true)]
async fn a_killed_script_is_replaced_and_a_vanished_command_counts_as_killed() {
    Fixture::new(&[Fault::KillAfterFrames(3)])
        .await
        .assert_whole_output()
        .await;

    let fixture = Fixture::new(&[Fault::KillAfterFrames(1), Fault::Refuse(ErrorKind::NotFound)]).await;
    let events = fixture.exec().await.unwrap();
    assert!(matches!(&events[..], [Event::Exit(exit)] if exit.outcome == Outcome::Signalled(Signal::KILL)));
}

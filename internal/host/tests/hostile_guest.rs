//! A guest that misbehaves costs a typed error. A scripted peer stands in for it, to inject the faults.

#![allow(clippy::unwrap_used, reason = "a test's helpers may panic")]

use std::sync::Arc;
use std::time::{Duration, SystemTime};

use bytes::BytesMut;
use sandkit_core::driver::{BackendDriver, Description, Opened, SpawnRequest, async_trait};
use sandkit_core::{Backend, Command, Error, ErrorKind, Isolation, Output, Result, SandboxId, SandboxInfo, Spec};
use sandkit_host::{AgentDriver, Channel, SandboxInstance, capabilities_with_agent};
use sandkit_protocol::wire::{Decoder, Frame, FrameKind, Key, MAX_DATA};
use tokio::io::{AsyncReadExt, AsyncWriteExt};

const KEY: Key = Key([7; 16]);

/// Given each frame from the host, the bytes to answer, or `None` to hang up.
#[derive(Clone, Copy)]
struct Guest(fn(&Frame) -> Option<Vec<u8>>);

fn frame(stream: u32, kind: FrameKind, payload: impl Into<bytes::Bytes>) -> Vec<u8> {
    let frame = Frame::new(stream, kind, payload);
    [&frame.header(KEY)[..], &frame.payload].concat()
}

/// Greets and answers pings as an agent does, and answers the request with `reply`.
fn agent(asked: &Frame, reply: Vec<u8>) -> Option<Vec<u8>> {
    Some(match asked.kind {
        FrameKind::Hello | FrameKind::Ping => frame(0, asked.kind, asked.payload.clone()),
        FrameKind::Open => reply,
        _ => Vec::new(),
    })
}

#[async_trait]
impl SandboxInstance for Guest {
    async fn channel(&self) -> Result<Channel> {
        let (host, mut guest) = tokio::io::duplex(16 << 20);
        let answer = self.0;
        tokio::spawn(async move {
            let mut buffer = BytesMut::new();
            while guest.read_buf(&mut buffer).await.ok()? > 0 {
                while let Some(frame) = Decoder::for_agent(KEY).decode(&mut buffer).unwrap() {
                    guest.write_all(&answer(&frame)?).await.ok()?;
                }
            }
            Some(())
        });
        let (reader, writer) = tokio::io::split(host);
        Ok(Channel::new(reader, writer))
    }

    async fn end_error(&self) -> Option<Error> {
        None
    }

    async fn info(&self) -> Result<SandboxInfo> {
        Ok(SandboxInfo::new(SandboxId::random("scripted")?, &Spec::new()))
    }

    async fn extend(&self, _: &AgentDriver, remaining: Duration) -> Result<SystemTime> {
        Ok(SystemTime::now() + remaining)
    }

    async fn mark_paused(&self, _: bool) -> Result<()> {
        Ok(())
    }

    async fn teardown(&self, _: &AgentDriver) -> Result<()> {
        Ok(())
    }
}

#[async_trait]
impl BackendDriver for Guest {
    fn describe(&self) -> Description {
        Description::new("scripted", Isolation::InProcess, capabilities_with_agent([]))
    }

    async fn spawn(&self, _: SpawnRequest) -> Result<Opened> {
        Ok(Opened::new(
            Arc::new(AgentDriver::new(Arc::new(*self), KEY)),
            self.info().await?,
        ))
    }
}

async fn exec(guest: Guest) -> Result<Output> {
    Backend::new(Arc::new(guest))
        .spawn(Spec::new())
        .await?
        .exec(Command::new("true"))
        .await
}

#[tokio::test(start_paused = true)]
async fn each_fault_is_typed_and_names_its_cause_and_fix() {
    let cases: [(Guest, ErrorKind, &str); 11] = [
        (
            Guest(|_| Some(b"Segmentation fault (core dumped)\n".to_vec())),
            ErrorKind::Protocol,
            "not a frame",
        ),
        (
            Guest(|_| Some(frame(0, FrameKind::Hello, vec![5, 9]))),
            ErrorKind::Protocol,
            "versions 5 to 9",
        ),
        (
            Guest(|asked| agent(asked, vec![0xaa; 100])),
            ErrorKind::Protocol,
            "not a frame",
        ),
        (
            Guest(|asked| agent(asked, frame(1, FrameKind::Data, vec![0; MAX_DATA + 1]))),
            ErrorKind::Protocol,
            "over the limit",
        ),
        (
            Guest(|asked| agent(asked, frame(1, FrameKind::Message, "{"))),
            ErrorKind::Protocol,
            "malformed",
        ),
        (
            Guest(|asked| agent(asked, frame(1, FrameKind::End, ""))),
            ErrorKind::Protocol,
            "does not fit",
        ),
        (
            Guest(|asked| agent(asked, frame(1, FrameKind::Credit, vec![0xff; 4]))),
            ErrorKind::Protocol,
            "credit",
        ),
        (
            Guest(|asked| agent(asked, frame(1, FrameKind::Data, vec![0; MAX_DATA]).repeat(40))),
            ErrorKind::Protocol,
            "flow control",
        ),
        (
            Guest(|asked| agent(asked, Vec::new())),
            ErrorKind::OutcomeUnknown,
            "timeout",
        ),
        (
            Guest(|asked| agent(asked, Vec::new()).filter(|_| asked.kind != FrameKind::Open)),
            ErrorKind::OutcomeUnknown,
            "closed",
        ),
        (
            Guest(|asked| {
                if asked.kind == FrameKind::Ping {
                    Some(Vec::new())
                } else {
                    agent(asked, Vec::new())
                }
            }),
            ErrorKind::Unreachable,
            "not answered",
        ),
    ];
    for (guest, kind, cause) in cases {
        let error = exec(guest).await.unwrap_err();
        assert!(
            error.kind() == kind && error.message().contains(cause),
            "expected {kind:?} and {cause:?}: {error:?}"
        );
        assert!(error.fix().is_some() && !error.is_retry_safe(), "{error:?}");
        assert_eq!((error.backend(), error.operation()), (Some("scripted"), Some("exec")));
    }
}

#[tokio::test(start_paused = true)]
async fn a_guest_that_never_greets_is_unreachable_and_safe_to_retry() {
    let error = exec(Guest(|_| Some(Vec::new()))).await.unwrap_err();
    assert_eq!((error.kind(), error.is_retry_safe()), (ErrorKind::Unreachable, true));
}

#[tokio::test(start_paused = true)]
async fn a_quiet_command_on_a_live_agent_is_never_cut_off() {
    let sandbox = Backend::new(Arc::new(Guest(|asked| agent(asked, Vec::new()))))
        .spawn(Spec::new())
        .await
        .unwrap();
    let waited = tokio::time::timeout(
        Duration::from_secs(3600),
        sandbox.exec(Command::new("sleep").no_timeout()),
    )
    .await;
    assert!(waited.is_err(), "{waited:?}");
}

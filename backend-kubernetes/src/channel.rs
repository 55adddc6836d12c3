//! A channel to the agent that survives, with its calls, when the cluster cuts the exec stream under it.
//!
//! The channel is a resumable stream: each side keeps what it has sent until the other side confirms it.
//! After a cut, this module execs a new relay, and both sides resume from the bytes that were received.

use std::sync::Arc;
use std::time::Duration;

use sandkit_core::{Error, ErrorKind, Result};
use sandkit_host::Channel;
use sandkit_protocol::Role;
use sandkit_protocol::plan::to_line;
use sandkit_protocol::pod::{PodConfig, RECONNECT_TIMEOUT, RelayHello, UNKNOWN_STREAM};
use sandkit_protocol::wire::{Disconnect, Key, ResumableStream};
use sandkit_support::Backoff;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::time::{Instant, sleep, timeout};

use crate::api::REQUEST_TIMEOUT;
use crate::api_error::sanitize;
use crate::names::{PROGRAM_PATH, SANDBOX_CONTAINER};
use crate::pod_handle::PodHandle;
use crate::streams;

/// An exec stream that is silent for this long counts as cut.
/// That leaves time to reconnect before the calls give up on the agent.
const IDLE_TIMEOUT: Duration = Duration::from_secs(12);
const RECONNECT_BACKOFF: Backoff = Backoff::new(Duration::from_millis(50), Duration::from_secs(1));
/// How long an exec stream stays open after the channel has closed, for its last bytes to arrive.
const LINGER: Duration = Duration::from_secs(2);

/// One exec stream to a relay in the pod.
struct RelayConnection {
    reader: Box<dyn AsyncRead + Send + Unpin>,
    writer: Box<dyn AsyncWrite + Send + Unpin>,
    /// How many of the channel's bytes the agent had received when this connection opened.
    received_by_agent: u64,
}

/// Opens a channel. The owner's first channel brings the `agent_config` for which a new agent waits.
pub(crate) async fn open(handle: &Arc<PodHandle>, key: Key, agent_config: Option<PodConfig>) -> Result<Channel> {
    let started = Instant::now();
    let mut hello = RelayHello {
        key,
        stream_id: u64::from_ne_bytes(sandkit_core::internal::random()?),
        received: 0,
        pod_config: agent_config,
    };
    let connection = connect_with_retries(handle, &hello).await?;
    tracing::debug!(pod = %handle.name, elapsed = ?started.elapsed(), "attached to the agent");
    hello.pod_config = None;

    let (resumable, local_end) = ResumableStream::new();
    tokio::spawn(keep_connected(Arc::clone(handle), resumable, connection, hello));
    let (reader, writer) = tokio::io::split(local_end);
    Ok(Channel::new(reader, writer))
}

/// Runs `resumable` over one connection after another, until the channel closes or cannot be resumed.
///
/// If reconnecting fails, the channel closes, and the calls in flight ask the pod's status for the reason.
async fn keep_connected(
    handle: Arc<PodHandle>,
    mut resumable: ResumableStream,
    mut connection: RelayConnection,
    mut hello: RelayHello,
) {
    let pod = &handle.name;
    loop {
        let RelayConnection {
            reader,
            writer,
            received_by_agent,
        } = &mut connection;
        if resumable
            .run_over(reader, writer, *received_by_agent, IDLE_TIMEOUT)
            .await
            != Disconnect::Interrupted
        {
            break;
        }
        drop(connection);
        tracing::debug!(%pod, "the stream to the agent was cut, so reconnecting");
        let started = Instant::now();
        hello.received = resumable.received();
        connection = match connect_with_retries(&handle, &hello).await {
            Ok(connection) => connection,
            Err(error) => {
                tracing::debug!(%pod, cause = ?error.kind(), "gave up reconnecting to the agent");
                return;
            }
        };
        if connection.received_by_agent == UNKNOWN_STREAM {
            tracing::debug!(%pod, "the agent can no longer resume the stream");
            return;
        }
        tracing::debug!(%pod, elapsed = ?started.elapsed(), "reconnected to the agent");
    }
    drop(resumable);
    timeout(LINGER, tokio::io::copy(&mut connection.reader, &mut tokio::io::sink()))
        .await
        .ok();
}

/// Retries for `RECONNECT_TIMEOUT`, which is how long the agent waits for a disconnected client, unless the pod has
/// ended.
async fn connect_with_retries(handle: &PodHandle, hello: &RelayHello) -> Result<RelayConnection> {
    let started = Instant::now();
    let mut backoff = RECONNECT_BACKOFF;
    // When resuming, one stalled attempt must leave time for another before the agent drops the calls.
    let attempt_timeout = if hello.received == 0 {
        REQUEST_TIMEOUT
    } else {
        RECONNECT_TIMEOUT / 2
    };
    loop {
        handle.fail_if_ended()?;
        let error = match timeout(attempt_timeout, connect(handle, hello)).await {
            Ok(Ok(connection)) => return Ok(connection),
            Ok(Err(error)) if error.kind() == ErrorKind::Unauthorized => return Err(error),
            Ok(Err(error)) => error,
            Err(_) => Error::new(
                ErrorKind::Unreachable,
                format!("the pod's agent did not answer in {attempt_timeout:?}"),
            ),
        };
        if let Ok(Err(pod_error)) = timeout(RECONNECT_TIMEOUT / 4, handle.get_live()).await
            && pod_error.kind() == ErrorKind::Gone
        {
            return Err(pod_error);
        }
        if started.elapsed() > RECONNECT_TIMEOUT {
            return Err(Error::new(ErrorKind::Unreachable, error.message()));
        }
        let delay = backoff.next_delay();
        tracing::debug!(pod = %handle.name, cause = ?error.message(), ?delay, "retrying the connection to the agent");
        sleep(delay).await;
    }
}

/// Execs a relay, sends `hello`, and reads the agent's answer.
async fn connect(handle: &PodHandle, hello: &RelayHello) -> Result<RelayConnection> {
    let relay = [PROGRAM_PATH, Role::Relay.argument()];
    let (mut reader, mut writer) =
        streams::exec_or_attach(&handle.api, &handle.name, SANDBOX_CONTAINER, &relay).await?;
    let handshake = async {
        writer.write_all(&to_line(hello)?).await?;
        writer.flush().await?;
        reader.read_u64().await
    };
    let received_by_agent = handshake.await.map_err(|cause| {
        Error::new(
            ErrorKind::Unreachable,
            format!("cannot reach the pod's agent: {}", sanitize(&cause.to_string())),
        )
    })?;
    Ok(RelayConnection {
        reader: Box::new(reader),
        writer: Box::new(writer),
        received_by_agent,
    })
}

//! Writes and removes a payload's file through `stage.pl`, for a service whose own file API cannot act as root.

use bytes::{Bytes, BytesMut};
use futures_util::TryStreamExt;
use sandkit_core::{Error, ErrorKind, Result, Streamed};
use sandkit_support::LogFailure;

use super::frames::FrameReader;
use super::payload::ScriptParams;
use super::scripts::Script;
use super::transport::{SandboxTransport, StdinMode, ignore_expected_failure, random_tag};
use crate::http::as_unreachable;

/// Sends `content` to the script's stdin. No failure is `OutcomeUnknown`, since nothing has used the file yet.
pub(super) async fn write_file(
    transport: &(impl SandboxTransport + ?Sized),
    path: &str,
    mut content: Streamed<Bytes>,
) -> Result<()> {
    let tag = random_tag()?;
    let max_chunk = transport.limits().max_stdin_chunk;
    let payload = ScriptParams::new().with("path", path).pack_inline();
    let events = payload.start(transport, Script::Stage, &tag, StdinMode::Open).await?;

    let mut unsent = BytesMut::new();
    let mut total_bytes = 0;
    let sent = loop {
        match content.try_next().await {
            Ok(Some(chunk)) => {
                total_bytes += chunk.len();
                unsent.extend_from_slice(&chunk);
                if let Err(error) = send_while_at_least(max_chunk, transport, &tag, &mut unsent).await {
                    break Err(error);
                }
            }
            Ok(None) => {
                let flushed = send_while_at_least(1, transport, &tag, &mut unsent).await;
                let closed = transport.write_stdin(&tag, Bytes::new()).await;
                break flushed.and(closed);
            }
            Err(error) => {
                let killed = transport.kill_program(&tag).await;
                ignore_expected_failure(transport, killed)
                    .await
                    .log_failure("stop the failed upload");
                return Err(error);
            }
        }
    };
    match sent {
        // The script has exited early, and its output says why.
        Err(error) if matches!(error.kind(), ErrorKind::StdinClosed | ErrorKind::NotFound) => {}
        sent => sent.map_err(as_unreachable)?,
    }

    let written_bytes = FrameReader::new(events).reply().await.map_err(as_unreachable)?;
    if written_bytes != total_bytes.to_string() {
        return Err(Error::new(ErrorKind::Unreachable, "the upload did not arrive whole"));
    }
    Ok(())
}

/// Sends chunks of `unsent` until fewer than `min_bytes` remain.
async fn send_while_at_least(
    min_bytes: usize,
    transport: &(impl SandboxTransport + ?Sized),
    tag: &str,
    unsent: &mut BytesMut,
) -> Result<()> {
    while unsent.len() >= min_bytes {
        let length = unsent.len().min(transport.limits().max_stdin_chunk);
        transport.write_stdin(tag, unsent.split_to(length).freeze()).await?;
    }
    Ok(())
}

pub(super) async fn remove_file(transport: &(impl SandboxTransport + ?Sized), path: &str) -> Result<()> {
    let payload = ScriptParams::new().with("path", path).with("remove", "1").pack_inline();
    let events = payload
        .start(transport, Script::Stage, &random_tag()?, StdinMode::Closed)
        .await?;
    FrameReader::new(events).reply().await?;
    Ok(())
}

//! Writes and removes a payload's file through `stage.pl`, for a service whose own file API cannot act as root.

use bytes::{Bytes, BytesMut};
use futures_util::TryStreamExt;
use sandkit_core::{Error, ErrorKind, Result, Streamed};
use sandkit_support::LogFailure;

use super::frames::FrameReader;
use super::payload::ScriptParams;
use super::source::Script;
use super::transport::{SandboxTransport, StdinMode, ignore_expected_failure, random_tag};
use crate::http::as_unreachable;

/// Sends `content` to the script's stdin. No failure is `OutcomeUnknown`, since nothing has used the file yet.
pub(crate) async fn write_file(
    transport: &(impl SandboxTransport + ?Sized),
    path: &str,
    mut content: Streamed<Bytes>,
) -> Result<()> {
    let tag = random_tag()?;
    let max_chunk = transport.limits().max_stdin_chunk;
    let mut unsent = BytesMut::new();
    let mut is_all_read = read_at_least(max_chunk, &mut content, &mut unsent).await?;
    let mut params = ScriptParams::new().with("path", path);
    // A script that knows the size ends by itself, which saves the request that would close its stdin.
    let is_size_known = is_all_read;
    if is_size_known {
        params = params.with("size", unsent.len().to_string());
    }
    let payload = params.pack_inline();
    let events = payload.start(transport, Script::Stage, &tag, StdinMode::Open).await?;

    let mut total_bytes = 0;
    let mut sent = Ok(());
    while sent.is_ok() && !unsent.is_empty() {
        let chunk = unsent.split_to(unsent.len().min(max_chunk));
        total_bytes += chunk.len();
        sent = transport.write_stdin(&tag, chunk.freeze()).await;
        if sent.is_ok() && !is_all_read {
            match read_at_least(max_chunk, &mut content, &mut unsent).await {
                Ok(has_ended) => is_all_read = has_ended,
                Err(error) => {
                    let killed = transport.kill_program(&tag).await;
                    ignore_expected_failure(transport, killed)
                        .await
                        .log_failure("stop the failed upload");
                    return Err(error);
                }
            }
        }
    }
    if sent.is_ok() && !is_size_known {
        sent = transport.write_stdin(&tag, Bytes::new()).await;
    }
    let is_all_sent = is_all_read && unsent.is_empty();
    match sent {
        // The script has exited early, and its output says why.
        Err(error) if matches!(error.kind(), ErrorKind::StdinClosed | ErrorKind::NotFound) => {}
        sent => sent.map_err(as_unreachable)?,
    }

    let written_bytes = FrameReader::new(events).reply().await.map_err(as_unreachable)?;
    if !is_all_sent || written_bytes != total_bytes.to_string() {
        return Err(Error::new(ErrorKind::Unreachable, "the upload did not arrive whole"));
    }
    Ok(())
}

/// Reads `content` until `buffer` has `min_bytes`. Returns whether the content ended first.
async fn read_at_least(min_bytes: usize, content: &mut Streamed<Bytes>, buffer: &mut BytesMut) -> Result<bool> {
    while buffer.len() < min_bytes {
        match content.try_next().await? {
            Some(chunk) => buffer.extend_from_slice(&chunk),
            None => return Ok(true),
        }
    }
    Ok(false)
}

pub(crate) async fn remove_file(transport: &(impl SandboxTransport + ?Sized), path: &str) -> Result<()> {
    let payload = ScriptParams::new().with("path", path).with("remove", "1").pack_inline();
    let events = payload
        .start(transport, Script::Stage, &random_tag()?, StdinMode::Closed)
        .await?;
    FrameReader::new(events).reply().await?;
    Ok(())
}

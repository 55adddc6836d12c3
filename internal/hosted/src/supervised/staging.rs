//! Files for a service whose own file calls do not act as root: through a program's input.

use bytes::{Bytes, BytesMut};
use futures_util::TryStreamExt;
use sandkit_core::{Error, ErrorKind, Result, Streamed};

use super::Service;
use super::frames::Frames;
use super::parcel::Job;
use super::scripts::Script;

pub(super) async fn put(service: &(impl Service + ?Sized), path: &str, mut content: Streamed<Bytes>) -> Result<()> {
    let (tag, step) = (super::new_tag()?, service.manner().input_step);
    let printed = Job::new()
        .with("path", path)
        .inline()
        .launch(service, Script::Stage, &tag, true)
        .await?;
    let (mut unsent, mut size) = (BytesMut::new(), 0);
    let mut is_over = false;
    while !is_over {
        let fed = match content.try_next().await {
            Ok(Some(chunk)) => {
                size += chunk.len();
                unsent.extend_from_slice(&chunk);
                feed(service, &tag, &mut unsent, step).await
            }
            Ok(None) => {
                is_over = true;
                feed(service, &tag, &mut unsent, 1)
                    .await
                    .and(service.feed(&tag, Bytes::new()).await)
            }
            Err(error) => {
                service.stop(&tag).await.ok();
                return Err(error);
            }
        };
        match fed {
            // The script has ended, and says why.
            Err(error) if matches!(error.kind(), ErrorKind::StdinClosed | ErrorKind::NotFound) => break,
            fed => fed.map_err(harmless)?,
        }
    }
    let kept = Frames::printed(printed).reply().await.map_err(harmless)?;
    if kept == size.to_string() {
        Ok(())
    } else {
        Err(Error::new(ErrorKind::Unreachable, "the upload did not arrive whole"))
    }
}

/// Leaves fewer than `least` bytes.
async fn feed(service: &(impl Service + ?Sized), tag: &str, unsent: &mut BytesMut, least: usize) -> Result<()> {
    while unsent.len() >= least {
        service
            .feed(
                tag,
                unsent.split_to(unsent.len().min(service.manner().input_step)).freeze(),
            )
            .await?;
    }
    Ok(())
}

/// Nothing has used the file yet.
fn harmless(error: Error) -> Error {
    if error.kind() == ErrorKind::OutcomeUnknown {
        Error::new(ErrorKind::Unreachable, error.message())
    } else {
        error
    }
}

pub(super) async fn delete(service: &(impl Service + ?Sized), path: &str) -> Result<()> {
    let parcel = Job::new().with("path", path).flag("remove", true).inline();
    Frames::printed(parcel.launch(service, Script::Stage, &super::new_tag()?, false).await?)
        .reply()
        .await
        .map(drop)
}

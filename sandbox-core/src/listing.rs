//! Collects a listing whose length the guest decides.

use futures_util::TryStreamExt;

use crate::{Error, ErrorKind, Result, Streamed};

const MAX_ITEMS: usize = 1_000_000;

/// Collects `items`, or fails as `LimitExceeded` if there are too many to hold in memory.
pub(crate) async fn collect_bounded<T>(mut items: Streamed<T>) -> Result<Vec<T>> {
    let mut collected = Vec::new();
    while let Some(item) = items.try_next().await? {
        if collected.len() == MAX_ITEMS {
            let message = format!("the listing has over {MAX_ITEMS} entries");
            return Err(Error::new(ErrorKind::LimitExceeded, message).with_fix("stream it"));
        }
        collected.push(item);
    }
    Ok(collected)
}

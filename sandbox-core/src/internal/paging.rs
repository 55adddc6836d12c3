//! Reads a list a page at a time.

use std::collections::HashSet;

use crate::{Error, ErrorKind, Result, Streamed};
use futures_util::{StreamExt, TryStreamExt, stream};

/// A service may filter after it pages, so an empty page is not the end. This many in a row are.
const MAX_EMPTY: usize = 100;

/// Some items, and the token for the next ones.
pub type Page<T> = (Vec<T>, Option<String>);

/// Every item, fetched as the stream is read.
pub fn pages<T: Send + 'static, F>(fetch: impl Fn(Option<String>) -> F + Send + 'static) -> Streamed<T>
where
    F: Future<Output = Result<Page<T>>> + Send + 'static,
{
    let pages = stream::try_unfold((Some(None), HashSet::new(), 0), move |(token, mut seen, empty)| {
        let page = token.map(&fetch);
        async move {
            let Some(page) = page else { return Ok(None) };
            let (items, next) = page.await?;
            let (next, empty) = (
                next.filter(|token| !token.is_empty()),
                if items.is_empty() { empty + 1 } else { 0 },
            );
            if next
                .as_ref()
                .is_some_and(|token| empty >= MAX_EMPTY || !seen.insert(token.clone()))
            {
                return Err(Error::new(ErrorKind::Protocol, "the service's pages have no end"));
            }
            Ok(Some((stream::iter(items).map(Ok), (next.map(Some), seen, empty))))
        }
    });
    pages.try_flatten().boxed()
}

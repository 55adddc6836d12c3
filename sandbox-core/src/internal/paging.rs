//! Reads a service's paginated list as one stream.

use std::collections::HashSet;

use futures_util::{StreamExt, TryStreamExt, stream};

use crate::{Error, ErrorKind, Result, Streamed};

/// A service may filter after it paginates, so an empty page is not the end. This many in a row are an error.
const MAX_EMPTY_PAGES: usize = 100;

/// A page's items, and the token for the next page.
pub type Page<T> = (Vec<T>, Option<String>);

/// Streams the items of every page, fetched as the stream is read. `fetch` gets no token for the first page.
pub fn pages<T: Send + 'static, F>(fetch: impl Fn(Option<String>) -> F + Send + 'static) -> Streamed<T>
where
    F: Future<Output = Result<Page<T>>> + Send + 'static,
{
    let pages = stream::try_unfold(Cursor::default(), move |mut cursor| {
        let request = if cursor.is_finished {
            None
        } else {
            Some(fetch(cursor.next_token.take()))
        };
        async move {
            let Some(request) = request else { return Ok(None) };
            let (items, next_token) = request.await?;
            cursor.advance(items.len(), next_token)?;
            Ok::<_, Error>(Some((stream::iter(items).map(Ok), cursor)))
        }
    });
    pages.try_flatten().boxed()
}

#[derive(Default)]
struct Cursor {
    next_token: Option<String>,
    is_finished: bool,
    seen_tokens: HashSet<String>,
    empty_pages_in_a_row: usize,
}

impl Cursor {
    /// Moves past a page. Fails if the list seems endless.
    fn advance(&mut self, item_count: usize, next_token: Option<String>) -> Result<()> {
        self.empty_pages_in_a_row = if item_count == 0 {
            self.empty_pages_in_a_row + 1
        } else {
            0
        };
        let Some(token) = next_token.filter(|token| !token.is_empty()) else {
            self.is_finished = true;
            return Ok(());
        };
        if self.empty_pages_in_a_row >= MAX_EMPTY_PAGES || !self.seen_tokens.insert(token.clone()) {
            return Err(Error::new(ErrorKind::Protocol, "the service's pages have no end"));
        }
        self.next_token = Some(token);
        Ok(())
    }
}

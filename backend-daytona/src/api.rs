//! Requests to the control plane, and what its refusals mean.

use std::collections::HashSet;
use std::time::Duration;

use futures_util::{StreamExt, TryStreamExt, future};
use reqwest::{Method, RequestBuilder, Response};
use sandkit_core::{Error, ErrorKind, Result, Streamed};
use sandkit_remote::http::{Http, Refusal, Repeat, unless_missing};
use sandkit_remote::pages;
use sandkit_support::Backoff;
use serde::Deserialize;
use serde::de::DeserializeOwned;

/// About half a minute's worth.
const TRANSITION_TRIES: u32 = 12;

#[derive(Clone)]
pub(crate) struct Api {
    pub(crate) http: Http,
    pub(crate) deadline: Duration,
    pub(crate) url: String,
    key: String,
}

impl Api {
    pub(crate) fn new(url: String, key: String, deadline: Duration) -> Result<Self> {
        Ok(Self {
            http: Http::new(&key, deadline / 2)?,
            deadline,
            url,
            key,
        })
    }

    pub(crate) fn request(&self, method: Method, path: &str) -> RequestBuilder {
        self.http
            .client
            .request(method, format!("{}{path}", self.url))
            .bearer_auth(&self.key)
    }

    /// Waits out a change of state that stands in the way.
    pub(crate) async fn send(&self, request: RequestBuilder, repeat: Repeat) -> Result<Response> {
        for tried in 1..=TRANSITION_TRIES {
            let Some(copy) = request.try_clone() else { break };
            match self.http.call(copy, self.deadline, repeat, special).await {
                Err(error) if error.kind() == ErrorKind::NotReady => {
                    tokio::time::sleep(Backoff::REMOTE_CALL.delay_after(tried)).await
                }
                sent => return sent,
            }
        }
        self.http.call(request, self.deadline, repeat, special).await
    }

    /// For a request that can be sent twice.
    pub(crate) async fn ask<T: DeserializeOwned>(&self, request: RequestBuilder) -> Result<T> {
        self.http
            .json(self.send(request, Repeat::Always).await?, self.deadline)
            .await
    }

    /// Only the search is said to cover every region, and only the plain list to have the newest. So this reads both.
    pub(crate) fn all<T: DeserializeOwned + Send + 'static>(
        &self,
        path: &str,
        name: Option<String>,
        id_of: fn(&T) -> String,
    ) -> Streamed<T> {
        let searched = self.pages(format!("{path}/search"), name.clone());
        let searched = searched.filter_map(|item| future::ready(unless_missing(item).transpose()));
        let mut seen = HashSet::new();
        self.pages(path.into(), name)
            .chain(searched)
            .try_filter(move |item| future::ready(seen.insert(id_of(item))))
            .boxed()
    }

    fn pages<T: DeserializeOwned + Send + 'static>(&self, path: String, name: Option<String>) -> Streamed<T> {
        #[derive(Deserialize)]
        struct Page<T> {
            #[serde(alias = "snapshots")]
            sandboxes: Vec<T>,
            next_cursor: Option<String>,
        }
        let api = self.clone();
        pages(move |cursor| {
            let query = [("name", name.clone()), ("cursor", cursor)];
            let (request, api) = (api.request(Method::GET, &path).query(&query), api.clone());
            async move {
                let page: Page<T> = api.ask(request).await?;
                Ok((page.sandboxes, page.next_cursor))
            }
        })
    }
}

pub(crate) fn special(refusal: &Refusal) -> Option<Error> {
    let error = |kind| Error::new(kind, refusal.describe());
    Some(match refusal.code.as_str() {
        "IMAGE_NOT_FOUND" | "DEFAULT_IMAGE_NOT_CONFIGURED" => error(ErrorKind::ImageNotFound)
            .with_fix("import the image into Daytona, and name it in `image` or `images`"),
        code if code.ends_with("TRANSITION_IN_PROGRESS") => error(ErrorKind::NotReady).with_retry_safe(true),
        "LIMIT_EXCEEDED" => error(ErrorKind::QuotaExceeded).with_fix("end some sandboxes, or raise the limit"),
        "STDIN_CLOSED" | "STDIN_UNAVAILABLE" | "PROCESS_TERMINAL" => error(ErrorKind::StdinClosed),
        "PROCESS_START_FAILED" => error(ErrorKind::Unsupported).with_fix("sandkit needs `perl` and root in the image"),
        _ if refusal.status == 401 => error(ErrorKind::Unauthorized).with_fix("check DAYTONA_API_KEY"),
        _ => return None,
    })
}

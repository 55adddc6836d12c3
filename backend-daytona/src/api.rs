//! Requests to the control plane, and what its refusals mean.

use std::time::Duration;

use reqwest::{Method, RequestBuilder, Response};
use sandkit_core::{Error, ErrorKind, Result, Streamed};
use sandkit_remote::http::{Http, Refusal, Repeat};
use sandkit_remote::pages;
use serde::Deserialize;
use serde::de::DeserializeOwned;

#[derive(Clone)]
pub(crate) struct Api {
    pub(crate) http: Http,
    pub(crate) deadline: Duration,
    url: String,
    key: String,
}

impl Api {
    pub(crate) fn new(url: String, key: String, deadline: Duration) -> Result<Self> {
        Ok(Self { http: Http::new(&key, deadline / 2)?, deadline, url, key })
    }

    pub(crate) fn request(&self, method: Method, path: &str) -> RequestBuilder {
        self.http.client.request(method, format!("{}{path}", self.url)).bearer_auth(&self.key)
    }

    pub(crate) async fn send(&self, request: RequestBuilder, repeat: Repeat) -> Result<Response> {
        self.http.call(request, self.deadline, repeat, special).await
    }

    /// For a request that can be sent twice.
    pub(crate) async fn ask<T: DeserializeOwned>(&self, request: RequestBuilder) -> Result<T> {
        self.http.json(self.send(request, Repeat::Always).await?, self.deadline).await
    }

    /// Not the search, which may lag behind.
    pub(crate) fn all<T: DeserializeOwned + Send + 'static>(
        &self,
        path: &'static str,
        name: Option<String>,
    ) -> Streamed<T> {
        #[derive(Deserialize)]
        struct Page<T> {
            #[serde(alias = "snapshots")]
            sandboxes: Vec<T>,
            next_cursor: Option<String>,
        }
        let api = self.clone();
        pages(move |cursor| {
            let (api, query) = (api.clone(), [("name", name.clone()), ("cursor", cursor)]);
            async move {
                let page: Page<T> = api.ask(api.request(Method::GET, path).query(&query)).await?;
                Ok((page.sandboxes, page.next_cursor))
            }
        })
    }
}

pub(crate) fn special(refusal: &Refusal) -> Option<Error> {
    let error = |kind| Error::new(kind, format!("the service answered {}: {}", refusal.status, refusal.message));
    Some(match refusal.code.as_str() {
        "IMAGE_NOT_FOUND" | "DEFAULT_IMAGE_NOT_CONFIGURED" => error(ErrorKind::ImageNotFound)
            .with_fix("import the image into Daytona, and name it in `image` or `images`"),
        "LIMIT_EXCEEDED" => error(ErrorKind::QuotaExceeded).with_fix("end some sandboxes, or raise the limit"),
        "STDIN_CLOSED" | "STDIN_UNAVAILABLE" | "PROCESS_TERMINAL" => error(ErrorKind::StdinClosed),
        "PROCESS_START_FAILED" => error(ErrorKind::Unsupported).with_fix("sandkit needs `perl` and root in the image"),
        _ if refusal.status == 401 => error(ErrorKind::Unauthorized).with_fix("check DAYTONA_API_KEY"),
        _ => return None,
    })
}

//! Calls to the control plane.

use std::sync::Arc;
use std::time::{Duration, SystemTime};

use reqwest::header::HeaderValue;
use reqwest::{Method, RequestBuilder, Response, StatusCode};
use sandkit_core::{Error, ErrorKind, Result, Streamed};
use sandkit_e2b_protocol::control::{Access, Detail, NewSandbox, Snapshot, encode_filter, escape};
use sandkit_e2b_protocol::header;
use sandkit_remote::http::{self, Http, Repeat};
use sandkit_remote::pages;
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::settings::Config;

pub(crate) struct Api {
    pub(crate) config: Config,
    pub(crate) http: Http,
    key: HeaderValue,
}

impl Api {
    pub(crate) fn new(config: Config) -> Result<Arc<Self>> {
        let key = http::secret(&config.key).ok_or_else(|| {
            Error::new(ErrorKind::Unavailable, "E2B_API_KEY holds a character that no key has")
                .with_fix("copy the key again")
        })?;
        Ok(Arc::new(Self {
            http: Http::new(&config.key, config.deadline / 2)?,
            config,
            key,
        }))
    }

    pub(crate) fn request(&self, method: Method, path: &str) -> RequestBuilder {
        self.http
            .client
            .request(method, format!("{}{path}", self.config.api_url))
            .header(header::API_KEY, &self.key)
    }

    /// Anything but a success is an error.
    async fn call(&self, request: RequestBuilder, deadline: Duration, repeat: Repeat) -> Result<Response> {
        let reply = self.http.send(request, deadline, repeat).await?;
        if reply.status().is_success() {
            Ok(reply)
        } else {
            Err(self.refused(reply, repeat).await)
        }
    }

    async fn refused(&self, reply: Response, repeat: Repeat) -> Error {
        let error = self.http.refusal(reply, self.config.deadline).await.into_error(repeat);
        if error.kind() == ErrorKind::Unauthorized {
            error.with_fix("check E2B_API_KEY")
        } else {
            error
        }
    }

    pub(crate) async fn detail(&self, id: &str) -> Result<Detail> {
        let request = self.request(Method::GET, &format!("/sandboxes/{id}"));
        let reply = self.call(request, self.config.deadline, Repeat::Always).await?;
        let local = http::local_clock(&reply);
        Ok(in_local_time(self.http.json(reply, self.config.deadline).await?, local))
    }

    /// Sets something that can be set twice.
    pub(crate) async fn set(
        &self,
        method: Method,
        path: &str,
        body: &impl Serialize,
        deadline: Duration,
    ) -> Result<()> {
        let reply = self
            .call(self.request(method, path).json(body), deadline, Repeat::Always)
            .await?;
        http::whole(reply, deadline).await.map(drop)
    }

    /// Returns whether it was there.
    async fn delete(&self, path: &str) -> Result<bool> {
        match self
            .call(
                self.request(Method::DELETE, path),
                self.config.long_deadline(),
                Repeat::Always,
            )
            .await
        {
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(false),
            deleted => deleted.map(|_| true),
        }
    }

    pub(crate) async fn kill(&self, id: &str) -> Result<()> {
        self.delete(&format!("/sandboxes/{id}")).await.map(drop)
    }

    /// One that is in use is `Unsupported`.
    pub(crate) async fn delete_snapshot(&self, id: &str) -> Result<bool> {
        self.delete(&format!("/templates/{}", escape(id)))
            .await
            .map_err(|error| {
                if error.kind() != ErrorKind::InvalidInput || !error.message().contains("using it") {
                    return error;
                }
                Error::new(
                    ErrorKind::Unsupported,
                    "E2B deletes no snapshot while a sandbox that started from it lasts",
                )
                .with_fix("tear those down first")
            })
    }

    pub(crate) async fn snapshot(&self, id: &str, body: &impl Serialize) -> Result<Snapshot> {
        let request = self
            .request(Method::POST, &format!("/sandboxes/{id}/snapshots"))
            .json(body);
        let reply = self
            .call(request, self.config.long_deadline(), Repeat::IfRefused)
            .await?;
        self.http.json(reply, self.config.deadline).await
    }

    /// One try, unless the service says that it did nothing. After a 503, this gives how long to wait.
    pub(crate) async fn create(&self, body: &NewSandbox, nonce: &str) -> Result<Access, (Error, Option<Duration>)> {
        let request = self
            .request(Method::POST, "/v2/sandboxes")
            .header(header::IDEMPOTENCY_KEY, nonce)
            .json(body);
        let reply = self
            .http
            .send(request, self.config.long_deadline(), Repeat::Never)
            .await
            .map_err(|error| (error, None))?;
        if reply.status().is_success() {
            return self
                .http
                .json(reply, self.config.deadline)
                .await
                .map_err(|error| (error, None));
        }
        let pause =
            (reply.status() == StatusCode::SERVICE_UNAVAILABLE).then(|| http::retry_after(&reply).unwrap_or_default());
        Err((self.refused(reply, Repeat::Never).await, pause))
    }

    pub(crate) fn sandboxes<'a>(
        self: &Arc<Self>,
        labels: impl Iterator<Item = (&'a str, &'a str)>,
    ) -> Streamed<Detail> {
        let filter = Some(encode_filter(labels)).filter(|filter| !filter.is_empty());
        self.list("/v2/sandboxes", ("metadata", filter), |detail, local| {
            in_local_time(detail, local)
        })
    }

    pub(crate) fn snapshots(self: &Arc<Self>, name: Option<String>) -> Streamed<Snapshot> {
        self.list("/snapshots", ("name", name), |snapshot, _| snapshot)
    }

    fn list<T: DeserializeOwned + Send + 'static>(
        self: &Arc<Self>,
        path: &'static str,
        filter: (&'static str, Option<String>),
        adjust: fn(T, &dyn Fn(SystemTime) -> SystemTime) -> T,
    ) -> Streamed<T> {
        let api = Arc::clone(self);
        pages(move |token| {
            let request = api
                .request(Method::GET, path)
                .query(&[filter.clone(), ("nextToken", token)]);
            let api = Arc::clone(&api);
            async move {
                let reply = api.call(request, api.config.deadline, Repeat::Always).await?;
                let next = reply
                    .headers()
                    .get(header::NEXT_TOKEN)
                    .and_then(|token| token.to_str().ok())
                    .map(String::from);
                let local = http::local_clock(&reply);
                let items: Vec<T> = api.http.json(reply, api.config.deadline).await?;
                Ok((items.into_iter().map(|item| adjust(item, &local)).collect(), next))
            }
        })
    }
}

fn in_local_time(mut detail: Detail, local: impl Fn(SystemTime) -> SystemTime) -> Detail {
    for time in [&mut detail.started_at, &mut detail.end_at]
        .into_iter()
        .chain(&mut detail.expires_at)
    {
        *time = local((*time).into()).into();
    }
    detail
}

//! Requests about the pods of one namespace. Each does no harm if it arrives twice.

use std::time::Duration;

use hyper::header::CONTENT_TYPE;
use hyper::{Method, Request};
use sandkit_core::internal::pages;
use sandkit_core::internal::unless_missing;
use sandkit_core::{Error, ErrorKind, Result, Streamed};
use sandkit_support::Backoff;
use serde::Deserialize;
use serde::de::{DeserializeOwned, IgnoredAny};
use serde_json::{Value, json};

use crate::view::PodView;

pub(crate) const DEADLINE: Duration = Duration::from_secs(30);
const TRIES: u32 = 4;
const MAX_MESSAGE: usize = 1000;

#[derive(Clone)]
pub(crate) struct Api {
    pub(crate) client: kube::Client,
    pub(crate) namespace: String,
}

impl Api {
    /// The path of the pods, or of what `rest` names below them.
    pub(crate) fn pods(&self, rest: &str, query: &[(&str, &str)]) -> String {
        let query = form_urlencoded::Serializer::new(String::new())
            .extend_pairs(query)
            .finish();
        let slash = if rest.is_empty() { "" } else { "/" };
        format!("/api/v1/namespaces/{}/pods{slash}{rest}?{query}", self.namespace)
    }

    pub(crate) async fn call<T: DeserializeOwned>(
        &self,
        method: Method,
        path: &str,
        body: Option<&Value>,
    ) -> Result<T> {
        let mut tried = 0;
        loop {
            tried += 1;
            match in_time(self.client.request_text(request(method.clone(), path, body)?)).await {
                Err(error)
                    if tried < TRIES && matches!(error.kind(), ErrorKind::Unreachable | ErrorKind::RateLimited) =>
                {
                    tokio::time::sleep(Backoff::REMOTE_CALL.delay_after(tried)).await;
                }
                reply => {
                    // The cause is left out, since it could quote a sandbox's variables.
                    let malformed = |_| Error::new(ErrorKind::Protocol, "the API server's reply is malformed");
                    return serde_json::from_str(&reply?).map_err(malformed);
                }
            }
        }
    }

    pub(crate) async fn version(&self) -> Result<String> {
        #[derive(Deserialize)]
        #[serde(rename_all = "camelCase")]
        struct Version {
            git_version: String,
        }
        self.call(Method::GET, "/version", None)
            .await
            .map(|found: Version| printable(&found.git_version))
    }

    pub(crate) async fn get(&self, name: &str) -> Result<Option<PodView>> {
        unless_missing(self.call(Method::GET, &self.pods(name, &[]), None).await)
    }

    pub(crate) async fn create(&self, manifest: &Value, is_dry_run: bool) -> Result<PodView> {
        // Or a misspelt field of the template would be dropped.
        let query = [("fieldValidation", "Strict"), ("dryRun", "All")];
        let (path, mut tried) = (self.pods("", &query[..1 + usize::from(is_dry_run)]), 0);
        loop {
            tried += 1;
            match self.call(Method::POST, &path, Some(manifest)).await {
                // An earlier try arrived, or another pod was being counted towards a quota.
                Err(error) if error.kind() == ErrorKind::AlreadyExists && tried < 2 * TRIES => {
                    match self
                        .get(manifest["metadata"]["name"].as_str().unwrap_or_default())
                        .await?
                    {
                        Some(pod) => return Ok(pod),
                        None => tokio::time::sleep(Backoff::REMOTE_CALL.delay_after(tried)).await,
                    }
                }
                Err(error) if error.kind() == ErrorKind::NotFound => {
                    return Err(Error::new(ErrorKind::Unavailable, error.message()).with_fix("set `namespace`"));
                }
                created => return created,
            }
        }
    }

    /// With a `version`, a pod that has changed since is `AlreadyExists`.
    pub(crate) async fn annotate(&self, name: &str, version: Option<&str>, notes: Value) -> Result<Option<PodView>> {
        let mut patch = json!({"metadata": {"annotations": notes}});
        if let Some(version) = version {
            patch["metadata"]["resourceVersion"] = version.into();
        }
        unless_missing(self.call(Method::PATCH, &self.pods(name, &[]), Some(&patch)).await)
    }

    /// Marks it for deletion. Returns whether it was there.
    pub(crate) async fn delete(&self, name: &str) -> Result<bool> {
        let deleted = self
            .call::<IgnoredAny>(Method::DELETE, &self.pods(name, &[]), None)
            .await;
        unless_missing(deleted).map(|found| found.is_some())
    }

    pub(crate) fn list(&self, selector: String) -> Streamed<PodView> {
        #[derive(Deserialize)]
        struct Page {
            items: Vec<PodView>,
            metadata: Rest,
        }
        #[derive(Deserialize)]
        struct Rest {
            r#continue: Option<String>,
        }
        let api = self.clone();
        pages(move |token| {
            let query = [
                ("labelSelector", &*selector),
                ("limit", "100"),
                ("continue", &token.unwrap_or_default()),
            ];
            let (path, api) = (api.pods("", &query), api.clone());
            async move {
                api.call(Method::GET, &path, None)
                    .await
                    .map(|page: Page| (page.items, page.metadata.r#continue))
            }
        })
    }
}

pub(crate) fn request(method: Method, path: &str, body: Option<&Value>) -> Result<Request<Vec<u8>>> {
    let kind = if method == Method::PATCH {
        "application/merge-patch+json"
    } else {
        "application/json"
    };
    let head = Request::builder().method(method).uri(path).header(CONTENT_TYPE, kind);
    head.body(body.map(|body| body.to_string().into()).unwrap_or_default())
        .map_err(|cause| Error::new(ErrorKind::InvalidInput, format!("cannot make the request: {cause}")))
}

pub(crate) async fn in_time<T>(call: impl Future<Output = kube::Result<T>>) -> Result<T> {
    let silent = |_| {
        Error::new(
            ErrorKind::Unreachable,
            format!("the API server did not answer in {DEADLINE:?}"),
        )
    };
    tokio::time::timeout(DEADLINE, call)
        .await
        .map_err(silent)?
        .map_err(|cause| match cause {
            kube::Error::Api(status) => refusal(status.code, &printable(&status.message)),
            cause => login_failure(&cause).unwrap_or_else(|| {
                Error::new(
                    ErrorKind::Unreachable,
                    format!("cannot reach the API server: {}", innermost(&cause)),
                )
            }),
        })
}

fn refusal(code: u16, said: &str) -> Error {
    let error = |kind| Error::new(kind, format!("the cluster answered {code}: {said}"));
    match code {
        401 => error(ErrorKind::Unauthorized).with_fix("log in to the cluster again"),
        403 if said.contains("exceeded quota") => error(ErrorKind::QuotaExceeded)
            .with_retry_safe(true)
            .with_fix("end some sandboxes, or raise the quota"),
        403 if said.contains("failed quota") => {
            error(ErrorKind::QuotaExceeded).with_fix("set `memory` and `cpus`, or resources in `pod_template`")
        }
        403 if said.contains(" cannot ") && said.contains(" resource ") => {
            error(ErrorKind::Unauthorized).with_fix("bind the role `sandkit` to this account in the namespace")
        }
        400 | 403 | 422 if said.contains("NET_ADMIN") => {
            let message = format!("the network `none` cannot be enforced, since the cluster forbids NET_ADMIN: {said}");
            Error::new(ErrorKind::Unsupported, message).with_fix(
                "allow it in this namespace; or set `network=policy` if a NetworkPolicy is in force, or `network=cluster`",
            )
        }
        403 => error(ErrorKind::Unsupported),
        400 | 422 => error(ErrorKind::InvalidInput),
        404 => error(ErrorKind::NotFound),
        409 => error(ErrorKind::AlreadyExists),
        413 => error(ErrorKind::LimitExceeded),
        429 => error(ErrorKind::RateLimited).with_retry_safe(true),
        500.. => error(ErrorKind::Unreachable),
        _ => error(ErrorKind::Other),
    }
}

/// Without the cause, which may quote what a credential plugin printed.
pub(crate) fn login_failure(failure: &(dyn std::error::Error + 'static)) -> Option<Error> {
    let mut causes = std::iter::successors(Some(failure), |cause| (*cause).source());
    causes
        .any(<dyn std::error::Error>::is::<kube::client::AuthError>)
        .then(|| {
            Error::new(ErrorKind::Unauthorized, "the kubeconfig's user gave no credentials")
                .with_fix("`kubectl get pods` shows why; you may have to log in again")
        })
}

pub(crate) fn innermost(failure: &(dyn std::error::Error + 'static)) -> String {
    std::iter::successors(Some(failure), |cause| (*cause).source())
        .last()
        .unwrap_or(failure)
        .to_string()
}

/// Some of it may come from a workload.
pub(crate) fn printable(said: &str) -> String {
    said.trim()
        .replace(char::is_control, " ")
        .chars()
        .take(MAX_MESSAGE)
        .collect()
}

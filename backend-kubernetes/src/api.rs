//! Requests about the pods of one namespace. Each request is idempotent, so a failed one can be retried.

use std::time::Duration;

use hyper::header::CONTENT_TYPE;
use hyper::{Method, Request};
use sandkit_core::internal::{none_if_not_found, pages};
use sandkit_core::{Error, ErrorKind, Result, Streamed};
use sandkit_support::Backoff;
use serde::Deserialize;
use serde::de::{DeserializeOwned, IgnoredAny};
use serde_json::{Value, json};

use crate::api_error::{self, sanitize};
use crate::pod_view::PodView;

pub(crate) const REQUEST_TIMEOUT: Duration = Duration::from_secs(30);
const MAX_ATTEMPTS: u32 = 4;
/// For a creation that the API server answers with a conflict.
const MAX_CREATE_ATTEMPTS: u32 = 8;
/// Without this query parameter, the API server would silently drop a misspelt field of the pod template.
const STRICT_VALIDATION: (&str, &str) = ("fieldValidation", "Strict");

/// A client of the API server, bound to one namespace.
#[derive(Clone)]
pub(crate) struct Api {
    pub(crate) client: kube::Client,
    pub(crate) namespace: String,
}

impl Api {
    /// The URL path of the namespace's pods, followed by `subpath` unless that is empty.
    pub(crate) fn pods_path(&self, subpath: &str, query: &[(&str, &str)]) -> String {
        let query = form_urlencoded::Serializer::new(String::new())
            .extend_pairs(query)
            .finish();
        let slash = if subpath.is_empty() { "" } else { "/" };
        format!("/api/v1/namespaces/{}/pods{slash}{subpath}?{query}", self.namespace)
    }

    /// Sends a request, retries it after a transient failure, and parses the reply.
    pub(crate) async fn call<T: DeserializeOwned>(
        &self,
        method: Method,
        path: &str,
        body: Option<&Value>,
    ) -> Result<T> {
        let is_transient = |error: &Error| matches!(error.kind(), ErrorKind::Unreachable | ErrorKind::RateLimited);
        let mut attempts = 0;
        let reply = loop {
            attempts += 1;
            let request = build_request(method.clone(), path, body)?;
            match with_timeout(self.client.request_text(request)).await {
                Err(error) if attempts < MAX_ATTEMPTS && is_transient(&error) => {
                    let delay = Backoff::REMOTE_CALL.delay_after(attempts);
                    // Only the kind is logged, because a webhook's message could quote the request.
                    tracing::debug!(%method, cause = ?error.kind(), ?delay, "retrying a request to the API server");
                    tokio::time::sleep(delay).await;
                }
                result => break result?,
            }
        };
        // The cause is left out, since it could quote a sandbox's variables.
        serde_json::from_str(&reply).map_err(|_| Error::new(ErrorKind::Protocol, "the API server's reply is malformed"))
    }

    pub(crate) async fn version(&self) -> Result<String> {
        #[derive(Deserialize)]
        #[serde(rename_all = "camelCase")]
        struct Version {
            git_version: String,
        }
        let version: Version = self.call(Method::GET, "/version", None).await?;
        Ok(sanitize(&version.git_version))
    }

    pub(crate) async fn get(&self, name: &str) -> Result<Option<PodView>> {
        none_if_not_found(self.call(Method::GET, &self.pods_path(name, &[]), None).await)
    }

    pub(crate) async fn create(&self, manifest: &Value) -> Result<PodView> {
        self.post_pod(manifest, &[STRICT_VALIDATION]).await
    }

    /// Has the API server validate and admit the pod, without storing it.
    pub(crate) async fn create_dry_run(&self, manifest: &Value) -> Result<PodView> {
        self.post_pod(manifest, &[STRICT_VALIDATION, ("dryRun", "All")]).await
    }

    async fn post_pod(&self, manifest: &Value, query: &[(&str, &str)]) -> Result<PodView> {
        let name = manifest["metadata"]["name"].as_str().unwrap_or_default();
        let path = self.pods_path("", query);
        let mut attempts = 0;
        loop {
            attempts += 1;
            match self.call(Method::POST, &path, Some(manifest)).await {
                // Either an earlier attempt did arrive, or another pod was being counted towards the same quota.
                Err(error) if error.kind() == ErrorKind::AlreadyExists && attempts < MAX_CREATE_ATTEMPTS => {
                    if let Some(pod) = self.get(name).await? {
                        return Ok(pod);
                    }
                    let delay = Backoff::REMOTE_CALL.delay_after(attempts);
                    tracing::debug!(pod = %name, ?delay, "retrying the pod's creation after a conflict");
                    tokio::time::sleep(delay).await;
                }
                Err(error) if error.kind() == ErrorKind::NotFound => {
                    return Err(Error::new(ErrorKind::Unavailable, error.message()).with_fix("set `namespace`"));
                }
                result => return result,
            }
        }
    }

    /// Merges `annotations` into the pod's. A null value removes an annotation.
    ///
    /// With a `resource_version`, fails with `AlreadyExists` if the pod has changed since that version.
    pub(crate) async fn annotate(
        &self,
        name: &str,
        resource_version: Option<&str>,
        annotations: Value,
    ) -> Result<Option<PodView>> {
        let mut patch = json!({"metadata": {"annotations": annotations}});
        if let Some(version) = resource_version {
            patch["metadata"]["resourceVersion"] = version.into();
        }
        none_if_not_found(self.call(Method::PATCH, &self.pods_path(name, &[]), Some(&patch)).await)
    }

    /// Marks the pod for deletion. Returns whether the pod existed.
    pub(crate) async fn delete(&self, name: &str) -> Result<bool> {
        let reply = self
            .call::<IgnoredAny>(Method::DELETE, &self.pods_path(name, &[]), None)
            .await;
        Ok(none_if_not_found(reply)?.is_some())
    }

    pub(crate) fn list(&self, label_selector: String) -> Streamed<PodView> {
        #[derive(Deserialize)]
        struct Page {
            items: Vec<PodView>,
            metadata: PageMetadata,
        }
        #[derive(Deserialize)]
        struct PageMetadata {
            #[serde(rename = "continue")]
            next_page_token: Option<String>,
        }
        let api = self.clone();
        pages(move |token| {
            let query = [
                ("labelSelector", &*label_selector),
                ("limit", "100"),
                ("continue", &token.unwrap_or_default()),
            ];
            let path = api.pods_path("", &query);
            let api = api.clone();
            async move {
                let page: Page = api.call(Method::GET, &path, None).await?;
                Ok((page.items, page.metadata.next_page_token))
            }
        })
    }
}

pub(crate) fn build_request(method: Method, path: &str, body: Option<&Value>) -> Result<Request<Vec<u8>>> {
    let content_type = if method == Method::PATCH {
        "application/merge-patch+json"
    } else {
        "application/json"
    };
    let body = body.map(|body| body.to_string().into_bytes()).unwrap_or_default();
    Request::builder()
        .method(method)
        .uri(path)
        .header(CONTENT_TYPE, content_type)
        .body(body)
        .map_err(|cause| Error::new(ErrorKind::InvalidInput, format!("cannot make the request: {cause}")))
}

/// Awaits a `kube` call for at most [`REQUEST_TIMEOUT`], and translates its error.
pub(crate) async fn with_timeout<T>(call: impl Future<Output = kube::Result<T>>) -> Result<T> {
    match tokio::time::timeout(REQUEST_TIMEOUT, call).await {
        Ok(result) => result.map_err(api_error::translate),
        Err(_) => Err(Error::new(
            ErrorKind::Unreachable,
            format!("the API server did not answer in {REQUEST_TIMEOUT:?}"),
        )),
    }
}

//! Gets manifests and blobs from one repository, and logs in when the registry asks.

use std::sync::{Mutex, OnceLock};

use reqwest::header::ACCEPT;
use reqwest::{Client, Response, StatusCode, Url};
use sandkit_core::{Error, ErrorKind, Result};
use sandkit_support::lock;

use super::auth::{Authorization, Challenge};
use super::http::{self, FailedResponse};
use crate::credentials::RegistryCredentials;
use crate::pull::pull_error;
use crate::source::RegistryImage;

const ROLE: &str = "the registry";
const MEDIA_TYPES: &str = "application/vnd.oci.image.manifest.v1+json, application/vnd.oci.image.index.v1+json, \
    application/vnd.docker.distribution.manifest.v2+json, application/vnd.docker.distribution.manifest.list.v2+json";

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Resource {
    Manifest,
    Blob,
}

pub(super) struct Connection<'a> {
    image: &'a RegistryImage,
    credentials: RegistryCredentials,
    client: Client,
    /// The URL of `/v2/`, once the registry has answered and so its scheme is known.
    root: OnceLock<Url>,
    authorization: Mutex<Option<Authorization>>,
}

impl<'a> Connection<'a> {
    pub(super) async fn new(image: &'a RegistryImage) -> Result<Self> {
        let mut credentials = RegistryCredentials::find(image).await?;
        // Whoever is on the path of plain HTTP could name a token server of their own, even one that speaks HTTPS.
        if is_plain_http_beyond_loopback(image) && !matches!(credentials, RegistryCredentials::Anonymous) {
            credentials = RegistryCredentials::Unreadable("the server speaks plain HTTP".into());
        }
        Ok(Self {
            image,
            credentials,
            client: http::new_client()?,
            root: OnceLock::new(),
            authorization: Mutex::default(),
        })
    }

    /// Returns a response whose status is a success. `name` is a tag or a digest.
    pub(super) async fn get(&self, resource: Resource, name: &str) -> Result<Response> {
        let folder = match resource {
            Resource::Manifest => "manifests",
            Resource::Blob => "blobs",
        };
        let path = format!("{}/{folder}/{name}", self.image.reference.repository());
        let response = self.get_with_login(&path).await.map_err(|cause| self.error(&cause))?;
        if response.status().is_success() {
            return Ok(response);
        }
        let is_own = self.is_own(&response);
        let root = self.root.get().unwrap_or(response.url());
        let server = http::describe_server(ROLE, root, response.url());
        let failed = FailedResponse::read(response).await;
        let kind = match (resource, failed.status, failed.kind()) {
            (Resource::Manifest, StatusCode::NOT_FOUND, ErrorKind::Unreachable) => ErrorKind::ImageNotFound,
            (Resource::Blob, StatusCode::NOT_FOUND, _) => ErrorKind::InvalidImage,
            // The registry's storage never saw the login. Its link may have expired, and a retry gets a new one.
            (Resource::Blob, _, ErrorKind::Unauthorized) if !is_own => ErrorKind::Unreachable,
            (_, _, kind) => kind,
        };
        Err(self.error(&failed.into_error(kind, &server)))
    }

    /// The error for a response whose body did not arrive whole.
    pub(super) fn interrupted_error(&self, detail: &str) -> Error {
        let message = format!("the download was cut: {detail}");
        self.error(&Error::new(ErrorKind::Unreachable, message))
    }

    fn error(&self, cause: &Error) -> Error {
        pull_error(self.image, &self.credentials, cause)
    }

    /// Any request may be challenged, because a token can expire during a pull.
    async fn get_with_login(&self, path: &str) -> Result<Response> {
        let response = self.send(path).await?;
        let Some(challenge) = self.challenge_after(&response).await else {
            return Ok(response);
        };
        let Some(authorization) = challenge.answer(&self.client, &self.credentials).await? else {
            return Ok(response);
        };
        *lock(&self.authorization) = Some(authorization);
        self.send(path).await
    }

    async fn challenge_after(&self, response: &Response) -> Option<Challenge> {
        if !matches!(response.status().as_u16(), 401 | 403 | 404) {
            return None;
        }
        let challenge = self.challenge_in(response);
        if challenge.is_some() || lock(&self.authorization).is_some() {
            return challenge;
        }
        // A registry may hide a private repository from strangers, and ask for the login only at its root.
        let challenge = self.challenge_in(&self.send("").await.ok()?)?;
        Some(challenge.for_repository(self.image.reference.repository()))
    }

    /// A host to which the registry redirects has no say in where the login goes.
    fn challenge_in(&self, response: &Response) -> Option<Challenge> {
        if !self.is_own(response) {
            return None;
        }
        Challenge::find(response.headers(), self.image.reference.repository())
    }

    fn is_own(&self, response: &Response) -> bool {
        let origin = response.url().origin();
        self.root.get().is_some_and(|root| root.origin() == origin)
    }

    /// `path` is relative to `/v2/`.
    async fn send(&self, path: &str) -> Result<Response> {
        if let Some(root) = self.root.get() {
            return self.send_under(root, path).await;
        }
        let mut root = self.root_with(self.image.scheme.unwrap_or("https"))?;
        let mut response = self.send_under(&root, path).await;
        // As in Docker, a registry on the loopback interface may speak plain HTTP.
        if response.is_err() && self.image.scheme.is_none() && root.host_str().is_some_and(http::is_loopback) {
            tracing::debug!(image = ?self.image.name, "HTTPS to the loopback registry failed, so trying HTTP");
            root = self.root_with("http")?;
            response = self.send_under(&root, path).await;
        }
        if response.is_ok() {
            self.root.get_or_init(|| root);
        }
        response
    }

    fn root_with(&self, scheme: &str) -> Result<Url> {
        let registry = self.image.reference.resolve_registry();
        Url::parse(&format!("{scheme}://{registry}/v2/")).map_err(|cause| {
            let message = format!("`{registry}` is not a registry's address: {cause}");
            Error::new(ErrorKind::InvalidInput, message).with_fix("check the name")
        })
    }

    async fn send_under(&self, root: &Url, path: &str) -> Result<Response> {
        let mut request = self.client.get(format!("{root}{path}")).header(ACCEPT, MEDIA_TYPES);
        if let Some(authorization) = &*lock(&self.authorization) {
            request = authorization.add_to(request);
        }
        let request = request.build().map_err(|cause| {
            let message = format!("cannot make a request with the token: {}", http::describe(cause));
            Error::new(ErrorKind::Protocol, message)
        })?;
        // Over plain HTTP beyond loopback, the only token is an anonymous one.
        http::follow_redirects(&self.client, request, ROLE).await
    }
}

fn is_plain_http_beyond_loopback(image: &RegistryImage) -> bool {
    let url = Url::parse(&format!("http://{}", image.reference.resolve_registry()));
    let is_loopback = url.is_ok_and(|url| url.host_str().is_some_and(http::is_loopback));
    image.scheme == Some("http") && !is_loopback
}

//! The connection to the engine: agreeing on an API version, timeouts, and translating errors.

use std::time::Duration;
use std::{fmt, io};

use bollard::errors::Error as BollardError;
use bollard::models::{ContainerInspectResponse, SystemVersion};
use bollard::query_parameters::RemoveContainerOptions;
use bollard::{API_DEFAULT_VERSION, Docker};
use sandkit_core::{Error, ErrorKind, Result};

use crate::endpoint::{Endpoint, START_ENGINE_FIX};
use crate::phrases;

/// The network that a container joins unless told otherwise.
pub(crate) const DEFAULT_NETWORK: &str = "bridge";

/// For a call that only looks something up.
pub(crate) const LOOKUP_TIMEOUT: Duration = Duration::from_secs(30);
/// For calls that queue on a busy engine, such as creating, starting, listing and removing containers.
pub(crate) const OPERATION_TIMEOUT: Duration = Duration::from_secs(300);
/// How often to ask again while waiting for a container to end or to be removed.
pub(crate) const POLL_INTERVAL: Duration = Duration::from_millis(50);
/// Each call has its own timeout, so bollard's is set too long to matter.
const CLIENT_TIMEOUT_SECONDS: u64 = 24 * 3600;

/// Docker 19.03, the first with non-recursive mounts.
const MIN_API_VERSION: ApiVersion = ApiVersion::new(1, 40);
const MAX_API_VERSION: ApiVersion =
    ApiVersion::new(API_DEFAULT_VERSION.major_version, API_DEFAULT_VERSION.minor_version);

/// Podman's own container states, each with the nearest of Docker's.
const PODMAN_STATES: [(&str, &str); 4] = [
    ("configured", "created"),
    ("initialized", "created"),
    ("stopped", "exited"),
    ("unknown", "dead"),
];

/// A version of the Docker Engine API.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct ApiVersion {
    major: usize,
    minor: usize,
}

impl ApiVersion {
    pub(crate) const fn new(major: usize, minor: usize) -> Self {
        Self { major, minor }
    }

    fn parse(text: &str) -> Option<Self> {
        let (major, minor) = text.split_once('.')?;
        Some(Self::new(major.parse().ok()?, minor.parse().ok()?))
    }
}

impl fmt::Display for ApiVersion {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}.{}", self.major, self.minor)
    }
}

/// A Docker or Podman engine.
#[derive(Clone)]
pub(crate) struct Engine {
    pub(crate) api: Docker,
    pub(crate) address: String,
    /// The newest API version that both sides speak.
    pub(crate) api_version: ApiVersion,
    pub(crate) architecture: String,
    /// The engine's release, such as `27.3.1`.
    pub(crate) version: String,
}

impl Engine {
    /// Asks the engine at `endpoint` for its version.
    pub(crate) async fn ask_version(endpoint: &Endpoint) -> Result<SystemVersion> {
        let api = new_client(endpoint)?;
        let answer = call_with_timeout(&endpoint.address, LOOKUP_TIMEOUT, api.version()).await;
        answer.map_err(as_unavailable)
    }

    /// Fails unless sandkit can use an engine of this version.
    pub(crate) fn new(endpoint: Endpoint, version_info: SystemVersion) -> Result<Self> {
        let api = new_client(&endpoint)?;
        let address = endpoint.address;
        let api_version = negotiate(
            version_info.min_api_version.as_deref(),
            version_info.api_version.as_deref(),
        )?;
        if version_info.os.as_deref() != Some("linux") {
            let error = Error::new(ErrorKind::Unavailable, "the engine does not run Linux containers");
            return Err(error.with_fix("switch it to Linux containers"));
        }
        let version = version_info.version.unwrap_or_default();
        tracing::debug!(?version, %api_version, "connected to the Docker engine");
        Ok(Self {
            api: pin_api_version(api, api_version),
            address,
            api_version,
            architecture: version_info.arch.unwrap_or_default(),
            version,
        })
    }

    pub(crate) fn uses_unix_socket(&self) -> bool {
        self.address.starts_with("unix://")
    }

    /// Awaits a bollard call, and translates its error.
    ///
    /// A 404 is [`NotFound`](ErrorKind::NotFound), and a 409 is [`AlreadyExists`](ErrorKind::AlreadyExists).
    pub(crate) async fn call<T>(
        &self,
        timeout: Duration,
        call: impl Future<Output = Result<T, BollardError>>,
    ) -> Result<T> {
        call_with_timeout(&self.address, timeout, call).await
    }

    /// Like [`call`](Self::call), but a 404 is `None`.
    pub(crate) async fn call_optional<T>(
        &self,
        timeout: Duration,
        call: impl Future<Output = Result<T, BollardError>>,
    ) -> Result<Option<T>> {
        match self.call(timeout, call).await {
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
            result => result.map(Some),
        }
    }

    pub(crate) async fn inspect_container(&self, container_id: &str) -> Result<Option<ContainerInspectResponse>> {
        let inspect = accept_podman_states(self.api.inspect_container(container_id, None));
        self.call_optional(LOOKUP_TIMEOUT, inspect).await
    }

    /// Removes a container with its anonymous volumes, and returns once the container is gone.
    ///
    /// Returns false if the container had ended by itself, or another client has removed it.
    pub(crate) async fn remove_container(&self, container_id: &str) -> Result<bool> {
        let remove = async {
            loop {
                let options = RemoveContainerOptions {
                    force: true,
                    v: true,
                    link: false,
                };
                match self.api.remove_container(container_id, Some(options)).await {
                    // The engine is already removing the container.
                    Err(BollardError::DockerResponseServerError { status_code: 409, .. }) => {
                        tokio::time::sleep(POLL_INTERVAL).await;
                    }
                    result => return result,
                }
            }
        };
        Ok(self.call_optional(OPERATION_TIMEOUT, remove).await?.is_some())
    }
}

fn new_client(Endpoint { address, certificates }: &Endpoint) -> Result<Docker> {
    let scheme = address.split_once("://").map(|(scheme, _)| scheme);
    let client = match (scheme, certificates) {
        #[cfg(unix)]
        (Some("unix"), _) => Docker::connect_with_unix(address, CLIENT_TIMEOUT_SECONDS, API_DEFAULT_VERSION),
        (Some("tcp" | "http"), None) => Docker::connect_with_http(address, CLIENT_TIMEOUT_SECONDS, API_DEFAULT_VERSION),
        (Some("tcp" | "https"), Some(folder)) => {
            // bollard panics in a program that links two rustls providers and has installed neither.
            // Installing fails only if the program has already chosen one.
            rustls::crypto::aws_lc_rs::default_provider().install_default().ok();
            Docker::connect_with_ssl(
                address,
                &folder.join("key.pem"),
                &folder.join("cert.pem"),
                &folder.join("ca.pem"),
                CLIENT_TIMEOUT_SECONDS,
                API_DEFAULT_VERSION,
            )
        }
        _ => {
            let message = format!("cannot use the engine address `{address}`");
            let fix =
                "use unix:// or tcp://; for ssh, forward the socket: ssh -NL ./docker.sock:/var/run/docker.sock HOST";
            return Err(Error::new(ErrorKind::Unavailable, message).with_fix(fix));
        }
    };
    client.map_err(|cause| as_unavailable(translate_error(address, &cause)))
}

/// Any failure of the first contact means that the backend is not available.
fn as_unavailable(error: Error) -> Error {
    Error::new(ErrorKind::Unavailable, error.message()).with_fix(error.fix().unwrap_or(START_ENGINE_FIX))
}

/// Picks the newest API version that both sides speak.
fn negotiate(engine_min: Option<&str>, engine_max: Option<&str>) -> Result<ApiVersion> {
    let engine_min = engine_min.and_then(ApiVersion::parse).unwrap_or_default();
    let engine_max = engine_max.and_then(ApiVersion::parse).unwrap_or_default();
    let version = engine_max.min(MAX_API_VERSION);
    if version >= engine_min.max(MIN_API_VERSION) {
        return Ok(version);
    }
    let message = format!(
        "the engine speaks API versions {engine_min} to {engine_max}, and sandkit {MIN_API_VERSION} to {MAX_API_VERSION}"
    );
    Err(Error::new(ErrorKind::Unavailable, message).with_fix("upgrade whichever is older"))
}

/// Puts the version in each request's path. bollard leaves it out, which lets a newer engine change a call's meaning.
fn pin_api_version(api: Docker, version: ApiVersion) -> Docker {
    let prefix = format!("/v{version}");
    api.with_request_modifier(move |mut request| {
        if let Some(path) = request.uri().path_and_query()
            && !path.path().starts_with("/v1.")
        {
            let mut parts = request.uri().clone().into_parts();
            parts.path_and_query = format!("{prefix}{path}").parse().ok();
            if let Ok(uri) = parts.try_into() {
                *request.uri_mut() = uri;
            }
        }
        request
    })
}

/// Awaits a call about containers. If bollard cannot parse the answer, replaces Podman's own states and parses again.
pub(crate) async fn accept_podman_states<T: serde::de::DeserializeOwned>(
    call: impl Future<Output = Result<T, BollardError>>,
) -> Result<T, BollardError> {
    let mut json = match call.await {
        Err(BollardError::JsonDataError { contents, .. }) => contents,
        result => return result,
    };
    for (podman_state, docker_state) in PODMAN_STATES {
        for key in ["State", "Status"] {
            json = json.replace(
                &format!(r#""{key}":"{podman_state}""#),
                &format!(r#""{key}":"{docker_state}""#),
            );
        }
    }
    Ok(serde_json::from_str(&json)?)
}

async fn call_with_timeout<T>(
    address: &str,
    timeout: Duration,
    call: impl Future<Output = Result<T, BollardError>>,
) -> Result<T> {
    let Ok(answer) = tokio::time::timeout(timeout, call).await else {
        let message = format!(
            "the Docker engine at {address} did not answer in {} s",
            timeout.as_secs()
        );
        return Err(Error::new(ErrorKind::Unreachable, message)
            .with_retry_safe(false)
            .with_fix("check its load and its log, or restart it"));
    };
    answer.map_err(|cause| translate_error(address, &cause))
}

fn translate_error(address: &str, error: &BollardError) -> Error {
    match error {
        BollardError::DockerResponseServerError { message, .. } if phrases::reports_missing_shim(message) => {
            Error::new(ErrorKind::Unavailable, message.trim())
                .with_fix("install that runtime's shim on the engine's PATH, or name another `runtime`")
        }
        BollardError::DockerResponseServerError { status_code, message } => {
            let kind = match status_code {
                400 => ErrorKind::InvalidInput,
                401 | 403 => ErrorKind::PermissionDenied,
                404 => ErrorKind::NotFound,
                409 => ErrorKind::AlreadyExists,
                _ if phrases::reports_full_disk(message) => ErrorKind::StorageFull,
                _ => ErrorKind::Other,
            };
            Error::new(kind, message.trim())
        }
        BollardError::DockerStreamError { error } => Error::new(ErrorKind::Other, error.trim()),
        BollardError::JsonDataError { .. } | BollardError::JsonSerdeError { .. } => Error::new(
            ErrorKind::Protocol,
            format!("the engine's answer is not understood: {error}"),
        ),
        _ => connection_error(address, error),
    }
}

fn connection_error(address: &str, error: &BollardError) -> Error {
    let causes = || std::iter::successors(Some(error as &dyn std::error::Error), |cause| cause.source());
    let is_denied = causes()
        .filter_map(|cause| cause.downcast_ref::<io::Error>())
        .any(|cause| cause.kind() == io::ErrorKind::PermissionDenied);
    let fix = if is_denied {
        "add this user to the `docker` group and log in again, or use a rootless engine"
    } else {
        START_ENGINE_FIX
    };
    let root_cause = causes().last().map(ToString::to_string).unwrap_or_default();
    let message = format!("cannot reach the Docker engine at {address}: {root_cause}");
    Error::new(ErrorKind::Unreachable, message).with_fix(fix)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_newest_common_api_version_is_chosen() {
        assert_eq!(negotiate(Some("1.12"), Some("1.41")).unwrap(), ApiVersion::new(1, 41));
        assert_eq!(negotiate(None, Some("1.999")).unwrap(), MAX_API_VERSION);
    }

    #[test]
    fn an_engine_with_no_common_api_version_is_unavailable() {
        for (min, max) in [
            (Some("1.12"), Some("1.39")),
            (Some("1.998"), Some("1.999")),
            (None, None),
        ] {
            assert_eq!(negotiate(min, max).unwrap_err().kind(), ErrorKind::Unavailable);
        }
    }
}

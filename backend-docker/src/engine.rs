//! A connection to the engine: its version, what it can enforce, and its errors.

use std::time::Duration;

use bollard::errors::Error as Failure;
use bollard::models::SystemInfo;
use bollard::{API_DEFAULT_VERSION, Docker};
use sandkit_core::driver::Description;
use sandkit_core::{Capability, Error, ErrorKind, Isolation, Result};

use crate::endpoint::Endpoint;

pub(crate) const START_IT: &str = "start the engine (`sudo systemctl start docker`), or point DOCKER_HOST at one";

/// Docker 19.03, the first with non-recursive mounts.
const OLDEST_API: (usize, usize) = (1, 40);

/// Each kind of call has its own deadline, so the client's own is out of the way.
const CLIENT_TIMEOUT_SECONDS: u64 = 24 * 3600;
/// For a call that only looks something up.
pub(crate) const QUICK: Duration = Duration::from_secs(30);
/// For making, starting and removing containers, which queue on a busy engine.
pub(crate) const SLOW: Duration = Duration::from_secs(300);

#[derive(Clone)]
pub(crate) struct Engine {
    pub(crate) api: Docker,
    pub(crate) address: String,
    pub(crate) api_version: (usize, usize),
    pub(crate) architecture: String,
    version: String,
}

impl Engine {
    pub(crate) async fn connect(Endpoint { address, certificates }: Endpoint) -> Result<Self> {
        let api = match (address.split_once("://").map(|(scheme, _)| scheme), certificates) {
            #[cfg(unix)]
            (Some("unix"), _) => Docker::connect_with_unix(&address, CLIENT_TIMEOUT_SECONDS, API_DEFAULT_VERSION),
            (Some("tcp" | "http"), None) => {
                Docker::connect_with_http(&address, CLIENT_TIMEOUT_SECONDS, API_DEFAULT_VERSION)
            }
            (Some("tcp" | "https"), Some(folder)) => {
                let [key, certificate, authority] = ["key.pem", "cert.pem", "ca.pem"].map(|name| folder.join(name));
                // bollard panics in a program that has two providers and has chosen neither.
                rustls::crypto::aws_lc_rs::default_provider().install_default().ok();
                Docker::connect_with_ssl(
                    &address,
                    &key,
                    &certificate,
                    &authority,
                    CLIENT_TIMEOUT_SECONDS,
                    API_DEFAULT_VERSION,
                )
            }
            _ => {
                return Err(Error::new(ErrorKind::Unavailable, format!("cannot use the engine address `{address}`"))
                    .with_fix("use unix:// or tcp://; for ssh, forward the socket: ssh -NL ./docker.sock:/var/run/docker.sock HOST"));
            }
        };
        let unavailable = |error: Error| {
            Error::new(ErrorKind::Unavailable, error.message()).with_fix(error.fix().unwrap_or(START_IT))
        };
        let api = api.map_err(|failure| unavailable(explain(&address, &failure)))?;
        let found = within(&address, QUICK, api.version()).await.map_err(unavailable)?;

        let newest = (API_DEFAULT_VERSION.major_version, API_DEFAULT_VERSION.minor_version);
        let (its_oldest, its_newest) = (
            parse_version(found.min_api_version.as_deref()),
            parse_version(found.api_version.as_deref()),
        );
        let api_version = its_newest.min(newest);
        if api_version < its_oldest.max(OLDEST_API) {
            let [a, b, c, d] =
                [its_oldest, its_newest, OLDEST_API, newest].map(|(major, minor)| format!("{major}.{minor}"));
            return Err(Error::new(
                ErrorKind::Unavailable,
                format!("the engine speaks API versions {a} to {b}, and sandkit {c} to {d}"),
            )
            .with_fix("upgrade whichever is older"));
        }
        if found.os.as_deref() != Some("linux") {
            return Err(
                Error::new(ErrorKind::Unavailable, "the engine does not run Linux containers")
                    .with_fix("switch it to Linux containers"),
            );
        }
        // bollard leaves the version out of its paths, which would let a newer engine change their meaning.
        let prefix = format!("/v{}.{}", api_version.0, api_version.1);
        let api = api.with_request_modifier(move |mut request| {
            let (mut parts, path) = (request.uri().clone().into_parts(), request.uri().path_and_query());
            if let Some(path) = path.filter(|path| !path.path().starts_with("/v1.")) {
                parts.path_and_query = format!("{prefix}{path}").parse().ok();
                *request.uri_mut() = parts.try_into().unwrap_or_else(|_| request.uri().clone());
            }
            request
        });
        Ok(Self {
            api,
            address,
            api_version,
            architecture: found.arch.unwrap_or_default(),
            version: found.version.unwrap_or_default(),
        })
    }

    /// A socket may be forwarded from another machine, whose files are not ours.
    pub(crate) fn is_on_this_machine(&self, info: &SystemInfo) -> bool {
        self.address.starts_with("unix://")
            && info.name.as_deref().map(str::as_bytes) == Some(rustix::system::uname().nodename().to_bytes())
    }

    /// What the engine says that it can enforce. It only warns about a limit that it cannot.
    pub(crate) fn describe(&self, info: SystemInfo, has_bridge: bool, runtime: Option<&str>) -> Result<Description> {
        let shares_files = self.is_on_this_machine(&info)
            || (self.address.starts_with("unix://") && info.operating_system.as_deref() == Some("Docker Desktop"));
        let mut runtimes: Vec<_> = info.runtimes.unwrap_or_default().into_keys().collect();
        if let Some(wanted) = runtime.filter(|wanted| !runtimes.iter().any(|known| known == wanted)) {
            runtimes.sort();
            return Err(Error::new(
                ErrorKind::Unavailable,
                format!("the engine has no runtime named `{wanted}`"),
            )
            .with_fix(format!(
                "use one of {}, or add it to the engine's daemon.json",
                runtimes.join(", ")
            )));
        }
        let no_cgroup = "the engine has no cgroup controller for it: see the warnings of `docker info`";
        let probed = [
            (
                Capability::Mounts,
                Some(shares_files),
                "the engine is on another machine: copy the files in instead",
            ),
            (
                Capability::DirectNetwork,
                Some(has_bridge),
                "the engine has no network named bridge: use `public`",
            ),
            (
                Capability::MemoryLimit,
                info.memory_limit.min(info.swap_limit),
                no_cgroup,
            ),
            (Capability::CpuLimit, info.cpu_cfs_quota, no_cgroup),
            (Capability::ProcessLimit, info.pids_limit, no_cgroup),
        ];
        let (mut description, absent) = (
            best_case(),
            probed.into_iter().filter(|(_, present, _)| *present != Some(true)),
        );
        description.capabilities = absent.fold(description.capabilities, |all, (capability, _, fix)| {
            all.without(capability, fix)
        });
        let (major, minor) = self.api_version;
        description.details.insert(
            "engine".into(),
            format!("{} at {}, API {major}.{minor}", self.version, self.address),
        );
        description.details.insert(
            "runtime".into(),
            runtime.map(str::to_owned).or(info.default_runtime).unwrap_or_default(),
        );
        Ok(description)
    }

    /// A 404 is [`NotFound`](ErrorKind::NotFound), and a 409 [`AlreadyExists`](ErrorKind::AlreadyExists).
    pub(crate) async fn call<T>(&self, limit: Duration, call: impl Future<Output = Result<T, Failure>>) -> Result<T> {
        within(&self.address, limit, call).await
    }

    /// Like `call`, for something that may not exist.
    pub(crate) async fn find<T>(
        &self,
        limit: Duration,
        call: impl Future<Output = Result<T, Failure>>,
    ) -> Result<Option<T>> {
        match self.call(limit, call).await {
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
            found => found.map(Some),
        }
    }
}

/// Whether a container's upper folder names all that it wrote. It may not where the kernel redirects folders.
pub(crate) fn has_plain_overlay(info: &SystemInfo) -> bool {
    let is_native = info
        .driver_status
        .iter()
        .flatten()
        .any(|row| row[..] == ["Native Overlay Diff", "true"]);
    is_native || info.driver.as_deref() == Some("fuse-overlayfs")
}

/// Reads an answer about containers again if it holds one of Podman's own states, which bollard refuses.
pub(crate) async fn with_any_state<T: serde::de::DeserializeOwned>(
    call: impl Future<Output = Result<T, Failure>>,
) -> Result<T, Failure> {
    let mut json = match call.await {
        Err(Failure::JsonDataError { contents, .. }) => contents,
        settled => return settled,
    };
    for (podmans, dockers) in [
        ("configured", "created"),
        ("initialized", "created"),
        ("stopped", "exited"),
        ("unknown", "dead"),
    ] {
        for key in ["State", "Status"] {
            json = json.replace(&format!(r#""{key}":"{podmans}""#), &format!(r#""{key}":"{dockers}""#));
        }
    }
    Ok(serde_json::from_str(&json)?)
}

async fn within<T>(address: &str, limit: Duration, call: impl Future<Output = Result<T, Failure>>) -> Result<T> {
    let answer = tokio::time::timeout(limit, call).await.map_err(|_| {
        Error::new(
            ErrorKind::Unreachable,
            format!("the Docker engine at {address} did not answer in {} s", limit.as_secs()),
        )
        .with_retry_safe(false)
        .with_fix("check its load and its log, or restart it")
    })?;
    answer.map_err(|failure| explain(address, &failure))
}

fn explain(address: &str, failure: &Failure) -> Error {
    let causes = || std::iter::successors(Some(failure as &dyn std::error::Error), |cause| cause.source());
    match failure {
        Failure::DockerResponseServerError { status_code, message } => {
            let kind = match status_code {
                400 => ErrorKind::InvalidInput,
                401 | 403 => ErrorKind::PermissionDenied,
                404 => ErrorKind::NotFound,
                409 => ErrorKind::AlreadyExists,
                _ if message.contains("no space left") => ErrorKind::StorageFull,
                _ => ErrorKind::Other,
            };
            Error::new(kind, message.trim())
        }
        Failure::DockerStreamError { error } => Error::new(ErrorKind::Other, error.trim()),
        Failure::JsonDataError { .. } | Failure::JsonSerdeError { .. } => Error::new(
            ErrorKind::Protocol,
            format!("the engine's answer is not understood: {failure}"),
        ),
        _ => {
            let denied = causes().any(|cause| {
                cause
                    .downcast_ref::<std::io::Error>()
                    .is_some_and(|io| io.kind() == std::io::ErrorKind::PermissionDenied)
            });
            let fix = if denied {
                "add this user to the `docker` group and log in again, or use a rootless engine"
            } else {
                START_IT
            };
            let cause = causes().last().map(ToString::to_string).unwrap_or_default();
            Error::new(
                ErrorKind::Unreachable,
                format!("cannot reach the Docker engine at {address}: {cause}"),
            )
            .with_fix(fix)
        }
    }
}

fn parse_version(text: Option<&str>) -> (usize, usize) {
    let parse = |(major, minor): (&str, &str)| Some((major.parse().ok()?, minor.parse().ok()?));
    text.and_then(|text| parse(text.split_once('.')?)).unwrap_or((0, 0))
}

pub(crate) fn best_case() -> Description {
    use Capability::{CpuLimit, DirectNetwork, MemoryLimit, Mounts, PrivilegeEscalation, ProcessLimit, SeveralUsers};
    let own = [
        SeveralUsers,
        PrivilegeEscalation,
        Mounts,
        DirectNetwork,
        MemoryLimit,
        CpuLimit,
        ProcessLimit,
    ];
    // Another runtime may isolate more, but its name is no proof of that.
    Description::new(
        crate::NAME,
        Isolation::SharedKernel,
        sandkit_host::agent_capabilities(own),
    )
}

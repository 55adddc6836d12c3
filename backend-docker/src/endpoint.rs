//! Finds the engine as the docker CLI does.

use std::path::{Path, PathBuf};

use sandkit_core::internal::read_text;
use sandkit_core::{ByteSize, Error, ErrorKind, Result};
use serde_json::Value;
use sha2::{Digest, Sha256};

pub(crate) struct Endpoint {
    /// `unix://PATH` or `tcp://HOST:PORT`.
    pub(crate) address: String,
    /// The folder with `ca.pem`, `cert.pem` and `key.pem`, when the engine speaks TLS.
    pub(crate) certificates: Option<PathBuf>,
}

/// In order: the settings, `DOCKER_HOST`, `DOCKER_CONTEXT`, the current context, the usual sockets. Blocks.
pub(crate) fn find(host: Option<&str>, context: Option<&str>) -> Result<Endpoint> {
    let config = variable("DOCKER_CONFIG")
        .map(PathBuf::from)
        .or_else(|| Some(std::env::home_dir()?.join(".docker")))
        .unwrap_or_default();
    let host = match (host, context) {
        (Some(_), Some(_)) => {
            return Err(
                Error::new(ErrorKind::InvalidInput, "`host` and `context` both name the engine")
                    .with_fix("give one of them"),
            );
        }
        (Some(host), None) => Some(host.to_owned()),
        (None, None | Some("default")) => variable("DOCKER_HOST"),
        (None, Some(_)) => None,
    };
    if let Some(address) = host {
        let certificates =
            variable("DOCKER_TLS_VERIFY").map(|_| variable("DOCKER_CERT_PATH").map_or(config, PathBuf::from));
        return Ok(Endpoint { address, certificates });
    }
    let named = match context.map(str::to_owned).or_else(|| variable("DOCKER_CONTEXT")) {
        None => read_json(&config.join("config.json"))?["currentContext"]
            .as_str()
            .map(str::to_owned),
        named => named,
    };
    match named {
        Some(name) if !matches!(name.as_str(), "" | "default") => of_context(&name, &config),
        _ => usual_socket(),
    }
}

fn of_context(name: &str, config: &Path) -> Result<Endpoint> {
    let folder = |part: &str| {
        config
            .join("contexts")
            .join(part)
            .join(hex::encode(Sha256::digest(name)))
    };
    let meta = read_json(&folder("meta").join("meta.json"))?;
    let address = meta["Endpoints"]["docker"]["Host"]
        .as_str()
        .map(str::to_owned)
        .ok_or_else(|| {
            Error::new(
                ErrorKind::Unavailable,
                format!("there is no Docker context named `{name}`"),
            )
            .with_fix("pick one from `docker context ls`")
        })?;
    Ok(Endpoint {
        address,
        certificates: Some(folder("tls").join("docker")).filter(|folder| folder.exists()),
    })
}

/// The first that takes a connection, or else the first that exists, so that the error is about it.
fn usual_socket() -> Result<Endpoint> {
    let runtime = |name: &str| variable("XDG_RUNTIME_DIR").map(|folder| Path::new(&folder).join(name));
    let sockets = [
        Some("/var/run/docker.sock".into()),
        runtime("docker.sock"),
        std::env::home_dir().map(|home| home.join(".docker/run/docker.sock")),
        runtime("podman/podman.sock"),
        Some("/run/podman/podman.sock".into()),
    ];
    let existing = || sockets.iter().flatten().filter(|socket| socket.exists());
    #[cfg(unix)]
    let answering = existing().find(|socket| std::os::unix::net::UnixStream::connect(socket).is_ok());
    #[cfg(not(unix))]
    let answering = None;
    let socket = answering.or_else(|| existing().next());
    let socket = socket.ok_or_else(|| {
        Error::new(
            ErrorKind::Unavailable,
            "no Docker or Podman socket is in any of the usual places",
        )
        .with_fix(crate::engine::START_IT)
    })?;
    Ok(Endpoint {
        address: format!("unix://{}", socket.display()),
        certificates: None,
    })
}

fn variable(name: &str) -> Option<String> {
    std::env::var(name).ok().filter(|value| !value.is_empty())
}

/// Null for a file that is absent, empty or not ours to read. A damaged one must not lead to another engine.
fn read_json(path: &Path) -> Result<Value> {
    let text = match read_text(path, ByteSize::mib(16)) {
        Err(error)
            if matches!(
                error.kind(),
                ErrorKind::NotFound | ErrorKind::NotAFolder | ErrorKind::PermissionDenied
            ) =>
        {
            String::new()
        }
        text => text?,
    };
    if text.trim().is_empty() {
        return Ok(Value::Null);
    }
    serde_json::from_str(&text)
        .map_err(|cause| Error::new(ErrorKind::Unavailable, format!("{}: {cause}", path.display())))
}

//! Finds the engine's address as the docker CLI does.

use std::path::{Path, PathBuf};

use sandkit_core::internal::read_text;
use sandkit_core::{ByteSize, Error, ErrorKind, Result};
use serde_json::Value;
use sha2::{Digest, Sha256};

pub(crate) const START_ENGINE_FIX: &str =
    "start the engine (`sudo systemctl start docker`), or point DOCKER_HOST at one";
const MAX_CONFIG_SIZE: ByteSize = ByteSize::mib(16);

pub(crate) struct Endpoint {
    /// `unix://PATH` or `tcp://HOST:PORT`.
    pub(crate) address: String,
    /// The folder with `ca.pem`, `cert.pem` and `key.pem`, when the engine speaks TLS.
    pub(crate) certificates: Option<PathBuf>,
}

/// Tries, in order: the settings, `DOCKER_HOST`, `DOCKER_CONTEXT`, the current context, the default sockets. Blocks.
pub(crate) fn find(host: Option<&str>, context: Option<&str>) -> Result<Endpoint> {
    let config_folder = config_folder();
    let address = match (host, context) {
        (Some(_), Some(_)) => {
            let error = Error::new(ErrorKind::InvalidInput, "`host` and `context` both name the engine");
            return Err(error.with_fix("give one of them"));
        }
        (Some(host), None) => Some(host.to_owned()),
        (None, None | Some("default")) => env_var("DOCKER_HOST"),
        (None, Some(_)) => None,
    };
    if let Some(address) = address {
        let uses_tls = env_var("DOCKER_TLS_VERIFY").is_some();
        let tls_folder = env_var("DOCKER_CERT_PATH").map_or(config_folder, PathBuf::from);
        let certificates = if uses_tls { Some(tls_folder) } else { None };
        return Ok(Endpoint { address, certificates });
    }
    let context = match context.map(str::to_owned).or_else(|| env_var("DOCKER_CONTEXT")) {
        Some(context) => context,
        None => current_context(&config_folder)?,
    };
    match context.as_str() {
        "" | "default" => default_socket(),
        name => from_context(name, &config_folder),
    }
}

fn config_folder() -> PathBuf {
    match env_var("DOCKER_CONFIG") {
        Some(folder) => folder.into(),
        None => std::env::home_dir()
            .map(|home| home.join(".docker"))
            .unwrap_or_default(),
    }
}

/// The context that `docker context use` chose, or an empty string.
fn current_context(config_folder: &Path) -> Result<String> {
    let config = read_json(&config_folder.join("config.json"))?;
    Ok(config["currentContext"].as_str().unwrap_or_default().to_owned())
}

fn from_context(name: &str, config_folder: &Path) -> Result<Endpoint> {
    let contexts = config_folder.join("contexts");
    let name_hash = hex::encode(Sha256::digest(name));
    let meta = read_json(&contexts.join("meta").join(&name_hash).join("meta.json"))?;
    let address = meta["Endpoints"]["docker"]["Host"].as_str().ok_or_else(|| {
        Error::new(
            ErrorKind::Unavailable,
            format!("there is no Docker context named `{name}`"),
        )
        .with_fix("pick one from `docker context ls`")
    })?;
    let tls_folder = contexts.join("tls").join(&name_hash).join("docker");
    Ok(Endpoint {
        address: address.to_owned(),
        certificates: if tls_folder.exists() { Some(tls_folder) } else { None },
    })
}

/// Picks the first socket that accepts a connection, or else the first that exists, so that the error names it.
fn default_socket() -> Result<Endpoint> {
    let in_runtime_folder = |name: &str| env_var("XDG_RUNTIME_DIR").map(|folder| Path::new(&folder).join(name));
    let sockets = [
        Some("/var/run/docker.sock".into()),
        in_runtime_folder("docker.sock"),
        std::env::home_dir().map(|home| home.join(".docker/run/docker.sock")),
        in_runtime_folder("podman/podman.sock"),
        Some("/run/podman/podman.sock".into()),
    ];
    let existing = || sockets.iter().flatten().filter(|socket| socket.exists());
    #[cfg(unix)]
    let listening = existing().find(|socket| std::os::unix::net::UnixStream::connect(socket).is_ok());
    #[cfg(not(unix))]
    let listening = None;
    let socket = listening.or_else(|| existing().next()).ok_or_else(|| {
        Error::new(
            ErrorKind::Unavailable,
            "no Docker or Podman socket is in any of the usual places",
        )
        .with_fix(START_ENGINE_FIX)
    })?;
    Ok(Endpoint {
        address: format!("unix://{}", socket.display()),
        certificates: None,
    })
}

/// An empty variable counts as unset.
fn env_var(name: &str) -> Option<String> {
    std::env::var(name).ok().filter(|value| !value.is_empty())
}

/// Returns null for a file that is absent, empty or unreadable for this user.
///
/// A damaged file is an error, because ignoring it could lead to the wrong engine.
fn read_json(path: &Path) -> Result<Value> {
    let text = match read_text(path, MAX_CONFIG_SIZE) {
        Ok(text) => text,
        Err(error) => match error.kind() {
            ErrorKind::NotFound | ErrorKind::NotAFolder | ErrorKind::PermissionDenied => return Ok(Value::Null),
            _ => return Err(error),
        },
    };
    if text.trim().is_empty() {
        return Ok(Value::Null);
    }
    serde_json::from_str(&text)
        .map_err(|cause| Error::new(ErrorKind::Unavailable, format!("{}: {cause}", path.display())))
}

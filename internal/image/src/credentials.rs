//! Finds the credentials that `docker login` or `podman login` stored for a registry.

use std::path::PathBuf;
use std::{env, fmt, fs, io};

use docker_credential::{CredentialRetrievalError as LookupError, DockerCredential};
use sandkit_core::Result;
use sandkit_core::internal::blocking;
use serde_json::Value;

use crate::source::RegistryImage;

/// What a credential helper prints when it has nothing for a registry.
const HELPER_NOT_FOUND_PHRASE: &str = "credentials not found";

/// The user's credentials for one registry.
#[derive(Clone)]
pub enum RegistryCredentials {
    /// The user has not logged in.
    Anonymous,
    /// The login cannot be read, for this reason. A public image needs none, so only a refused pull reports that.
    Unreadable(String),
    /// A user name and password.
    Password {
        /// The user's name at the registry.
        username: String,
        /// The password, or an access token in its place.
        password: String,
    },
    /// An OAuth refresh token.
    IdentityToken(String),
}

impl RegistryCredentials {
    /// Looks in Docker's configuration, which may mean running a credential helper, and then in Podman's.
    pub async fn find(image: &RegistryImage) -> Result<Self> {
        let registry = image.reference.registry().to_owned();
        let resolved_registry = image.reference.resolve_registry();
        // Docker stores the credentials for Docker Hub under that registry's old URL.
        let docker_key = if registry == resolved_registry {
            registry.clone()
        } else {
            format!("https://{resolved_registry}/v1/")
        };
        blocking(move || {
            let docker = Self::from_docker(&docker_key);
            if matches!(docker, Self::Password { .. } | Self::IdentityToken(_)) {
                return Ok(docker);
            }
            let podman = docker_credential::get_podman_credential(&registry);
            let found = match Self::from_lookup(podman, "Podman's credential helper") {
                Self::Anonymous => docker,
                podman => podman,
            };
            if let Self::Unreadable(why) = &found {
                tracing::debug!(registry, why, "the login cannot be read, so the pull goes without one");
            }
            Ok(found)
        })
        .await
    }

    fn from_docker(key: &str) -> Self {
        let folder = env::var_os("DOCKER_CONFIG").filter(|folder| !folder.is_empty());
        let Some(folder) = folder
            .map(PathBuf::from)
            .or_else(|| Some(env::home_dir()?.join(".docker")))
        else {
            return Self::Anonymous;
        };
        let path = folder.join("config.json");
        let text = match fs::read(&path) {
            Ok(text) if text.trim_ascii().is_empty() => return Self::Anonymous,
            Ok(text) => text,
            Err(cause) if cause.kind() == io::ErrorKind::NotFound => return Self::Anonymous,
            Err(cause) => return Self::Unreadable(format!("{} cannot be read: {cause}", path.display())),
        };
        let Ok(mut config) = serde_json::from_slice(&text) else {
            return Self::Unreadable(format!("{} is not valid JSON", path.display()));
        };
        remove_empty_strings(&mut config);
        let helper = config["credHelpers"][key].as_str().or(config["credsStore"].as_str());
        let helper = format!("docker-credential-{}", helper.unwrap_or_default());
        match docker_credential::get_credential_from_reader(config.to_string().as_bytes(), key) {
            Err(LookupError::ConfigReadError) => {
                Self::Unreadable(format!("{} has a field of the wrong type", path.display()))
            }
            lookup => Self::from_lookup(lookup, &helper),
        }
    }

    /// `helper` names the credential helper that the lookup may have run.
    fn from_lookup(lookup: Result<DockerCredential, LookupError>, helper: &str) -> Self {
        match lookup {
            // Some helpers answer this way for a registry that they do not know.
            Ok(DockerCredential::UsernamePassword(name, secret)) if name.is_empty() && secret.is_empty() => {
                Self::Anonymous
            }
            Ok(DockerCredential::UsernamePassword(username, password)) => Self::Password { username, password },
            Ok(DockerCredential::IdentityToken(token)) => Self::IdentityToken(token),
            // docker_credential reports a missing file as one that it cannot read.
            Err(LookupError::NoCredentialConfigured | LookupError::ConfigNotFound | LookupError::ConfigReadError) => {
                Self::Anonymous
            }
            Err(LookupError::HelperFailure { stdout, .. }) if stdout.contains(HELPER_NOT_FOUND_PHRASE) => {
                Self::Anonymous
            }
            // The helper's output is left out, because it may hold a secret.
            Err(LookupError::HelperFailure { helper, .. }) => Self::Unreadable(format!("{helper} failed")),
            Err(LookupError::MalformedHelperResponse) => Self::Unreadable(format!("{helper} gave a malformed answer")),
            Err(LookupError::HelperCommunicationError) => {
                Self::Unreadable(format!("{helper} is not on PATH, or does not run"))
            }
            Err(LookupError::CredentialDecodingError | LookupError::CredentialMismatchError) => {
                Self::Unreadable("the stored login's `auth` field is malformed".to_owned())
            }
        }
    }
}

/// To Docker an empty string is an absent field, whereas docker_credential takes it for a login or a helper's name.
fn remove_empty_strings(value: &mut Value) {
    if let Value::Object(fields) = value {
        fields.retain(|_, field| field.as_str() != Some(""));
        fields.values_mut().for_each(remove_empty_strings);
    }
}

impl fmt::Debug for RegistryCredentials {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("RegistryCredentials").finish_non_exhaustive()
    }
}

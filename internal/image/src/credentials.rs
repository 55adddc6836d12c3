//! Finds the credentials that `docker login` or `podman login` stored for a registry.

use std::fmt;

use docker_credential::{CredentialRetrievalError as LookupError, DockerCredential};
use sandkit_core::internal::blocking;
use sandkit_core::{Error, ErrorKind, Result};

use crate::source::RegistryImage;

/// What a credential helper prints when it has nothing for a registry.
const HELPER_NOT_FOUND_PHRASE: &str = "credentials not found";

/// The user's credentials for one registry.
#[derive(Clone)]
pub enum RegistryCredentials {
    /// The user has not logged in.
    Anonymous,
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
            let credential = match docker_credential::get_credential(&docker_key) {
                Err(error) if means_no_credentials(&error) => docker_credential::get_podman_credential(&registry),
                result => result,
            };
            match credential {
                Ok(DockerCredential::UsernamePassword(username, password)) => Ok(Self::Password { username, password }),
                Ok(DockerCredential::IdentityToken(token)) => Ok(Self::IdentityToken(token)),
                Err(error) if means_no_credentials(&error) => Ok(Self::Anonymous),
                Err(error) => Err(translate_error(&registry, error)),
            }
        })
        .await
    }
}

fn means_no_credentials(error: &LookupError) -> bool {
    match error {
        LookupError::NoCredentialConfigured | LookupError::ConfigNotFound => true,
        // docker_credential reports a missing file this way too.
        LookupError::ConfigReadError => true,
        LookupError::HelperFailure { stdout, .. } => stdout.contains(HELPER_NOT_FOUND_PHRASE),
        _ => false,
    }
}

fn translate_error(registry: &str, error: LookupError) -> Error {
    let cause = match error {
        // The helper's output is left out, because it may hold a secret.
        LookupError::HelperFailure { helper, .. } => format!("{helper} failed"),
        other => other.to_string(),
    };
    Error::new(
        ErrorKind::Unauthorized,
        format!("cannot read the login for {registry}: {cause}"),
    )
    .with_fix(format!("run `docker login {registry}`, or mend Docker's config.json"))
}

impl fmt::Debug for RegistryCredentials {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("RegistryCredentials").finish_non_exhaustive()
    }
}

//! The user's `docker login`.

use docker_credential::{CredentialRetrievalError as Failure, DockerCredential};
use sandkit_core::internal::blocking;
use sandkit_core::{Error, ErrorKind, Result};

use crate::Remote;

/// What the user has for one registry.
#[derive(Clone)]
pub enum Login {
    /// Nothing.
    Anonymous,
    /// A user's name and password.
    Password(String, String),
    /// An OAuth refresh token.
    IdentityToken(String),
}

impl Login {
    /// Reads Docker's configuration, asking its credential helpers, and then Podman's.
    pub async fn find(image: &Remote) -> Result<Self> {
        let (registry, resolved) = (
            image.reference.registry().to_owned(),
            image.reference.resolve_registry(),
        );
        // The default registry's login is filed under its old address.
        let server = if registry == resolved {
            registry.clone()
        } else {
            format!("https://{resolved}/v1/")
        };
        blocking(move || {
            let found = docker_credential::get_credential(&server).or_else(|failure| match is_absence(&failure) {
                true => docker_credential::get_podman_credential(&registry),
                false => Err(failure),
            });
            match found {
                Ok(DockerCredential::UsernamePassword(user, password)) => Ok(Self::Password(user, password)),
                Ok(DockerCredential::IdentityToken(token)) => Ok(Self::IdentityToken(token)),
                Err(failure) if is_absence(&failure) => Ok(Self::Anonymous),
                Err(failure) => {
                    // A helper's own output may hold a secret.
                    let cause = match failure {
                        Failure::HelperFailure { helper, .. } => format!("{helper} failed"),
                        other => other.to_string(),
                    };
                    Err(Error::new(
                        ErrorKind::Unauthorized,
                        format!("cannot read the login for {registry}: {cause}"),
                    )
                    .with_fix(format!("run `docker login {registry}`, or mend Docker's config.json")))
                }
            }
        })
        .await
    }
}

fn is_absence(failure: &Failure) -> bool {
    match failure {
        Failure::NoCredentialConfigured | Failure::ConfigNotFound => true,
        // The crate says this of a missing file too.
        Failure::ConfigReadError => true,
        Failure::HelperFailure { stdout, .. } => stdout.contains("credentials not found"),
        _ => false,
    }
}

impl std::fmt::Debug for Login {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("Login(..)")
    }
}

//! What every pull shares, whether sandkit or a Docker engine does it: retries, and the wording of errors.

use std::time::Duration;

use sandkit_core::{Error, ErrorKind, Result};
use sandkit_support::Backoff;

use crate::credentials::RegistryCredentials;
use crate::source::RegistryImage;

const MAX_ATTEMPTS: u32 = 4;
const BACKOFF: Backoff = Backoff::new(Duration::from_millis(600), Duration::from_millis(2400)).with_jitter();

/// Repeats `pull`, with back-off, while it fails with an error that is safe to retry.
pub async fn with_retries<T, F: Future<Output = Result<T>>>(pull: impl Fn() -> F) -> Result<T> {
    let mut attempts = 0;
    loop {
        attempts += 1;
        match pull().await {
            Err(error) if error.is_retry_safe() && attempts < MAX_ATTEMPTS => {
                let delay = BACKOFF.delay_after(attempts);
                // Only the kind is logged, because the message may quote a signed download URL.
                tracing::debug!(cause = ?error.kind(), attempts, ?delay, "retrying the pull");
                tokio::time::sleep(delay).await;
            }
            result => return result,
        }
    }
}

/// Builds the error for a failed pull, with a fix. `kind` and `detail` come from the registry's answer.
pub fn pull_error(image: &RegistryImage, credentials: &RegistryCredentials, kind: ErrorKind, detail: &str) -> Error {
    let registry = image.reference.registry();
    let (kind, fix) = match (kind, credentials) {
        // To an anonymous client, registries give the same answer for a missing repository as for a private one.
        (ErrorKind::Unauthorized, RegistryCredentials::Anonymous) => (
            ErrorKind::ImageNotFound,
            format!("check the name, or run `docker login {registry}` if the image is private"),
        ),
        (ErrorKind::Unauthorized, _) => (
            kind,
            format!("the login was refused for this image: check the name, or run `docker login {registry}` again"),
        ),
        (ErrorKind::ImageNotFound, _) => (kind, "check the name and the tag".to_owned()),
        (ErrorKind::InvalidImage, _) => (kind, "build and push the image again".to_owned()),
        _ => (
            kind,
            format!("check that {registry} is up and within its rate limit, and try again"),
        ),
    };
    let detail = detail.replace(char::is_control, " ");
    Error::new(kind, format!("cannot pull `{}`: {detail}", image.name)).with_fix(fix)
}

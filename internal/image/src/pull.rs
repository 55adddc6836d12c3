//! What every pull shares, whether sandkit or a Docker engine does it: mirrors, retries, and the wording of errors.

use std::error::Error as _;
use std::fmt;
use std::time::Duration;

use sandkit_core::{Error, ErrorKind, Result};
use sandkit_support::Backoff;

use crate::credentials::RegistryCredentials;
use crate::mirrors;
use crate::source::RegistryImage;

const MAX_ATTEMPTS: u32 = 4;
const BACKOFF: Backoff = Backoff::new(Duration::from_millis(600), Duration::from_millis(2400)).with_jitter();
/// A server that asks for a longer wait is not tried again.
const MAX_RETRY_AFTER: Duration = Duration::from_secs(60);

/// The wait that a server has asked for. It travels as an error's source.
#[derive(Debug)]
pub(crate) struct RetryAfter(pub(crate) Duration);

impl fmt::Display for RetryAfter {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Retry-After: {}", self.0.as_secs())
    }
}

impl std::error::Error for RetryAfter {}

fn retry_after(error: &Error) -> Option<Duration> {
    error.source()?.downcast_ref().map(|RetryAfter(wait)| *wait)
}

/// How long to wait at least before trying again. `None` if another try is of no use.
fn wait_after(error: &Error) -> Option<Duration> {
    let wait = retry_after(error).unwrap_or_default();
    (error.is_retry_safe() && wait <= MAX_RETRY_AFTER).then_some(wait)
}

/// Calls `pull` with the image at each of its mirrors and then at its own registry, until a call succeeds.
///
/// Those that failed with an error that is safe to retry are tried again, with back-off.
pub async fn pull_from_any<T, F: Future<Output = Result<T>>>(
    image: &RegistryImage,
    pull: impl Fn(RegistryImage) -> F,
) -> Result<T> {
    let mirrors = image.at_mirrors()?;
    let mut mirror_errors: Vec<Option<Error>> = mirrors.iter().map(|_| None).collect();
    let mut own_error = None;
    let mut attempts = 0;
    loop {
        attempts += 1;
        for (mirror, last_error) in mirrors.iter().zip(&mut mirror_errors) {
            if last_error.as_ref().is_none_or(|error| wait_after(error).is_some()) {
                match pull(mirror.clone()).await {
                    Err(error) if error.kind() != ErrorKind::StorageFull => {
                        log_mirror_failure(mirror, &error);
                        *last_error = Some(error);
                    }
                    result => return result,
                }
            }
        }
        let error = match own_error.take() {
            Some(error) if wait_after(&error).is_none() => error,
            _ => match pull(image.clone()).await {
                Ok(pulled) => return Ok(pulled),
                Err(error) => error,
            },
        };
        let errors = mirror_errors.iter().flatten().chain([&error]);
        let Some(wait) = errors.filter_map(wait_after).max().filter(|_| attempts < MAX_ATTEMPTS) else {
            return Err(with_mirror_errors(error, &mirrors, &mirror_errors));
        };
        let delay = wait + BACKOFF.delay_after(attempts);
        // Only the kind is logged, because an engine's message may quote a signed download URL.
        tracing::debug!(cause = ?error.kind(), attempts, ?delay, "retrying the pull");
        own_error = Some(error);
        tokio::time::sleep(delay).await;
    }
}

fn log_mirror_failure(image: &RegistryImage, error: &Error) {
    let mirror = image.reference.registry();
    match error.kind() {
        ErrorKind::ImageNotFound => tracing::debug!(image = ?image.name, mirror, "the mirror lacks the image"),
        cause => tracing::warn!(image = ?image.name, mirror, ?cause, "cannot pull from the mirror"),
    }
}

/// Adds what each mirror said to the `error` from the image's own registry.
fn with_mirror_errors(error: Error, mirrors: &[RegistryImage], mirror_errors: &[Option<Error>]) -> Error {
    if mirrors.is_empty() {
        return error;
    }
    let mut message = error.message().to_owned();
    for (mirror, failure) in mirrors.iter().zip(mirror_errors.iter().flatten()) {
        let said = failure.message();
        let detail = said.strip_prefix(&message_start(mirror)).unwrap_or(said);
        message += &format!("; from the mirror {}: {detail}", mirror.reference.registry());
    }
    let combined = Error::new(error.kind(), message).with_retry_safe(error.is_retry_safe());
    match error.fix() {
        Some(fix) => combined.with_fix(fix),
        None => combined,
    }
}

fn message_start(image: &RegistryImage) -> String {
    format!("cannot pull `{}`: ", image.name)
}

/// Builds the error for a failed pull, with a fix. `cause` describes the answer of the registry or its token server.
pub fn pull_error(image: &RegistryImage, credentials: &RegistryCredentials, cause: &Error) -> Error {
    let registry = image.reference.registry();
    let mut kind = cause.kind();
    let mut detail = cause.message().to_owned();
    let fix = match (kind, credentials) {
        (ErrorKind::Unauthorized | ErrorKind::ImageNotFound, RegistryCredentials::Unreadable(why)) => {
            detail += &format!(". No login was sent, because {why}");
            format!(
                "check the name; if the image is private, mend Docker's config.json or its credential helper, \
                 and run `docker login {registry}`"
            )
        }
        // To an anonymous client, registries give the same answer for a missing repository as for a private one.
        (ErrorKind::Unauthorized, RegistryCredentials::Anonymous) => {
            kind = ErrorKind::ImageNotFound;
            format!("check the name, or run `docker login {registry}` if the image is private")
        }
        (ErrorKind::Unauthorized, _) => {
            format!("the login was refused for this image: check the name, or run `docker login {registry}` again")
        }
        (ErrorKind::ImageNotFound, _) => "check the name and the tag".to_owned(),
        (ErrorKind::InvalidImage, _) => "build and push the image again".to_owned(),
        (ErrorKind::RateLimited, _) => format!(
            "wait for the rate limit of {registry} to pass, log in for a higher one, or name a mirror in {}",
            mirrors::VARIABLE
        ),
        _ => match cause.fix() {
            Some(fix) => fix.to_owned(),
            None => format!("check that {registry} and its token server are up, and try again"),
        },
    };
    let message = message_start(image) + &detail.replace(char::is_control, " ");
    let is_retry_safe = matches!(kind, ErrorKind::Unreachable | ErrorKind::RateLimited);
    let error = Error::new(kind, message).with_fix(fix).with_retry_safe(is_retry_safe);
    match retry_after(cause) {
        Some(wait) => error.with_source(RetryAfter(wait)),
        None => error,
    }
}

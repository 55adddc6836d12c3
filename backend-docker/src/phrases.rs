//! The engine's wording that sandkit depends on, because the engine reports these cases only as text.

use std::path::Path;

use sandkit_core::ErrorKind;

/// What a failed pull's message means, in lower case. The first row that matches wins.
const PULL_FAILURES: [(ErrorKind, &[&str]); 3] = [
    (ErrorKind::Unreachable, &["toomanyrequests", "too many requests"]),
    (
        ErrorKind::Unauthorized,
        &[
            "unauthorized",
            "denied",
            "no basic auth",
            "authentication required",
            "incorrect username",
        ],
    ),
    (
        ErrorKind::InvalidImage,
        &[
            "verification failed",
            "digest",
            "no matching manifest",
            "failed to register layer",
            "unknown blob",
        ],
    ),
];
/// In a failed pull's message that matches no row above, in lower case.
const IMAGE_NOT_FOUND: &[&str] = &["manifest unknown", "not found"];
/// In the error of any call, when the engine's disk is full.
const DISK_FULL: &[&str] = &["no space left"];
/// In a warning about a new container, when the engine will not apply one of its options.
const OPTION_IGNORED: &[&str] = &["discarded", "not support"];
/// In a failed start's message, beside the source of a mount that the engine cannot find. The second is Podman's.
const SOURCE_MISSING: &[&str] = &["bind source path does not exist", "no such file or directory"];
/// In a failed start's message, when containerd cannot find a runtime's shim.
const SHIM_MISSING: &[&str] = &["binary not installed"];

/// Classifies a failed pull. `status_kind` comes from the HTTP status of the engine's answer.
pub(crate) fn pull_failure_kind(status_kind: ErrorKind, message: &str) -> ErrorKind {
    let message = message.to_lowercase();
    for (kind, phrases) in PULL_FAILURES {
        if contains_any(&message, phrases) {
            return kind;
        }
    }
    if status_kind == ErrorKind::NotFound || contains_any(&message, IMAGE_NOT_FOUND) {
        ErrorKind::ImageNotFound
    } else {
        ErrorKind::Unreachable
    }
}

pub(crate) fn reports_full_disk(message: &str) -> bool {
    contains_any(message, DISK_FULL)
}

pub(crate) fn reports_ignored_option(warning: &str) -> bool {
    contains_any(warning, OPTION_IGNORED)
}

/// Runtimes word a missing entry point in many ways, but each quotes its path.
pub(crate) fn reports_missing_program(message: &str, program: &str) -> bool {
    message.contains(program)
}

pub(crate) fn reports_missing_source(message: &str, source: &Path) -> bool {
    contains_any(message, SOURCE_MISSING) && source.to_str().is_some_and(|source| message.contains(source))
}

pub(crate) fn reports_missing_shim(message: &str) -> bool {
    contains_any(message, SHIM_MISSING)
}

fn contains_any(text: &str, phrases: &[&str]) -> bool {
    phrases.iter().any(|phrase| text.contains(phrase))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_failed_pull_is_classified_by_the_first_phrase_that_matches() {
        for (message, expected) in [
            ("toomanyrequests: access denied for an hour", ErrorKind::Unreachable),
            (
                "pull access denied for a, repository not found",
                ErrorKind::Unauthorized,
            ),
            ("UNAUTHORIZED: authentication required", ErrorKind::Unauthorized),
            ("no matching manifest for linux/amd64", ErrorKind::InvalidImage),
            ("manifest for a:1 not found: manifest unknown", ErrorKind::ImageNotFound),
            ("dial tcp: connection refused", ErrorKind::Unreachable),
        ] {
            assert_eq!(pull_failure_kind(ErrorKind::Other, message), expected, "{message}");
        }
    }

    #[test]
    fn a_404_means_a_missing_image_unless_the_message_says_more() {
        assert_eq!(pull_failure_kind(ErrorKind::NotFound, "?"), ErrorKind::ImageNotFound);
        assert_eq!(
            pull_failure_kind(ErrorKind::NotFound, "denied"),
            ErrorKind::Unauthorized
        );
    }

    #[test]
    fn only_some_warnings_mean_that_an_option_is_ignored() {
        assert!(reports_ignored_option(
            "Your kernel does not support swap limit capabilities"
        ));
        assert!(reports_ignored_option("PIDs limit discarded."));
        assert!(!reports_ignored_option("IPv4 forwarding is disabled."));
    }
}

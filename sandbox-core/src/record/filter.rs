//! Chooses among records.

use std::time::SystemTime;

use super::truncate::truncate;
use super::{RecordOutcome, RecordSummary};
use crate::SandboxId;
use crate::spec::NAME_LABEL;

/// Chooses records for [`Records::search`](super::Records::search) and for
/// [`Records::delete_matching`](super::Records::delete_matching). A record must meet every condition.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct RecordFilter {
    since: Option<SystemTime>,
    pub(super) until: Option<SystemTime>,
    image: Option<String>,
    backend: Option<String>,
    /// A label with no value matches any value.
    labels: Vec<(String, Option<String>)>,
    outcomes: Vec<RecordOutcome>,
}

impl RecordFilter {
    /// Matches every record.
    pub fn all() -> Self {
        Self::default()
    }

    /// Requires an entry at `time` or later.
    #[must_use]
    pub fn since(mut self, time: SystemTime) -> Self {
        self.since = Some(time);
        self
    }

    /// Requires a start before `time`.
    #[must_use]
    pub fn until(mut self, time: SystemTime) -> Self {
        self.until = Some(time);
        self
    }

    /// Requires this image. A name with no tag, such as `python`, matches each of its tags and digests.
    #[must_use]
    pub fn image(mut self, image: impl Into<String>) -> Self {
        self.image = Some(image.into());
        self
    }

    /// Requires the backend of this name, such as `docker`.
    #[must_use]
    pub fn backend(mut self, name: impl Into<String>) -> Self {
        self.backend = Some(name.into());
        self
    }

    /// Requires this name, which is the label `sandkit.name`.
    #[must_use]
    pub fn name(self, name: impl Into<String>) -> Self {
        self.label(NAME_LABEL, name)
    }

    /// Requires this label with this value.
    #[must_use]
    pub fn label(mut self, key: impl Into<String>, value: impl Into<String>) -> Self {
        self.labels.push((truncate(key.into()), Some(truncate(value.into()))));
        self
    }

    /// Requires this label, with any value.
    #[must_use]
    pub fn has_label(mut self, key: impl Into<String>) -> Self {
        self.labels.push((truncate(key.into()), None));
        self
    }

    /// Requires this outcome, or any other that this method has been given.
    #[must_use]
    pub fn outcome(mut self, outcome: RecordOutcome) -> Self {
        self.outcomes.push(outcome);
        self
    }

    /// The condition that needs no read of the record.
    pub(super) fn matches_id(&self, id: &SandboxId) -> bool {
        self.backend.as_ref().is_none_or(|name| name == id.backend())
    }

    /// The conditions that need no call to a backend.
    pub(super) fn matches_stored(&self, record: &RecordSummary) -> bool {
        let has_image = |wanted: &String| record.image.as_ref().is_some_and(|image| is_image(image, wanted));
        let has_label = |(key, wanted): &(String, Option<String>)| {
            let value = if key == NAME_LABEL {
                record.name.as_ref()
            } else {
                record.labels.get(key)
            };
            value.is_some() && (wanted.is_none() || wanted.as_ref() == value)
        };
        self.since.is_none_or(|since| record.last_entry_at >= since)
            && self.until.is_none_or(|until| record.started_at < until)
            && self.image.as_ref().is_none_or(has_image)
            && self.labels.iter().all(has_label)
    }

    pub(super) fn matches_outcome(&self, outcome: RecordOutcome) -> bool {
        self.outcomes.is_empty() || self.outcomes.contains(&outcome)
    }
}

fn is_image(recorded: &str, wanted: &str) -> bool {
    // Docker Hub's images are written with and without its host and its default namespace.
    fn short(reference: &str) -> &str {
        let reference = reference.strip_prefix("docker.io/").unwrap_or(reference);
        reference.strip_prefix("library/").unwrap_or(reference)
    }
    let (recorded, wanted) = (short(recorded), short(wanted));
    match recorded.strip_prefix(wanted) {
        // A colon before a slash starts a registry's port, and not a tag.
        Some(rest) => rest.is_empty() || (rest.starts_with([':', '@']) && !rest.contains('/')),
        None => wanted.strip_suffix(":latest") == Some(recorded),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_image_matches_by_its_whole_name() {
        for (recorded, wanted, expected) in [
            ("python:3.12", "python", true),
            ("docker.io/library/python:3.12", "python:3.12", true),
            ("python@sha256:00", "python", true),
            ("python", "python:latest", true),
            ("python:3.12", "python:3.1", false),
            ("python-dev", "python", false),
            ("python:5000/app", "python", false),
        ] {
            assert_eq!(is_image(recorded, wanted), expected, "{recorded} {wanted}");
        }
    }
}

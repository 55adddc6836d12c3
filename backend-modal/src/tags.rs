//! A sandbox's tags: its labels, and one more tag that holds what Modal does not report about the sandbox.
//!
//! That tag is `sandkit.modal`, and its value is a [`Record`] in JSON. The workload cannot change a tag.

use std::time::{Duration, SystemTime, UNIX_EPOCH};

use sandkit_core::{ByteSize, Error, ErrorKind, Limits, Result};
use sandkit_modal_protocol::sandboxes::{Resources, SandboxTag};
use sandkit_remote::vendor::{FirewallPolicy, Labels};
use serde::{Deserialize, Serialize};

const RECORD_TAG: &str = "sandkit.modal";
const FORMAT_VERSION: u32 = 1;

/// The field names are a stored format.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub(crate) struct Record {
    version: u32,
    /// When Modal's own timeout ends the sandbox, at the earliest, in seconds since 1970.
    ends_by: u64,
    /// The image from which the sandbox runs.
    pub(crate) image_id: String,
    /// The caps. 0 is no cap.
    memory_mib: u32,
    milli_cpu: u32,
    /// `None` if everything is allowed.
    allow: Option<AllowList>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
struct AllowList {
    domains: Vec<String>,
    cidrs: Vec<String>,
}

impl Record {
    /// Describes a sandbox that is about to be created with `timeout`.
    pub(crate) fn new(timeout: Duration, image_id: &str, resources: &Resources, firewall: &FirewallPolicy) -> Self {
        let now = SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default();
        let record = Self {
            version: FORMAT_VERSION,
            ends_by: (now + timeout).as_secs() + 1,
            image_id: image_id.into(),
            memory_mib: resources.memory_mb_max,
            milli_cpu: resources.milli_cpu_max,
            allow: None,
        };
        record.with_firewall(firewall)
    }

    pub(crate) fn with_firewall(mut self, firewall: &FirewallPolicy) -> Self {
        self.allow = match firewall.clone() {
            FirewallPolicy::AllowAll => None,
            FirewallPolicy::AllowOnly { domains, cidr_blocks } => Some(AllowList {
                domains,
                cidrs: cidr_blocks,
            }),
        };
        self
    }

    pub(crate) fn firewall(&self) -> FirewallPolicy {
        match self.allow.clone() {
            None => FirewallPolicy::AllowAll,
            Some(AllowList { domains, cidrs }) => FirewallPolicy::AllowOnly {
                domains,
                cidr_blocks: cidrs,
            },
        }
    }

    pub(crate) fn ends_by(&self) -> SystemTime {
        let time = UNIX_EPOCH.checked_add(Duration::from_secs(self.ends_by));
        time.unwrap_or(UNIX_EPOCH)
    }

    pub(crate) fn limits(&self) -> Limits {
        let mut limits = Limits::default();
        limits.memory = (self.memory_mib > 0).then(|| ByteSize::mib(self.memory_mib.into()));
        limits.cpus = (self.milli_cpu > 0).then(|| f64::from(self.milli_cpu) / 1000.0);
        limits
    }
}

/// A sandbox's tags, with the record set apart.
pub(crate) struct Tags {
    pub(crate) labels: Labels,
    record_json: Option<String>,
}

impl Tags {
    pub(crate) fn decode(tags: Vec<SandboxTag>) -> Self {
        let mut labels: Labels = tags.into_iter().map(|tag| (tag.tag_name, tag.tag_value)).collect();
        let record_json = labels.remove(RECORD_TAG);
        Self { labels, record_json }
    }

    pub(crate) fn record(&self) -> Result<Record> {
        #[derive(Deserialize)]
        struct VersionOnly {
            version: u32,
        }
        let json = self.record_json.as_deref().unwrap_or_default();
        if serde_json::from_str(json).is_ok_and(|stored: VersionOnly| stored.version > FORMAT_VERSION) {
            let error = Error::new(ErrorKind::Unsupported, "the sandbox is from a newer version of sandkit");
            return Err(error.with_fix("upgrade sandkit"));
        }
        serde_json::from_str(json).map_err(|_| {
            let message = format!("the sandbox's tag `{RECORD_TAG}` was changed or removed");
            Error::new(ErrorKind::Protocol, message)
        })
    }
}

pub(crate) fn check_labels(labels: &Labels) -> Result<()> {
    if labels.contains_key(RECORD_TAG) {
        let message = format!("the label `{RECORD_TAG}` is sandkit's own");
        return Err(Error::new(ErrorKind::InvalidInput, message));
    }
    Ok(())
}

pub(crate) fn encode(labels: &Labels, record: &Record) -> Result<Vec<SandboxTag>> {
    let json = serde_json::to_string(record).map_err(|cause| Error::io("cannot describe the sandbox", cause.into()))?;
    let all = labels.clone().into_iter().chain([(RECORD_TAG.into(), json)]);
    Ok(all
        .map(|(tag_name, tag_value)| SandboxTag { tag_name, tag_value })
        .collect())
}

#[cfg(test)]
mod tests {
    use super::*;

    const VERSION_1: &str = concat!(
        r#"{"version":1,"ends_by":60,"image_id":"im-1","memory_mib":512,"milli_cpu":0,"#,
        r#""allow":{"domains":["a.test"],"cidrs":[]}}"#
    );

    fn tags_with(record: &str) -> Vec<SandboxTag> {
        let tag = |name: &str, value: &str| SandboxTag {
            tag_name: name.into(),
            tag_value: value.into(),
        };
        vec![tag("team", "a"), tag(RECORD_TAG, record)]
    }

    #[test]
    fn a_record_of_version_1_is_read_and_written_back_unchanged() {
        let tags = Tags::decode(tags_with(VERSION_1));
        let record = tags.record().unwrap();
        assert_eq!(tags.labels, Labels::from([("team".into(), "a".into())]));
        assert_eq!(record.ends_by(), UNIX_EPOCH + Duration::from_secs(60));
        assert_eq!(record.limits().memory, Some(ByteSize::mib(512)));
        assert_eq!(record.limits().cpus, None);
        assert_eq!(encode(&tags.labels, &record).unwrap(), tags_with(VERSION_1));
    }

    #[test]
    fn a_newer_or_a_damaged_record_is_refused() {
        let kind = |record| Tags::decode(tags_with(record)).record().unwrap_err().kind();
        assert_eq!(kind(r#"{"version":2}"#), ErrorKind::Unsupported);
        assert_eq!(kind(r#"{"version":1}"#), ErrorKind::Protocol);
    }
}

//! The one label that sandkit keeps on a machine. It holds what the workload must not change, and is short.

use std::time::{Duration, SystemTime, UNIX_EPOCH};

use super::Labels;

pub(super) const KEY: &str = "sandkit";

/// Written as `v1FLAGS-CREATED-EXPIRES`, in milliseconds since 1970.
#[derive(Debug, Clone, Copy, PartialEq)]
pub(super) struct Stamp {
    pub(super) is_detached: bool,
    pub(super) may_escalate: bool,
    pub(super) is_direct: bool,
    /// It serves a snapshot, and is nobody's sandbox.
    pub(super) is_helper: bool,
    pub(super) created_at: SystemTime,
    pub(super) expires_at: SystemTime,
}

impl Stamp {
    pub(super) fn on(labels: &Labels) -> Option<Self> {
        let [flags, created, expires] = labels.get(KEY)?.strip_prefix("v1")?.split('-').collect::<Vec<_>>()[..] else {
            return None;
        };
        let time = |millis: &str| UNIX_EPOCH.checked_add(Duration::from_millis(millis.parse().ok()?));
        let [is_detached, may_escalate, is_direct, is_helper] = ['d', 's', 'n', 'h'].map(|flag| flags.contains(flag));
        Some(Self {
            is_detached,
            may_escalate,
            is_direct,
            is_helper,
            created_at: time(created)?,
            expires_at: time(expires)?,
        })
    }

    pub(super) fn put_on(self, labels: &mut Labels) {
        let flags = [
            ('d', self.is_detached),
            ('s', self.may_escalate),
            ('n', self.is_direct),
            ('h', self.is_helper),
        ];
        let flags: String = flags
            .into_iter()
            .filter_map(|(flag, is_set)| is_set.then_some(flag))
            .collect();
        let millis = |time: SystemTime| time.duration_since(UNIX_EPOCH).unwrap_or_default().as_millis();
        labels.insert(
            KEY.into(),
            format!("v1{flags}-{}-{}", millis(self.created_at), millis(self.expires_at)),
        );
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_stamp_of_version_1_opens() {
        let (stored, mut written) = (Labels::from([(KEY.into(), "v1dn-1000-61000".into())]), Labels::new());
        let stamp = Stamp::on(&stored).unwrap();
        assert_eq!(
            [stamp.is_detached, stamp.may_escalate, stamp.is_direct, stamp.is_helper],
            [true, false, true, false]
        );
        assert_eq!(stamp.expires_at, UNIX_EPOCH + Duration::from_secs(61));
        stamp.put_on(&mut written);
        assert_eq!(written, stored);
    }
}

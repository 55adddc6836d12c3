//! Why a request to a keeper failed.

use sandkit_core::Error;
use sandkit_protocol::plan::EndReason;

use crate::log_tail::split_report;

/// The failure of a request to a keeper.
#[derive(Debug)]
pub enum KeeperError {
    /// The sandbox has ended.
    Ended {
        /// The reason, if the keeper announced one.
        reason: Option<EndReason>,
        /// The end of the keeper's log. Empty after an ordinary end, and where there is no log.
        log_tail: String,
    },
    /// Any other failure, such as a keeper that does not answer.
    Other(Error),
}

impl KeeperError {
    /// The sandbox has ended, and nothing more is known.
    pub(super) const ENDED: Self = Self::Ended {
        reason: None,
        log_tail: String::new(),
    };

    /// The sandbox has ended for the `reason` that its keeper announced.
    pub(super) fn announced(reason: &EndReason) -> Self {
        let EndReason::Failed { report } = reason else {
            return Self::Ended {
                reason: Some(reason.clone()),
                log_tail: String::new(),
            };
        };
        let (report, log_tail) = split_report(report);
        Self::Ended {
            reason: Some(EndReason::Failed { report: report.into() }),
            log_tail: log_tail.into(),
        }
    }
}

impl From<Error> for KeeperError {
    fn from(error: Error) -> Self {
        Self::Other(error)
    }
}

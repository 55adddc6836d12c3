//! Corrects the times in a response for the difference between the server's clock and the local one.

use std::time::{Duration, SystemTime};

use reqwest::Response;
use reqwest::header::DATE;

/// How far the `Date` header may lag behind the server's clock: it has whole seconds, and takes time to arrive.
const MAX_DATE_LAG: Duration = Duration::from_secs(2);

/// A server's clock and the local clock, read at the same moment.
#[derive(Debug, Clone, Copy)]
pub struct ServerClock {
    server_now: SystemTime,
    local_now: SystemTime,
}

impl ServerClock {
    /// Reads the server's clock from the `Date` header. Without that header, the clocks are taken to agree.
    pub fn of(response: &Response) -> Self {
        let local_now = SystemTime::now();
        let header = response.headers().get(DATE).and_then(|date| date.to_str().ok());
        let date = header.and_then(|date| httpdate::parse_http_date(date).ok());
        Self {
            server_now: date.unwrap_or(local_now),
            local_now,
        }
    }

    /// Converts a time on the server's clock to the local clock. A skew of a second or two is ignored.
    pub fn to_local(self, time: SystemTime) -> SystemTime {
        let typical_lag = MAX_DATE_LAG / 2;
        let corrected = match self.server_now.duration_since(self.local_now) {
            Ok(ahead) if ahead > typical_lag => time.checked_sub(ahead),
            Err(behind) if behind.duration() > MAX_DATE_LAG => time.checked_add(behind.duration() - typical_lag),
            _ => None,
        };
        corrected.unwrap_or(time)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_skew_that_the_date_header_cannot_explain_is_corrected() {
        let at = |seconds| SystemTime::UNIX_EPOCH + Duration::from_secs(seconds);
        let clock = |server_seconds| ServerClock {
            server_now: at(server_seconds),
            local_now: at(1000),
        };
        assert_eq!(clock(1001).to_local(at(2000)), at(2000));
        assert_eq!(clock(998).to_local(at(2000)), at(2000));
        assert_eq!(clock(1100).to_local(at(2000)), at(1900));
        assert_eq!(clock(900).to_local(at(2000)), at(2099));
    }
}

//! Parses the values of `--since` and `--until`.

use std::time::SystemTime;

use chrono::{DateTime, Days, NaiveDate, NaiveDateTime, NaiveTime, Utc};
use sandkit::{Error, ErrorKind, Result};

/// Parses a duration before now, `today`, `yesterday`, or a date with an optional time and offset.
///
/// A time with no offset is in UTC, as are the times that `log` prints.
pub(crate) fn parse(text: &str) -> Result<SystemTime> {
    parse_at(text.trim(), Utc::now()).ok_or_else(|| {
        Error::new(ErrorKind::InvalidInput, "that is not a time")
            .with_fix("write it as in 90m, 3d, yesterday, 2026-01-31, 2026-01-31T14:30 or 2026-01-31T14:30:00+01:00")
    })
}

fn parse_at(text: &str, now: DateTime<Utc>) -> Option<SystemTime> {
    let date = match text.to_lowercase().as_str() {
        "today" => Some(now.date_naive()),
        "yesterday" => now.date_naive().checked_sub_days(Days::new(1)),
        _ => NaiveDate::parse_from_str(text, "%Y-%m-%d").ok(),
    };
    if let Some(date) = date {
        return Some(date.and_time(NaiveTime::MIN).and_utc().into());
    }
    let timestamp = text.to_uppercase().replacen(' ', "T", 1);
    for format in ["%Y-%m-%dT%H:%M", "%Y-%m-%dT%H:%M:%S%.f"] {
        if let Ok(time) = NaiveDateTime::parse_from_str(&timestamp, format) {
            return Some(time.and_utc().into());
        }
        if let Ok(time) = DateTime::parse_from_str(&timestamp, &format!("{format}%#z")) {
            return Some(time.into());
        }
    }
    // A bare number could be seconds, a year or a Unix time, and a wrong guess would delete the wrong records.
    if text.parse::<f64>().is_ok() {
        return None;
    }
    let duration = sandkit::parse_duration(text.trim_end_matches(" ago")).ok()?;
    SystemTime::from(now).checked_sub(duration)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn times_parse_in_the_usual_spellings() {
        let now = "2026-03-01T10:00:00Z".parse().unwrap();
        let parsed = |text| parse_at(text, now).map(|time| humantime::format_rfc3339_seconds(time).to_string());
        for (text, expected) in [
            ("90m", "2026-03-01T08:30:00Z"),
            ("2 days ago", "2026-02-27T10:00:00Z"),
            ("today", "2026-03-01T00:00:00Z"),
            ("Yesterday", "2026-02-28T00:00:00Z"),
            ("2026-01-31", "2026-01-31T00:00:00Z"),
            ("2026-01-31 14:30", "2026-01-31T14:30:00Z"),
            ("2026-01-31T14:30:05.250Z", "2026-01-31T14:30:05Z"),
            ("2026-01-31T14:30+01:00", "2026-01-31T13:30:00Z"),
        ] {
            assert_eq!(parsed(text).as_deref(), Some(expected), "{text}");
        }
        for text in ["", "2026", "2026-02-30", "31/01/2026", "soon"] {
            assert_eq!(parsed(text), None, "{text}");
        }
    }
}

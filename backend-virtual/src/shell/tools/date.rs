//! `date`, and the dates that `touch` and `find` take. The only time zone is UTC.

use std::fmt::Write;

use chrono::{DateTime, Datelike, FixedOffset, Months, NaiveDate, NaiveDateTime, NaiveTime, TimeDelta, Utc};

use super::call::{Call, Context, Result, error, unsupported};
use super::pattern::take_char;
use super::stat::modified;
use crate::tree::LastLink;

/// Returns `time`, unless `TZ` asks for another zone than UTC.
pub(super) fn in_zone(call: &Call<'_>, time: DateTime<Utc>) -> Result<DateTime<Utc>> {
    match call.context.env.get("TZ").map(String::as_str) {
        None | Some("" | "UTC" | "UTC0" | "Etc/UTC") => Ok(time),
        Some(_) if call.context.name == "date" && call.has("u") => Ok(time),
        Some(zone) => unsupported(format!("the time zone TZ={zone}")),
    }
}

pub(super) async fn date(call: &mut Call<'_>) -> Result {
    let time = match (call.value("d"), call.value("r")) {
        (Some(text), _) => parse(call, &text)?,
        (_, Some(file)) => modified(&call.entry(&file, LastLink::Follow).about(&file)?.node),
        _ => Utc::now(),
    };
    let style = call.last_of(&["I", "R", "rfc-3339"]);
    let precision = style.and_then(|key| call.value(key)).unwrap_or("date".into());
    let is = |name: &str| name.starts_with(&precision);
    let pattern = match (&call.operands[..], style) {
        ([operand], None) => operand
            .strip_prefix('+')
            .map_or_else(|| unsupported("setting the time"), Ok)?,
        ([_, ..], _) => return error("extra operand, or several output formats"),
        (_, None) => "%a %b %e %H:%M:%S %Z %Y",
        (_, Some("R")) => "%a, %d %b %Y %T %z",
        _ if is("date") => "%F",
        (_, Some("I")) if is("hours") => "%FT%H%:z",
        (_, Some("I")) if is("minutes") => "%FT%R%:z",
        (_, Some("I")) if is("seconds") => "%FT%T%:z",
        (_, Some("I")) if is("ns") => "%FT%T,%N%:z",
        _ if is("seconds") => "%F %T%:z",
        _ if is("ns") => "%F %T.%N%:z",
        _ => return error(format!("invalid argument '{precision}'")),
    };
    call.print(format(in_zone(call, time)?, pattern)? + "\n")
}

pub(super) fn format(time: DateTime<Utc>, mut pattern: &str) -> Result<String> {
    let mut text = String::new();
    while let Some((literal, directive)) = pattern.split_once('%') {
        text += literal;
        pattern = directive.trim_start_matches(|c: char| c.is_ascii_digit() || "-_^:".contains(c));
        let flags = &directive[..directive.len() - pattern.len()];
        let field = |directive: String| time.format(&directive).to_string();
        match (flags, take_char(&mut pattern).unwrap_or('%')) {
            ("" | "1" | "2" | "3" | "4" | "5" | "6" | "7" | "8" | "9", 'N') => {
                text += &field("%f".into())[..flags.parse().unwrap_or(9)]
            }
            ("^", letter @ ('a' | 'A' | 'b' | 'B')) => text += &field(format!("%{letter}")).to_uppercase(),
            ("", letter) if "aAbBcDFhnpPrRtTxXzZ%".contains(letter) => text += &field(format!("%{letter}")),
            (":", 'z') => text += "+00:00",
            ("" | "-" | "_" | "0", letter) if "CdegGHIjklmMqsSuUVwWyY".contains(letter) => {
                write!(text, "{}", time.format(&format!("%{flags}{letter}"))).or_else(error)?;
            }
            (_, letter) => return unsupported(format!("the format %{flags}{letter}")),
        }
    }
    Ok(text + pattern)
}

/// Parses the `[[CC]YY]MMDDhhmm[.ss]` of `touch -t`.
pub(super) fn parse_stamp(call: &Call<'_>, text: &str) -> Result<DateTime<Utc>> {
    let (digits, seconds) = text.split_once('.').unwrap_or((text, "00"));
    let year = match digits.len() {
        8 => Utc::now().year().to_string(),
        10 => if digits < "69" { "20" } else { "19" }.into(),
        _ => String::new(),
    };
    let time = NaiveDateTime::parse_from_str(&format!("{year}{digits}{seconds}"), "%Y%m%d%H%M%S");
    in_zone(
        call,
        time.or_else(|_| error(format!("invalid date format '{text}'")))?
            .and_utc(),
    )
}

/// Parses a date, a time of day and a zone, each optional, and then relative items such as `2 days ago`.
pub(super) fn parse(call: &Call<'_>, text: &str) -> Result<DateTime<Utc>> {
    let now = in_zone(call, Utc::now())?;
    let time = match text.trim().strip_prefix('@') {
        Some(seconds) => NaiveDateTime::parse_from_str(seconds, "%s%.f")
            .ok()
            .map(|time| time.and_utc())
            .or_else(|| DateTime::from_timestamp(seconds.parse().ok()?, 0)),
        None => parse_absolute(text.trim(), now).and_then(|(time, rest)| add_relative(time, rest)),
    };
    time.map_or_else(|| unsupported(format!("the date '{text}', which may be invalid")), Ok)
}

fn parse_absolute(text: &str, now: DateTime<Utc>) -> Option<(DateTime<Utc>, &str)> {
    const DATES: [&str; 9] = [
        "%Y-%m-%d",
        "%m/%d/%Y",
        "%Y/%m/%d",
        "%Y%m%d",
        "%B %d, %Y",
        "%B %d %Y",
        "%d %B %Y",
        "%a, %d %B %Y",
        "%d-%b-%Y",
    ];
    if let Ok((time, rest)) = NaiveDateTime::parse_and_remainder(text, "%a %b %e %T UTC %Y") {
        return Some((time.and_utc(), rest));
    }
    let mut dates = DATES
        .iter()
        .filter_map(|pattern| NaiveDate::parse_and_remainder(text, pattern).ok());
    let date = dates.find(|(date, _)| date.year() >= 1000);
    let rest = date.map_or(text, |(_, rest)| rest.strip_prefix('T').unwrap_or(rest).trim_start());
    let time = ["%I:%M:%S %p", "%I:%M %p", "%T%.f", "%R"]
        .iter()
        .find_map(|pattern| NaiveTime::parse_and_remainder(rest, pattern).ok());
    let mut rest = time.map_or(rest, |(_, rest)| rest.trim_start());
    let mut offset = FixedOffset::east_opt(0)?;
    if let Some(after) = ["Z", "UTC", "GMT"].iter().find_map(|zone| rest.strip_prefix(zone)) {
        rest = after;
    } else if time.is_some() && rest.starts_with(['+', '-']) {
        // After a time of day, a signed number is a zone, even in `10:00 +1 day`.
        let zone;
        (zone, rest) = rest.split_once(' ').unwrap_or((rest, ""));
        offset = zone.parse().ok()?;
    }
    let local = match (date, time) {
        (None, None) if !text.is_empty() => now.naive_utc(),
        _ => date
            .map_or(now.date_naive(), |(date, _)| date)
            .and_time(time.map_or(NaiveTime::MIN, |(time, _)| time)),
    };
    Some((local.checked_sub_offset(offset)?.and_utc(), rest))
}

fn add_relative(time: DateTime<Utc>, text: &str) -> Option<DateTime<Utc>> {
    let text = text.to_lowercase().replace("+ ", "+").replace("- ", "-");
    let mut words = text.split_whitespace().peekable();
    let mut months = 0_i64;
    let mut seconds = 0_i64;
    while let Some(word) = words.next() {
        let (number, unit) = word.split_at(word.find(char::is_alphabetic).unwrap_or(word.len()));
        let (count, unit): (i32, _) = match word {
            "now" | "today" => continue,
            "yesterday" => (-1, "day"),
            "tomorrow" => (1, "day"),
            "last" => (-1, words.next()?),
            "next" => (1, words.next()?),
            _ if unit.is_empty() => (number.parse().ok()?, words.next()?),
            _ if number.is_empty() => (1, unit),
            _ => (number.parse().ok()?, unit),
        };
        let count = i64::from(count) * if words.next_if_eq(&"ago").is_some() { -1 } else { 1 };
        let (total, factor) = match unit.strip_suffix('s').unwrap_or(unit) {
            "year" => (&mut months, 12),
            "month" => (&mut months, 1),
            "week" => (&mut seconds, 7 * 86400),
            "day" => (&mut seconds, 86400),
            "hour" => (&mut seconds, 3600),
            "minute" | "min" => (&mut seconds, 60),
            "second" | "sec" => (&mut seconds, 1),
            _ => return None,
        };
        *total = total.checked_add(count * factor)?;
    }
    // A day that the new month lacks runs over into the month after it.
    let first = time.with_day(1)?;
    let step = Months::new(months.unsigned_abs().try_into().ok()?);
    let first = if months < 0 {
        first.checked_sub_months(step)
    } else {
        first.checked_add_months(step)
    }?;
    first.checked_add_signed(TimeDelta::try_seconds(
        seconds.checked_add(i64::from(time.day0()) * 86400)?,
    )?)
}

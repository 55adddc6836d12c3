//! What a sandbox uses, sampled when a client asks.

use std::collections::VecDeque;
use std::time::Duration;

use axum::Json;
use axum::http::StatusCode;
use sandkit_core::Command;
use sandkit_e2b_protocol::control::Metric;
use serde::Deserialize;

use super::sandboxes::cores;
use super::{Asked, Named};
use crate::failure::{Answer, Failure};
use crate::fleet::{Live, Record, now};

const KEPT: usize = 720;
const AT_MOST_EVERY: chrono::TimeDelta = chrono::TimeDelta::seconds(1);
/// What the script sleeps between its two readings.
const INTERVAL: Duration = Duration::from_millis(250);
const TICKS_PER_SECOND: f64 = 100.0;

/// Sums over processes, since on a shared kernel the machine's own figures are the host's.
const SCRIPT: &str = r#"
    cat /proc/[0-9]*/stat; echo ===; sleep 0.25; cat /proc/[0-9]*/stat; echo ===
    cat /proc/[0-9]*/status /proc/meminfo; echo ===; df -kP ."#;

#[derive(Default)]
pub(crate) struct Samples(tokio::sync::Mutex<VecDeque<Metric>>);

#[derive(Deserialize)]
pub(super) struct Span {
    start: Option<i64>,
    end: Option<i64>,
}

pub(super) async fn metrics(Named(hosted): Named, Asked(span): Asked<Span>) -> Answer<Json<Vec<Metric>>> {
    let Some(live) = hosted.live() else {
        return Ok(Json(Vec::new()));
    };
    let (mut samples, record) = (live.samples.0.lock().await, hosted.read(Record::clone));
    if !record.paused
        && samples
            .back()
            .is_none_or(|last| now() - last.timestamp >= AT_MOST_EVERY)
    {
        samples.push_back(sample(&live, &record).await?);
        if samples.len() > KEPT {
            samples.pop_front();
        }
    }
    let span = span.start.unwrap_or(i64::MIN)..=span.end.unwrap_or(i64::MAX);
    Ok(Json(
        samples
            .iter()
            .filter(|sample| span.contains(&sample.timestamp_unix))
            .cloned()
            .collect(),
    ))
}

async fn sample(live: &Live, record: &Record) -> Answer<Metric> {
    let output = live
        .sandbox
        .exec(Command::shell(SCRIPT).timeout(Duration::from_secs(10)))
        .await?;
    parse(&output.stdout_text(), record).ok_or_else(|| {
        let message = format!(
            "metrics need sh, cat, sleep and df in the image; their script {}",
            output.outcome
        );
        Failure::new(StatusCode::INTERNAL_SERVER_ERROR, "internal", message)
    })
}

fn parse(printed: &str, record: &Record) -> Option<Metric> {
    let [before, after, memory, disk] = printed.split("===\n").collect::<Vec<_>>()[..] else {
        return None;
    };
    let kibibytes = |name: &str| {
        let values = memory
            .lines()
            .filter_map(|line| line.strip_prefix(name)?.split_whitespace().next()?.parse().ok());
        values.fold(0, u64::saturating_add).saturating_mul(1024)
    };
    let mut disk = disk
        .lines()
        .last()?
        .split_whitespace()
        .skip(1)
        .map(|blocks| blocks.parse::<u64>().ok()?.checked_mul(1024));
    let (timestamp, cpu_count) = (now(), cores(record));
    let busy = (ticks(after) - ticks(before)) / TICKS_PER_SECOND / INTERVAL.as_secs_f64() / f64::from(cpu_count);
    Some(Metric {
        timestamp,
        timestamp_unix: timestamp.timestamp(),
        cpu_count,
        cpu_used_pct: busy.clamp(0.0, 1.0) * 100.0,
        mem_used: kibibytes("VmRSS:"),
        mem_total: record
            .limits
            .memory
            .map_or_else(|| kibibytes("MemTotal:"), |limit| limit.as_u64()),
        mem_cache: kibibytes("RssFile:"),
        disk_total: disk.next()??,
        disk_used: disk.next()??,
    })
}

/// The time of these processes and of the children that they have reaped.
fn ticks(stats: &str) -> f64 {
    let times = stats
        .lines()
        .filter_map(|line| line.rsplit_once(')'))
        .map(|(_, fields)| fields.split_whitespace());
    times
        .flat_map(|fields| fields.skip(11).take(4))
        .filter_map(|time| time.parse::<u32>().ok())
        .map(f64::from)
        .sum()
}

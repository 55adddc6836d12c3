//! A sandbox's CPU, memory and disk use, sampled when a client asks.

use std::collections::VecDeque;
use std::time::Duration;

use axum::Json;

use sandkit_core::Command;
use sandkit_e2b_protocol::control::Metric;
use serde::Deserialize;

use super::PathSandbox;
use super::sandboxes::cores;
use crate::extract::QueryParams;
use crate::failure::{ApiResult, Failure};
use crate::manager::{BackendSandbox, SandboxDescriptor, now};

const MAX_SAMPLES: usize = 720;
const MIN_SAMPLE_INTERVAL: chrono::TimeDelta = chrono::TimeDelta::seconds(1);
/// What the script sleeps between its two readings.
const CPU_MEASURING_TIME: Duration = Duration::from_millis(250);
const SCRIPT_TIMEOUT: Duration = Duration::from_secs(10);
const TICKS_PER_SECOND: f64 = 100.0;

/// Sums over processes, since on a shared kernel the machine's own figures are the host's.
const SCRIPT: &str = r#"
    cat /proc/[0-9]*/stat; echo ===; sleep 0.25; cat /proc/[0-9]*/stat; echo ===
    cat /proc/[0-9]*/status /proc/meminfo; echo ===; df -kP ."#;

#[derive(Default)]
pub(crate) struct Samples(tokio::sync::Mutex<VecDeque<Metric>>);

#[derive(Deserialize)]
pub(super) struct TimeRange {
    start: Option<i64>,
    end: Option<i64>,
}

pub(super) async fn metrics(
    PathSandbox(gateway_sandbox): PathSandbox,
    QueryParams(range): QueryParams<TimeRange>,
) -> ApiResult<Json<Vec<Metric>>> {
    let Some(backend_sandbox) = gateway_sandbox.backend_sandbox() else {
        return Ok(Json(Vec::new()));
    };
    let mut samples = backend_sandbox.samples.0.lock().await;
    let descriptor = gateway_sandbox.with_descriptor(SandboxDescriptor::clone);
    if !descriptor.paused
        && samples
            .back()
            .is_none_or(|last| now() - last.timestamp >= MIN_SAMPLE_INTERVAL)
    {
        samples.push_back(sample(&backend_sandbox, &descriptor).await?);
        if samples.len() > MAX_SAMPLES {
            samples.pop_front();
        }
    }
    let range = range.start.unwrap_or(i64::MIN)..=range.end.unwrap_or(i64::MAX);
    Ok(Json(
        samples
            .iter()
            .filter(|sample| range.contains(&sample.timestamp_unix))
            .cloned()
            .collect(),
    ))
}

async fn sample(backend_sandbox: &BackendSandbox, descriptor: &SandboxDescriptor) -> ApiResult<Metric> {
    let output = backend_sandbox
        .sandbox
        .exec(Command::shell(SCRIPT).timeout(SCRIPT_TIMEOUT))
        .await?;
    parse(&output.stdout_text(), descriptor).ok_or_else(|| {
        let message = format!(
            "metrics need sh, cat, sleep and df in the image; their script {}",
            output.outcome
        );
        Failure::internal(message)
    })
}

fn parse(stdout: &str, descriptor: &SandboxDescriptor) -> Option<Metric> {
    let [before, after, memory, disk] = stdout.split("===\n").collect::<Vec<_>>()[..] else {
        return None;
    };
    let sum_as_bytes = |name: &str| {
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
    let timestamp = now();
    let cpu_count = cores(descriptor);
    let busy = (cpu_ticks(after) - cpu_ticks(before))
        / TICKS_PER_SECOND
        / CPU_MEASURING_TIME.as_secs_f64()
        / f64::from(cpu_count);
    Some(Metric {
        timestamp,
        timestamp_unix: timestamp.timestamp(),
        cpu_count,
        cpu_used_pct: busy.clamp(0.0, 1.0) * 100.0,
        mem_used: sum_as_bytes("VmRSS:"),
        mem_total: descriptor
            .limits
            .memory
            .map_or_else(|| sum_as_bytes("MemTotal:"), |limit| limit.as_u64()),
        mem_cache: sum_as_bytes("RssFile:"),
        disk_total: disk.next()??,
        disk_used: disk.next()??,
    })
}

/// The sum of `utime`, `stime`, `cutime` and `cstime` over lines of `/proc/PID/stat`. Those are the 12th to 15th
/// fields after the command's name.
fn cpu_ticks(stats: &str) -> f64 {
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

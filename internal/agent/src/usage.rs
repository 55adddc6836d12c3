//! Reports what the workload runs and uses.

use std::fs::{self, File};
use std::io::Read;
use std::time::Duration;

use rustix::process::Pid;

use super::Reply;
use sandkit_linux::descendants::{all_below, numbered, status_fields};
use sandkit_protocol::wire::{Message, Sender};

const MAX_COMMAND: u64 = 1024;

/// `adopters` are the agent's own processes, below which the workload runs.
pub(super) async fn report(adopters: &[Pid], sender: &Sender) -> Reply {
    let mut workload = all_below(adopters);
    workload.sort_unstable_by_key(|pid| pid.as_raw_nonzero());
    for live in workload.into_iter().filter_map(describe) {
        sender.message(&live).await?;
    }
    // A process that has ended is counted in the one that waited for it.
    Ok(Message::Cpu(
        numbered("/proc").map(|pid| cpu(&status_fields(pid), 4)).sum(),
    ))
}

fn describe(pid: Pid) -> Option<Message> {
    let status = status_fields(pid);
    status
        .split_whitespace()
        .next()
        .filter(|state| !matches!(*state, "Z" | "X"))?;
    let mut arguments = Vec::new();
    File::open(format!("/proc/{pid}/cmdline"))
        .ok()?
        .take(MAX_COMMAND)
        .read_to_end(&mut arguments)
        .ok()?;
    let pages: u64 = fs::read_to_string(format!("/proc/{pid}/statm"))
        .ok()?
        .split(' ')
        .nth(1)?
        .parse()
        .ok()?;
    Some(Message::Live {
        pid: pid.as_raw_nonzero().get().cast_unsigned(),
        command: String::from_utf8_lossy(&arguments)
            .trim_end_matches('\0')
            .replace('\0', " "),
        cpu: cpu(&status, 2),
        memory: pages * rustix::param::page_size() as u64,
    })
}

/// The sum of the first `count` of its user time, its system time, and the same of its children.
fn cpu(status: &str, count: usize) -> Duration {
    let ticks: u64 = status
        .split_whitespace()
        .skip(11)
        .take(count)
        .filter_map(|field| field.parse::<u64>().ok())
        .sum();
    Duration::from_millis(ticks.saturating_mul(1000) / rustix::param::clock_ticks_per_second())
}

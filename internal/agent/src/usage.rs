//! Reports the workload's processes, and the CPU time and memory that they use.

use std::fs::File;
use std::io::Read;
use std::ops::Range;
use std::time::Duration;

use rustix::process::Pid;
use sandkit_linux::descendants::{list_below, pids_in, resident_bytes, stat_fields};
use sandkit_protocol::wire::{Message, Sender};

use crate::Reply;

const MAX_COMMAND_LENGTH: u64 = 1024;
/// `utime` and `stime`, as indices into [`stat_fields`].
const OWN_CPU_FIELDS: Range<usize> = 11..13;
/// Also `cutime` and `cstime`, which count the children that a process has waited for.
const OWN_AND_CHILDREN_CPU_FIELDS: Range<usize> = 11..15;

/// Sends a message for each process below `workload_roots`, and returns the sandbox's total CPU time.
pub(crate) async fn report(workload_roots: &[Pid], sender: &Sender) -> Reply {
    let mut workload = list_below(workload_roots);
    workload.sort_unstable_by_key(|pid| pid.as_raw_nonzero());
    for usage in workload.into_iter().filter_map(describe) {
        sender.message(&usage).await?;
    }
    let total = pids_in("/proc")
        .map(|pid| cpu_time(&stat_fields(pid), OWN_AND_CHILDREN_CPU_FIELDS))
        .sum();
    Ok(Message::TotalCpu(total))
}

/// Returns `None` for a process that is a zombie, dead or gone.
fn describe(pid: Pid) -> Option<Message> {
    let stat = stat_fields(pid);
    let state = stat.split_whitespace().next()?;
    if matches!(state, "Z" | "X") {
        return None;
    }
    Some(Message::ProcessUsage {
        pid: pid.as_raw_nonzero().get().cast_unsigned(),
        command: command_line(pid)?,
        cpu: cpu_time(&stat, OWN_CPU_FIELDS),
        memory: resident_bytes(pid)?,
    })
}

fn command_line(pid: Pid) -> Option<String> {
    let file = File::open(format!("/proc/{pid}/cmdline")).ok()?;
    let mut arguments = Vec::new();
    file.take(MAX_COMMAND_LENGTH).read_to_end(&mut arguments).ok()?;
    Some(
        String::from_utf8_lossy(&arguments)
            .trim_end_matches('\0')
            .replace('\0', " "),
    )
}

fn cpu_time(stat: &str, fields: Range<usize>) -> Duration {
    let ticks: u64 = stat
        .split_whitespace()
        .skip(fields.start)
        .take(fields.len())
        .filter_map(|field| field.parse::<u64>().ok())
        .sum();
    Duration::from_millis(ticks.saturating_mul(1000) / rustix::param::clock_ticks_per_second())
}

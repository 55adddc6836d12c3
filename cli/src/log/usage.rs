//! `log --usage`: prints a running sandbox's processes and resource usage.

use std::time::Duration;

use sandkit::internal::escaped;
use sandkit::{ByteSize, Result, SandboxId};
use serde_json::{Value, json};

use super::ascii_json;
use crate::args::Format;
use crate::backends::BackendChoice;
use crate::print;

pub(super) async fn print_usage(choice: &BackendChoice, id: &SandboxId, format: &Format) -> Result<u8> {
    let usage = choice.connect(id).await?.usage().await?;
    if format.json {
        let processes = usage.processes.iter().map(|process| {
            json!({
                "pid": process.pid,
                "command": process.command,
                "cpu_ms": print::milliseconds(process.cpu),
                "memory": process.memory.as_u64(),
            })
        });
        return print::line(ascii_json(&json!({
            "cpu_ms": print::milliseconds(usage.cpu),
            "memory": usage.memory.as_u64(),
            "processes": processes.collect::<Value>(),
        })));
    }
    let mut rows = vec![["PID", "CPU", "MEMORY", "COMMAND"].map(String::from)];
    for process in &usage.processes {
        let pid = process.pid.to_string();
        rows.push(usage_row(pid, process.cpu, process.memory, &process.command));
    }
    rows.push(usage_row("all".into(), usage.cpu, usage.memory, ""));
    print::line(print::table(&rows))
}

fn usage_row(pid: String, cpu: Duration, memory: ByteSize, command: &str) -> [String; 4] {
    [
        pid,
        format!("{cpu:.2?}"),
        print::megabytes(memory.as_u64()),
        escaped(command),
    ]
}

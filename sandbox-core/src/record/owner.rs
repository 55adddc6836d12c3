//! Names the process that owns a sandbox, so that a reader of the record can tell whether that process has died.
//!
//! The name is `PID_NAMESPACE/PID/START_TIME`, from `/proc`. The start time tells apart processes that got the same pid.

use std::{fs, io};

/// The index of `starttime` among the fields of `/proc/PID/stat` that follow the program's name.
const START_TIME_FIELD: usize = 19;

/// This process's name, on a system that has `/proc`.
pub(super) fn this_process() -> Option<String> {
    let pid = std::process::id();
    let start_time = start_time(pid).ok()??;
    Some(format!("{}/{pid}/{start_time}", pid_namespace()?))
}

/// Whether the process named `owner` still runs. `None` if this process cannot tell, as from another container.
pub(super) fn is_alive(owner: &str) -> Option<bool> {
    let (namespace, process) = owner.split_once('/')?;
    let (pid, recorded_start) = process.split_once('/')?;
    if namespace != pid_namespace()? {
        return None;
    }
    match start_time(pid.parse().ok()?) {
        Ok(start) => Some(start.as_deref() == Some(recorded_start)),
        Err(cause) if cause.kind() == io::ErrorKind::NotFound => Some(false),
        Err(_) => None,
    }
}

fn pid_namespace() -> Option<String> {
    let link = fs::read_link("/proc/self/ns/pid").ok()?;
    Some(link.to_str()?.chars().filter(char::is_ascii_digit).collect())
}

/// The start time in clock ticks, or `None` for a zombie.
fn start_time(pid: u32) -> io::Result<Option<String>> {
    let stat = fs::read(format!("/proc/{pid}/stat"))?;
    let stat = String::from_utf8_lossy(&stat);
    // The program's name comes in parentheses, and may itself hold spaces and parentheses.
    let after_name = stat.rsplit(')').next().unwrap_or_default();
    let fields: Vec<_> = after_name.split_whitespace().collect();
    if fields.first() == Some(&"Z") {
        return Ok(None);
    }
    Ok(fields.get(START_TIME_FIELD).map(|&field| field.to_owned()))
}

#[cfg(all(test, target_os = "linux"))]
mod tests {
    use super::*;

    #[test]
    fn a_reused_pid_is_not_the_owner_and_another_namespace_is_not_judged() {
        let owner = this_process().unwrap();
        assert_eq!(is_alive(&owner), Some(true));
        assert_eq!(is_alive(&format!("{owner}0")), Some(false));
        assert_eq!(is_alive(&format!("9{owner}")), None);
    }
}

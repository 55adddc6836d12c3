//! Looks at a sandbox's `/proc`, without mistaking a missing file for a sign that nothing is there.

use sandkit_core::{Capability, Sandbox};

use crate::assertions::ensure;
use crate::context::{Checked, Context, Stop};
use crate::workload::{run_shell, shell_succeeds};

/// The routes of the sandbox that use any interface but loopback.
pub(crate) async fn external_routes(sandbox: &Sandbox) -> Checked<Vec<String>> {
    let mut routes = read_network_tables(sandbox, "route", "ipv6_route").await?;
    routes.retain(|line| !line.split_whitespace().any(|word| matches!(word, "Iface" | "lo")));
    Ok(routes)
}

/// The TCP sockets of the sandbox, in any state.
pub(crate) async fn tcp_sockets(sandbox: &Sandbox) -> Checked<Vec<String>> {
    let is_header = |line: &String| line.contains("local_address");
    let mut sockets = read_network_tables(sandbox, "tcp", "tcp6").await?;
    ensure(sockets.iter().any(is_header), "/proc/net/tcp has no header line")?;
    sockets.retain(|line| !is_header(line));
    Ok(sockets)
}

/// The lines of two files in `/proc/net`. Skips the check without the IPv4 file; a kernel may lack IPv6.
async fn read_network_tables(sandbox: &Sandbox, ipv4_table: &str, ipv6_table: &str) -> Checked<Vec<String>> {
    if !shell_succeeds(sandbox, &format!("test -e /proc/net/{ipv4_table}")).await? {
        return Err(Stop::Skipped(format!("the sandbox has no /proc/net/{ipv4_table}")));
    }
    let line =
        format!("set -e; cat /proc/net/{ipv4_table}; [ ! -e /proc/net/{ipv6_table} ] || cat /proc/net/{ipv6_table}");
    Ok(run_shell(sandbox, &line).await?.lines().map(String::from).collect())
}

/// Leaves a process running in the sandbox, and proves that [`sees_marker_process`] finds that process there.
pub(crate) async fn start_marker_process(cx: &Context, sandbox: &Sandbox) -> Checked {
    run_shell(sandbox, "sleep 654 &").await?;
    // Without native programs, a sandbox has no processes for `/proc` to show.
    if cx.supports(Capability::NativePrograms) {
        cx.wait_until("the marker process to show in /proc", || sees_marker_process(sandbox))
            .await?;
    }
    Ok(())
}

/// Whether the sandbox's `/proc` shows a process from [`start_marker_process`].
pub(crate) async fn sees_marker_process(sandbox: &Sandbox) -> Checked<bool> {
    // The brackets keep the pattern from matching the command line of the search itself.
    shell_succeeds(sandbox, "grep -qa 'sleep.65[4]' /proc/[0-9]*/cmdline").await
}

/// Whether every process in `pids`, which is shell text, has exited and been reaped.
///
/// The shell must find its own entry in `/proc`, or else every process would seem to be gone.
pub(crate) async fn are_processes_gone(sandbox: &Sandbox, pids: &str) -> Checked<bool> {
    let line = format!("[ -e /proc/$$ ] || exit 1; for pid in {pids}; do [ ! -e /proc/$pid ] || exit 1; done");
    shell_succeeds(sandbox, &line).await
}

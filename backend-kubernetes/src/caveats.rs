//! The caveats of a pod whose limits end the whole sandbox, where Docker would fail one command.

use futures_util::TryStreamExt;
use sandkit_core::driver::{Location, ReadRequest, SandboxDriver};
use sandkit_core::{ByteSize, Caveat, CaveatScope};
use sandkit_host::AgentDriver;

/// Holds 1 if the OOM killer ends every process of the container together. Only cgroup v2 has the file.
const OOM_GROUP_FILE: &str = "/sys/fs/cgroup/memory.oom.group";

pub(crate) fn oom_ends_sandbox(scope: CaveatScope) -> Caveat {
    let message = "on a node with cgroup v2, one command that reaches the memory limit ends the whole sandbox";
    let fix = "leave room in `memory`, or set `singleProcessOOMKill: true` in the kubelet's configuration";
    Caveat::new("oom_ends_sandbox", scope, message, fix)
}

pub(crate) fn eviction_at_disk_limit(limit: ByteSize) -> Caveat {
    let message = format!("the cluster limits the pod's files to {limit}, and past that evicts the whole sandbox");
    let fix = "set `ephemeral-storage` in `pod_template`";
    Caveat::new("eviction_at_disk_limit", CaveatScope::Always, message, fix)
}

/// No API tells how a node's kubelet is configured, so the container is asked, before any workload has run there.
pub(crate) async fn oom_kills_whole_container(agent: &AgentDriver) -> bool {
    let read = async {
        let file = Location::new(OOM_GROUP_FILE.into(), None);
        agent.read(ReadRequest::new(file)).await?.items.try_next().await
    };
    matches!(read.await, Ok(Some(content)) if content.starts_with(b"1"))
}

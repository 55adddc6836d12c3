//! What every sandbox with an agent can do, and what its root user may do.

use sandkit_core::{Capabilities, Capability};

/// The Linux capabilities of root in a sandbox: those of Docker's default set that give nothing outside the sandbox.
///
/// `MKNOD` is left out, since a device node in a writable mount would be the host's.
pub fn root_linux_capabilities(allows_escalation: bool, shares_network: bool) -> Vec<&'static str> {
    let mut names = vec![
        "CHOWN",
        "DAC_OVERRIDE",
        "FOWNER",
        "FSETID",
        "KILL",
        "SETGID",
        "SETUID",
        "NET_BIND_SERVICE",
        "SYS_CHROOT",
        "SETFCAP",
        "SETPCAP",
    ];
    // On a network with other machines or containers, raw sockets could forge their packets.
    if !shares_network {
        names.push("NET_RAW");
    }
    // Without this capability, sudo complains on every run.
    if allows_escalation {
        names.push("AUDIT_WRITE");
    }
    names
}

/// What every sandbox with an agent can do, together with `backend_specific`.
pub fn capabilities_with_agent(backend_specific: impl IntoIterator<Item = Capability>) -> Capabilities {
    use Capability::{
        AllowList, Attach, Attributes, Detach, Diff, FilesSnapshot, Groups, Images, Labels, LayerArchives, Lifetime,
        NativePrograms, Pause, Ports, Processes, ProxiedEgress, PublicNetwork, Secrets, Stdin, Terminal,
        TransparentEgress, Usage, User, Watch,
    };
    let snapshots = [FilesSnapshot, LayerArchives, Diff, Pause];
    let network = [
        AllowList,
        PublicNetwork,
        ProxiedEgress,
        Secrets,
        TransparentEgress,
        Groups,
    ];
    [
        NativePrograms,
        Stdin,
        Processes,
        Attach,
        Terminal,
        Watch,
        Attributes,
        Ports,
        Labels,
        Lifetime,
        Detach,
        User,
        Images,
        Usage,
        Capability::Entrypoint,
    ]
    .into_iter()
    .chain(snapshots)
    .chain(network)
    .chain(backend_specific)
    .collect()
}

/// What a backend adds whose snapshots are in this host's store of layers.
pub const LAYER_STORE_CAPABILITIES: [Capability; 3] = [
    Capability::SnapshotLabels,
    Capability::RestoreInPlace,
    Capability::Commit,
];

//! What every sandbox with an agent can do, and what its root user may do.

use sandkit_core::{Capabilities, Capability};

/// The Linux capabilities that root needs to install packages and to become other users. Of Docker's default set this
/// leaves out `NET_RAW`, `MKNOD`, `SYS_CHROOT`, `SETFCAP`, `SETPCAP` and `AUDIT_WRITE`.
pub const ROOT_CAPABILITIES: [&str; 8] = [
    "CHOWN",
    "DAC_OVERRIDE",
    "FOWNER",
    "FSETID",
    "KILL",
    "SETGID",
    "SETUID",
    "NET_BIND_SERVICE",
];

/// What every sandbox with an agent can do, together with `backend_specific`.
pub fn capabilities_with_agent(backend_specific: impl IntoIterator<Item = Capability>) -> Capabilities {
    use Capability::{
        AllowList, Attach, Attributes, Detach, Diff, FilesSnapshot, Images, Labels, LayerArchives, Lifetime,
        NativePrograms, Pause, Ports, Processes, ProxiedEgress, PublicNetwork, Secrets, Stdin, Terminal, Usage, User,
        Watch,
    };
    let snapshots = [FilesSnapshot, LayerArchives, Diff, Pause];
    let network = [AllowList, PublicNetwork, ProxiedEgress, Secrets];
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
    ]
    .into_iter()
    .chain(snapshots)
    .chain(network)
    .chain(backend_specific)
    .collect()
}

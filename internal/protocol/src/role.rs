//! The jobs of the one static program that sandkit embeds.

/// What the static program does, as chosen by its first argument.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Role {
    /// The agent on bubblewrap. The keeper hands each client's socket over to the agent.
    HandoverAgent,
    /// The agent on gVisor. The keeper tunnels all clients through stdin or stdout.
    TunnelAgent,
    /// The init process of a virtual machine, which forks the agent.
    VmAgent,
    /// The agent in a Docker container, where there is no keeper.
    ContainerAgent,
    /// The agent in a Kubernetes pod, where there is no keeper.
    PodAgent,
    /// Connects stdin and stdout to the agent of the same container or pod.
    Relay,
    /// Takes a pod's network interfaces down.
    DisableNetwork,
    /// Creates the link's interfaces, for an agent in a container or pod that lacks `NET_ADMIN`.
    CreateLink,
    /// Reports the user and working directory of a pod's image.
    DescribeImage,
    /// Prints the user and working directory of a pod's running container.
    DescribeContainer,
    /// The host process that starts and removes one sandbox.
    Keeper,
    /// Removes the folders and cgroups that dead keepers left.
    Sweep,
    /// Mounts a sandbox's root file system, then executes the runtime.
    PrepareRoot,
    /// Reads a sandbox's file changes from outside the sandbox, or unpacks a snapshot's layer.
    ReadLayer,
    /// Changes or removes files as root of a user namespace that has subordinate ids.
    InNamespace,
    /// Fails unless the process can use a capability that bwrap has given it.
    CheckCapabilities,
}

impl Role {
    const ALL: [Self; 16] = [
        Self::HandoverAgent,
        Self::TunnelAgent,
        Self::VmAgent,
        Self::ContainerAgent,
        Self::PodAgent,
        Self::Relay,
        Self::DisableNetwork,
        Self::CreateLink,
        Self::DescribeImage,
        Self::DescribeContainer,
        Self::Keeper,
        Self::Sweep,
        Self::PrepareRoot,
        Self::ReadLayer,
        Self::InNamespace,
        Self::CheckCapabilities,
    ];

    /// The first argument that selects this role.
    ///
    /// These words never change, because a detached sandbox keeps the program of the release that started it.
    /// `kept` is the agent on bubblewrap.
    /// `ps` shows the word on every process of the agent, so none is a word that a workload would `pkill`.
    pub const fn argument(self) -> &'static str {
        match self {
            Self::HandoverAgent => "kept",
            Self::TunnelAgent => "tunnelled",
            Self::VmAgent => "machine",
            Self::ContainerAgent => "resident",
            Self::PodAgent => "tethered",
            Self::Relay => "relay",
            Self::DisableNetwork => "offline",
            Self::CreateLink => "link",
            Self::DescribeImage => "describe",
            Self::DescribeContainer => "identity",
            Self::Keeper => "keeper",
            Self::Sweep => "sweep",
            Self::PrepareRoot => "root",
            Self::ReadLayer => "layer",
            Self::InNamespace => "namespace",
            Self::CheckCapabilities => "check",
        }
    }

    /// The role that `argument` selects, if any.
    pub fn from_argument(argument: &str) -> Option<Self> {
        Self::ALL.into_iter().find(|role| role.argument() == argument)
    }
}

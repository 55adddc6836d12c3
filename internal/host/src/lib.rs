//! What the backends that run sandkit's agent share: bubblewrap, gVisor, Firecracker, Docker and Kubernetes.
//!
//! [`AgentDriver`] implements the whole sandbox contract over a channel to the agent. So a backend
//! only has to start, find and destroy sandboxes, and implement [`SandboxInstance`] for each one.
//!
//! | Module | Job |
//! |---|---|
//! | `client` | Turns each call of the contract into a request to the agent, and carries egress connections |
//! | `local` | The backend for a runtime on this host, under a keeper. `local::spawn` has a spawn's steps |
//! | `snapshots`, `layers` | Store snapshots, and the layers that hold their files |
//! | `descriptor` | A sandbox's stored description, from which any client can connect |
//! | `program` | The embedded static programs: the one that is both the agent and the keeper, and the router |
//! | `container_keeper` | The keeper of a Docker container that is detached or in a group |
//! | `caveats`, `mounts`, `end_error`, `layer_report` | Steps and errors that must be the same on every backend |
//!
//! The glossary in `docs/reference/glossary.md` defines agent, keeper, owner and the other terms.
//!
//! This crate is internal to sandkit: any release may change it.

#![forbid(unsafe_code)]
#![cfg_attr(
    not(target_os = "linux"),
    allow(dead_code, reason = "some of it serves only Linux's backends")
)]

pub mod caveats;
mod client;
#[cfg_attr(not(target_os = "linux"), path = "container_keeper_absent.rs")]
mod container_keeper;
mod descriptor;
mod end_error;
mod layer_report;
mod layers;
#[cfg(target_os = "linux")]
mod local;
mod mounts;
mod program;
mod snapshots;

pub use client::{
    AgentDriver, Channel, FileChanges, FrozenWorkload, KeeperLocation, LAYER_STORE_CAPABILITIES, MemoryCheckpoint,
    SandboxInstance, SnapshotSource, capabilities_with_agent, needs_link, root_linux_capabilities,
};
pub use container_keeper::ContainerKeeper;
pub use descriptor::{MemorySnapshotConfig, SandboxDescriptor};
pub use end_error::{ended_or_unknown, gone_error, no_such_sandbox, stopped_error, without_keeper_log};
pub use layer_report::parse_layer_report;
pub use layers::{EngineLayer, LayerCache, LayerRef, Stack, layer_error};
#[cfg(target_os = "linux")]
pub use local::{
    AGENT_PATH, Bind, CgroupPlan, Cgroups, CpuLimitOnRestore, GuestKernel, Layout, LocalBackend, LocalRuntime, NoIdMap,
    RuntimePlan, SpawnContext, find_id_map, find_program, is_vanished_mount,
};
pub use mounts::{HostMount, resolve_mounts, shared_memory_size, tmpfs_options};
pub use program::{NO_ROUTER_FIX, PortableAgent, StaticProgram, has_router_program};
pub use sandkit_image::{DiskTools, ImageFormat, NamespaceRunner};
pub use snapshots::{RestoreSource, SavedMemory, SnapshotStore};

//! The requests to Firecracker's API, in firecracker-rs-sdk's types. The keeper sends them.
//!
//! Every path is relative to the monitor's folder, so a snapshot loads in any other, jailed or not.

use firecracker_rs_sdk::models::{
    ActionType, BackendType, BootSource, Drive, InstanceActionInfo, MachineConfiguration, MemoryBackend,
    SnapshotCreateParams, SnapshotLoadParams, SnapshotType, VM_STATE_PAUSED, VM_STATE_RESUMED, Vsock,
};
use sandkit_protocol::machine::{ApiCall, IMAGE_DISK, MEMORY, OWN_DISK, STATE, VSOCK};
use serde::Serialize;

pub(crate) const KERNEL: &str = "vmlinux";
pub(crate) const INITRAMFS: &str = "initramfs";
/// The default has `nomodule`. A restart, even after a panic, ends the monitor. The last word is the agent's role.
const BOOT_ARGUMENTS: &str =
    "console=ttyS0 reboot=k panic=-1 quiet i8042.noaux i8042.nomux i8042.dumbkbd swiotlb=noforce -- machine";
/// The first that a guest may have. No other machine shares its vsock.
const GUEST_ADDRESS: u32 = 3;

#[derive(Debug, Clone, Copy)]
pub(crate) struct Size {
    pub(crate) cpus: u8,
    pub(crate) memory_mib: isize,
}

fn call(method: &str, path: &str, body: impl Serialize) -> ApiCall {
    ApiCall {
        method: method.into(),
        path: path.into(),
        body: serde_json::json!(body),
    }
}

fn drive(name: &str, file: &str, is_read_only: bool) -> ApiCall {
    let drive = Drive {
        drive_id: name.into(),
        partuuid: None,
        // The agent mounts them, by their order.
        is_root_device: false,
        cache_type: None,
        is_read_only,
        path_on_host: file.into(),
        rate_limiter: None,
        io_engine: None,
        socket: None,
    };
    call("PUT", &format!("/drives/{name}"), drive)
}

pub(crate) fn boot(Size { cpus, memory_mib }: Size) -> Vec<ApiCall> {
    let machine = MachineConfiguration {
        cpu_template: None,
        smt: None,
        mem_size_mib: memory_mib,
        track_dirty_pages: None,
        vcpu_count: cpus.into(),
        huge_pages: None,
    };
    let source = BootSource {
        boot_args: Some(BOOT_ARGUMENTS.into()),
        initrd_path: Some(INITRAMFS.into()),
        kernel_image_path: KERNEL.into(),
    };
    vec![
        call("PUT", "/machine-config", machine),
        call("PUT", "/boot-source", source),
        drive("image", IMAGE_DISK, true),
        drive("own", OWN_DISK, false),
        call(
            "PUT",
            "/vsock",
            Vsock {
                guest_cid: GUEST_ADDRESS,
                uds_path: VSOCK.into(),
                vsock_id: None,
            },
        ),
        call(
            "PUT",
            "/actions",
            InstanceActionInfo {
                action_type: ActionType::InstanceStart,
            },
        ),
    ]
}

pub(crate) fn load() -> Vec<ApiCall> {
    let snapshot = SnapshotLoadParams {
        enable_diff_snapshots: None,
        mem_file_path: None,
        mem_backend: Some(MemoryBackend {
            backend_type: BackendType::File,
            backend_path: MEMORY.into(),
        }),
        resume_vm: Some(true),
        snapshot_path: STATE.into(),
    };
    vec![call("PUT", "/snapshot/load", snapshot)]
}

/// A machine is paused for this alone: in 1.16, one that resumes without a snapshot is deaf to new connections.
pub(crate) fn save() -> Vec<ApiCall> {
    let snapshot = SnapshotCreateParams {
        mem_file_path: MEMORY.into(),
        snapshot_path: STATE.into(),
        snapshot_type: Some(SnapshotType::Full),
        version: None,
    };
    vec![
        call("PATCH", "/vm", VM_STATE_PAUSED),
        call("PUT", "/snapshot/create", snapshot),
    ]
}

pub(crate) fn resume() -> ApiCall {
    call("PATCH", "/vm", VM_STATE_RESUMED)
}

#[cfg(test)]
mod tests;

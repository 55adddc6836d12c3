//! The requests to Firecracker's API, in firecracker-rs-sdk's types. The keeper sends them.
//!
//! Every path is relative to the VMM's folder, so a snapshot loads in any other VMM's folder, jailed or not.

use firecracker_rs_sdk::models::{
    ActionType, BackendType, BootSource, Drive, InstanceActionInfo, MachineConfiguration, MemoryBackend,
    SnapshotCreateParams, SnapshotLoadParams, SnapshotType, VM_STATE_PAUSED, VM_STATE_RESUMED, Vsock,
};
use sandkit_protocol::Role;
use sandkit_protocol::vm::{ApiCall, IMAGE_DISK, MEMORY_FILE, STATE_FILE, VSOCK_SOCKET, WRITABLE_DISK};
use serde::Serialize;

pub(crate) const KERNEL: &str = "vmlinux";
pub(crate) const INITRAMFS: &str = "initramfs";
/// Replaces Firecracker's default, which has `nomodule`. With `reboot=k panic=-1`, a kernel panic ends the VMM.
const KERNEL_ARGUMENTS: &str =
    "console=ttyS0 reboot=k panic=-1 quiet i8042.noaux i8042.nomux i8042.dumbkbd swiotlb=noforce";
/// The lowest vsock context id that a guest may have. Every VM can use it, since no two share a vsock device.
const GUEST_CID: u32 = 3;

#[derive(Debug, Clone, Copy)]
pub(crate) struct VmSize {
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

#[derive(PartialEq)]
enum Access {
    ReadOnly,
    Writable,
}

fn drive(name: &str, file: &str, access: Access) -> ApiCall {
    let drive = Drive {
        drive_id: name.into(),
        partuuid: None,
        // The agent mounts the drives itself, and knows them by their order.
        is_root_device: false,
        cache_type: None,
        is_read_only: access == Access::ReadOnly,
        path_on_host: file.into(),
        rate_limiter: None,
        io_engine: None,
        socket: None,
    };
    call("PUT", &format!("/drives/{name}"), drive)
}

/// Configures a new VM, and boots it.
pub(crate) fn boot(VmSize { cpus, memory_mib }: VmSize) -> Vec<ApiCall> {
    let machine = MachineConfiguration {
        cpu_template: None,
        smt: None,
        mem_size_mib: memory_mib,
        track_dirty_pages: None,
        vcpu_count: cpus.into(),
        huge_pages: None,
    };
    let source = BootSource {
        // The kernel passes what follows `--` to init, which is the agent.
        boot_args: Some(format!("{KERNEL_ARGUMENTS} -- {}", Role::VmAgent.argument())),
        initrd_path: Some(INITRAMFS.into()),
        kernel_image_path: KERNEL.into(),
    };
    vec![
        call("PUT", "/machine-config", machine),
        call("PUT", "/boot-source", source),
        drive("image", IMAGE_DISK, Access::ReadOnly),
        drive("own", WRITABLE_DISK, Access::Writable),
        call(
            "PUT",
            "/vsock",
            Vsock {
                guest_cid: GUEST_CID,
                uds_path: VSOCK_SOCKET.into(),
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

/// Loads a saved VM, and resumes it.
pub(crate) fn load() -> Vec<ApiCall> {
    let snapshot = SnapshotLoadParams {
        enable_diff_snapshots: None,
        mem_file_path: None,
        mem_backend: Some(MemoryBackend {
            backend_type: BackendType::File,
            backend_path: MEMORY_FILE.into(),
        }),
        resume_vm: Some(true),
        snapshot_path: STATE_FILE.into(),
    };
    vec![call("PUT", "/snapshot/load", snapshot)]
}

/// Pauses the VM, and saves it.
///
/// Nothing else may pause a VM: in Firecracker 1.16, a VM that resumes without a save accepts no new vsock connection.
pub(crate) fn save() -> Vec<ApiCall> {
    let snapshot = SnapshotCreateParams {
        mem_file_path: MEMORY_FILE.into(),
        snapshot_path: STATE_FILE.into(),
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

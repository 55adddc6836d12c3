//! The backend's settings, typed.

use std::path::Path;

use sandkit_core::{ByteSize, backend_builder};

use crate::Firecracker;

backend_builder! {
    /// Opens the backend `firecracker` with typed settings.
    FirecrackerBuilder for Firecracker {
        /// Sets the `firecracker` to run. The default is `SANDKIT_FIRECRACKER`, or the one on `PATH`.
        program(impl AsRef<Path>) => path;
        /// Sets the `jailer` to run Firecracker under, or `"none"`. For root, the default is the one beside it.
        jailer(impl AsRef<Path>) => path;
        /// Sets the kernel: an ELF file, or a Debian package. The default is the one last prepared.
        kernel(impl AsRef<Path>) => path;
        /// Sets the memory of a sandbox whose spec sets none. The default is 1 GiB.
        memory(ByteSize) => size;
        /// With `false`, tries KVM on a CPU that reports no virtualisation.
        cpu_check(bool) => switch;
        /// Sets the folder for state and caches. The default is `SANDKIT_HOME`, or the XDG folders.
        home(impl AsRef<Path>) => path;
    }
}

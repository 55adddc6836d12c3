//! Looks up users in the root file system of this process.

use sandkit_protocol::accounts::{Account, resolve};

/// Resolves `wanted` in this process's root. The files are read afresh, since a command may have added the user.
pub fn find(wanted: &str) -> Result<Account, sandkit_protocol::wire::Failure> {
    use std::io::Read;

    use sandkit_protocol::wire::{Failure, FailureKind};

    // A workload may have put a pipe or something endless there.
    let read = |path: &str| {
        let mut table = Vec::new();
        crate::open_regular(path.as_ref())
            .and_then(|file| file.take(4 << 20).read_to_end(&mut table))
            .ok();
        String::from_utf8_lossy(&table).into_owned()
    };
    resolve(wanted, &read("/etc/passwd"), &read("/etc/group"))
        .ok_or_else(|| Failure::new(FailureKind::InvalidInput, format!("the image has no user `{wanted}`")))
}

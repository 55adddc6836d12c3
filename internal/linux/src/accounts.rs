//! Looks up users in the root file system of this process.

use std::io::Read;

use sandkit_protocol::accounts::{Account, resolve};
use sandkit_protocol::wire::{Failure, FailureKind};

use crate::open_regular;

const MAX_TABLE_SIZE: u64 = 4 << 20;

/// Resolves `USER` or `USER:GROUP`. The files are read each time, since a command may have added the user.
pub fn find(user_spec: &str) -> Result<Account, Failure> {
    resolve(user_spec, &read_table("/etc/passwd"), &read_table("/etc/group")).ok_or_else(|| {
        Failure::new(
            FailureKind::InvalidInput,
            format!("the image has no user `{user_spec}`"),
        )
    })
}

/// A file that cannot be read counts as empty. A workload may have put a pipe or an endless file there.
fn read_table(path: &str) -> String {
    let mut table = Vec::new();
    if let Ok(file) = open_regular(path.as_ref()) {
        file.take(MAX_TABLE_SIZE).read_to_end(&mut table).ok();
    }
    String::from_utf8_lossy(&table).into_owned()
}

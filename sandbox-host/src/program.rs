//! The embedded static program.

use std::path::PathBuf;

use sandkit_core::driver::Home;
use sandkit_core::{Error, Result};

/// The program that is the agent in a sandbox and the keeper on the host.
#[derive(Debug)]
pub struct GuestProgram;

impl GuestProgram {
    /// Its bytes.
    pub const BYTES: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/sandkit-guest"));
    /// Differs between builds that differ.
    pub const HASH: &str = env!("SANDKIT_GUEST_HASH");

    /// Puts it in the cache unless it is there, and returns its path. Blocks.
    pub fn install(home: &Home) -> Result<PathBuf> {
        let path = home.cache_folder("guest")?.join(format!("sandkit-guest-{}", Self::HASH));
        if path.metadata().is_ok_and(|found| found.len() == Self::BYTES.len() as u64) {
            return Ok(path);
        }
        let scratch = path.with_extension(format!("{:x}", u64::from_ne_bytes(crate::record::random()?)));
        let install = || {
            std::fs::write(&scratch, Self::BYTES)?;
            #[cfg(unix)]
            std::fs::set_permissions(&scratch, std::os::unix::fs::PermissionsExt::from_mode(0o555))?;
            std::fs::rename(&scratch, &path)
        };
        install().map_err(|cause| {
            std::fs::remove_file(&scratch).ok();
            Error::io(format_args!("cannot write {}", path.display()), cause)
        })?;
        Ok(path)
    }
}

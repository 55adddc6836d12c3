//! The embedded static program.

use std::borrow::Cow;
use std::path::PathBuf;

use sandkit_core::internal::{Home, blocking, read_capped};
use sandkit_core::{ByteSize, Error, ErrorKind, Result};

/// The program that is the agent in a sandbox and the keeper on the host.
#[derive(Debug)]
pub struct GuestProgram;

impl GuestProgram {
    /// Its bytes. On a system other than Linux there are none, unless the build was given them.
    pub const BYTES: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/sandkit-guest"));
    /// Differs between builds that differ.
    pub const HASH: &str = env!("SANDKIT_GUEST_HASH");

    /// Puts it in the cache unless it is there, and returns its path. Blocks.
    pub fn install(home: &Home) -> Result<PathBuf> {
        let path = home
            .cache_folder("guest")?
            .join(format!("sandkit-guest-{}", Self::HASH));
        if path
            .metadata()
            .is_ok_and(|found| found.len() == Self::BYTES.len() as u64)
        {
            return Ok(path);
        }
        let scratch = path.with_extension(format!("{:x}", u64::from_ne_bytes(sandkit_core::internal::random()?)));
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

/// The program to send to another machine.
pub struct PortableAgent {
    /// Its bytes, which are borrowed if it is the embedded one.
    pub program: Cow<'static, [u8]>,
    /// `amd64` or `arm64`.
    pub architecture: &'static str,
}

impl PortableAgent {
    /// What to do when it is missing, or of another architecture.
    pub const FIX: &str = "set SANDKIT_AGENT to one that was built on Linux for the target's architecture, \
        as `Other systems` in docs/choosing.md shows";

    /// The file `chosen`, or else `SANDKIT_AGENT`, or else the embedded one.
    pub async fn load(chosen: Option<&str>) -> Result<Self> {
        let chosen = chosen
            .map(std::ffi::OsString::from)
            .or_else(|| std::env::var_os("SANDKIT_AGENT"));
        let program: Cow<[u8]> = match chosen.filter(|path| !path.is_empty()) {
            Some(path) => blocking(move || read_capped(path.as_ref(), ByteSize::mib(64)))
                .await?
                .into(),
            None => GuestProgram::BYTES.into(),
        };
        let architecture = match program.get(..20) {
            Some([0x7f, b'E', b'L', b'F', .., 62, 0]) => "amd64",
            Some([0x7f, b'E', b'L', b'F', .., 183, 0]) => "arm64",
            _ => {
                let error = Error::new(ErrorKind::Unavailable, "there is no agent for Linux on amd64 or arm64");
                return Err(error.with_fix(Self::FIX));
            }
        };
        Ok(Self { program, architecture })
    }
}

impl std::fmt::Debug for PortableAgent {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_tuple("PortableAgent").field(&self.architecture).finish()
    }
}

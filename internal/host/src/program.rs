//! The embedded static program: installs it on this host, or loads one to send to another machine.

use std::borrow::Cow;
use std::path::PathBuf;

use sandkit_core::internal::{Home, blocking, read_capped};
use sandkit_core::{ByteSize, Error, ErrorKind, Result};

const MAX_AGENT_SIZE: ByteSize = ByteSize::mib(64);
// The ELF machine numbers.
const EM_X86_64: u8 = 62;
const EM_AARCH64: u8 = 183;

/// The *static program*, built from sandkit-guest: the agent in a sandbox, and the keeper on the host.
#[derive(Debug)]
pub struct StaticProgram;

impl StaticProgram {
    /// The program's bytes. Empty on a system other than Linux, unless the build had `SANDKIT_GUEST_PREBUILT`.
    pub const BYTES: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/sandkit-guest"));
    /// A hash of [`BYTES`](Self::BYTES), which tells one build's program from another's.
    pub const HASH: &str = env!("SANDKIT_GUEST_HASH");

    /// Writes the program to the cache unless it is there, and returns its path. Blocks.
    pub fn install(home: &Home) -> Result<PathBuf> {
        let path = home
            .cache_folder("guest")?
            .join(format!("sandkit-guest-{}", Self::HASH));
        if path
            .metadata()
            .is_ok_and(|metadata| metadata.len() == Self::BYTES.len() as u64)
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
            // The failure may have come before the file was created.
            std::fs::remove_file(&scratch).ok();
            Error::io(format_args!("cannot write {}", path.display()), cause)
        })?;
        Ok(path)
    }
}

/// The program to send to another machine.
pub struct PortableAgent {
    /// The program's bytes, which are borrowed if the program is the embedded one.
    pub program: Cow<'static, [u8]>,
    /// `amd64` or `arm64`.
    pub architecture: &'static str,
}

impl PortableAgent {
    /// The fix for an error about an agent that is missing, or is of another architecture.
    pub const FIX: &str = "set SANDKIT_AGENT to one that was built on Linux for the target's architecture, \
        as `Other systems` in docs/guide/choosing.md shows";

    /// Loads the file `chosen`, or else the file that `SANDKIT_AGENT` names, or else the embedded program.
    pub async fn load(chosen: Option<&str>) -> Result<Self> {
        let chosen = chosen
            .map(std::ffi::OsString::from)
            .or_else(|| std::env::var_os("SANDKIT_AGENT"));
        let program: Cow<[u8]> = match chosen.filter(|path| !path.is_empty()) {
            Some(path) => blocking(move || read_capped(path.as_ref(), MAX_AGENT_SIZE))
                .await?
                .into(),
            None => StaticProgram::BYTES.into(),
        };
        // An ELF header has `e_machine` in its bytes 18 and 19.
        let architecture = match program.get(..20) {
            Some([0x7f, b'E', b'L', b'F', .., EM_X86_64, 0]) => "amd64",
            Some([0x7f, b'E', b'L', b'F', .., EM_AARCH64, 0]) => "arm64",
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

//! The embedded static programs: installs one on this host, or loads an agent to send to another machine.

use std::borrow::Cow;
use std::io::{self, Read};
use std::path::PathBuf;

use flate2::read::DeflateDecoder;
use sandkit_core::internal::{Home, blocking, read_capped};
use sandkit_core::{ByteSize, Error, ErrorKind, Result};
use sha2::{Digest, Sha256};

const MAX_AGENT_SIZE: ByteSize = ByteSize::mib(64);
// The ELF machine numbers.
const EM_X86_64: u8 = 62;
const EM_AARCH64: u8 = 183;

/// A statically linked program that the build script has embedded. Each is empty on a system other than Linux.
pub struct StaticProgram {
    name: &'static str,
    /// Tells one build's program from another's.
    pub hash: &'static str,
    size: usize,
    /// The start of the ELF header.
    start: &'static [u8],
    compressed: &'static [u8],
}

impl StaticProgram {
    /// *The* static program: the agent in a sandbox, and the keeper on the host. A build with `SANDKIT_GUEST_PREBUILT`
    /// has that file here, on any system.
    pub const GUEST: &Self = &include!(concat!(env!("OUT_DIR"), "/guest.rs"));
    /// The router of a detached sandbox. Empty in a build with `SANDKIT_GUEST_PREBUILT`.
    pub const ROUTER: &Self = &include!(concat!(env!("OUT_DIR"), "/router.rs"));

    /// Whether this build lacks the program.
    pub fn is_empty(&self) -> bool {
        self.size == 0
    }

    /// Decompresses the program.
    pub fn bytes(&self) -> io::Result<Vec<u8>> {
        let mut bytes = Vec::with_capacity(self.size);
        DeflateDecoder::new(self.compressed).read_to_end(&mut bytes)?;
        Ok(bytes)
    }

    /// Writes the program to the cache unless it is there, and returns its path. Blocks.
    pub fn install(&self, home: &Home) -> Result<PathBuf> {
        let path = home
            .cache_folder("guest")?
            .join(format!("sandkit-{}-{}", self.name, self.hash));
        if path.metadata().is_ok_and(|metadata| metadata.len() == self.size as u64) {
            return Ok(path);
        }
        let scratch = path.with_extension(format!("{:x}", u64::from_ne_bytes(sandkit_core::internal::random()?)));
        let install = || {
            std::fs::write(&scratch, self.bytes()?)?;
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

impl std::fmt::Debug for StaticProgram {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "StaticProgram({}-{})", self.name, self.hash)
    }
}

/// How to get the capability `detached_egress` in a build that lacks the router.
pub const NO_ROUTER_FIX: &str = "build sandkit on Linux, without SANDKIT_GUEST_PREBUILT";

/// Whether this build can start a router.
pub fn has_router_program() -> bool {
    !StaticProgram::ROUTER.is_empty()
}

/// The program to send to another machine.
pub struct PortableAgent {
    /// The file that the user chose, or `None` for the embedded program.
    file: Option<Vec<u8>>,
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
        let file = match chosen.filter(|path| !path.is_empty()) {
            Some(path) => Some(blocking(move || read_capped(path.as_ref(), MAX_AGENT_SIZE)).await?),
            None => None,
        };
        // An ELF header has `e_machine` in its bytes 18 and 19.
        let architecture = match file.as_deref().unwrap_or(StaticProgram::GUEST.start).get(..20) {
            Some([0x7f, b'E', b'L', b'F', .., EM_X86_64, 0]) => "amd64",
            Some([0x7f, b'E', b'L', b'F', .., EM_AARCH64, 0]) => "arm64",
            _ => {
                let error = Error::new(ErrorKind::Unavailable, "there is no agent for Linux on amd64 or arm64");
                return Err(error.with_fix(Self::FIX));
            }
        };
        Ok(Self { file, architecture })
    }

    /// The program's bytes.
    pub async fn bytes(&self) -> Result<Cow<'_, [u8]>> {
        if let Some(file) = &self.file {
            return Ok(file.into());
        }
        let decompress = || {
            StaticProgram::GUEST
                .bytes()
                .map_err(|cause| Error::io("cannot unpack the agent", cause))
        };
        Ok(blocking(decompress).await?.into())
    }

    /// The number of those bytes.
    pub fn size(&self) -> usize {
        self.file.as_ref().map_or(StaticProgram::GUEST.size, Vec::len)
    }

    /// Tells one build's program from another's.
    pub fn hash(&self) -> String {
        match &self.file {
            Some(file) => hex::encode(&Sha256::digest(file)[..8]),
            None => StaticProgram::GUEST.hash.to_owned(),
        }
    }
}

impl std::fmt::Debug for PortableAgent {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_tuple("PortableAgent").field(&self.architecture).finish()
    }
}

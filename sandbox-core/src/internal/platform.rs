//! This machine's platform, as images name it.

use super::escaped;
use crate::{Error, ErrorKind, Result};

/// This machine's architecture.
pub fn own_architecture() -> &'static str {
    match std::env::consts::ARCH {
        "x86_64" => "amd64",
        "aarch64" => "arm64",
        other => other,
    }
}

/// Fails unless `platform`, such as `linux/amd64`, runs here without emulation. An empty one means this machine's.
pub fn require_own_platform(platform: &str) -> Result<()> {
    let lower_case = platform.to_lowercase();
    let mut parts = lower_case.split('/').skip_while(|part| *part == "linux");
    let architecture = parts.next().unwrap_or_default();
    if ["", own_architecture(), std::env::consts::ARCH].contains(&architecture) {
        return Ok(());
    }
    let message = format!(
        "the platform `{}` is not this machine's, linux/{}",
        escaped(platform),
        own_architecture()
    );
    Err(Error::new(ErrorKind::Unsupported, message).with_fix("leave the platform out, or use a machine of that kind"))
}

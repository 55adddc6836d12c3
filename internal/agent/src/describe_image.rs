//! Reports an image's user and working directory, which Kubernetes reveals only to a container of that image.

use std::io::{self, Write};

use rustix::process::{getgid, getuid};
use sandkit_protocol::plan::to_line;
use sandkit_protocol::pod::{ContainerReport, ImageDefaults};

/// Writes the [`ImageDefaults`] as the container's termination message, which the kubelet copies to the pod's status.
pub fn run() -> io::Result<()> {
    std::fs::write("/dev/termination-log", serde_json::to_vec(&read_defaults()?)?)
}

/// Prints the [`ContainerReport`] as a line of JSON.
pub fn print() -> io::Result<()> {
    let report = ContainerReport {
        is_root: is_root(),
        defaults: read_defaults()?,
    };
    io::stdout().write_all(&to_line(&report)?)
}

pub(crate) fn is_root() -> bool {
    getuid().is_root() && getgid().is_root()
}

fn read_defaults() -> io::Result<ImageDefaults> {
    let passwd = std::fs::read("/etc/passwd").unwrap_or_default();
    let passwd = String::from_utf8_lossy(&passwd);
    Ok(ImageDefaults {
        user: sandkit_protocol::accounts::user_spec(getuid().as_raw(), getgid().as_raw(), &passwd),
        workdir: std::env::current_dir()?.to_string_lossy().into_owned(),
    })
}

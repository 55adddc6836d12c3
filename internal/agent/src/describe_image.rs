//! Reports an image's user and working directory, which Kubernetes reveals only to a container of that image.

use sandkit_protocol::pod::ImageDefaults;

/// Writes the [`ImageDefaults`] as the container's termination message, which the kubelet copies to the pod's status.
pub fn run() -> std::io::Result<()> {
    let uid = rustix::process::getuid().as_raw();
    let gid = rustix::process::getgid().as_raw();
    let passwd = std::fs::read("/etc/passwd").unwrap_or_default();
    let defaults = ImageDefaults {
        user: sandkit_protocol::accounts::user_spec(uid, gid, &String::from_utf8_lossy(&passwd)),
        workdir: std::env::current_dir()?.to_string_lossy().into_owned(),
    };
    std::fs::write("/dev/termination-log", serde_json::to_vec(&defaults)?)
}

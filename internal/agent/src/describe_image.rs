//! Reports an image's user and working directory, which Kubernetes reveals only to a container of that image.

use sandkit_protocol::pod::ImageFacts;

/// Leaves the [`ImageFacts`] where the kubelet copies them to the pod's status.
pub fn run() -> std::io::Result<()> {
    let (uid, gid) = (rustix::process::getuid().as_raw(), rustix::process::getgid().as_raw());
    let passwd = std::fs::read("/etc/passwd").unwrap_or_default();
    let facts = ImageFacts {
        user: sandkit_protocol::accounts::name(uid, gid, &String::from_utf8_lossy(&passwd)),
        workdir: std::env::current_dir()?.to_string_lossy().into_owned(),
    };
    std::fs::write("/dev/termination-log", serde_json::to_vec(&facts)?)
}

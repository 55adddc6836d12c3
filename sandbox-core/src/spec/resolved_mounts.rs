//! The serde form of a sandbox's mounts. Unlike a spec's, a volume here has its folder on the host.

use std::path::PathBuf;

use serde::{Deserialize, Deserializer, Serialize, Serializer};

use super::Mount;

#[derive(Serialize, Deserialize)]
struct ResolvedMount {
    #[serde(flatten)]
    mount: Mount,
    #[serde(skip_serializing_if = "Option::is_none")]
    volume_path: Option<PathBuf>,
}

pub(crate) fn serialize<S: Serializer>(mounts: &[Mount], serializer: S) -> Result<S::Ok, S::Error> {
    serializer.collect_seq(mounts.iter().map(|mount| ResolvedMount {
        mount: mount.clone(),
        volume_path: mount.get_volume().map(|_| mount.host().to_owned()),
    }))
}

pub(crate) fn deserialize<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Vec<Mount>, D::Error> {
    let restore = |ResolvedMount { mount, volume_path }| match volume_path {
        Some(path) => mount.with_host(path),
        None => mount,
    };
    Ok(Vec::deserialize(deserializer)?.into_iter().map(restore).collect())
}

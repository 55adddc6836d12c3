//! The JSON that describes an image, the same in a registry and in an OCI layout.

use std::io;
use std::path::PathBuf;

use serde::Deserialize;
use serde::de::DeserializeOwned;

use crate::Config;
use crate::digest::Digest;
use crate::failure::invalid;
use crate::layer::Layer;

/// The most that a manifest or a configuration may weigh.
pub(crate) const MAX_JSON: u64 = 16 << 20;
/// How deep indexes may nest.
pub(crate) const MAX_INDEXES: usize = 4;

/// This machine's architecture, as images name it.
pub fn own_architecture() -> &'static str {
    match std::env::consts::ARCH {
        "x86_64" => "amd64",
        "aarch64" => "arm64",
        other => other,
    }
}

/// An image whose layers are at hand.
pub(crate) struct Image {
    pub(crate) layers: Vec<Layer>,
    pub(crate) config: Config,
}

impl Image {
    pub(crate) fn new(configuration: &[u8], layer_files: Vec<PathBuf>, architecture: &str) -> io::Result<Self> {
        #[derive(Deserialize)]
        struct Configuration {
            #[serde(flatten)]
            platform: Platform,
            config: Option<Config>,
            rootfs: RootFs,
        }
        #[derive(Deserialize)]
        struct RootFs {
            diff_ids: Option<Vec<Digest>>,
        }

        let Configuration {
            platform,
            config,
            rootfs,
        } = parse(configuration, "configuration")?;
        if !platform.is(architecture) {
            return Err(no_such_platform([&platform], architecture));
        }
        let digests = rootfs.diff_ids.unwrap_or_default();
        if digests.len() != layer_files.len() {
            return Err(invalid(
                "its manifest and its configuration list different numbers of layers",
            ));
        }
        let layers = layer_files
            .into_iter()
            .zip(digests)
            .map(|(file, digest)| Layer::Tar(file, Some(digest)));
        Ok(Self {
            layers: layers.collect(),
            config: config.unwrap_or_default(),
        })
    }
}

#[derive(Deserialize)]
#[serde(untagged, expecting = "expected an image manifest or an index with SHA-256 digests")]
pub(crate) enum Manifest {
    Image {
        config: Descriptor,
        layers: Vec<Descriptor>,
    },
    Index {
        manifests: Vec<Descriptor>,
    },
}

#[derive(Clone, Deserialize)]
pub(crate) struct Descriptor {
    pub(crate) digest: Digest,
    pub(crate) size: u64,
    platform: Option<Platform>,
}

#[derive(Clone, Default, Deserialize)]
#[serde(default)]
struct Platform {
    os: String,
    architecture: String,
    variant: String,
}

impl Platform {
    fn is(&self, architecture: &str) -> bool {
        matches!(&*self.os, "linux" | "") && (self.architecture == architecture || self.architecture.is_empty())
    }
}

/// The one entry of an index that runs on `architecture`.
pub(crate) fn choose<'a>(entries: &'a [Descriptor], architecture: &str) -> io::Result<&'a Descriptor> {
    let variant = |entry: &'a Descriptor| entry.platform.as_ref().map_or("", |platform| &platform.variant);
    let fitting = || {
        entries
            .iter()
            .filter(|entry| entry.platform.as_ref().is_none_or(|platform| platform.is(architecture)))
    };
    // The lowest variant asks the least of the processor.
    let chosen = fitting().min_by_key(|entry| variant(entry));
    let chosen = chosen
        .ok_or_else(|| no_such_platform(entries.iter().filter_map(|entry| entry.platform.as_ref()), architecture))?;
    if fitting().any(|other| other.platform.is_none() && other.digest != chosen.digest) {
        return Err(several_images());
    }
    Ok(chosen)
}

pub(crate) fn several_images() -> io::Error {
    invalid("it holds several images, and must hold one")
}

fn no_such_platform<'a>(offered: impl IntoIterator<Item = &'a Platform>, architecture: &str) -> io::Error {
    let offered: Vec<_> = offered
        .into_iter()
        .map(|platform| format!("{}/{}", platform.os, platform.architecture))
        .collect();
    invalid(format!(
        "it is built for {}, and linux/{architecture} is needed",
        offered.join(", ")
    ))
}

pub(crate) fn parse<T: DeserializeOwned>(json: &[u8], what: &str) -> io::Result<T> {
    serde_json::from_slice(json).map_err(|cause| invalid(format!("its {what} is malformed: {cause}")))
}

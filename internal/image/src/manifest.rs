//! The JSON that describes an image, which is the same in a registry and in an OCI layout.

use std::io;
use std::path::PathBuf;

pub use sandkit_core::internal::own_architecture;
use serde::Deserialize;
use serde::de::DeserializeOwned;

use crate::config::Config;
use crate::digest::Digest;
use crate::error::invalid;
use crate::layer::ImageLayer;

/// The size limit for a manifest or a configuration.
pub(crate) const MAX_JSON_BYTES: u64 = 16 << 20;
/// How deep indexes may nest.
pub(crate) const MAX_INDEX_DEPTH: usize = 4;

/// An image whose layers are files or folders on this machine.
pub(crate) struct Image {
    pub(crate) layers: Vec<ImageLayer>,
    pub(crate) config: Config,
}

impl Image {
    /// Checks that the configuration is for `architecture`, and pairs each layer with its stated digest.
    pub(crate) fn new(config_json: &[u8], layer_files: Vec<PathBuf>, architecture: &str) -> io::Result<Self> {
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
        } = parse(config_json, "configuration")?;
        if !platform.runs_on(architecture) {
            return Err(wrong_platform_error([&platform], architecture));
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
            .map(|(path, digest)| ImageLayer::Tar {
                path,
                digest: Some(digest),
            });
        Ok(Self {
            layers: layers.collect(),
            config: config.unwrap_or_default(),
        })
    }

    /// The digests of the layers, unless they are known only once the layers have been read.
    pub(crate) fn stated_layer_digests(&self) -> Option<Vec<String>> {
        let stated = |layer: &ImageLayer| match layer {
            ImageLayer::Tar { digest, .. } => digest.as_ref().map(Digest::to_string),
            ImageLayer::Folder(_) => None,
        };
        self.layers.iter().map(stated).collect()
    }
}

/// An image's manifest, or an index of the manifests for several platforms.
#[derive(Deserialize)]
#[serde(untagged, expecting = "expected an image manifest or an index with SHA-256 digests")]
pub(crate) enum Manifest {
    Image { config: BlobRef, layers: Vec<BlobRef> },
    Index { manifests: Vec<BlobRef> },
}

/// A reference to a blob or a manifest. The OCI specification calls this a content descriptor.
#[derive(Clone, Deserialize)]
pub(crate) struct BlobRef {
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
    /// An empty field matches anything.
    fn runs_on(&self, architecture: &str) -> bool {
        matches!(&*self.os, "linux" | "") && (self.architecture == architecture || self.architecture.is_empty())
    }
}

/// Picks the entry of an index that runs on `architecture`. One that names no platform is the last resort.
pub(crate) fn choose_for_platform<'a>(entries: &'a [BlobRef], architecture: &str) -> io::Result<&'a BlobRef> {
    let marked = || {
        entries
            .iter()
            .filter_map(|entry| Some((entry, entry.platform.as_ref()?)))
    };
    // The lowest variant, such as `v1` of amd64, asks the least of the processor.
    let best = marked()
        .filter(|(_, platform)| platform.runs_on(architecture))
        .min_by_key(|(_, platform)| (platform.architecture.is_empty(), &platform.variant));
    if let Some((entry, _)) = best {
        return Ok(entry);
    }
    let Some(unmarked) = entries.iter().find(|entry| entry.platform.is_none()) else {
        return Err(wrong_platform_error(
            marked().map(|(_, platform)| platform),
            architecture,
        ));
    };
    refuse_other_images(entries, unmarked)?;
    Ok(unmarked)
}

/// Fails if an entry besides `chosen` names no platform, and so may be a separate image.
pub(crate) fn refuse_other_images(entries: &[BlobRef], chosen: &BlobRef) -> io::Result<()> {
    let is_other_image = |other: &BlobRef| other.platform.is_none() && other.digest != chosen.digest;
    if entries.iter().any(is_other_image) {
        return Err(several_images_error());
    }
    Ok(())
}

pub(crate) fn several_images_error() -> io::Error {
    invalid("it holds several images, and must hold one")
}

fn wrong_platform_error<'a>(offered: impl IntoIterator<Item = &'a Platform>, architecture: &str) -> io::Error {
    let offered: Vec<_> = offered
        .into_iter()
        .map(|platform| format!("{}/{}", platform.os, platform.architecture))
        .collect();
    invalid(format!(
        "it is built for {}, and linux/{architecture} is needed",
        offered.join(", ")
    ))
}

pub(crate) fn parse<T: DeserializeOwned>(json: &[u8], document_name: &str) -> io::Result<T> {
    serde_json::from_slice(json).map_err(|cause| invalid(format!("its {document_name} is malformed: {cause}")))
}

//! Writes any image as an archive that a Docker engine of any version can load.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{self, BufWriter, Seek, Write};

use serde_json::json;

use crate::config::Config;
use crate::digest::HashingWriter;
use crate::manifest::Image;

const WRITE_BUFFER_BYTES: usize = 1 << 20;
const CONFIG_FILE: &str = "config.json";

/// An empty tar, which stands for each layer that the engine has already.
const PLACEHOLDER: [u8; 1024] = [0; _];

/// What the loaded image will be in the engine.
#[derive(Debug)]
pub struct ArchiveOptions {
    /// The engine's architecture.
    pub architecture: String,
    /// The image's repository and tag.
    pub tag: Option<String>,
    /// Labels to add to the image's own.
    pub labels: BTreeMap<&'static str, String>,
}

/// Writes to `file` the archive of an image that adds `layers` to those which the engine has. Returns the file, rewound.
///
/// An engine finds those layers by `lower_digests`, and does not read their files in the archive.
pub fn write_archive_on_top(
    file: File,
    config: &Config,
    lower_digests: &[String],
    layers: &[impl Fn(&mut dyn Write) -> io::Result<()>],
    options: &ArchiveOptions,
) -> io::Result<File> {
    let mut archive = tar::Builder::new(file);
    append_file(&mut archive, "lower.tar", &PLACEHOLDER)?;
    let mut names = vec!["lower.tar".to_owned(); lower_digests.len()];
    let mut digests = lower_digests.to_vec();
    for (index, write_layer) in layers.iter().enumerate() {
        let name = format!("{index}.tar");
        let mut header = file_header();
        let mut writer = BufWriter::with_capacity(WRITE_BUFFER_BYTES, archive.append_writer(&mut header, &name)?);
        let mut hashing = HashingWriter::new(&mut writer);
        write_layer(&mut hashing)?;
        digests.push(hashing.digest().to_string());
        writer.into_inner()?.finish()?;
        names.push(name);
    }
    finish(archive, config, &names, &digests, options)
}

/// Writes the archive to `file`, with its layers verified and uncompressed. Returns the file, rewound for reading.
pub(crate) fn write(image: &Image, file: File, options: &ArchiveOptions) -> io::Result<File> {
    let mut archive = tar::Builder::new(file);
    let mut layer_names = Vec::new();
    let mut layer_digests = Vec::new();
    for (index, layer) in image.layers.iter().enumerate() {
        let name = format!("{index}.tar");
        let mut header = file_header();
        let mut writer = BufWriter::with_capacity(WRITE_BUFFER_BYTES, archive.append_writer(&mut header, &name)?);
        let digest = layer.read_entries(&mut writer, |_, _| Ok(()))?;
        writer.into_inner()?.finish()?;
        layer_digests.push(digest.to_string());
        layer_names.push(name);
    }
    finish(archive, &image.config, &layer_names, &layer_digests, options)
}

fn finish(
    mut archive: tar::Builder<File>,
    config: &Config,
    layer_names: &[String],
    layer_digests: &[String],
    options: &ArchiveOptions,
) -> io::Result<File> {
    let mut run_config = json!(config);
    let mut labels = config.labels();
    labels.extend(
        options
            .labels
            .iter()
            .map(|(name, value)| ((*name).to_owned(), value.clone())),
    );
    run_config["Labels"] = json!(labels);
    let rootfs = json!({"type": "layers", "diff_ids": layer_digests});
    let config = json!({"os": "linux", "architecture": options.architecture, "config": run_config, "rootfs": rootfs});
    append_file(&mut archive, CONFIG_FILE, config.to_string().as_bytes())?;
    let manifest = json!([{"Config": CONFIG_FILE, "RepoTags": options.tag.as_slice(), "Layers": layer_names}]);
    append_file(&mut archive, "manifest.json", manifest.to_string().as_bytes())?;

    let mut file = archive.into_inner()?;
    file.rewind()?;
    Ok(file)
}

fn append_file(archive: &mut tar::Builder<File>, name: &str, content: &[u8]) -> io::Result<()> {
    let mut header = file_header();
    header.set_size(content.len() as u64);
    archive.append_data(&mut header, name, content)
}

fn file_header() -> tar::Header {
    let mut header = tar::Header::new_gnu();
    header.set_mode(0o644);
    header
}

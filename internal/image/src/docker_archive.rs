//! Writes any image as an archive that a Docker engine of any version can load.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{self, BufWriter, Seek};
use std::path::Path;

use serde_json::{Value, json};

use crate::manifest::Image;

const WRITE_BUFFER_BYTES: usize = 1 << 20;
const CONFIG_FILE: &str = "config.json";

/// What the loaded image will be in the engine.
pub(crate) struct ArchiveOptions {
    pub(crate) architecture: String,
    pub(crate) tag: String,
    pub(crate) labels: BTreeMap<&'static str, String>,
}

/// Writes the archive to `path`, with its layers verified and uncompressed. Returns the file, rewound for reading.
pub(crate) fn write(image: &Image, path: &Path, options: &ArchiveOptions) -> io::Result<File> {
    let mut archive = tar::Builder::new(File::options().read(true).write(true).create_new(true).open(path)?);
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

    let mut run_config = json!(image.config);
    run_config["Labels"] = json!(options.labels);
    let rootfs = json!({"type": "layers", "diff_ids": layer_digests});
    let config = json!({"os": "linux", "architecture": options.architecture, "config": run_config, "rootfs": rootfs});
    append_json(&mut archive, CONFIG_FILE, &config)?;
    let manifest = json!([{"Config": CONFIG_FILE, "RepoTags": [options.tag], "Layers": layer_names}]);
    append_json(&mut archive, "manifest.json", &manifest)?;

    let mut file = archive.into_inner()?;
    file.rewind()?;
    Ok(file)
}

fn append_json(archive: &mut tar::Builder<File>, name: &str, json: &Value) -> io::Result<()> {
    let text = json.to_string();
    let mut header = file_header();
    header.set_size(text.len() as u64);
    archive.append_data(&mut header, name, text.as_bytes())
}

fn file_header() -> tar::Header {
    let mut header = tar::Header::new_gnu();
    header.set_mode(0o644);
    header
}

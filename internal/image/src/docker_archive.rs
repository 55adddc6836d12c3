//! Writes any image as an archive that a Docker engine of any version can load.

use std::fs::File;
use std::io::{self, BufWriter, Seek};
use std::path::Path;

use serde_json::json;

use crate::manifest::Image;

/// Layers are written plain, and checked on the way. Returns the archive, ready to read.
pub(crate) fn save(image: &Image, path: &Path, architecture: &str, tag: &str, label: (&str, &str)) -> io::Result<File> {
    let mut archive = tar::Builder::new(File::options().read(true).write(true).create_new(true).open(path)?);
    let (mut names, mut digests) = (Vec::new(), Vec::new());
    for (index, layer) in image.layers.iter().enumerate() {
        let (name, mut header) = (format!("{index}.tar"), header());
        let mut member = BufWriter::with_capacity(1 << 20, archive.append_writer(&mut header, &name)?);
        digests.push(layer.read_entries(&mut member, |_, _| Ok(()))?.to_string());
        member.into_inner()?.finish()?;
        names.push(name);
    }
    let mut config = json!(image.config);
    config["Labels"] = json!({ label.0: label.1 });
    let rootfs = json!({ "type": "layers", "diff_ids": digests });
    for (name, content) in [
        (
            "config.json",
            json!({ "os": "linux", "architecture": architecture, "config": config, "rootfs": rootfs }),
        ),
        (
            "manifest.json",
            json!([{ "Config": "config.json", "RepoTags": [tag], "Layers": names }]),
        ),
    ] {
        let (content, mut header) = (content.to_string(), header());
        header.set_size(content.len() as u64);
        archive.append_data(&mut header, name, content.as_bytes())?;
    }
    let mut file = archive.into_inner()?;
    file.rewind().map(|()| file)
}

fn header() -> tar::Header {
    let mut header = tar::Header::new_gnu();
    header.set_mode(0o644);
    header
}

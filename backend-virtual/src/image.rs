//! The base image: the files that a new sandbox starts with.

use std::io::Result;
use std::sync::OnceLock;

use crate::shell::{self, HOST_NAME};
use crate::tree::{Content, Device, Node, Tree};

/// A clone of the base image, which is built on first use.
pub(crate) fn base_tree() -> Result<Tree> {
    static IMAGE: OnceLock<Tree> = OnceLock::new();
    match IMAGE.get() {
        Some(image) => Ok(image.clone()),
        None => build().map(|image| IMAGE.get_or_init(|| image).clone()),
    }
}

fn build() -> Result<Tree> {
    let mut tree = Tree::new();
    for folder in [
        "/dev",
        "/etc",
        "/home",
        "/root",
        "/tmp",
        "/usr/bin",
        "/usr/local/bin",
        "/var",
        "/workspace",
    ] {
        tree.make_folders(folder.as_bytes())?;
    }
    tree.set_mode(b"/root", 0o700)?;
    tree.set_mode(b"/tmp", 0o1777)?;
    tree.create(b"/bin", Node::link(b"usr/bin"))?;
    for (path, device) in [
        ("/dev/null", Device::Null),
        ("/dev/zero", Device::Zero),
        ("/dev/random", Device::Random),
        ("/dev/urandom", Device::Random),
    ] {
        tree.create(path.as_bytes(), Node::new(Content::Device(device), 0o666))?;
    }
    for (path, text) in [
        ("/etc/passwd", "root:x:0:0:root:/root:/bin/bash"),
        ("/etc/group", "root:x:0:"),
        ("/etc/hostname", HOST_NAME),
    ] {
        tree.create(path.as_bytes(), Node::file(format!("{text}\n").into(), 0o644))?;
    }
    // Each built-in command gets a stub script, so that `which`, `/usr/bin/env` and a search of `PATH` find the
    // command.
    for name in shell::programs() {
        let script = format!("#!/bin/sh\nexec {name} \"$@\"\n");
        tree.create(format!("/usr/bin/{name}").as_bytes(), Node::file(script.into(), 0o755))?;
    }
    Ok(tree)
}

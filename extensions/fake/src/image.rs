//! The files and the configuration that the fake gives to any image.

use std::collections::BTreeMap;

use sandkit_core::{HealthCheck, HealthTest, ImageConfig, Result, SandboxInfo, Spec};
use sandkit_memfs::files::file_error;
use sandkit_memfs::tree::{LastLink, Tree};

use crate::Reply;
use crate::file_change::FileChange;

/// The image of a spec that names none.
pub(crate) const DEFAULT_IMAGE: &str = "default";
const DEFAULT_ENTRYPOINT: &str = "fake-entrypoint";
const DEFAULT_HEALTH_CHECK: &str = "fake-health-check";
const FOLDERS: [(&str, u32); 6] = [
    ("/etc", 0o755),
    ("/home", 0o755),
    ("/root", 0o700),
    ("/tmp", 0o1777),
    ("/usr", 0o755),
    ("/var", 0o755),
];

/// What a new sandbox starts from.
pub(crate) struct Image {
    pub(crate) tree: Tree,
    pub(crate) config: ImageConfig,
}

/// What the test has said about images.
#[derive(Default)]
pub(crate) struct Images {
    pub(crate) configs: BTreeMap<String, ImageConfig>,
    /// The files that every image has.
    pub(crate) seeds: Vec<FileChange>,
}

impl Images {
    pub(crate) fn config(&self, image: &str) -> ImageConfig {
        self.configs.get(image).cloned().unwrap_or_else(default_config)
    }

    /// Makes the image of `spec`, and fills in the fields of `info` that an image decides.
    pub(crate) fn resolve(&self, spec: &Spec, info: &mut SandboxInfo) -> Result<Image> {
        info.image = spec.get_image().unwrap_or(DEFAULT_IMAGE).to_owned();
        info.image_id = image_id(&info.image);
        let config = self.config(&info.image);
        if spec.get_user().is_none() && !config.user.is_empty() {
            info.user.clone_from(&config.user);
        }
        if spec.get_workdir().is_none() && !config.workdir.is_empty() {
            info.workdir = config.workdir.as_str().into();
        }

        let mut tree = Tree::new();
        for (folder, mode) in FOLDERS {
            tree.make_folders(folder.as_bytes()).map_err(file_error)?;
            tree.set_mode(folder.as_bytes(), mode).map_err(file_error)?;
        }
        for seed in &self.seeds {
            seed.apply(&mut tree, &info.workdir)
                .map_err(|error| error.with_context("cannot seed a file"))?;
        }
        make_spec_folders(&mut tree, info)?;
        Ok(Image { tree, config })
    }
}

pub(crate) fn image_id(image: &str) -> String {
    format!("fake:{image}")
}

/// Makes the work folder, and a folder for each mount at whose target the test has seeded nothing.
pub(crate) fn make_spec_folders(tree: &mut Tree, info: &SandboxInfo) -> Result<()> {
    FileChange::mkdir(info.workdir.clone()).apply(tree, &info.workdir)?;
    for mount in &info.mounts {
        if tree.get(mount.guest().as_bytes(), LastLink::Keep).is_err() {
            FileChange::mkdir(mount.guest().clone()).apply(tree, &info.workdir)?;
        }
    }
    Ok(())
}

/// Has an entry point and a health check, so that a spec with `run_entrypoint` or `wait_healthy` needs no set-up.
fn default_config() -> ImageConfig {
    let mut health_check = HealthCheck::default();
    health_check.test = HealthTest::Program(vec![DEFAULT_HEALTH_CHECK.into()]);
    let mut config = ImageConfig::default();
    config.command = vec![DEFAULT_ENTRYPOINT.into()];
    config.health_check = Some(health_check);
    config
}

/// The reply to a command of the default configuration, for which the test needs no rule.
pub(crate) fn default_reply(line: &str) -> Option<Reply> {
    match line {
        DEFAULT_ENTRYPOINT => Some(Reply::hang()),
        DEFAULT_HEALTH_CHECK => Some(Reply::success()),
        _ => None,
    }
}

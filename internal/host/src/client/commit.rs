//! Makes a named image of a sandbox.

use std::collections::BTreeMap;
use std::io::Write;

use sandkit_core::driver::CommitRequest;
use sandkit_core::internal::blocking;
use sandkit_core::{ByteSize, Error, ErrorKind, ImageInfo, Result, SandboxInfo};
use sandkit_image::{CommitBase, CommittedImages, Config};
use sandkit_protocol::config::ENGINE_FILES;
use sandkit_protocol::layer::Candidate;

use super::AgentDriver;
use super::current_files::{Contents, FileReader};
use crate::layers::{Dialect, LayerPath, layer_error};

impl AgentDriver {
    /// Makes the image `name`: the sandbox's image as one layer, or as an earlier commit has it, and the changes on top.
    pub(super) async fn commit_image(&self, request: CommitRequest) -> Result<ImageInfo> {
        let CommitRequest {
            name,
            config: given_config,
            ..
        } = request;
        CommittedImages::check_name(&name)?;
        let reader = FileReader::new(self).await?;
        let image_config = self.0.instance.image_config().await?.ok_or_else(host_is_no_image)?;
        let scratch = reader.scratch().await?;
        let mut changes = reader.read(scratch.clone()).await?.changes;
        let config = match given_config {
            Some(config) => {
                for path in ENGINE_FILES {
                    changes.0.remove(&LayerPath::new(path.as_bytes()));
                }
                config.into()
            }
            None => committed_config(image_config, &reader.info),
        };
        if let Some(path) = changes.find_whiteout_name() {
            let message = "an image cannot hold a name that starts with `.wh.`";
            return Err(Error::new(ErrorKind::Unsupported, message)
                .with_path(path.to_bytes())
                .with_fix("rename it, or take a snapshot instead"));
        }
        changes.fit_to_image(
            &self
                .image_files(changes.image_paths_for_fitting(), Contents::Hashed)
                .await?,
        );

        let backend = reader.info.id.backend().to_owned();
        let base = CommitBase {
            identity: reader.info.image_id.clone(),
            reader: format!("{backend} {:?}", reader.source.single_user()),
        };
        let images = CommittedImages::new(reader.source.snapshot_store().home().clone());
        let (has_base, images, base) = blocking(move || Ok((images.has_base(&base), images, base))).await?;
        let whole_image = Vec::from_iter((!has_base).then(Candidate::whole_image));
        let mut base_files = self.image_files(whole_image, scratch).await?;
        base_files.add_runtime_folders();
        blocking(move || {
            let write_base = |output: &mut dyn Write| base_files.write_tar(Dialect::Image, output);
            let write_changes = |output: &mut dyn Write| changes.write_tar(Dialect::Image, output);
            let size = images.add(
                &name,
                &config,
                &base,
                (!has_base).then_some(&write_base),
                &write_changes,
            );
            Ok(ImageInfo::new(
                backend,
                name,
                ByteSize::bytes(size.map_err(layer_error)?),
            ))
        })
        .await
    }
}

pub(crate) fn host_is_no_image() -> Error {
    let message = "the image `host` is this machine's own programs, which no image can hold";
    Error::new(ErrorKind::Unsupported, message).with_fix("take a snapshot instead")
}

/// The image's configuration, with the sandbox's own variables, user and work folder.
fn committed_config(mut config: Config, info: &SandboxInfo) -> Config {
    let image_env = config.env.iter().flatten().filter_map(|pair| pair.split_once('='));
    let own_env = info.env.iter().map(|(name, value)| (name.as_str(), value.as_str()));
    let env: BTreeMap<_, _> = image_env.chain(own_env).collect();
    config.env = Some(env.iter().map(|(name, value)| format!("{name}={value}")).collect());
    config.user = Some(info.user.clone());
    config.working_dir = Some(String::from_utf8_lossy(info.workdir.as_bytes()).into_owned());
    config
}

//! A service's `build`.

use std::collections::BTreeMap;
use std::path::PathBuf;

use sandkit_build::Build;
use sandkit_core::Result;
use sandkit_core::internal::require_own_platform;

use super::service::{pairs_with_inherited_values, read_labels};
use crate::load::require_regular_file;
use crate::yaml::{Field, Scope};

/// A service's `build`.
#[derive(Debug, Default)]
pub struct BuildSettings {
    /// The context and the Dockerfile as the file has them.
    written_context: String,
    written_dockerfile: Option<String>,
    labels: BTreeMap<String, String>,
    /// The context's real path.
    pub context: PathBuf,
    /// The Dockerfile's real path.
    pub dockerfile: PathBuf,
    /// The values of `ARG`s.
    pub args: BTreeMap<String, String>,
    /// The stage to build.
    pub target: Option<String>,
    /// The key `no_cache`.
    pub skips_cache: bool,
    /// Whether `network` is `none`.
    pub has_no_network: bool,
}

impl BuildSettings {
    pub(super) fn read(&mut self, build: &Field) -> Result<()> {
        if !build.is_map() {
            return self.read_context(build);
        }
        for (key, field) in build.options()? {
            match key.as_str() {
                "context" => self.read_context(&field)?,
                "dockerfile" => self.written_dockerfile = field.text_if_any()?,
                "args" => self.args.extend(pairs_with_inherited_values(&field)?),
                "labels" => self.labels.extend(read_labels(&field)?),
                "target" => self.target = field.text_if_any()?,
                "no_cache" => self.skips_cache = field.boolean()?,
                "platforms" => field
                    .texts()?
                    .iter()
                    .try_for_each(|name| require_own_platform(name))
                    .map_err(|error| field.blame(error))?,
                "network" => match field.keyword()?.as_str() {
                    mode @ ("none" | "default") => self.has_no_network = mode == "none",
                    other => {
                        return Err(field.unsupported_value(other, "remove the key, and open the network with --allow"));
                    }
                },
                _ => return Err(field.unknown()),
            }
        }
        Ok(())
    }

    fn read_context(&mut self, field: &Field) -> Result<()> {
        self.written_context = field.text()?;
        if self.written_context.contains("://") || self.written_context.starts_with("git@") {
            return Err(field.unsupported_value(&self.written_context, "clone it, and name the folder"));
        }
        Ok(())
    }

    /// Finds the context and the Dockerfile, both of which the file must be allowed to reach. Blocks.
    pub(super) fn locate(&mut self, scope: &Scope) -> Result<()> {
        self.context = scope.host_paths.resolve(&scope.folder, &self.written_context)?;
        self.dockerfile = match &self.written_dockerfile {
            Some(written) => scope.host_paths.resolve(&self.context, written)?,
            None => scope
                .host_paths
                .confine(&Build::new(&self.context).dockerfile_path()?)?,
        };
        require_regular_file(&self.dockerfile)
    }

    /// The build, with no network.
    pub fn to_build(&self) -> Build {
        let mut build = Build::new(&self.context).file(&self.dockerfile);
        build = self
            .args
            .iter()
            .fold(build, |build, (name, value)| build.arg(name, value));
        build = self
            .labels
            .iter()
            .fold(build, |build, (key, value)| build.label(key, value));
        build = self.target.iter().fold(build, Build::target);
        if self.skips_cache { build.no_cache() } else { build }
    }
}

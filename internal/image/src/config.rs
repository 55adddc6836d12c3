//! What an image says about running it.

use std::collections::BTreeMap;

use sandkit_core::driver::Layer;
use sandkit_core::{Error, ErrorKind, GuestPath, Result, SandboxInfo, Spec};
use serde::{Deserialize, Serialize};

/// An image's `ENV`, `USER` and `WORKDIR`, under their names in its configuration. Its entry point
/// and command are never run.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
#[serde(rename_all = "PascalCase")]
pub struct Config {
    /// `NAME=VALUE` pairs.
    pub env: Option<Vec<String>>,
    /// Who runs commands.
    pub user: Option<String>,
    /// Where they run.
    pub working_dir: Option<String>,
}

impl Config {
    /// Tells the image with this configuration and these layers from any other, however it is stored.
    /// Each layer is the digest of its plain tar.
    pub fn identity(&self, layers: &[String]) -> String {
        let Self { env, user, working_dir } = self;
        let facts = (
            layers,
            env.as_deref().unwrap_or_default(),
            user.as_deref().unwrap_or_default(),
            working_dir.as_deref().unwrap_or_default(),
        );
        crate::digest::Digest::of(serde_json::json!(facts).to_string()).to_string()
    }

    /// Fills in what `spec` leaves to the image, and returns the variables for every command.
    pub fn apply(self, spec: &Spec, info: &mut SandboxInfo) -> BTreeMap<String, String> {
        if let Some(user) = self.user.filter(|user| !user.is_empty() && spec.get_user().is_none()) {
            info.user = user;
        }
        if let Some(folder) = self
            .working_dir
            .filter(|folder| !folder.is_empty() && spec.get_workdir().is_none())
        {
            info.workdir = GuestPath::from("/").join(folder);
        }
        let pairs = self.env.iter().flatten().filter_map(|pair| pair.split_once('='));
        pairs
            .map(|(name, value)| (name.to_owned(), value.to_owned()))
            .chain(spec.get_env().clone())
            .collect()
    }
}

/// Refuses to put `layer` over the image with this name and identity, unless it was made there.
pub fn require_base(layer: Option<&Layer>, name: &str, identity: &str) -> Result<()> {
    let Some(Layer { image, image_id, .. }) = layer.filter(|layer| layer.image_id != identity) else {
        return Ok(());
    };
    let [then, now] = [image_id, identity].map(|id| id.chars().take(19).collect::<String>());
    let message =
        format!("the saved files are for another base image: `{image}` as it was ({then}), and not `{name}` ({now})");
    Err(
        Error::new(ErrorKind::ImageMismatch, message.replace(char::is_control, " "))
            .with_fix("set `image` to a copy of the original, or move chosen folders instead"),
    )
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Archives and snapshots store it, so it may never change.
    #[test]
    fn the_identity_is_as_documented() {
        let config = Config {
            env: Some(vec!["A=1".into()]),
            user: None,
            working_dir: Some("/w".into()),
        };
        let described = crate::digest::Digest::of(r#"[["sha256:ab"],["A=1"],"","/w"]"#);
        assert_eq!(config.identity(&["sha256:ab".into()]), described.to_string());
    }
}

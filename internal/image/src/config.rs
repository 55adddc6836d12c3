//! An image's configuration as its JSON has it, and the image's identity.

use std::collections::BTreeMap;
use std::fmt;

use sandkit_core::{Error, ErrorKind, GuestPath, Result, SandboxInfo, Spec};
use serde::{Deserialize, Serialize};

use crate::digest::Digest;

/// `sha256:` and 12 hex digits.
const SHORT_IDENTITY_LENGTH: usize = 19;

/// An image's configuration. Only `ENV`, `USER`, `WORKDIR` and `VOLUME` affect every sandbox.
#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(rename_all = "PascalCase")]
pub struct Config {
    /// Environment variables, as `NAME=VALUE`.
    pub env: Option<Vec<String>>,
    /// The user who runs commands.
    pub user: Option<String>,
    /// The working directory of commands.
    pub working_dir: Option<String>,
    /// The `VOLUME` folders, each with an empty object. They are no part of the [identity](Self::identity).
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub volumes: Option<BTreeMap<String, serde_json::Value>>,
    /// The other fields, such as `Entrypoint`. They are no part of the identity either.
    #[serde(flatten)]
    pub other: serde_json::Map<String, serde_json::Value>,
}

impl Config {
    /// A digest that identifies the image with this configuration and these layers, however the image is stored.
    ///
    /// `layer_digests` are those of the uncompressed tars.
    pub fn identity(&self, layer_digests: &[String]) -> String {
        let Self {
            env, user, working_dir, ..
        } = self;
        let hashed_fields = serde_json::json!([
            layer_digests,
            env.as_deref().unwrap_or_default(),
            user.as_deref().unwrap_or_default(),
            working_dir.as_deref().unwrap_or_default(),
        ]);
        Digest::of(hashed_fields.to_string()).to_string()
    }

    /// Sets the user and the working directory in `info` where `spec` leaves them to the image.
    ///
    /// Returns the environment of every command: the image's variables, overridden by the spec's.
    pub fn apply(self, spec: &Spec, info: &mut SandboxInfo) -> BTreeMap<String, String> {
        let user = self.user.unwrap_or_default();
        if spec.get_user().is_none() && !user.is_empty() {
            info.user = user;
        }
        let working_dir = self.working_dir.unwrap_or_default();
        if spec.get_workdir().is_none() && !working_dir.is_empty() {
            info.workdir = GuestPath::from("/").join(working_dir);
        }
        let mut env = BTreeMap::new();
        for (name, value) in self.env.iter().flatten().filter_map(|pair| pair.split_once('=')) {
            env.insert(name.to_owned(), value.to_owned());
        }
        env.extend(spec.get_env().clone());
        env
    }
}

/// Shows only the names of the variables, because a value may be a credential.
impl fmt::Debug for Config {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let env_names: Vec<_> = self
            .env
            .iter()
            .flatten()
            .filter_map(|pair| pair.split('=').next())
            .collect();
        f.debug_struct("Config")
            .field("env", &env_names)
            .field("user", &self.user)
            .field("working_dir", &self.working_dir)
            .finish()
    }
}

/// The image on which a sandbox's files were saved.
#[derive(Debug, Clone)]
pub struct BaseImage {
    /// The image's name at that time. The name may mean another image now.
    pub name: String,
    /// The image's [identity](Config::identity).
    pub identity: String,
}

impl BaseImage {
    /// The image of the sandbox that `info` describes.
    pub fn of(info: &SandboxInfo) -> Self {
        Self {
            name: info.image.clone(),
            identity: info.image_id.clone(),
        }
    }
}

/// Fails with `ImageMismatch` if `base` is any image but the one with this `identity`.
pub fn check_base_image(base: Option<&BaseImage>, name: &str, identity: &str) -> Result<()> {
    let Some(base) = base.filter(|base| base.identity != identity) else {
        return Ok(());
    };
    let shorten = |identity: &str| identity.chars().take(SHORT_IDENTITY_LENGTH).collect::<String>();
    let message = format!(
        "the saved files are for another base image: `{}` as it was ({}), and not `{name}` ({})",
        base.name,
        shorten(&base.identity),
        shorten(identity)
    );
    Err(
        Error::new(ErrorKind::ImageMismatch, message.replace(char::is_control, " "))
            .with_fix("set `image` to a copy of the original, or move chosen folders instead"),
    )
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Archives and snapshots store the identity, so its formula may never change.
    #[test]
    fn the_identity_is_as_documented() {
        let config = Config {
            env: Some(vec!["A=1".into()]),
            user: None,
            working_dir: Some("/w".into()),
            ..Config::default()
        };
        let described = Digest::of(r#"[["sha256:ab"],["A=1"],"","/w"]"#);
        assert_eq!(config.identity(&["sha256:ab".into()]), described.to_string());
    }
}

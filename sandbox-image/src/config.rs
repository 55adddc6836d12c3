//! What an image says about running it.

use std::collections::BTreeMap;

use sandkit_core::{GuestPath, SandboxInfo, Spec};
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
    /// Fills in what `spec` leaves to the image, and returns the variables for every command.
    pub fn apply(self, spec: &Spec, info: &mut SandboxInfo) -> BTreeMap<String, String> {
        if let Some(user) = self.user.filter(|user| !user.is_empty() && spec.get_user().is_none()) {
            info.user = user;
        }
        if let Some(folder) = self.working_dir.filter(|folder| !folder.is_empty() && spec.get_workdir().is_none()) {
            info.workdir = GuestPath::from("/").join(folder);
        }
        let pairs = self.env.iter().flatten().filter_map(|pair| pair.split_once('='));
        pairs.map(|(name, value)| (name.to_owned(), value.to_owned())).chain(spec.get_env().clone()).collect()
    }
}

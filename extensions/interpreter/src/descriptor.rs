//! The contexts' descriptions, which their servers keep in the sandbox so that any client can find them.
//!
//! ```text
//! /tmp/.sandkit-contexts-USER/ID.json        a `Descriptor`, with the options from which the kernel starts again
//!                             ID.lock        locked by the server
//!                             ID.connection  Jupyter's connection file
//!                             ID.cell        the code of a cell in bash
//! ```

use futures_util::TryStreamExt;
use sandkit_core::internal::{none_if_not_found, own_files};
use sandkit_core::{Error, ErrorKind, FileKind, Files, ProcessId, Result, Sandbox};
use serde::Deserialize;

/// The version of the descriptor, and of the messages that its server speaks.
const VERSION: u32 = 1;
/// The workload can write these files, so their size and number have limits.
const MAX_DESCRIPTOR_BYTES: usize = 4 << 20;
const MAX_LISTED: usize = 1000;
const MAX_ID_LENGTH: usize = 128;

#[derive(Clone, Deserialize)]
pub(crate) struct Descriptor {
    pub(crate) language: String,
    pub(crate) cwd: String,
    pub(crate) is_jupyter: bool,
    /// Seconds since 1970.
    pub(crate) created_at: f64,
    /// Where the latest server listened, and the secret that it asked for. That server may have ended since.
    pub(crate) port: u16,
    pub(crate) token: String,
    /// The command that runs the server.
    pub(crate) process: ProcessId,
}

impl Descriptor {
    fn parse(json: &[u8], id: &str) -> Result<Self> {
        #[derive(Deserialize)]
        struct Versioned {
            version: u32,
        }
        let damaged = |cause| {
            let message = format!("the description of the context {id} is damaged: {cause}");
            Error::new(ErrorKind::InvalidData, message)
        };
        let Versioned { version } = serde_json::from_slice(json).map_err(damaged)?;
        if version > VERSION {
            let message = format!("the context {id} is from a newer version of sandkit");
            return Err(Error::new(ErrorKind::Unsupported, message).with_fix("upgrade sandkit"));
        }
        serde_json::from_slice(json).map_err(damaged)
    }
}

/// The folder that holds one user's descriptors.
#[derive(Clone)]
pub(crate) struct ContextFolder {
    pub(crate) sandbox: Sandbox,
    pub(crate) user: String,
    pub(crate) path: String,
    is_of_root: bool,
}

impl ContextFolder {
    pub(crate) fn new(sandbox: Sandbox, user: String) -> Self {
        let name = match user.split(':').next().unwrap_or_default() {
            "0" => "root",
            name => name,
        };
        let path = format!("/tmp/.sandkit-contexts-{}", name.replace('/', "_"));
        Self {
            is_of_root: name == "root",
            sandbox,
            user,
            path,
        }
    }

    fn files(&self) -> Files {
        own_files(&self.sandbox).as_user(&self.user)
    }

    /// Any user can make a folder in `/tmp`, and a descriptor there could send this user's cells to that one.
    ///
    /// Only its owner and root can read in a folder of the mode 0700, so the owner needs checking only for root.
    async fn require_private(&self) -> Result<()> {
        let found = self.files().stat(&self.path).await?;
        if found.kind == FileKind::Folder && found.mode & 0o077 == 0 && (found.uid == 0 || !self.is_of_root) {
            return Ok(());
        }
        let message = format!("{} is not a private folder of this user", self.path);
        Err(Error::new(ErrorKind::PermissionDenied, message).with_fix("remove it"))
    }

    /// `None` if there is no such context.
    pub(crate) async fn read(&self, id: &str) -> Result<Option<Descriptor>> {
        if !is_id(id) {
            return Ok(None);
        }
        let read = async {
            self.require_private().await?;
            let mut chunks = self.files().read_stream(format!("{}/{id}.json", self.path)).await?;
            let mut json = Vec::new();
            while json.len() < MAX_DESCRIPTOR_BYTES
                && let Some(chunk) = chunks.try_next().await?
            {
                json.extend_from_slice(&chunk);
            }
            Descriptor::parse(&json, id)
        };
        none_if_not_found(read.await)
    }

    pub(crate) async fn ids(&self) -> Result<Vec<String>> {
        let list = async {
            let mut entries = self.files().list_stream(&self.path).await?;
            let mut ids = Vec::new();
            while let Some(entry) = entries.try_next().await? {
                let name = entry.path.file_name();
                let id = name.as_ref().and_then(|name| name.to_str()?.strip_suffix(".json"));
                ids.extend(id.map(str::to_owned));
                if ids.len() > MAX_LISTED {
                    let message = format!("the sandbox has more than {MAX_LISTED} contexts");
                    return Err(Error::new(ErrorKind::LimitExceeded, message).with_fix("close some"));
                }
            }
            Ok(ids)
        };
        Ok(none_if_not_found(list.await)?.unwrap_or_default())
    }

    pub(crate) async fn remove(&self, id: &str) -> Result<()> {
        for ending in ["json", "connection", "cell", "lock"] {
            none_if_not_found(self.files().remove(format!("{}/{id}.{ending}", self.path)).await)?;
        }
        Ok(())
    }
}

/// Whether `text` is safe as the start of a file's name.
fn is_id(text: &str) -> bool {
    (1..=MAX_ID_LENGTH).contains(&text.len()) && text.chars().all(|c| c.is_ascii_graphic() && c != '/')
}

#[cfg(test)]
mod tests {
    use super::*;

    const VERSION_1: &str = include_str!("../fixtures/context-v1.json");

    #[test]
    fn a_descriptor_of_version_1_opens_and_a_newer_one_is_refused() {
        let descriptor = Descriptor::parse(VERSION_1.as_bytes(), "a").unwrap();
        assert_eq!((&*descriptor.language, &*descriptor.cwd), ("python", "/workspace"));
        let newer = VERSION_1.replace(r#""version": 1"#, r#""version": 2"#);
        let error = Descriptor::parse(newer.as_bytes(), "a").err().unwrap();
        assert_eq!(error.fix(), Some("upgrade sandkit"));
    }
}

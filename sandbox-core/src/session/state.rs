//! Creates, finds and removes the folders in a sandbox that hold sessions' state.
//!
//! A named session's folder appears and disappears by one rename, so no other client ever sees half of it.

use serde::{Deserialize, Serialize};

use crate::group::is_name_made_of;
use crate::internal::{none_if_not_found, own_files};
use crate::{Capability, Error, ErrorKind, FileKind, Files, Result, Sandbox, Shell};

// Each kind of shell has its own prologue, so that it parses only what it runs.
const POSIX_PROLOGUE: &str = concat!(include_str!("posix.sh"), include_str!("common.sh"));
const BASH_PROLOGUE: &str = concat!(include_str!("bash.sh"), include_str!("common.sh"));
const EMULATED_PROLOGUE: &str = concat!(include_str!("emulated.sh"), include_str!("common.sh"));
/// Has one folder for each named session.
const NAMED_SESSIONS: &str = "/tmp/.sandkit-sessions";
const MANIFEST_FILE: &str = "session.json";
/// Covers the manifest, and the names by which a call's script uses the prologues beside the manifest.
const FORMAT_VERSION: u32 = 1;
const MAX_NAME_LENGTH: usize = 63;
/// The state holds variables' values.
const FILE_MODE: u32 = 0o600;

/// Where a session keeps its state, and the shell that can read that state.
#[derive(Debug, Clone)]
pub(super) struct StateFolder {
    /// Needs no quoting in a shell.
    pub(super) path: String,
    pub(super) name: Option<String>,
    pub(super) shell: Shell,
}

/// What another client needs to reopen a named session.
#[derive(Serialize, Deserialize)]
struct Manifest {
    version: u32,
    shell: Shell,
}

impl StateFolder {
    pub(super) async fn create_unnamed(sandbox: &Sandbox, shell: Shell) -> Result<Self> {
        shell.validate()?;
        let path = random_path()?;
        let bash_prologue = if sandbox.capabilities().supports(Capability::NativePrograms) {
            BASH_PROLOGUE
        } else {
            EMULATED_PROLOGUE
        };
        let files = own_files(sandbox);
        for (file, content) in [
            ("posix", POSIX_PROLOGUE),
            ("bash", bash_prologue),
            ("exported", ""),
            ("state", ""),
        ] {
            files
                .write_with_mode(format!("{path}/{file}"), content, FILE_MODE)
                .await?;
        }
        Ok(Self {
            path,
            name: None,
            shell,
        })
    }

    /// Finds the session `name`, or else creates it with `shell`.
    pub(super) async fn open_named(sandbox: &Sandbox, name: &str, mut shell: Shell) -> Result<Self> {
        if !is_valid_name(name) {
            let fix = format!("use up to {MAX_NAME_LENGTH} letters and digits, with `-`, `_` or `.` between them");
            return Err(Error::invalid(format!("{name:?} cannot be the name of a session")).with_fix(fix));
        }
        let files = own_files(sandbox);
        let path = format!("{NAMED_SESSIONS}/{name}");
        if let Some(stored) = none_if_not_found(read_shell(&files, &path).await)? {
            shell = stored;
        } else {
            let staged = Self::create_unnamed(sandbox, shell.clone()).await?;
            if let Err(error) = staged.publish(&files, &path).await {
                files.remove_all(&staged.path).await?;
                // Another client may have created the session meanwhile. That session is then this client's too.
                shell = none_if_not_found(read_shell(&files, &path).await)?.ok_or(error)?;
            }
        }
        Ok(Self {
            path,
            name: Some(name.to_owned()),
            shell,
        })
    }

    /// Adds the manifest, and moves the folder to `target`. The move fails if another session is there.
    async fn publish(&self, files: &Files, target: &str) -> Result<()> {
        let manifest = Manifest {
            version: FORMAT_VERSION,
            shell: self.shell.clone(),
        };
        let json = serde_json::to_vec(&manifest).map_err(|cause| Error::io("cannot encode the shell", cause.into()))?;
        files
            .write_with_mode(format!("{}/{MANIFEST_FILE}", self.path), json, FILE_MODE)
            .await?;
        files.mkdir(NAMED_SESSIONS).await?;
        files.rename(&self.path, target).await
    }

    /// The names of the sandbox's named sessions, sorted.
    pub(super) async fn names(sandbox: &Sandbox) -> Result<Vec<String>> {
        let entries = none_if_not_found(own_files(sandbox).list(NAMED_SESSIONS).await)?.unwrap_or_default();
        let folders = entries.iter().filter(|entry| entry.metadata.kind == FileKind::Folder);
        let names = folders.filter_map(|entry| entry.path.to_str());
        Ok(names.filter(|name| is_valid_name(name)).map(String::from).collect())
    }

    pub(super) async fn has_state(&self, sandbox: &Sandbox) -> Result<bool> {
        own_files(sandbox).exists(format!("{}/state", self.path)).await
    }

    pub(super) async fn remove(&self, sandbox: &Sandbox) -> Result<()> {
        let files = own_files(sandbox);
        if self.name.is_none() {
            return files.remove_all(&self.path).await;
        }
        let discarded = random_path()?;
        match files.rename(&self.path, &discarded).await {
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(()),
            // A rename may need room, and closing a session must work on a full disk.
            Err(error) if error.kind() == ErrorKind::StorageFull => files.remove_all(&self.path).await,
            Err(error) => Err(error),
            Ok(()) => files.remove_all(discarded).await,
        }
    }

    pub(super) fn state_lost_error(&self) -> Error {
        let message = "the session has ended: it was closed, or its state was deleted";
        Error::new(ErrorKind::NotFound, message)
            .with_path(&self.path)
            .with_fix("close it, and open a new session")
    }
}

fn random_path() -> Result<String> {
    Ok(format!("/tmp/.sandkit-session-{}", crate::id::random_name()?))
}

fn is_valid_name(name: &str) -> bool {
    is_name_made_of(name, MAX_NAME_LENGTH, |character| {
        character.is_ascii_alphanumeric() || matches!(character, '-' | '_' | '.')
    })
}

async fn read_shell(files: &Files, folder: &str) -> Result<Shell> {
    let json = files.read(format!("{folder}/{MANIFEST_FILE}")).await?;
    // The version is read first, since a newer manifest may have other fields.
    let fields: serde_json::Value = serde_json::from_slice(&json).unwrap_or_default();
    let is_newer = fields["version"].as_u64() > Some(FORMAT_VERSION.into());
    let problem = match Manifest::deserialize(fields) {
        _ if is_newer => "is from a newer sandkit",
        Ok(manifest) if manifest.shell.validate().is_ok() => return Ok(manifest.shell),
        _ => "is damaged",
    };
    let error = Error::new(
        ErrorKind::InvalidData,
        format!("the session's {MANIFEST_FILE} {problem}"),
    );
    Err(error
        .with_path(folder)
        .with_fix("remove this folder to start the session afresh"))
}

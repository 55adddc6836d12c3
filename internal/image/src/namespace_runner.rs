//! Gives an unpacked image's files to an ordinary user's subordinate ids, and removes such files.

use std::collections::BTreeSet;
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use sandkit_protocol::Role;
use sandkit_protocol::id_map::{FilePrivileges, IdMap, NamespaceJob, NamespaceTask, OVERFLOW_ID};
use sandkit_protocol::wire::ByteString;

use crate::digest::Digest;
use crate::unpack::{FileCapabilities, FileOwner, FileOwners};

/// Runs jobs as root of a user namespace that has subordinate ids. A process with several threads cannot enter one.
#[derive(Debug, Clone)]
pub struct NamespaceRunner {
    /// sandkit's static program.
    pub program: PathBuf,
    /// The namespace's ids.
    pub id_map: IdMap,
}

impl NamespaceRunner {
    /// Fails unless the namespace can be made. Blocks.
    pub fn probe(&self) -> io::Result<()> {
        self.run(NamespaceTask::Probe)
    }

    /// A name that differs for each way of mapping ids.
    pub(crate) fn key(&self) -> String {
        let ranges = serde_json::json!([self.id_map.uids, self.id_map.gids]);
        Digest::of(ranges.to_string()).hex().to_owned()
    }

    /// Applies the image's owners and file capabilities. An owner that has no id in the namespace becomes `nobody`.
    pub(crate) fn set_owners(
        &self,
        root: &Path,
        owners: &FileOwners,
        capabilities: &FileCapabilities,
    ) -> io::Result<()> {
        let paths: BTreeSet<_> = owners.keys().chain(capabilities.keys()).collect();
        let privileges = |path: &PathBuf| {
            let FileOwner { uid, gid } = owners.get(path).copied().unwrap_or(FileOwner::ROOT);
            FilePrivileges {
                path: ByteString::from_os_str(path),
                owner: (
                    if self.id_map.has_uid(uid) { uid } else { OVERFLOW_ID },
                    if self.id_map.has_gid(gid) { gid } else { OVERFLOW_ID },
                ),
                capabilities: capabilities.get(path).cloned(),
            }
        };
        self.run(NamespaceTask::SetOwners {
            root: ByteString::from_os_str(root),
            files: paths.into_iter().map(privileges).collect(),
        })
    }

    pub(crate) fn remove(&self, folder: &Path) -> io::Result<()> {
        self.run(NamespaceTask::Remove(ByteString::from_os_str(folder)))
    }

    fn run(&self, task: NamespaceTask) -> io::Result<()> {
        let id_map = self.id_map.clone();
        let job = serde_json::to_vec(&NamespaceJob { id_map, task })?;
        let mut command = Command::new(&self.program);
        command.arg(Role::InNamespace.argument()).env_clear();
        let mut child = command.stdin(Stdio::piped()).stderr(Stdio::piped()).spawn()?;
        if let Some(mut stdin) = child.stdin.take() {
            // Writing fails only if the process has exited, and then its stderr says why.
            stdin.write_all(&job).ok();
        }
        let output = child.wait_with_output()?;
        if !output.status.success() {
            return Err(io::Error::other(String::from_utf8_lossy(output.stderr.trim_ascii())));
        }
        Ok(())
    }
}

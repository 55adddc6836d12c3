//! Plans and commits the move of a workspace's changes to a host folder.

use std::collections::HashSet;
use std::path::{Path, PathBuf};

use sandkit_core::internal::blocking;
use sandkit_core::{Error, ErrorKind, GuestPath, Result};

use super::host::Host;
use super::objects::{Digest, Objects};
use super::patch::{Changes, Edit, Patch};
use super::state::Locked;
use super::tree::{Node, Tree};

/// Changes that are ready for a host folder. Show its [`patch`](Self::patch) to a person, and then
/// [`commit`](Self::commit).
#[must_use = "nothing is written until `commit`"]
pub struct Apply {
    workspace: PathBuf,
    folder: PathBuf,
    base: Digest,
    latest: Tree,
    /// Those that the host has already too.
    all_edits: Vec<Edit>,
    /// Those that the host is taken to have, whatever it has.
    kept: HashSet<GuestPath>,
    patch: Patch,
    conflicts: Vec<GuestPath>,
}

impl Apply {
    /// Blocks.
    pub(super) fn prepare(workspace: PathBuf, folder: Option<PathBuf>) -> Result<Self> {
        let Locked { state, objects, .. } = &Locked::acquire(&workspace)?;
        let folder = folder.as_deref().or(state.origin_folder()).ok_or_else(|| {
            crate::invalid("the workspace did not start from a folder").with_fix("name the folder to apply it to")
        })?;
        let folder = super::seed::real_folder(folder)?;
        let (base, latest) = (state.base_for(Some(&folder)), objects.tree(state.latest().tree)?);
        let Changes {
            edits: all_edits,
            left_out,
        } = Changes::between(objects, &objects.tree(base)?, &latest, Some(&folder))?;
        let (edits, conflicts) = Host::open(&folder)?.survey(&all_edits)?;
        let patch = Patch::of(objects, &Changes { edits, left_out })?;
        Ok(Self {
            workspace,
            folder,
            base,
            latest,
            all_edits,
            kept: HashSet::new(),
            patch,
            conflicts,
        })
    }

    /// The host folder.
    pub fn folder(&self) -> &Path {
        &self.folder
    }

    /// What would change there. Later saves are no part of it.
    pub fn patch(&self) -> &Patch {
        &self.patch
    }

    /// The paths that have changed on the host too, or that lie behind a link there.
    pub fn conflicts(&self) -> &[GuestPath] {
        &self.conflicts
    }

    /// Leaves the host's own at and under `path`, as when it was merged by hand. The workspace's change
    /// there then counts as applied.
    pub async fn keep(mut self, path: impl Into<GuestPath>) -> Result<Self> {
        let path = path.into();
        let chosen: Vec<_> = self
            .all_edits
            .iter()
            .map(|edit| edit.path.clone())
            .filter(|edited| edited.starts_with(&path))
            .collect();
        if chosen.is_empty() {
            return Err(crate::invalid("the workspace has no change there")
                .with_path(path)
                .with_fix("name it as the patch does"));
        }
        self.kept.extend(chosen);
        blocking(move || {
            let (edits, conflicts) = Host::open(&self.folder)?.survey(&self.wanted_edits())?;
            let changes = Changes {
                edits,
                left_out: self.patch.left_out().iter().cloned().collect(),
            };
            Ok(Self {
                patch: Patch::of(&Objects::of(&self.workspace), &changes)?,
                conflicts,
                ..self
            })
        })
        .await
    }

    fn wanted_edits(&self) -> Vec<Edit> {
        self.all_edits
            .iter()
            .filter(|edit| !self.kept.contains(&edit.path))
            .cloned()
            .collect()
    }

    /// Fails as [`commit`](Self::commit) would, if there are conflicts.
    pub fn check(&self) -> Result<()> {
        refuse(&self.conflicts)
    }

    /// Looks at the host again and writes the changes, or fails as [`Conflict`](ErrorKind::Conflict) and writes none.
    ///
    /// Each file is replaced at once. If this is cut short, applying again finishes it.
    pub async fn commit(self) -> Result<()> {
        blocking(move || {
            let (mut locked, host) = (Locked::acquire(&self.workspace)?, Host::open(&self.folder)?);
            let (edits, mut conflicts) = host.survey(&self.wanted_edits())?;
            let shown: HashSet<_> = self.patch.changes().iter().map(|change| &change.path).collect();
            conflicts.extend(
                edits
                    .iter()
                    .map(|edit| &edit.path)
                    .filter(|path| !shown.contains(path))
                    .cloned(),
            );
            refuse(&conflicts)?;
            if locked.state.base_for(Some(&self.folder)) != self.base {
                return Err(
                    Error::new(ErrorKind::Conflict, "the workspace was applied meanwhile").with_fix("apply again")
                );
            }
            let applied = self.host_after(&locked.objects.tree(self.base)?)?;
            host.write(&locked.objects, &edits, &self.latest)?;
            let (applied, _) = locked.objects.intake()?.commit(&applied)?;
            locked.state.applied.insert(self.folder, applied);
            locked.commit()
        })
        .await
    }

    /// The latest files without those that were left out, which the host never got.
    fn host_after(&self, base: &Tree) -> Result<Tree> {
        let (edited, mut tree) = (
            self.all_edits.iter().map(|edit| &edit.path).collect::<HashSet<_>>(),
            Tree::default(),
        );
        let is_kept = |path, node: &Node| {
            node.is_folder() || edited.contains(path) || base.get(path).is_some_and(|was| !was.is_folder())
        };
        for (path, node) in self.latest.iter().filter(|(path, node)| is_kept(*path, node)) {
            tree.insert(path.clone(), node.clone())?;
        }
        Ok(tree)
    }
}

impl std::fmt::Debug for Apply {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Apply")
            .field("folder", &self.folder)
            .field("conflicts", &self.conflicts)
            .finish_non_exhaustive()
    }
}

fn refuse(conflicts: &[GuestPath]) -> Result<()> {
    if conflicts.is_empty() {
        return Ok(());
    }
    let listed: String = conflicts.iter().take(100).map(|path| format!("\n  {path}")).collect();
    let rest = conflicts
        .len()
        .checked_sub(101)
        .map(|rest| format!("\n  and {} more", rest + 1))
        .unwrap_or_default();
    Err(Error::new(
        ErrorKind::Conflict,
        format!("nothing was applied, since these conflict with the host's folder:{listed}{rest}"),
    )
    .with_fix("undo the host's change, or merge by hand and apply with `--keep PATH`"))
}

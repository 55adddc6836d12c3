//! Performs a `COPY` or an `ADD`.
//!
//! Each source becomes a `Tree`: `from_context`, through `archive` if it is a tar to unpack, or `from_sandbox`.

mod archive;
mod from_context;
mod from_sandbox;
mod mode;

use std::future::ready;
use std::sync::Arc;

use futures_util::TryStreamExt;
use sandkit_core::driver::TreeItem;
use sandkit_core::internal::write_tree_keeping_owners_if_able;
use sandkit_core::{FileKind, GuestPath, Metadata, Result, Sandbox, Streamed};
use sandkit_protocol::config::ENGINE_FILES;
use sandkit_protocol::layer::RUNTIME_FOLDERS;

pub(crate) use self::mode::ModeChange;
use crate::context::Context;
use crate::dockerfile::invalid;
use crate::guest_files::{self, Owner};
use crate::plan::{CopyStep, Sources};

/// What one source puts at the destination.
struct Tree {
    /// The name of the only entry, if the source is a single file.
    file_name: Option<GuestPath>,
    /// The folders that the items need, and do not list.
    implied_folders: Vec<GuestPath>,
    items: Streamed<TreeItem>,
}

impl Tree {
    fn new(file_name: Option<GuestPath>, items: Streamed<TreeItem>) -> Self {
        Self {
            file_name,
            implied_folders: Vec::new(),
            items,
        }
    }
}

/// `source` is the sandbox of the stage or the image that `--from` names.
pub(crate) async fn perform(
    step: &CopyStep,
    context: &Arc<Context>,
    source: Option<&Sandbox>,
    target: &Sandbox,
) -> Result<()> {
    let owner = match &step.owner {
        Some(name) => Some(Owner::look_up(target, name).await?),
        None => None,
    };
    let mut destination = Destination {
        step,
        sandbox: target,
        path: target.files().real_path(&step.destination).await?,
        owner,
        has_become_file: false,
    };
    match (&step.sources, source) {
        (Sources::Context(matches), _) => {
            for found in matches {
                destination
                    .add(from_context::read(context, found, step.unpacks_archives).await?)
                    .await?;
            }
        }
        (Sources::Other(_, patterns), Some(source)) => {
            for path in from_sandbox::find(&source.files(), patterns).await? {
                destination
                    .add(from_sandbox::read(source.files(), &path).await?)
                    .await?;
            }
        }
        (Sources::Other(..), None) => return Err(invalid("`--from` names nothing that was built")),
    }
    for (name, content) in &step.inline_files {
        let items = guest_files::one_file(
            name.into(),
            Metadata::new(FileKind::File, 0o644),
            content.clone().into(),
        );
        destination.add(Tree::new(Some(name.into()), items)).await?;
    }
    Ok(())
}

struct Destination<'a> {
    step: &'a CopyStep,
    sandbox: &'a Sandbox,
    /// The path, with its links followed.
    path: GuestPath,
    owner: Option<Owner>,
    /// Whether an earlier source has become the file at that path.
    has_become_file: bool,
}

impl Destination<'_> {
    async fn add(&mut self, tree: Tree) -> Result<()> {
        if self.has_become_file {
            return Err(invalid("several files cannot be copied to one").with_fix("end the destination with /"));
        }
        let files = self.sandbox.files();
        self.has_become_file = tree.file_name.is_some()
            && !self.step.is_into_folder
            && guest_files::kind_of(&files, &self.path).await? != Some(FileKind::Folder);
        let (folder, new_name) = if self.has_become_file {
            (guest_files::parent_of(&self.path), self.path.file_name())
        } else {
            (self.path.clone(), None)
        };
        guest_files::make_folder(self.sandbox, &folder, self.owner.unwrap_or_default()).await?;
        for implied in tree.implied_folders {
            files.mkdir(folder.join(implied)).await?;
        }
        let mut adapter = Adapter {
            folder: folder.clone(),
            new_name,
            owner: self.owner,
            mode: self.step.mode.clone(),
            is_skipping: false,
        };
        let items = tree.items.try_filter_map(move |item| ready(Ok(adapter.adapt(item))));
        write_tree_keeping_owners_if_able(&files, folder, items).await
    }
}

/// Gives each entry the name, the owner and the mode that the instruction asks for.
struct Adapter {
    folder: GuestPath,
    new_name: Option<GuestPath>,
    owner: Option<Owner>,
    mode: Option<ModeChange>,
    /// Whether the last entry was left out, and so its content must be too.
    is_skipping: bool,
}

impl Adapter {
    fn adapt(&mut self, mut item: TreeItem) -> Option<TreeItem> {
        if let TreeItem::Entry(entry) = &mut item {
            if let Some(name) = self.new_name.take() {
                entry.path = name;
            }
            self.is_skipping = belongs_to_runtime(&self.folder.join(&entry.path));
            let metadata = &mut entry.metadata;
            if let Some(owner) = self.owner {
                (metadata.uid, metadata.gid) = (owner.uid, owner.gid);
            }
            if let Some(change) = self.mode.as_ref().filter(|_| metadata.kind != FileKind::Symlink) {
                metadata.mode = change.apply(metadata.mode, metadata.kind == FileKind::Folder);
            }
        }
        (!self.is_skipping).then_some(item)
    }
}

/// Whether every sandbox and every container covers `path` with something of its own, so that no image shows it.
fn belongs_to_runtime(path: &GuestPath) -> bool {
    RUNTIME_FOLDERS
        .iter()
        .chain(&ENGINE_FILES)
        .any(|covered| path.starts_with(&(*covered).into()))
}

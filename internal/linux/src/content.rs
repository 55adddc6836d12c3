//! Creates the files and folders that a launch plan lists.

use std::fs;

use sandkit_protocol::plan::Content;

/// Creates `content` inside `folder`.
pub fn make_in(content: &Content, folder: &std::path::Path) -> std::io::Result<()> {
    let (Content::Folder(name)
    | Content::File(name, _)
    | Content::Link(name, _)
    | Content::Copy(name, _)
    | Content::Duplicate(name, _)) = content;
    let path = folder.join(name.as_path());
    match content {
        Content::Folder(_) => fs::create_dir(&path),
        Content::File(_, text) => fs::write(&path, text),
        Content::Duplicate(_, source) => {
            std::fs::File::open(source.as_path()).and_then(|source| crate::sparse::copy(&source, &path)?.collect())
        }
        Content::Link(_, target) => std::os::unix::fs::symlink(target.as_path(), &path),
        Content::Copy(_, source) => link_or_copy(source.as_path(), &path),
    }
    .map_err(crate::context(format!("cannot create {}", path.display())))
}

pub fn link_or_copy(source: &std::path::Path, target: &std::path::Path) -> std::io::Result<()> {
    std::fs::hard_link(source, target).or_else(|_| std::fs::copy(source, target).map(drop))
}

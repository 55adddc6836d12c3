//! Tells the interpreter's read of a script from its read of data, since it has no hook for script files.
//!
//! The tools read the tree directly. That leaves these reads, which differ in the calls that lead up to them:
//!
//! | Read | Calls before it |
//! |---|---|
//! | `bash FILE`, `source FILE` | The hook for that command |
//! | A program | One `stat` of the file, after one more if `PATH` was searched |
//! | `<FILE` | A `stat` of each component of the path, and then another of the file. Each symlink is read twice |
//!
//! A read that fits more than one row counts as data, which is never changed.

use crate::tree::{Content, Inode, Node};

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum ScriptUse {
    /// As the argument of `bash` or `source`.
    Named,
    /// As a program.
    Executed,
}

/// What a `stat` found.
#[derive(Clone, Copy, PartialEq, Eq, Default)]
enum Found {
    #[default]
    Other,
    FolderOrLink,
    Executable(Inode),
}

/// The calls since the last command, read or write.
#[derive(Default)]
pub(super) struct ScriptReads {
    /// The last component of the path that `bash` or `source` is about to read.
    named: Option<String>,
    /// Whether the last command is one of the interpreter's that reads data.
    is_in_tool: bool,
    /// The last three results of `stat`, oldest first.
    found: [Found; 3],
    links_read: usize,
}

fn last_component(path: &str) -> &str {
    path.rsplit('/').next().unwrap_or(path)
}

impl ScriptReads {
    pub(super) fn on_command(&mut self, name: &str) {
        *self = Self {
            is_in_tool: name == "dd",
            ..Self::default()
        };
    }

    pub(super) fn on_named_script(&mut self, path: &str) {
        self.named = Some(last_component(path).into());
    }

    pub(super) fn on_stat(&mut self, file: Option<&(Inode, Node)>) {
        self.found.rotate_left(1);
        self.found[2] = match file {
            Some((
                _,
                Node {
                    content: Content::Folder(_) | Content::Link(_),
                    ..
                },
            )) => Found::FolderOrLink,
            Some((inode, node)) if node.mode & 0o111 != 0 => Found::Executable(*inode),
            _ => Found::Other,
        };
    }

    pub(super) fn on_read_link(&mut self) {
        self.links_read += 1;
    }

    /// How the file is used, if it is read as a script. `is_link` tells whether `path` ends in a symlink.
    pub(super) fn on_read(&mut self, path: &str, inode: Inode, is_link: bool) -> Option<ScriptUse> {
        let Self {
            named,
            is_in_tool,
            found,
            links_read,
        } = std::mem::take(self);
        if named.is_some_and(|name| name == last_component(path)) {
            return Some(ScriptUse::Named);
        }
        let is_in_root = path.rfind('/') == Some(0);
        let may_be_redirection = if is_link {
            links_read != 1
        } else {
            found[1] == found[2] && (found[0] == Found::FolderOrLink || is_in_root)
        };
        (found[2] == Found::Executable(inode) && !may_be_redirection && !is_in_tool).then_some(ScriptUse::Executed)
    }
}

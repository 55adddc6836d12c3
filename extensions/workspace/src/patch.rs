//! Shows how two trees differ, as git would.

use std::fmt;
use std::time::{Duration, Instant};

use sandkit_core::{Difference, GuestPath, Result};
use similar::TextDiff;

use crate::changes::{Changes, Edit};
use crate::node::Node;
use crate::objects::Objects;

/// A larger file is shown as a binary one is.
const MAX_TEXT_FILE_BYTES: u64 = 4 << 20;
/// After this much, only the files' names are shown.
const MAX_PATCH_BYTES: usize = 64 << 20;
/// After this long, hunks are still right but no longer the shortest.
const DIFF_TIMEOUT: Duration = Duration::from_secs(5);

/// The files and links that differ between two states of a workspace.
///
/// As in git, a new file that `.gitignore` excludes is no change, and of a mode only the execute bit counts.
/// `Display` gives a unified diff that holds no terminal control sequences.
#[derive(Clone)]
pub struct Patch {
    changes: Vec<Difference>,
    left_out: Vec<GuestPath>,
    text: Vec<u8>,
    has_binary_files: bool,
}

impl Patch {
    /// Each path, relative to the workspace, in order.
    pub fn changes(&self) -> &[Difference] {
        &self.changes
    }

    /// Whether there are no changes.
    pub fn is_empty(&self) -> bool {
        self.changes.is_empty()
    }

    /// The files and folders that are new but ignored, and any `.git`.
    pub fn left_out(&self) -> &[GuestPath] {
        &self.left_out
    }

    /// The exact diff, as `git apply` takes it. A binary file, or one over 4 MiB, is only named.
    pub fn as_bytes(&self) -> &[u8] {
        &self.text
    }

    /// Whether the diff only names some file, as binary or too large. `git apply` needs `--exclude` for such a file.
    pub fn has_binary_files(&self) -> bool {
        self.has_binary_files
    }

    /// Renders `changes`, reading the files' contents from `objects`. Blocks.
    pub(crate) fn of(objects: &Objects, changes: &Changes) -> Result<Self> {
        let mut patch = Self {
            changes: changes.edits.iter().map(Edit::describe).collect(),
            left_out: changes.left_out.iter().cloned().collect(),
            text: Vec::new(),
            has_binary_files: false,
        };
        let deadline = Instant::now() + DIFF_TIMEOUT;
        for Edit { path, old, new } in &changes.edits {
            match (old, new) {
                // Git shows a change between a file and a symlink as a deletion and an addition.
                (Some(old), Some(new)) if std::mem::discriminant(old) != std::mem::discriminant(new) => {
                    render(&mut patch, objects, path, [Some(old), None], deadline)?;
                    render(&mut patch, objects, path, [None, Some(new)], deadline)?;
                }
                _ => render(&mut patch, objects, path, [old.as_ref(), new.as_ref()], deadline)?,
            }
        }
        Ok(patch)
    }
}

impl fmt::Display for Patch {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        // Unicode's bidirectional controls reorder the text that a reader sees.
        let is_directional = |c| matches!(c, '\u{202a}'..='\u{202e}' | '\u{2066}'..='\u{2069}');
        for chunk in self.text.utf8_chunks() {
            for c in chunk.valid().chars() {
                let is_plain = matches!(c, '\n' | '\t') || !(c.is_control() || is_directional(c));
                if is_plain {
                    write!(f, "{c}")
                } else {
                    write!(f, "{}", c.escape_default())
                }?;
            }
            write!(f, "{}", chunk.invalid().escape_ascii())?;
        }
        Ok(())
    }
}

impl fmt::Debug for Patch {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Patch")
            .field("changes", &self.changes)
            .finish_non_exhaustive()
    }
}

/// Appends the diff of one path to the patch. `sides` is the old node and the new one.
fn render(
    patch: &mut Patch,
    objects: &Objects,
    path: &GuestPath,
    sides: [Option<&Node>; 2],
    deadline: Instant,
) -> Result<()> {
    let text = &mut patch.text;
    let a = quoted("a/", path);
    let b = quoted("b/", path);
    let modes = match sides.map(|side| side.map(git_mode)) {
        [None, Some(mode)] => format!("new file mode {mode}\n"),
        [Some(mode), None] => format!("deleted file mode {mode}\n"),
        [Some(old), Some(new)] if old != new => format!("old mode {old}\nnew mode {new}\n"),
        _ => String::new(),
    };
    text.extend(format!("diff --git {a} {b}\n{modes}").bytes());
    if matches!(sides, [Some(old), Some(new)] if old.has_same_content(new)) {
        return Ok(());
    }
    let name = |side: Option<&Node>, name: String| side.map_or("/dev/null".to_owned(), |_| name);
    let a = name(sides[0], a);
    let b = name(sides[1], b);
    if text.len() > MAX_PATCH_BYTES {
        text.extend(format!("Files {a} and {b} differ, and the patch is too long to show how\n").bytes());
        return Ok(());
    }
    let (Some(old), Some(new)) = (text_of(objects, sides[0])?, text_of(objects, sides[1])?) else {
        text.extend(format!("Binary files {a} and {b} differ\n").bytes());
        patch.has_binary_files = true;
        return Ok(());
    };
    // Only a line feed ends a line for git.
    let [old, new] = [&old, &new].map(|side| side.split_inclusive(|byte| *byte == b'\n').collect::<Vec<_>>());
    let diff = TextDiff::configure().deadline(deadline).diff_slices(&old, &new);
    for (index, hunk) in diff.unified_diff().iter_hunks().enumerate() {
        if index == 0 {
            text.extend(format!("--- {a}\n+++ {b}\n").bytes());
        }
        text.extend(format!("{}\n", hunk.header()).bytes());
        for change in hunk.iter_changes() {
            text.extend(change.tag().to_string().bytes().chain(change.value().iter().copied()));
            if !change.value().ends_with(b"\n") {
                text.extend(b"\n\\ No newline at end of file\n");
            }
        }
    }
    Ok(())
}

/// The content to diff, or `None` for a file that is too large or, by git's rule of a NUL byte, binary.
fn text_of(objects: &Objects, node: Option<&Node>) -> Result<Option<Vec<u8>>> {
    Ok(match node {
        None => Some(Vec::new()),
        Some(Node::Link { target }) => Some(target.as_bytes().to_vec()),
        Some(Node::File {
            size: ..=MAX_TEXT_FILE_BYTES,
            sha256,
            ..
        }) => Some(objects.read(*sha256)?).filter(|text| !text.contains(&0)),
        Some(_) => None,
    })
}

fn git_mode(node: &Node) -> &'static str {
    match node {
        Node::Link { .. } => "120000",
        _ if node.is_executable() => "100755",
        _ => "100644",
    }
}

/// A path as git writes it: in double quotes with octal escapes, if it has anything but plain ASCII.
fn quoted(prefix: &str, path: &GuestPath) -> String {
    let is_plain = |byte: &u8| byte.is_ascii_graphic() && !matches!(byte, b'"' | b'\\');
    let escape = |byte: &u8| {
        if is_plain(byte) || *byte == b' ' {
            char::from(*byte).to_string()
        } else {
            format!("\\{byte:03o}")
        }
    };
    let name: String = path.as_bytes().iter().map(escape).collect();
    if path.as_bytes().iter().all(is_plain) {
        format!("{prefix}{name}")
    } else {
        format!("\"{prefix}{name}\"")
    }
}

//! The answer of `list_files`.

use sandkit_support::EscapedPath;

use crate::text::LineBuffer;
use crate::walk::{Entry, walk};
use crate::{ChildKind, Detail, FileSource, Finder, SourceError};

const THERE_IS_MORE: &str = "[There is more. List a folder inside, lower `depth`, or set `glob`.]";

impl Finder {
    pub(crate) async fn list<S: FileSource>(&self, source: &S, depth: usize) -> Result<String, S::Error> {
        let listing = walk(source, &self.root, depth, Detail::Full).await;
        let listing = listing.map_err(SourceError::into_inner)?;
        let mut lines = LineBuffer::new(self.max_bytes);
        let mut chosen = listing.entries.iter().filter(|entry| self.is_chosen(&entry.path));
        let all_fit = chosen.all(|entry| lines.push(&self.describe(entry)));
        Ok(if !all_fit || listing.is_truncated {
            lines.text + THERE_IS_MORE
        } else if !lines.text.is_empty() {
            lines.text.trim_end().into()
        } else if self.glob.is_set() {
            format!("No path in {} matches the glob.", EscapedPath(&self.root))
        } else {
            "The folder is empty.".into()
        })
    }

    fn describe(&self, entry: &Entry) -> String {
        let path = self.full_path(&entry.path);
        let path = EscapedPath(&path);
        let mark = if entry.is_ignored { " (ignored)" } else { "" };
        match &entry.kind {
            ChildKind::Link(target) => format!("{path} -> {}{mark}", EscapedPath(target)),
            ChildKind::Folder => format!("{path}/{mark}"),
            ChildKind::File(size) => format!("{path} ({size}){mark}"),
            ChildKind::Special => format!("{path} (a pipe, a socket or a device){mark}"),
        }
    }
}

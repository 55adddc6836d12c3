//! Plans a `COPY` or an `ADD`.

use std::sync::Arc;

use sandkit_core::Result;
use sandkit_core::internal::blocking;
use serde_json::json;

use super::Base;
use super::stage::StagePlanner;
use crate::context::{Context, Match};
use crate::copy::ModeChange;
use crate::dockerfile::CopyInstruction;
use crate::pattern::absolute_in;

pub(crate) struct CopyStep {
    pub(crate) sources: Sources,
    /// The name and the content of each heredoc.
    pub(crate) inline_files: Vec<(String, String)>,
    pub(crate) unpacks_archives: bool,
    /// An absolute path.
    pub(crate) destination: String,
    /// Whether the destination was written as a folder, with a slash at its end.
    pub(crate) is_into_folder: bool,
    /// `USER[:GROUP]`.
    pub(crate) owner: Option<String>,
    pub(crate) mode: Option<ModeChange>,
}

pub(crate) enum Sources {
    Context(Vec<Arc<Match>>),
    /// Paths or patterns in another stage or an image.
    Other(Base, Vec<String>),
}

impl CopyStep {
    /// As in Docker, a file's time does not count. The caller adds the state of any other stage.
    pub(super) fn fingerprint(&self) -> String {
        let describe = |found: &Arc<Match>| {
            let files = found.files.iter().map(|file| {
                let metadata = &file.entry.metadata;
                json!([file.entry.path, metadata.mode, metadata.link_target, file.digest])
            });
            json!([found.is_folder, Vec::from_iter(files)])
        };
        let sources = match &self.sources {
            Sources::Context(matches) => matches.iter().map(describe).collect(),
            Sources::Other(_, patterns) => json!(patterns),
        };
        let mode = self.mode.as_ref().map(ModeChange::as_str);
        let target = json!([self.destination, self.is_into_folder, self.owner, mode]);
        json!(["copy", sources, self.inline_files, self.unpacks_archives, target]).to_string()
    }
}

impl StagePlanner<'_> {
    pub(super) async fn plan_copy(
        &mut self,
        copy: &CopyInstruction,
        source: Option<Base>,
        context: &Arc<Context>,
    ) -> Result<CopyStep> {
        let patterns = copy
            .sources
            .iter()
            .map(|word| self.expand(word))
            .collect::<Result<Vec<_>>>()?;
        patterns
            .iter()
            .try_for_each(|pattern| CopyInstruction::refuse_url(pattern))?;
        let sources = match source {
            Some(base) => Sources::Other(base, patterns),
            None => {
                let context = Arc::clone(context);
                let find_all = move || {
                    patterns
                        .iter()
                        .map(|pattern| context.find(pattern))
                        .collect::<Result<Vec<_>>>()
                };
                Sources::Context(blocking(find_all).await?.into_iter().flatten().map(Arc::new).collect())
            }
        };
        let mut inline_files = Vec::new();
        for heredoc in &copy.heredocs {
            let mut content = heredoc.content();
            if heredoc.expands {
                content = self.outline.expander.heredoc(&content, &self.variables)?;
            }
            inline_files.push((heredoc.name.rsplit('/').next().unwrap_or_default().to_owned(), content));
        }
        let destination = self.expand(&copy.destination)?;
        let mode = copy.chmod.as_ref().map(|word| ModeChange::parse(self.expand(word)?));
        Ok(CopyStep {
            sources,
            inline_files,
            unpacks_archives: copy.unpacks_archives,
            is_into_folder: matches!(destination.rsplit('/').next(), Some("" | ".")),
            destination: absolute_in(&self.config.workdir, &destination),
            mode: mode.transpose()?,
            owner: copy
                .chown
                .as_ref()
                .map(|word| self.expand(word))
                .transpose()?
                .filter(|owner| !owner.is_empty()),
        })
    }
}

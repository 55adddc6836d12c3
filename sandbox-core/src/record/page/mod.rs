//! Renders a record as one HTML page that needs no other file and no script.
//!
//! Every text from the record goes through [`html::text`], and only ever into an element's content. The page's content
//! security policy is the second defence: it allows nothing but the one style sheet.

mod changed_files;
mod html;
mod network;
mod overview;
mod timeline;

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use sha2::{Digest, Sha256};

use self::changed_files::ChangedFiles;
use self::html::text;
use self::network::Destinations;
use self::timeline::Timeline;
use super::{Entry, RecordOutcome, RecordSummary, Records};
use crate::internal::blocking;
use crate::{Difference, Error, ErrorKind, Result, SandboxId};

const STYLE: &str = include_str!("style.css");

impl Records {
    /// Renders the record of `id` as one self-contained HTML page: a summary, a timeline, the connections and the
    /// changed files. The page runs no script and loads nothing, and what the guest wrote is only ever text in it.
    ///
    /// With [`ask_backends`](Self::ask_backends), the page of a running sandbox has the sandbox's present diff.
    ///
    /// ```no_run
    /// # async fn example(records: sandkit_core::Records, id: sandkit_core::SandboxId) -> Result<(), Box<dyn std::error::Error>> {
    /// std::fs::write("history.html", records.html(&id).await?)?;
    /// # Ok(()) }
    /// ```
    ///
    /// # Errors
    ///
    /// [`NotFound`](ErrorKind::NotFound) if there is no such record, and [`InvalidData`](ErrorKind::InvalidData) if a
    /// newer sandkit wrote it.
    pub async fn html(&self, id: &SandboxId) -> Result<String> {
        let summary = self.summary(id).await?;
        let entries = self.read(id).await?;
        let present_diff = match summary.outcome {
            RecordOutcome::Running => Some(self.present_diff(id).await),
            _ => None,
        };
        blocking(move || Ok(render(&summary, &entries, present_diff))).await
    }

    async fn present_diff(&self, id: &SandboxId) -> Result<Vec<Difference>> {
        let diff = async { self.open_backend(id.backend()).await?.connect(id).await?.diff().await };
        let too_slow = |_| Error::new(ErrorKind::Other, "the diff took too long");
        tokio::time::timeout(self.diff_timeout, diff).await.map_err(too_slow)?
    }
}

fn render(summary: &RecordSummary, entries: &[Entry], present_diff: Option<Result<Vec<Difference>>>) -> String {
    let timeline = Timeline::new(entries, summary.outcome);
    let destinations = Destinations::new(entries);
    let files = ChangedFiles::new(entries, present_diff);
    let title = text(summary.name.as_deref().unwrap_or(summary.id.as_str()));
    let style_hash = STANDARD.encode(Sha256::digest(STYLE));
    format!(
        r#"<!doctype html>
<html lang="en">
<head>
<meta charset="utf-8">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'sha256-{style_hash}'; base-uri 'none'; form-action 'none'">
<meta name="viewport" content="width=device-width, initial-scale=1">
<title>{title} · sandkit log</title>
<style>{STYLE}</style>
</head>
<body>
{}<main>
{}{}{}</main>
<footer>Times are in UTC. Exits, output and changed files are as the sandbox reported them, so a workload that took
over its sandbox could have falsified them. The host itself saw the commands, file calls and connections.</footer>
</body>
</html>
"#,
        overview::render(summary, entries, &timeline, &destinations, &files),
        timeline.render(),
        destinations.render(),
        files.render(),
    )
}

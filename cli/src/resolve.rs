//! Finds the sandbox or the snapshot that the user means by a whole id, a name or the start of an id.

use std::fmt::Display;

use sandkit::{Error, ErrorKind, Filter, Result, Sandbox, SandboxId, SnapshotId};

use crate::backends::{self, BackendChoice};
use crate::names;

/// The length of the random part of an id that sandkit made. The ids that hosted services make are longer.
const RANDOM_PART_LENGTH: usize = 16;
const MAX_CANDIDATES_SHOWN: usize = 20;
const MIN_PREFIX_TO_DELETE: usize = 3;

impl BackendChoice {
    /// The id of the sandbox that `text` means. A whole id is returned as it is, even if its sandbox has ended.
    ///
    /// Fails as `NotFound` if no sandbox matches, and as `InvalidInput` if several do.
    pub(crate) async fn find(&self, text: &str) -> Result<SandboxId> {
        SandboxFinder::new(self).find(text).await
    }

    /// Connects to the sandbox that `text` means.
    pub(crate) async fn connect_to(&self, text: &str) -> Result<Sandbox> {
        self.connect(&self.find(text).await?).await
    }

    /// Like [`find`](Self::find), for a snapshot.
    pub(crate) async fn find_snapshot(&self, text: &str) -> Result<SnapshotId> {
        let parsed = text.parse::<SnapshotId>();
        let backend = match &parsed {
            Ok(id) if id.local().len() >= RANDOM_PART_LENGTH => return parsed,
            Ok(id) => self.open_for_id(id.backend()).await?,
            Err(_) if as_id(text).is_some() => return parsed,
            Err(_) => self.open().await?,
        };
        let short_text = text.strip_prefix("snap-").unwrap_or(text);
        let prefix = parsed.as_ref().map_or(short_text, SnapshotId::local);
        let mut ids = Vec::from_iter(backend.snapshots().await?.into_iter().map(|snapshot| snapshot.id));
        ids.retain(|id| !prefix.is_empty() && id.local().starts_with(prefix));
        if ids.iter().any(|id| id.as_str() == text) {
            return parsed;
        }
        match only_match(text, ids)? {
            Some(id) => Ok(id),
            None => parsed.map_err(|_| {
                let message = format!("no snapshot has an id that starts with `{}`", text.escape_debug());
                Error::new(ErrorKind::NotFound, message).with_fix("`sandkit snapshots` lists them")
            }),
        }
    }
}

/// A sandbox's id, with its name if it has one.
type Candidate = (SandboxId, Option<String>);

/// Resolves any number of names and prefixes with one listing.
pub(crate) struct SandboxFinder<'a> {
    choice: &'a BackendChoice,
    listed: Option<Vec<Candidate>>,
}

impl<'a> SandboxFinder<'a> {
    pub(crate) fn new(choice: &'a BackendChoice) -> Self {
        Self { choice, listed: None }
    }

    /// See [`BackendChoice::find`].
    pub(crate) async fn find(&mut self, text: &str) -> Result<SandboxId> {
        let id = as_id(text);
        let matches = match &id {
            Some(id) if is_whole(id) => return Ok(id.clone()),
            Some(id) if !self.choice.is_in_reach(id.backend()) => self.matches_on(id.backend(), text).await?,
            _ => self.matches_in_reach(text).await?,
        };
        // What has the form of an id may be that of an ended sandbox, whose backend can tell why it ended.
        only_match(text, matches)?.or(id).ok_or_else(|| no_match(text))
    }

    /// Like [`find`](Self::find), but refuses a prefix that is very short or that matches nothing.
    pub(crate) async fn find_to_remove(&mut self, text: &str) -> Result<SandboxId> {
        let id = self.find(text).await?;
        // `rm` succeeds for a sandbox that has ended, which a mistyped prefix must not pass for.
        if backends::is_local(id.backend()) && !is_whole(&id) {
            return Err(no_match(text));
        }
        let mut listed = self.listed.iter().flatten();
        if !listed.any(|(_, name)| name.as_deref() == Some(text)) {
            require_long_enough_to_delete(text, &id)?;
        }
        Ok(id)
    }

    async fn matches_on(&self, backend_name: &str, text: &str) -> Result<Vec<SandboxId>> {
        let backend = self.choice.open_for_id(backend_name).await?;
        let listed = backend.list(Filter::all()).await?;
        Ok(best_matches(text, listed.into_iter().map(|info| (info.id, None))))
    }

    async fn matches_in_reach(&mut self, text: &str) -> Result<Vec<SandboxId>> {
        let listed = match &self.listed {
            Some(listed) => listed,
            None => {
                let infos = self.choice.list_in_reach(Filter::all()).await?;
                let candidates = infos
                    .iter()
                    .map(|info| (info.id.clone(), names::of(info).map(String::from)));
                self.listed.insert(candidates.collect())
            }
        };
        // A bare prefix is too easy to mistype for it to match a sandbox that `ls` does not show.
        let chosen = self.choice.named().map(backends::name_of);
        let is_eligible = |(id, name): &&Candidate| {
            chosen.is_none_or(|chosen| chosen.trim() == id.backend())
                || name.as_deref() == Some(text)
                || text.starts_with(id.backend())
        };
        Ok(best_matches(text, listed.iter().filter(is_eligible).cloned()))
    }
}

/// `text` as an id, whole or not, if it starts with a backend's name.
pub(crate) fn as_id(text: &str) -> Option<SandboxId> {
    let id = text.parse::<SandboxId>().ok()?;
    backends::is_registered(id.backend()).then_some(id)
}

/// Whether `id` is too long to be only the start of an id.
pub(crate) fn is_whole(id: &SandboxId) -> bool {
    random_part(id).len() >= RANDOM_PART_LENGTH
}

/// A pod's id is `kubernetes-NAMESPACE-RANDOM`, and every other id is `BACKEND-RANDOM`.
fn random_part(id: &SandboxId) -> &str {
    match id.backend() {
        "kubernetes" => id.local().rsplit_once('-').map_or("", |(_namespace, random)| random),
        _ => id.local(),
    }
}

/// How a sandbox matches what the user typed. As in Docker, an earlier kind of match hides the later kinds.
#[derive(PartialEq, Eq, PartialOrd, Ord, Clone, Copy)]
enum Match {
    WholeId,
    Name,
    Prefix,
}

/// The candidates that match `text` best, in their own order.
pub(crate) fn best_matches(text: &str, candidates: impl IntoIterator<Item = Candidate>) -> Vec<SandboxId> {
    let matches = Vec::from_iter(
        candidates
            .into_iter()
            .filter_map(|(id, name)| Some((match_of(text, &id, name.as_deref())?, id))),
    );
    let best = matches.iter().map(|(kind, _)| *kind).min();
    let best_ones = matches.into_iter().filter(|(kind, _)| Some(*kind) == best);
    best_ones.map(|(_, id)| id).collect()
}

fn match_of(text: &str, id: &SandboxId, name: Option<&str>) -> Option<Match> {
    if text.is_empty() {
        return None;
    }
    if text == id.as_str() {
        return Some(Match::WholeId);
    }
    if name == Some(text) {
        return Some(Match::Name);
    }
    // A backend's name alone, or a part of it, is no prefix: `d` must not mean the only sandbox on Docker.
    let goes_past_backend = text.len() > id.as_str().len() - id.local().len();
    let is_prefix = random_part(id).starts_with(text) || (goes_past_backend && id.as_str().starts_with(text));
    is_prefix.then_some(Match::Prefix)
}

fn only_match<Id: Display>(text: &str, mut ids: Vec<Id>) -> Result<Option<Id>> {
    if ids.len() > 1 {
        return Err(ambiguous(text, &ids));
    }
    Ok(ids.pop())
}

/// Refuses a very short `prefix` of `id`. The name of a sandbox that is gone, such as `db`, often starts another's id.
pub(crate) fn require_long_enough_to_delete(prefix: &str, id: &SandboxId) -> Result<()> {
    if prefix.len() >= MIN_PREFIX_TO_DELETE {
        return Ok(());
    }
    let message = format!("no sandbox has the name `{prefix}`, and as a prefix of {id} it is too short for a deletion");
    let fix = format!("if you mean that sandbox, type at least {MIN_PREFIX_TO_DELETE} characters of its id");
    Err(Error::new(ErrorKind::InvalidInput, message).with_fix(fix))
}

fn no_match(text: &str) -> Error {
    let message = format!("no sandbox has the name or id `{}`", text.escape_debug());
    Error::new(ErrorKind::NotFound, message)
        .with_fix("`sandkit ls` lists them; for one on a cluster or a hosted service, add --backend")
}

/// The error for a `text` that matches all of `ids`.
pub(crate) fn ambiguous(text: &str, ids: &[impl Display]) -> Error {
    let mut lines = vec![format!("`{}` matches {} ids:", text.escape_debug(), ids.len())];
    lines.extend(ids.iter().take(MAX_CANDIDATES_SHOWN).map(ToString::to_string));
    if ids.len() > MAX_CANDIDATES_SHOWN {
        lines.push(format!("and {} more", ids.len() - MAX_CANDIDATES_SHOWN));
    }
    Error::new(ErrorKind::InvalidInput, lines.join("\n    ")).with_fix("type more of the id")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_hides_a_prefix_and_a_backends_name_matches_nothing() {
        let sandboxes = [
            ("docker-ab11111111111111", None),
            ("gvisor-ab22222222222222", Some("ab1")),
            ("kubernetes-evals-cd33333333333333", Some("")),
        ];
        let ids = sandboxes.map(|(id, _)| id.parse::<SandboxId>().unwrap());
        let cases: [(&str, &[usize]); 10] = [
            ("ab", &[0, 1]),
            ("ab1", &[1]),
            ("ab11", &[0]),
            ("docker-a", &[0]),
            ("cd", &[2]),
            ("kubernetes-evals-c", &[2]),
            ("d", &[]),
            ("docker-", &[]),
            ("e", &[]),
            ("", &[]),
        ];
        for (text, expected) in cases {
            let candidates = ids
                .iter()
                .cloned()
                .zip(sandboxes.map(|(_, name)| name.map(String::from)));
            let expected = Vec::from_iter(expected.iter().map(|index| ids[*index].clone()));
            assert_eq!(best_matches(text, candidates), expected, "{text}");
        }
    }
}

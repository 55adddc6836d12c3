//! Finds the record that a name, an id, a prefix or an alias stands for. The sandbox may be long gone.

use sandkit::internal::{escaped, none_if_not_found};
use sandkit::record::RecordFilter;
use sandkit::{Error, ErrorKind, Records, Result, SandboxId};

use crate::backends::{self, BackendChoice};
use crate::{print, resolve};

/// The sandbox that `log ID` shows.
pub(super) struct Target {
    pub(super) id: SandboxId,
    /// A gateway's sandbox that is paused without its memory goes on as another sandbox of the backend. These are the
    /// ones that it was before, oldest first.
    pub(super) earlier_ids: Vec<SandboxId>,
}

/// The records that a text stands for. Each list has at least one id.
pub(super) enum Found {
    One(SandboxId),
    /// The only record whose id starts with the text.
    ByPrefix(SandboxId),
    /// The records of one sandbox of a gateway, oldest first.
    Alias(Vec<SandboxId>),
    /// Sandboxes that had the same name in turn, newest first.
    Namesakes(Vec<SandboxId>),
}

impl Target {
    /// Looks among the records. Of several sandboxes that had the name, it takes the newest.
    pub(super) async fn recorded(records: &Records, text: &str) -> Result<Self> {
        Ok(match find(records, text).await? {
            Found::One(id) | Found::ByPrefix(id) => Self::only(id),
            Found::Alias(ids) => Self::last_of(ids),
            Found::Namesakes(mut ids) => {
                let name = escaped(text);
                print::note(format_args!(
                    "this is the newest of {} sandboxes named {name}; `sandkit log --name {name}` lists them",
                    ids.len()
                ));
                Self::only(ids.swap_remove(0))
            }
        })
    }

    /// Looks among the running sandboxes, which need no record.
    pub(super) async fn running(choice: &BackendChoice, records: &Records, text: &str) -> Result<Self> {
        Ok(match find_alias(records, text).await? {
            Some(ids) => Self::last_of(ids),
            None => Self::only(choice.find(text).await?),
        })
    }

    fn only(id: SandboxId) -> Self {
        Self {
            id,
            earlier_ids: Vec::new(),
        }
    }

    fn last_of(mut ids: Vec<SandboxId>) -> Self {
        Self {
            id: ids.remove(ids.len() - 1),
            earlier_ids: ids,
        }
    }
}

pub(super) async fn find(records: &Records, text: &str) -> Result<Found> {
    let whole_id = text.parse::<SandboxId>().ok();
    if let Some(id) = &whole_id
        && records.path(id).exists()
    {
        return Ok(Found::One(id.clone()));
    }
    if let Some(ids) = find_alias(records, text).await? {
        return Ok(Found::Alias(ids));
    }
    let summaries = records.search(&RecordFilter::all()).await?.records;
    let is_name = summaries.iter().any(|record| record.name.as_deref() == Some(text));
    let candidates = summaries.into_iter().map(|record| (record.id, record.name));
    let mut ids = resolve::best_matches(text, candidates);
    match (ids.len(), whole_id) {
        // Reading the record gives the library's error.
        (0, Some(id)) if backends::is_registered(id.backend()) => Ok(Found::One(id)),
        (0, _) => {
            let error = Error::new(ErrorKind::NotFound, format!("there is no record of {}", escaped(text)));
            Err(error.with_fix("check the name or the id; `sandkit log` lists the records"))
        }
        (1, _) if is_name => Ok(Found::One(ids.remove(0))),
        (1, _) => Ok(Found::ByPrefix(ids.remove(0))),
        _ if is_name => Ok(Found::Namesakes(ids)),
        _ => Err(resolve::ambiguous(text, &ids)),
    }
}

async fn find_alias(records: &Records, text: &str) -> Result<Option<Vec<SandboxId>>> {
    if text.is_empty() || !text.bytes().all(|byte| byte.is_ascii_hexdigit()) {
        return Ok(None);
    }
    none_if_not_found(records.find(text).await)
}

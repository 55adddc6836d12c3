//! `log --rm`: deletes records.

use sandkit::internal::escaped;
use sandkit::{Error, ErrorKind, Records, Result, SandboxId};
use serde_json::json;

use super::asking_backends;
use super::list::filter_from;
use super::target::{self, Found};
use crate::args::LogArgs;
use crate::backends::BackendChoice;
use crate::{OWN_FAILURE, print, resolve};

/// Prints the ids of the deleted records. A record that is kept stops no other deletion, and makes the exit code 125.
pub(super) async fn delete(choice: &BackendChoice, records: &Records, args: &LogArgs) -> Result<u8> {
    let asking = asking_backends(choice, records);
    let mut deleted = Vec::new();
    let mut failures = Vec::new();
    let mut pending = Vec::new();
    if args.ids.is_empty() {
        let filter = filter_from(choice, records, args).await?;
        // Scripts pass --backend to every command, so with an empty `$id` it must not choose all of a backend's records.
        if args.filters.is_empty() && !args.all {
            let message = "--rm needs an id, or a filter other than --backend";
            let error = Error::new(ErrorKind::InvalidInput, message);
            return Err(error.with_fix("add --all to delete every record"));
        }
        let result = asking.delete_matching(&filter).await?;
        deleted = result.ids;
        for (id, error) in result.kept {
            if args.force {
                pending.push(id);
            } else {
                failures.push(error);
            }
        }
    }
    for text in &args.ids {
        match ids_to_delete(records, text).await {
            Ok(ids) => pending.extend(ids),
            Err(error) => failures.push(error),
        }
    }
    for id in pending {
        let result = if args.force {
            asking.force_delete(&id).await
        } else {
            asking.delete(&id).await
        };
        match result {
            Ok(()) => deleted.push(id),
            // Two arguments named the same record.
            Err(_) if deleted.contains(&id) => {}
            Err(error) => failures.push(error),
        }
    }
    let code = if args.format.json {
        print::line(json!(deleted))?
    } else {
        print::lines(deleted)?
    };
    for error in &failures {
        print::note(error);
    }
    Ok(if failures.is_empty() { code } else { OWN_FAILURE })
}

async fn ids_to_delete(records: &Records, text: &str) -> Result<Vec<SandboxId>> {
    match target::find(records, text).await? {
        Found::One(id) => Ok(vec![id]),
        Found::ByPrefix(id) => resolve::require_long_enough_to_delete(text, &id).map(|()| vec![id]),
        Found::Alias(ids) => Ok(ids),
        Found::Namesakes(ids) => {
            let name = escaped(text);
            let message = format!("{} sandboxes have had the name {name}", ids.len());
            let fix = format!("give an id, or delete all of their records with `sandkit log --rm --name {name}`");
            Err(Error::new(ErrorKind::InvalidInput, message).with_fix(fix))
        }
    }
}

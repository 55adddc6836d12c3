//! `rm`: tears down the sandboxes that the user names, or all those that match.

use std::collections::BTreeMap;

use sandkit::{ErrorKind, Result, SandboxId, SandboxInfo};

use crate::args::RmArgs;
use crate::backends::BackendChoice;
use crate::label_filter::{self, LabelFilter};
use crate::lifecycle::remove_each;
use crate::resolve::SandboxFinder;
use crate::{OWN_FAILURE, checkout, features, print};

/// The label that `serve` puts on its clients' sandboxes.
const GATEWAY_LABEL: &str = "sandkit-gateway";
/// The detail by which Docker's backend marks a container that another home's client made.
const OTHER_HOME_DETAIL: &str = "other_home";
const ALREADY_ENDED: (ErrorKind, &str) = (ErrorKind::Gone, "is not running");

pub(crate) async fn rm(choice: &BackendChoice, args: RmArgs) -> Result<u8> {
    if args.sandboxes.is_empty() {
        return remove_matching(choice, &args.label).await;
    }
    // Everything is resolved first, since a removal could make an ambiguous prefix match one sandbox.
    let mut finder = SandboxFinder::new(choice);
    let mut ids = Vec::new();
    let mut code = 0;
    for text in &args.sandboxes {
        match finder.find_to_remove(text).await {
            Ok(id) => ids.push(id),
            Err(error) if error.kind() == ErrorKind::NotFound && args.force => print::note(error.message()),
            Err(error) => {
                print::note(error);
                code = OWN_FAILURE;
            }
        }
    }
    Ok(remove_ids(choice, &ids).await?.max(code))
}

/// Tears each sandbox down. A sandbox that has already ended is not a failure.
pub(crate) async fn remove_ids(choice: &BackendChoice, ids: &[SandboxId]) -> Result<u8> {
    features::fall_back_unless_built(ids.iter().map(SandboxId::backend))?;
    features::require_workspaces_if_any_exist()?;
    let remove = async |id: &SandboxId| checkout::remove(choice, id).await;
    Ok(remove_each(ids, remove, ALREADY_ENDED).await)
}

/// Tears down what `ls` would list for `labels`, except other programs' sandboxes, and prints the ids.
async fn remove_matching(choice: &BackendChoice, labels: &[LabelFilter]) -> Result<u8> {
    features::require_workspaces_if_any_exist()?;
    let mut sandboxes = label_filter::list(&choice.open().await?, labels).await?;
    sandboxes.sort_by_key(|info| info.created_at);
    let mut ids = Vec::new();
    let mut count_by_owner = BTreeMap::<&str, usize>::new();
    for info in sandboxes {
        match other_owner(&info) {
            Some(owner) => *count_by_owner.entry(owner).or_default() += 1,
            None => ids.push(info.id),
        }
    }
    let remove = async |id: &SandboxId| {
        checkout::remove(choice, id).await?;
        print::line(id).map(drop)
    };
    let code = remove_each(&ids, remove, ALREADY_ENDED).await;
    for (owner, count) in &count_by_owner {
        print::note(format_args!(
            "left {count} of {owner}; `sandkit rm ID` removes any sandbox"
        ));
    }
    if ids.is_empty() && count_by_owner.is_empty() {
        print::note("there is no sandbox to remove");
    }
    Ok(code)
}

/// Who else answers for the sandbox, if anybody does.
fn other_owner(info: &SandboxInfo) -> Option<&'static str> {
    if !info.detached {
        Some("another running program's sandboxes")
    } else if info.labels.contains_key(GATEWAY_LABEL) {
        Some("`sandkit serve`'s sandboxes")
    } else if info.details.contains_key(OTHER_HOME_DETAIL) {
        Some("another SANDKIT_HOME's sandboxes")
    } else {
        None
    }
}

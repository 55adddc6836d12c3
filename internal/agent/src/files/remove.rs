//! Removes a path, or a whole tree.

use std::fs;
use std::path::Path;

use sandkit_linux::removal::Removal;
use sandkit_protocol::wire::Failure;
use tokio::task::coop::consume_budget;

use crate::users::User;

/// Removes a file, a symbolic link or an empty folder.
pub(super) fn remove_entry(path: &Path, user: &User) -> Result<(), Failure> {
    user.act_on(path, |path| {
        if path.symlink_metadata()?.is_dir() {
            fs::remove_dir(path)
        } else {
            fs::remove_file(path)
        }
    })
}

pub(super) async fn remove_tree(path: &Path, user: &User) -> Result<(), Failure> {
    let mut removal = user.act_on(path, Removal::new)?;
    while user.act_on(path, |_| removal.step())? {
        consume_budget().await;
    }
    Ok(())
}

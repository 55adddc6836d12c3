//! The image's users and groups, and the resolution of paths against a user's home.

use std::sync::{Arc, Mutex};

use futures_util::TryStreamExt;
use sandkit_core::{ErrorKind, GuestPath, Result};
use sandkit_support::lock;

use super::UserContext;
use crate::failure::{ApiResult, Failure};
use crate::manager::BackendSandbox;

/// The workload decides how large these files are.
const MAX_TABLE_BYTES: usize = 1 << 20;
/// sandkit's work folder where the image names none. E2B uses the user's home in that case.
const DEFAULT_WORKDIR: &str = "/workspace";

/// `/etc/passwd` and `/etc/group` as last read.
#[derive(Default)]
pub(crate) struct Accounts(Mutex<Arc<AccountTables>>);

#[derive(Default)]
pub(super) struct AccountTables {
    passwd: String,
    group: String,
}

#[derive(Clone)]
pub(super) struct User {
    pub(super) name: String,
    /// The value for `Command::user` and `Files::as_user`, which may be `USER:GROUP`.
    pub(super) run_as: String,
    /// The uid and gid. `None` if the sandbox's own user has no entry in `/etc/passwd`.
    pub(super) ids: Option<(u32, u32)>,
    home: GuestPath,
}

/// The columns that `/etc/passwd` and `/etc/group` have in common.
const NAME_COLUMN: usize = 0;
const ID_COLUMN: usize = 2;

/// The fields of the first line that has `value` in `column`.
fn row<'a>(table: &'a str, column: usize, value: &str) -> Option<Vec<&'a str>> {
    table
        .lines()
        .map(|line| line.split(':').collect::<Vec<_>>())
        .find(|row| row.get(column) == Some(&value))
}

impl AccountTables {
    fn user(&self, name: &str) -> Option<User> {
        let fields = row(&self.passwd, NAME_COLUMN, name).or_else(|| row(&self.passwd, ID_COLUMN, name))?;
        let [name, _, uid, gid, _, home, ..] = fields[..] else {
            return None;
        };
        let ids = Some((uid.parse().ok()?, gid.parse().ok()?));
        Some(User {
            name: name.into(),
            run_as: name.into(),
            ids,
            home: home.into(),
        })
    }

    /// The names of an owner and a group, or else their numbers.
    pub(super) fn names(&self, uid: u32, gid: u32) -> (String, String) {
        let name = |table, id: String| row(table, ID_COLUMN, &id).map_or(id.clone(), |row| row[NAME_COLUMN].to_owned());
        (name(&self.passwd, uid.to_string()), name(&self.group, gid.to_string()))
    }
}

impl Accounts {
    /// An empty `name` is the sandbox's own user.
    pub(super) async fn user(&self, backend_sandbox: &BackendSandbox, name: &str) -> ApiResult<User> {
        let default_user = &backend_sandbox.info.user;
        let wanted = if name.is_empty() {
            default_user.split(':').next().unwrap_or(default_user)
        } else {
            name
        };
        let cached = lock(&self.0).user(wanted);
        let found = match cached {
            None => self.read(backend_sandbox).await?.user(wanted),
            cached => cached,
        };
        if !name.is_empty() {
            return found
                .ok_or_else(|| Failure::unauthenticated(format!("invalid username: the image has no user {name:?}")));
        }
        let unlisted = || User {
            name: wanted.into(),
            run_as: default_user.clone(),
            ids: None,
            home: backend_sandbox.info.workdir.clone(),
        };
        Ok(found.map_or_else(unlisted, |user| User {
            run_as: default_user.clone(),
            ..user
        }))
    }

    /// Reads both files again, since a command may have added a user.
    pub(super) async fn read(&self, backend_sandbox: &BackendSandbox) -> Result<Arc<AccountTables>> {
        let (passwd, group) = tokio::try_join!(
            read_table(backend_sandbox, "/etc/passwd"),
            read_table(backend_sandbox, "/etc/group")
        )?;
        let tables = Arc::new(AccountTables { passwd, group });
        *lock(&self.0) = Arc::clone(&tables);
        Ok(tables)
    }
}

/// A file that is missing or unreadable counts as empty.
async fn read_table(backend_sandbox: &BackendSandbox, path: &str) -> Result<String> {
    let mut chunks = match backend_sandbox.sandbox.files().read_stream(path).await {
        Err(error) if !matches!(error.kind(), ErrorKind::Gone | ErrorKind::Paused) => return Ok(String::new()),
        opened => opened?,
    };
    let mut table = Vec::new();
    while let Some(chunk) = chunks.try_next().await?
        && table.len() < MAX_TABLE_BYTES
    {
        table.extend_from_slice(&chunk);
    }
    Ok(String::from_utf8_lossy(&table).into_owned())
}

impl UserContext {
    /// An absolute path with no `.` or `..`. A relative one starts at the user's home, and an empty one is the work
    /// folder.
    pub(super) fn resolve(&self, path: &str) -> ApiResult<GuestPath> {
        let home = &self.user.home;
        let workdir = &self.backend_sandbox.info.workdir;
        let absolute = match path.strip_prefix('~') {
            None if path.is_empty() => {
                if workdir == &DEFAULT_WORKDIR {
                    home.clone()
                } else {
                    workdir.clone()
                }
            }
            None => home.join(path),
            Some(rest) if rest.is_empty() || rest.starts_with('/') => home.join(rest.trim_start_matches('/')),
            Some(_) => return Err(Failure::invalid("a path cannot start at another user's home")),
        };
        Ok(super::entries::normalize(&absolute))
    }
}

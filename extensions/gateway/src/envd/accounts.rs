//! The image's users and groups, and paths as one of them means them.

use std::sync::{Arc, Mutex};

use futures_util::TryStreamExt;
use sandkit_core::{ErrorKind, GuestPath, Result};

use super::Visit;
use crate::failure::{Answer, Failure};
use crate::fleet::Live;
use crate::lock;

/// The workload decides how large these files are.
const MAX_TABLE: usize = 1 << 20;
/// The contract's work folder where the image names none. E2B's is the user's home.
const UNNAMED_WORKDIR: &str = "/workspace";

/// `/etc/passwd` and `/etc/group` as last read.
#[derive(Default)]
pub(crate) struct Accounts(Mutex<Arc<Tables>>);

#[derive(Default)]
pub(super) struct Tables {
    passwd: String,
    group: String,
}

#[derive(Clone)]
pub(super) struct User {
    pub(super) name: String,
    /// As the sandbox takes it.
    pub(super) acting_as: String,
    /// Unknown for the sandbox's own user if it has no entry.
    pub(super) ids: Option<(u32, u32)>,
    home: GuestPath,
}

fn row<'a>(table: &'a str, column: usize, value: &str) -> Option<Vec<&'a str>> {
    table
        .lines()
        .map(|line| line.split(':').collect::<Vec<_>>())
        .find(|row| row.get(column) == Some(&value))
}

impl Tables {
    fn user(&self, name: &str) -> Option<User> {
        let [name, _, uid, gid, _, home, ..] = row(&self.passwd, 0, name).or_else(|| row(&self.passwd, 2, name))?[..]
        else {
            return None;
        };
        let ids = Some((uid.parse().ok()?, gid.parse().ok()?));
        Some(User {
            name: name.into(),
            acting_as: name.into(),
            ids,
            home: home.into(),
        })
    }

    /// The names of an owner and a group, or else their numbers.
    pub(super) fn names(&self, uid: u32, gid: u32) -> (String, String) {
        let name = |table, id: String| row(table, 2, &id).map_or(id.clone(), |row| row[0].to_owned());
        (name(&self.passwd, uid.to_string()), name(&self.group, gid.to_string()))
    }
}

impl Accounts {
    /// An empty `name` is the sandbox's own user.
    pub(super) async fn user(&self, live: &Live, name: &str) -> Answer<User> {
        let own = &live.info.user;
        let wanted = if name.is_empty() {
            own.split(':').next().unwrap_or(own)
        } else {
            name
        };
        let known = lock(&self.0).user(wanted);
        let found = match known {
            None => self.read(live).await?.user(wanted),
            known => known,
        };
        if !name.is_empty() {
            return found
                .ok_or_else(|| Failure::unauthenticated(format!("invalid username: the image has no user {name:?}")));
        }
        let unlisted = || User {
            name: wanted.into(),
            acting_as: own.clone(),
            ids: None,
            home: live.info.workdir.clone(),
        };
        Ok(found.map_or_else(unlisted, |user| User {
            acting_as: own.clone(),
            ..user
        }))
    }

    /// Afresh, since a command may have added a user.
    pub(super) async fn read(&self, live: &Live) -> Result<Arc<Tables>> {
        let (passwd, group) = tokio::try_join!(read_table(live, "/etc/passwd"), read_table(live, "/etc/group"))?;
        let tables = Arc::new(Tables { passwd, group });
        *lock(&self.0) = Arc::clone(&tables);
        Ok(tables)
    }
}

/// One that is missing or unreadable is empty.
async fn read_table(live: &Live, path: &str) -> Result<String> {
    let mut chunks = match live.sandbox.files().read_stream(path).await {
        Err(error) if !matches!(error.kind(), ErrorKind::Gone | ErrorKind::Paused) => return Ok(String::new()),
        opened => opened?,
    };
    let mut table = Vec::new();
    while let Some(chunk) = chunks.try_next().await?.filter(|_| table.len() < MAX_TABLE) {
        table.extend_from_slice(&chunk);
    }
    Ok(String::from_utf8_lossy(&table).into_owned())
}

impl Visit {
    /// An absolute path with no `.` or `..`. A relative one starts at the user's home, and an empty one is the work folder.
    pub(super) fn resolve(&self, path: &str) -> Answer<GuestPath> {
        let (home, workdir) = (&self.user.home, &self.live.info.workdir);
        let whole = match path.strip_prefix('~') {
            None if path.is_empty() => {
                if workdir == &UNNAMED_WORKDIR {
                    home.clone()
                } else {
                    workdir.clone()
                }
            }
            None => home.join(path),
            Some(rest) if rest.is_empty() || rest.starts_with('/') => home.join(rest.trim_start_matches('/')),
            Some(_) => return Err(Failure::invalid("a path cannot start at another user's home")),
        };
        Ok(super::entries::tidy(&whole))
    }
}

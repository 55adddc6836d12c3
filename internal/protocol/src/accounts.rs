//! Finds users in an image's `/etc/passwd` and `/etc/group`. A static program cannot use NSS.

use serde::{Deserialize, Serialize};

/// The user that a command or a file call acts as.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Account {
    /// The user id.
    pub uid: u32,
    /// The primary group id.
    pub gid: u32,
    /// The primary group id, followed by the supplementary ones.
    pub groups: Vec<u32>,
    /// The home folder: `/home/UID` for a user that has none.
    pub home: String,
}

/// Resolves `USER` or `USER:GROUP`, each a name or a number, as Docker does. A number needs no entry.
///
/// `passwd` and `group` are the contents of `/etc/passwd` and `/etc/group`.
pub fn resolve(user_spec: &str, passwd: &str, group: &str) -> Option<Account> {
    let (user, explicit_group) = match user_spec.split_once(':') {
        Some((user, group)) => (user, Some(group)),
        None => (user_spec, None),
    };
    let entry = passwd_entries(passwd).find(|entry| entry.name == user || entry.uid == user);
    let uid = match &entry {
        Some(entry) => parse_id(entry.uid)?,
        None => id_without_entry(user)?,
    };
    let gid = match (explicit_group, &entry) {
        (Some(name), _) => resolve_group(name, group)?,
        (None, Some(entry)) => parse_id(entry.gid)?,
        (None, None) => 0,
    };
    let mut groups = vec![gid];
    if let (Some(entry), None) = (&entry, explicit_group) {
        let supplementary = group_entries(group)
            .filter(|group| group.members.split(',').any(|member| member == entry.name))
            .filter_map(|group| parse_id(group.gid));
        groups.extend(supplementary.filter(|other| *other != gid));
    }
    let home = match entry {
        Some(entry) if entry.home.starts_with('/') => entry.home.to_owned(),
        _ if uid == 0 => "/root".to_owned(),
        _ => format!("/home/{uid}"),
    };
    Some(Account { uid, gid, groups, home })
}

/// The inverse of [`resolve`]: the user's name if that resolves to these ids, and otherwise `UID:GID`.
pub fn user_spec(uid: u32, gid: u32, passwd: &str) -> String {
    match passwd_entries(passwd).find(|entry| entry.uid == uid.to_string()) {
        Some(entry) if entry.gid == gid.to_string() => entry.name.to_owned(),
        None if (uid, gid) == (0, 0) => "root".to_owned(),
        _ => format!("{uid}:{gid}"),
    }
}

/// The name that `passwd` gives to `uid`.
pub fn name_of(uid: u32, passwd: &str) -> Option<&str> {
    let entry = passwd_entries(passwd).find(|entry| entry.uid == uid.to_string());
    entry.map(|entry| entry.name)
}

fn resolve_group(name: &str, group: &str) -> Option<u32> {
    match group_entries(group).find(|entry| entry.name == name) {
        Some(entry) => parse_id(entry.gid),
        None => id_without_entry(name),
    }
}

/// Refuses `u32::MAX`, which means "leave unchanged" to the kernel and so would leave the caller as root.
fn parse_id(text: &str) -> Option<u32> {
    text.parse().ok().filter(|id| *id != u32::MAX)
}

/// The id of a user or group that the image does not list: a number, or `root`.
fn id_without_entry(name: &str) -> Option<u32> {
    if name == "root" { Some(0) } else { parse_id(name) }
}

struct PasswdEntry<'a> {
    name: &'a str,
    uid: &'a str,
    gid: &'a str,
    home: &'a str,
}

struct GroupEntry<'a> {
    name: &'a str,
    gid: &'a str,
    /// User names, separated by commas.
    members: &'a str,
}

fn passwd_entries(passwd: &str) -> impl Iterator<Item = PasswdEntry<'_>> {
    rows(passwd).filter_map(|row| match row[..] {
        [name, _password, uid, gid, _comment, home, ..] => Some(PasswdEntry { name, uid, gid, home }),
        _ => None,
    })
}

fn group_entries(group: &str) -> impl Iterator<Item = GroupEntry<'_>> {
    rows(group).filter_map(|row| match row[..] {
        [name, _password, gid, members, ..] => Some(GroupEntry { name, gid, members }),
        _ => None,
    })
}

fn rows(file: &str) -> impl Iterator<Item = Vec<&str>> {
    file.lines().map(|line| line.split(':').collect())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn find(user_spec: &str) -> Option<(u32, u32, Vec<u32>, String)> {
        let passwd = "# comment\nroot:x:0:0::/root:/bin/sh\nann:x:1000:100::/home/ann:/bin/sh\n";
        let group = "users:x:100:\nsudo:x:27:bob,ann\n";
        resolve(user_spec, passwd, group).map(|found| (found.uid, found.gid, found.groups, found.home))
    }

    #[test]
    fn names_and_numbers_resolve() {
        assert_eq!(find("ann"), Some((1000, 100, vec![100, 27], "/home/ann".into())));
        assert_eq!(find("1000"), find("ann"));
        assert_eq!(find("ann:sudo"), Some((1000, 27, vec![27], "/home/ann".into())));
        assert_eq!(find("4321:55"), Some((4321, 55, vec![55], "/home/4321".into())));
        assert_eq!(resolve("root", "", "").unwrap().home, "/root");
    }

    #[test]
    fn unknown_names_and_the_unchanged_id_are_refused() {
        for user_spec in ["bob", "ann:nope", "4294967295", "ann:4294967295", "-1", ""] {
            assert_eq!(find(user_spec), None, "{user_spec}");
        }
    }
}

//! Finds users in an image's `/etc/passwd` and `/etc/group`. A static program cannot use NSS.

use serde::{Deserialize, Serialize};

/// Who a command or a file call acts as.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Account {
    /// The user.
    pub uid: u32,
    /// The main group.
    pub gid: u32,
    /// Every group.
    pub groups: Vec<u32>,
    /// The home folder: `/home/UID` for a user that has none.
    pub home: String,
}

/// Resolves `USER` or `USER:GROUP`, each a name or a number, as Docker does. A number needs no entry.
pub fn resolve(wanted: &str, passwd: &str, group: &str) -> Option<Account> {
    let (user, chosen_group) = wanted
        .split_once(':')
        .map_or((wanted, None), |(user, group)| (user, Some(group)));
    // The largest id means "leave unchanged" to the kernel, which would leave the caller as root.
    let number = |text: &str| text.parse::<u32>().ok().filter(|id| *id != u32::MAX);
    let id = |name: &str| number(name).or((name == "root").then_some(0));
    let entry = rows(passwd, 6).find(|row| row[0] == user || row[2] == user);
    let uid = entry.as_ref().map_or_else(|| id(user), |row| number(row[2]))?;
    let gid = match chosen_group {
        Some(name) => rows(group, 4)
            .find(|row| row[0] == name)
            .map_or_else(|| id(name), |row| number(row[2]))?,
        None => entry.as_ref().map_or(Some(0), |row| number(row[3]))?,
    };
    let mut groups = vec![gid];
    if let (Some(entry), None) = (&entry, chosen_group) {
        let joined = rows(group, 4).filter(|row| row[3].split(',').any(|member| member == entry[0]));
        groups.extend(joined.filter_map(|row| number(row[2])).filter(|other| *other != gid));
    }
    let home = match entry.map(|row| row[5]) {
        Some(home) if home.starts_with('/') => home.to_owned(),
        _ if uid == 0 => "/root".to_owned(),
        _ => format!("/home/{uid}"),
    };
    Some(Account { uid, gid, groups, home })
}

/// What [`resolve`] takes for these ids: the user's name where that means the same.
pub fn name(uid: u32, gid: u32, passwd: &str) -> String {
    let entry = rows(passwd, 6).find(|row| row[2] == uid.to_string());
    match entry {
        Some(row) if row[3] == gid.to_string() => row[0].to_owned(),
        None if (uid, gid) == (0, 0) => "root".to_owned(),
        _ => format!("{uid}:{gid}"),
    }
}

fn rows(file: &str, columns: usize) -> impl Iterator<Item = Vec<&str>> {
    file.lines()
        .map(|line| line.split(':').collect::<Vec<_>>())
        .filter(move |row| row.len() >= columns)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn find(wanted: &str) -> Option<(u32, u32, Vec<u32>, String)> {
        let passwd = "# comment\nroot:x:0:0::/root:/bin/sh\nann:x:1000:100::/home/ann:/bin/sh\n";
        let group = "users:x:100:\nsudo:x:27:bob,ann\n";
        resolve(wanted, passwd, group).map(|found| (found.uid, found.gid, found.groups, found.home))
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
        for wanted in ["bob", "ann:nope", "4294967295", "ann:4294967295", "-1", ""] {
            assert_eq!(find(wanted), None, "{wanted}");
        }
    }
}

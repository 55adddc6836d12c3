//! Finds the ids that this user may give to a sandbox's users: all of them for root, or else the subordinate ones.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use rustix::process::{getegid, geteuid, getgroups};
use sandkit_image::NamespaceRunner;
use sandkit_protocol::accounts;
use sandkit_protocol::id_map::{IdMap, IdRange, MapHelpers, OVERFLOW_ID};
use sandkit_protocol::wire::ByteString;

use super::find_program;

const MORE_IDS_FIX: &str = "give this user 65,536 ids in /etc/subuid and /etc/subgid, as `sudo usermod --add-subuids \
                            100000-165535 --add-subgids 100000-165535 $USER` does, and install newuidmap \
                            (`apt install uidmap`)";

/// Why sandboxes have a single user. This is no failure.
#[derive(Debug)]
pub struct NoIdMap {
    /// Tells the user how to get several users.
    pub fix: String,
}

/// The map under which the host user who runs sandkit is the sandbox's root. Blocks.
///
/// `program` is the static program, and `bwrap` makes the namespace for an ordinary user.
pub fn find_id_map(program: &Path, bwrap: &Path) -> Result<IdMap, NoIdMap> {
    let no_id_map = |fix: &str| NoIdMap { fix: fix.to_owned() };
    if geteuid().is_root() {
        return map_for_root()
            .ok_or_else(|| no_id_map("run sandkit outside this user namespace, which has too few ids"));
    }
    let runner = NamespaceRunner {
        program: program.to_owned(),
        id_map: map_for_ordinary_user(bwrap).ok_or_else(|| no_id_map(MORE_IDS_FIX))?,
    };
    match runner.probe() {
        Ok(()) => Ok(runner.id_map),
        Err(cause) => Err(no_id_map(&format!("make this user's subordinate ids usable: {cause}"))),
    }
}

/// Each id stands for itself, as under Docker, so that a mount's owners are those on the host.
fn map_for_root() -> Option<IdMap> {
    let identity_ranges = |path| {
        let ranges = IdRange::parse_all(&fs::read_to_string(path).ok()?).into_iter();
        let unchanged = ranges.map(|range| IdRange {
            outside: range.inside,
            ..range
        });
        Some(unchanged.collect())
    };
    let id_map = IdMap {
        uids: identity_ranges("/proc/self/uid_map")?,
        gids: identity_ranges("/proc/self/gid_map")?,
        helpers: None,
    };
    let can_set_groups = fs::read("/proc/self/setgroups").ok()?.starts_with(b"allow");
    (can_set_groups && includes_nobody(&id_map)).then_some(id_map)
}

fn map_for_ordinary_user(bwrap: &Path) -> Option<IdMap> {
    let uid = geteuid().as_raw();
    let passwd = read_text("/etc/passwd");
    // A user from a directory service is not in that file. newuidmap checks whose ids these are.
    let name = accounts::name_of(uid, &passwd).map(str::to_owned);
    let owners = [uid.to_string(), name.or_else(|| std::env::var("USER").ok())?];
    let subordinate = |path| subordinate_ranges(&read_text(path), &owners);
    let id_map = IdMap {
        uids: build_ranges(uid, 0, &subordinate("/etc/subuid")),
        gids: build_ranges(getegid().as_raw(), 0, &subordinate("/etc/subgid")),
        helpers: Some(MapHelpers {
            bwrap: ByteString::from_os_str(bwrap),
            newuidmap: ByteString::from_os_str(find_program(None, "newuidmap")?),
            newgidmap: ByteString::from_os_str(find_program(None, "newgidmap")?),
        }),
    };
    includes_nobody(&id_map).then_some(id_map)
}

fn read_text(path: &str) -> String {
    String::from_utf8_lossy(&fs::read(path).unwrap_or_default()).into_owned()
}

/// Whether the map reaches 65534 (`nobody`), the highest id that distributions use. apt, for one, downloads in the group `nogroup`.
fn includes_nobody(id_map: &IdMap) -> bool {
    id_map.has_uid(OVERFLOW_ID) && id_map.has_gid(OVERFLOW_ID)
}

/// The first host id and the count of each range that `table`, the text of `/etc/subuid`, gives to any of `owners`.
fn subordinate_ranges(table: &str, owners: &[String]) -> Vec<(u32, u32)> {
    let mut ranges: Vec<(u32, u32)> = Vec::new();
    for line in table.lines() {
        if let [owner, first, count] = line.trim().split(':').collect::<Vec<_>>()[..]
            && owners.iter().any(|name| name == owner)
            && let (Ok(first), Ok(count)) = (first.parse::<u32>(), count.parse::<u32>())
            && let Some(end) = first.checked_add(count)
            // Linux refuses ranges that overlap, and a user may be listed both by name and by number.
            && ranges.iter().all(|(start, length)| end <= *start || start + length <= first)
        {
            ranges.push((first, count));
        }
    }
    ranges
}

/// Maps `own_inside` to the host's `own_id`, and the remaining ids, counting from 0, onto the `subordinate` ranges.
fn build_ranges(own_id: u32, own_inside: u32, subordinate: &[(u32, u32)]) -> Vec<IdRange> {
    let mut ranges = vec![IdRange {
        inside: own_inside,
        outside: own_id,
        count: 1,
    }];
    let mut inside = 0;
    for &(mut outside, mut unused) in subordinate {
        while unused > 0 {
            if inside == own_inside {
                inside += 1;
            }
            let count = if inside < own_inside {
                unused.min(own_inside - inside)
            } else {
                unused
            };
            ranges.push(IdRange { inside, outside, count });
            inside += count;
            outside += count;
            unused -= count;
        }
    }
    ranges
}

/// The same ids, arranged so that the sandbox's `uid` and `gid` are the host user's, and so own that user's files.
pub(super) fn with_host_user_mapped_to(id_map: &IdMap, uid: u32, gid: u32) -> IdMap {
    let rearrange = |ranges: &[IdRange], own_inside| {
        let subordinate: Vec<_> = ranges[1..].iter().map(|range| (range.outside, range.count)).collect();
        build_ranges(ranges[0].outside, own_inside, &subordinate)
    };
    IdMap {
        uids: rearrange(&id_map.uids, uid),
        gids: rearrange(&id_map.gids, gid),
        helpers: id_map.helpers.clone(),
    }
}

/// Whether this user needs a supplementary group to reach `path`, or to use it with the permission bits `needed_permissions`.
///
/// A sandbox with subordinate ids has none of those groups. Blocks.
pub(super) fn needs_supplementary_group(path: &Path, needed_permissions: u32) -> bool {
    const SEARCH: u32 = 0o1;

    let groups = getgroups().unwrap_or_default();
    let needs_group = |path: &Path, needed_permissions: u32| {
        path.metadata().is_ok_and(|file| {
            let is_member = groups.iter().any(|group| group.as_raw() == file.gid());
            let only_for_group = (file.mode() >> 3) & !file.mode() & needed_permissions;
            file.uid() != geteuid().as_raw() && file.gid() != getegid().as_raw() && is_member && only_for_group != 0
        })
    };
    let path = path.canonicalize().unwrap_or_default();
    needs_group(&path, needed_permissions) || path.ancestors().skip(1).any(|parent| needs_group(parent, SEARCH))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn lines(ranges: &[IdRange]) -> Vec<String> {
        ranges.iter().map(IdRange::to_string).collect()
    }

    #[test]
    fn a_users_ranges_are_found_by_name_and_by_number() {
        let table = "# note\nbob:100:50\nann:200:50\r\n1000:200:50\n1000:300:10\nann:4294967295:9\nann:x:1\n";
        let owners = ["1000", "ann"].map(String::from);
        assert_eq!(subordinate_ranges(table, &owners), [(200, 50), (300, 10)]);
    }

    #[test]
    fn the_own_id_can_stand_for_any_user() {
        let subordinate = [(200, 50), (300, 10)];
        assert_eq!(
            lines(&build_ranges(7, 0, &subordinate)),
            ["0 7 1", "1 200 50", "51 300 10"]
        );
        assert_eq!(
            lines(&build_ranges(7, 20, &subordinate)),
            ["20 7 1", "0 200 20", "21 220 30", "51 300 10"]
        );
        assert_eq!(
            lines(&build_ranges(7, 99, &subordinate)),
            ["99 7 1", "0 200 50", "50 300 10"]
        );
    }
}

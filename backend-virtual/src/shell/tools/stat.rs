//! `stat`, and the facts about a file that several tools show.

use chrono::{DateTime, Utc};

use super::call::{Call, Context, Result, unsupported};
use super::files::Entry;
use super::pattern::take_char;
use crate::shell::names;
use crate::tree::{Content, LastLink, MAX_NAME, Node};

/// Sizes that depend on the file system are those of ext4.
pub(in crate::shell) const DISK_BLOCK: u64 = 4096;
pub(super) const FULL_TIME: &str = "%F %T.%f %z";

/// A dash stands for a time that is not kept, as it does in GNU's `stat`.
const DEFAULT_FORMAT: &str = "  File: %L\n  Size: %-10s\tBlocks: %-10b IO Block: 4096   %F\n\
    Device: 0,0\tInode: %-11i Links: %h\nAccess: (%04a/%A)  Uid: (%5u/%8U)   Gid: (%5g/%8G)\n\
    Access: -\nModify: %y\nChange: -\n Birth: -\n";

pub(in crate::shell) fn shown_size(node: &Node) -> u64 {
    if node.is_folder() { DISK_BLOCK } else { node.size() }
}

pub(super) fn disk_usage(node: &Node) -> u64 {
    match node.content {
        Content::Link(_) => 0,
        _ => shown_size(node).next_multiple_of(DISK_BLOCK),
    }
}

pub(super) fn modified(node: &Node) -> DateTime<Utc> {
    node.modified.into()
}

/// The number of hard links. Those of a folder are its name, its `.`, and the `..` of each folder in it.
pub(super) fn link_count(call: &mut Call<'_>, entry: &Entry) -> Result<usize> {
    if !entry.node.is_folder() {
        return Ok(entry.node.links as usize);
    }
    Ok(2 + call
        .children(entry)?
        .iter()
        .filter(|child| child.node.is_folder())
        .count())
}

/// The type and permissions as `ls -l` shows them.
pub(super) fn mode_text(node: &Node) -> String {
    let kind = match node.content {
        Content::File(_) => '-',
        Content::Folder(_) => 'd',
        Content::Link(_) => 'l',
        Content::Device(_) => 'c',
    };
    std::iter::once(kind).chain(permissions(node.mode)).collect()
}

pub(super) async fn stat(call: &mut Call<'_>) -> Result {
    let format = match call.values(&["c", "printf"]).pop() {
        Some(("c", format)) => format + "\n",
        Some((_, format)) => {
            let format = format.replace(r"\n", "\n").replace(r"\t", "\t").replace(r"\0", "\0");
            if format.contains('\\') {
                return unsupported("this escape in --printf");
            }
            format
        }
        None if call.has("f") => return unsupported("-f without a format"),
        None => DEFAULT_FORMAT.into(),
    };
    let last_link = if call.has("L") {
        LastLink::Follow
    } else {
        LastLink::Keep
    };
    call.for_each(call.required_operands()?, |call, name| {
        let entry = call.entry(name, last_link).about(format!("cannot statx '{name}'"))?;
        let mut rest = format.as_str();
        while let Some((literal, directive)) = rest.split_once('%') {
            rest = directive.trim_start_matches(|c: char| c.is_ascii_digit() || c == '-');
            let flags = &directive[..directive.len() - rest.len()];
            let value = field(call, &entry, take_char(&mut rest).unwrap_or('%'))?;
            let width = flags.trim_start_matches('-').parse::<u16>().map_or(0, usize::from);
            call.print(match flags.chars().next() {
                Some('-') => format!("{literal}{value:<width$}"),
                Some('0') => format!("{literal}{value:0>width$}"),
                _ => format!("{literal}{value:>width$}"),
            })?;
        }
        call.print(rest)
    })
}

/// The value of `%LETTER` for a file.
fn field(call: &mut Call<'_>, entry: &Entry, letter: char) -> Result<String> {
    let Entry { path, node, inode } = entry;
    // Only the default format has `%L`, for the name without quotes.
    let format_is_default = !call.has("c") && !call.has("printf");
    Ok(match (letter, &node.content) {
        ('%', _) => "%".into(),
        ('n', _) => path.clone(),
        ('l', _) if call.has("f") => MAX_NAME.to_string(),
        _ if call.has("f") => return unsupported(format!("the format %{letter} with -f")),
        ('N', Content::Link(target)) => format!("'{path}' -> '{}'", names::to_text(target)),
        ('L', Content::Link(target)) if format_is_default => format!("{path} -> {}", names::to_text(target)),
        ('L', _) if format_is_default => path.clone(),
        ('b', _) => (disk_usage(node) / 512).to_string(),
        ('N', _) => format!("'{path}'"),
        ('F', Content::File(data)) if data.is_empty() => "regular empty file".into(),
        ('F', Content::File(_)) => "regular file".into(),
        ('F', Content::Folder(_)) => "directory".into(),
        ('F', Content::Link(_)) => "symbolic link".into(),
        ('F', Content::Device(_)) => "character special file".into(),
        ('a', _) => format!("{:o}", node.mode),
        ('A', _) => mode_text(node),
        ('s', _) => shown_size(node).to_string(),
        ('h', _) => link_count(call, entry)?.to_string(),
        ('i', _) => inode.to_string(),
        ('u' | 'g', _) => "0".into(),
        ('U' | 'G', _) => "root".into(),
        ('Y', _) => modified(node).timestamp().to_string(),
        ('y', _) => super::date::in_zone(call, modified(node))?
            .format(FULL_TIME)
            .to_string(),
        _ => return unsupported(format!("the format %{letter}")),
    })
}

/// The nine permission characters of `ls -l`, such as `rwsr-xr-x`.
pub(super) fn permissions(mode: u32) -> impl Iterator<Item = char> {
    let user = permission_triplet(mode >> 6, (mode & 0o4000 != 0).then_some('s'));
    let group = permission_triplet(mode >> 3, (mode & 0o2000 != 0).then_some('s'));
    let others = permission_triplet(mode, (mode & 0o1000 != 0).then_some('t'));
    [user, group, others].into_iter().flatten()
}

/// `rwx` for the low three `bits`. The letter of a setuid, setgid or sticky bit replaces the `x`.
fn permission_triplet(bits: u32, special: Option<char>) -> [char; 3] {
    let letter = |bit: u32, letter| if bits & bit != 0 { letter } else { '-' };
    let execute = match special {
        None => letter(1, 'x'),
        Some(special) if bits & 1 != 0 => special,
        Some(special) => special.to_ascii_uppercase(),
    };
    [letter(4, 'r'), letter(2, 'w'), execute]
}

//! `tar`. Members are stored in the order of their names.

use std::collections::HashMap;
use std::time::{Duration, UNIX_EPOCH};

use ::tar::{Archive, Builder, EntryType, Header};

use super::Options;
use super::call::{Call, Context, Result, Stream, error, unsupported};
use super::compress::{Format, read_all};
use super::files::{Entry, folder_name, join, lines};
use super::pattern::Globs;
use super::stat::{mode_text, modified};
use crate::shell::charset::encode;
use crate::shell::names::{to_bytes, to_text};
use crate::tree::{Content, LastLink, Node};

const OPTIONS: &str = "c|create x|extract|get t|list f|file= C|directory= z|gzip|gunzip j|bzip2 a|auto-compress \
    v|verbose \
    p|preserve-permissions O|to-stdout h|dereference k|keep-old-files skip-old-files overwrite m|touch \
    T|files-from= null \
    exclude= strip-components= wildcards no-same-owner remove-files";
/// GNU's `tar` pads an archive to a multiple of this size.
const RECORD_SIZE: usize = 10240;

pub(super) async fn tar(call: &mut Call<'_>) -> Result {
    call.error_code = 2;
    let arguments = with_dashes(call.context.args);
    call.options = Options::parse(OPTIONS, &arguments).or_else(unsupported)?;
    if call.values(&["C"]).len() > 1 {
        return unsupported("the option -C more than once");
    }
    let folder = call.value("C").unwrap_or(".".into());
    if !call.is_folder(&folder) {
        return error(format!("{folder}: Cannot open: No such file or directory"));
    }
    // These options apply only to the names after them.
    let positional = arguments.iter().rposition(|word| {
        ["-C", "--directory", "--exclude"]
            .iter()
            .any(|option| word.starts_with(option))
    });
    if call.has("c")
        && Options::parse(OPTIONS, &arguments[..positional.unwrap_or(0)])
            .is_ok_and(|earlier| !earlier.operands.is_empty())
    {
        return unsupported("-C or --exclude after a file name");
    }
    if let Some(list) = call.value("T") {
        let data = call.read(&list).await?;
        let names = lines(&data, if call.has("null") { 0 } else { b'\n' }).filter(|name| !name.is_empty());
        call.options.operands.extend(names.map(to_text));
    }
    let archive = call.value("f").unwrap_or("-".into());
    match ["c", "x", "t"].map(|key| call.has(key)) {
        [true, false, false] => create(call, &archive, &folder).await,
        [false, true, false] | [false, false, true] => read(call, &archive, &folder).await,
        _ => error("You must specify exactly one of the '-ctx' options"),
    }
}

/// Rewrites the old style, `czf FILE`, in which the values follow all of the letters.
fn with_dashes(arguments: &[String]) -> Vec<String> {
    let mut words = arguments.iter().cloned().peekable();
    let mut rewritten = Vec::new();
    for letter in words
        .next_if(|first| !first.starts_with('-'))
        .unwrap_or_default()
        .chars()
    {
        rewritten.push(format!("-{letter}"));
        rewritten.extend(words.next_if(|_| "fCT".contains(letter)));
    }
    rewritten.extend(words);
    rewritten
}

fn inside(folder: &str, name: &str) -> String {
    if name.starts_with('/') {
        name.into()
    } else {
        join(folder, name)
    }
}

async fn create(call: &mut Call<'_>, archive: &str, folder: &str) -> Result {
    if call.operands.is_empty() && !call.has("T") {
        return error("Cowardly refusing to create an empty archive");
    }
    let format = match (call.last_of(&["z", "j", "a"]), archive.rsplit('.').next()) {
        (Some("z"), _) | (Some("a"), Some("gz" | "tgz")) => Some(Format::Gzip),
        (Some("j"), _) | (Some("a"), Some("bz2")) => Some(Format::Bzip2),
        (Some(_), Some("tar")) | (None, _) => None,
        _ => return unsupported(format!("the compression that '{archive}' asks for")),
    };
    let output = if archive == "-" { "/dev/stdout" } else { archive };
    call.append(output, &[]).await?;
    let own_inode = call.entry(output, LastLink::Follow).map(|entry| entry.inode).ok();
    let excluded = Globs::of_option(call, "exclude")?;
    let links = if call.has("h") {
        LastLink::Follow
    } else {
        LastLink::Keep
    };
    let mut builder = Builder::new(Vec::new());
    let mut first_names = HashMap::new();
    let mut stored = Vec::new();
    call.for_each(call.operands.clone(), |call, operand| {
        let root = call
            .entry(&inside(folder, operand), links)
            .about(format!("{operand}: Cannot stat"))?;
        let prefix_length = root.path.len() - operand.len();
        if operand.starts_with('/') || operand.contains("../") {
            call.warn("Removing leading `/' or `../' from member names")?;
        }
        for entry in call.walk(root, links, |entry| {
            !excluded.matches_suffix(entry.path[prefix_length..].trim_end_matches('/'))
        })? {
            let mut shown = entry.path[prefix_length..].to_owned();
            if Some(entry.inode) == own_inode {
                call.warn(format!("{shown}: file is the archive; not dumped"))?;
                continue;
            } else if entry.node.is_folder() {
                shown = join(&shown, "");
            }
            if call.has("v") {
                call.emit(
                    if archive == "-" { Stream::Stderr } else { Stream::Stdout },
                    &to_bytes(&format!("{shown}\n")),
                )?;
            }
            let name = shown.rsplit("../").next().unwrap_or_default().trim_start_matches('/');
            let name = if name.is_empty() { "./" } else { name };
            call.require_room(
                builder
                    .get_ref()
                    .len()
                    .saturating_add(entry.node.size().try_into().unwrap_or(usize::MAX)),
            )?;
            append(&mut builder, &entry, name, first_names.get(&entry.inode))?;
            if entry.node.links > 1 {
                first_names.entry(entry.inode).or_insert(name.to_owned());
            }
            stored.push(entry.path);
        }
        Ok(())
    })?;
    let mut data = builder.into_inner()?;
    data.resize(data.len().next_multiple_of(RECORD_SIZE), 0);
    if let Some(format) = format {
        data = format.compress(call, &data, None)?;
    }
    call.store(output, &data, false).await?;
    if call.has("remove-files") {
        stored.reverse();
        call.for_each(stored, |call, name| {
            call.at(name, crate::tree::Tree::remove).about(name)
        })?;
    }
    Ok(())
}

/// Adds a member. The `tar` crate's own setters would drop a leading `./`, and take the host's paths.
fn append(builder: &mut Builder<Vec<u8>>, entry: &Entry, name: &str, first_name: Option<&String>) -> Result {
    let (kind, data, target): (_, &[u8], _) = match (&entry.node.content, first_name) {
        (_, Some(first_name)) => (EntryType::Link, &[], to_bytes(first_name)),
        (Content::File(data), _) => (EntryType::Regular, data, Vec::new()),
        (Content::Folder(_), _) => (EntryType::Directory, &[], Vec::new()),
        (Content::Link(target), _) => (EntryType::Symlink, &[], target.to_vec()),
        (Content::Device(_), _) => return unsupported(format!("storing the device '{name}'")),
    };
    let mut write = |kind, name: &[u8], target: &[u8], data: &[u8]| {
        let mut header = Header::new_gnu();
        let fields = header.as_old_mut();
        for (field, value) in [(&mut fields.name, name), (&mut fields.linkname, target)] {
            field.iter_mut().zip(value).for_each(|(slot, byte)| *slot = *byte);
        }
        header.set_entry_type(kind);
        header.set_mode(entry.node.mode);
        header.set_uid(0);
        header.set_gid(0);
        header.set_username("root")?;
        header.set_groupname("root")?;
        header.set_mtime(modified(&entry.node).timestamp().try_into().unwrap_or(0));
        header.set_size(data.len() as u64);
        header.set_cksum();
        // GNU's `tar` writes six digits, a NUL and a space, where the crate writes seven digits and a NUL.
        header.as_old_mut().cksum.rotate_left(1);
        header.as_old_mut().cksum[7] = b' ';
        builder.append(&header, data)
    };
    let name = to_bytes(name);
    for (kind, value) in [(EntryType::GNULongLink, &target), (EntryType::GNULongName, &name)] {
        if value.len() > 100 {
            write(kind, b"././@LongLink", &[], &[value, &[0][..]].concat())?;
        }
    }
    Ok(write(kind, &name, &target, data)?)
}

/// A member of an archive that is being read.
struct Member {
    name: String,
    node: Node,
    /// The earlier member, if this one is a hard link.
    first_name: Option<String>,
    owner: String,
}

fn members(call: &Call<'_>, data: &[u8]) -> Result<Vec<Member>> {
    let mut members = Vec::new();
    let mut total_size = 0;
    for entry in Archive::new(data).entries()? {
        let mut entry = entry.or_else(|_| error("This does not look like a tar archive"))?;
        let header = entry.header().clone();
        let name = to_text(&entry.path_bytes());
        let target = entry.link_name_bytes().unwrap_or_default().into_owned();
        let mode = header.mode()? & 0o7777;
        let mut node = match header.entry_type() {
            EntryType::Directory => Node::folder(mode),
            EntryType::Symlink => Node::link(&target),
            EntryType::Regular | EntryType::Link | EntryType::GNUSparse => {
                Node::file(read_all(call, &mut entry)?, mode)
            }
            EntryType::XGlobalHeader => continue,
            kind => return unsupported(format!("the member '{name}' of type {kind:?}")),
        };
        total_size += usize::try_from(node.size()).unwrap_or(usize::MAX);
        call.require_room(total_size)?;
        node.modified = UNIX_EPOCH + Duration::from_secs(header.mtime()?.min(u32::MAX.into()));
        let owner_part =
            |name: Option<&[u8]>, id: u64| name.filter(|name| !name.is_empty()).map_or(id.to_string(), to_text);
        let owner = [
            owner_part(header.username_bytes(), header.uid().unwrap_or(0)),
            owner_part(header.groupname_bytes(), header.gid().unwrap_or(0)),
        ]
        .join("/");
        members.push(Member {
            name,
            node,
            first_name: header.entry_type().is_hard_link().then(|| to_text(&target)),
            owner,
        });
    }
    Ok(members)
}

/// Lists or extracts an archive.
async fn read(call: &mut Call<'_>, archive: &str, folder: &str) -> Result {
    let mut data = call.read(archive).await?;
    let asked = call
        .last_of(&["z", "j"])
        .map(|key| if key == "z" { Format::Gzip } else { Format::Bzip2 });
    if data.starts_with(b"\xfd7zXZ") || data.starts_with(b"\x28\xb5\x2f\xfd") {
        return unsupported("archives that are compressed with xz or zstd");
    } else if let Some(format) = asked.or(Format::of(&data)) {
        data = format.decompress(call, &data)?.into();
    } else if data.is_empty() {
        return error("This does not look like a tar archive");
    }
    let excluded = Globs::of_option(call, "exclude")?;
    let mut wanted = Vec::new();
    for operand in call
        .operands
        .iter()
        .map(|operand| operand.trim_end_matches('/').to_owned())
    {
        let globs = Globs::new(call.has("wildcards").then(|| operand.clone()))?;
        wanted.push((operand, globs, false));
    }
    let mut width = 19;
    let mut folders = Vec::new();
    for member in members(call, &data)? {
        // What selects or excludes a folder also does so for everything in it.
        let ancestors = || {
            member
                .name
                .match_indices('/')
                .map(|(end, _)| &member.name[..end])
                .chain([member.name.as_str()])
        };
        let mut is_wanted = wanted.is_empty();
        for (operand, globs, is_found) in &mut wanted {
            if ancestors().any(|name| name == operand || globs.matches(name)) {
                *is_found = true;
                is_wanted = true;
            }
        }
        if !is_wanted || ancestors().any(|name| excluded.matches_suffix(name)) {
            continue;
        }
        if call.has("t") {
            call.print(
                if call.has("v") {
                    describe(call, &member, &mut width)?
                } else {
                    member.name
                } + "\n",
            )?;
        } else {
            let extracted = extract(call, &member, folder).about(&member.name);
            folders.extend(
                call.recover(extracted)?
                    .flatten()
                    .map(|path| (path, member.node.modified)),
            );
        }
    }
    for (path, time) in folders.into_iter().filter(|_| !call.has("m")) {
        call.at(&path, |tree, path| tree.set_modified(path, time))?;
    }
    let missing = wanted
        .into_iter()
        .filter(|(.., is_found)| !is_found)
        .map(|(operand, ..)| operand)
        .collect();
    call.for_each(missing, |_, name| error(format!("{name}: Not found in archive")))
}

/// A line of `tar -tv`. `width` is that of the owner and the size together, and only ever grows.
fn describe(call: &Call<'_>, member: &Member, width: &mut usize) -> Result<String> {
    let Member {
        name,
        node,
        first_name,
        owner,
    } = member;
    let mut mode = mode_text(node);
    let (size, link) = match (&node.content, first_name) {
        (_, Some(first_name)) => {
            mode.replace_range(..1, "h");
            (0, format!(" link to {first_name}"))
        }
        (Content::Link(target), _) => (0, format!(" -> {}", to_text(target))),
        _ => (node.size(), String::new()),
    };
    *width = (*width).max(owner.len() + 1 + size.to_string().len());
    let time = super::date::in_zone(call, modified(node))?.format("%F %R");
    Ok(format!(
        "{mode} {owner}{size:>0$} {time} {name}{link}",
        *width - owner.len()
    ))
}

/// Extracts one member. Returns its path if it is a folder, whose time must be set last.
fn extract(call: &mut Call<'_>, member: &Member, folder: &str) -> Result<Option<String>> {
    let stripped = call.number("strip-components")?.unwrap_or(0);
    let path_of = |name: &str| {
        let components: Vec<_> = name.split('/').filter(|part| !part.is_empty()).skip(stripped).collect();
        (!components.is_empty()).then(|| join(folder, &components.join("/")))
    };
    if member.name.split('/').any(|component| component == "..") {
        return error("Member name contains '..'");
    }
    let Some(path) = path_of(&member.name) else {
        return Ok(None);
    };
    if call.has("v") {
        call.emit(
            if call.has("O") { Stream::Stderr } else { Stream::Stdout },
            &encode(format!("{}\n", member.name).as_bytes()),
        )?;
    }
    let mut node = member.node.clone();
    match &node.content {
        Content::File(data) if call.has("O") => return call.write(data).map(|()| None),
        _ if call.has("O") => return Ok(None),
        Content::Folder(_) => {
            call.make_folders(&path)?;
            return call
                .at(&path, |tree, path| tree.set_mode(path, node.mode))
                .map(|()| Some(path));
        }
        _ if call.has("skip-old-files") && call.exists(&path) => return Ok(None),
        _ if call.has("k") && call.exists(&path) => return error("Cannot open: File exists"),
        _ => call.make_folders(folder_name(&path))?,
    };
    if call.has("m") {
        node.modified = std::time::SystemTime::now();
    }
    let first_path = member.first_name.as_deref().and_then(path_of);
    call.at(&path, |tree, path| {
        if tree.get(path, LastLink::Keep).is_ok_and(Node::is_folder) {
            // Only an empty folder gives way.
            tree.remove(path)?;
        }
        let Some(first_path) = first_path.map(|name| call.path(&name)) else {
            return tree.replace(path, node);
        };
        match tree.inode(path, LastLink::Keep) {
            Ok(old) if old == tree.inode(&first_path, LastLink::Keep)? => return Ok(()),
            Ok(_) => tree.remove(path)?,
            Err(_) => {}
        }
        tree.hard_link(&first_path, path)
    })?;
    Ok(None)
}

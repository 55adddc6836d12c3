//! Tools that give a file a new name or a copy: `cp`, `mv`, `ln` and `install`.

use std::collections::{HashMap, HashSet};

use super::call::{Call, Context, Result, error, unsupported};
use super::files::{Entry, Input, base_name, folder_name, join};
use super::{mode, paths};
use crate::shell::names;
use crate::tree::{Content, Device, Inode, LastLink, Node, Tree};

/// Pairs each source with its destination.
fn pairs(call: &Call<'_>) -> Result<Vec<(String, String)>> {
    let mut sources = call.required_operands()?;
    let target = match call.value("t") {
        Some(folder) => folder,
        None if sources.len() > 1 => sources.pop().unwrap_or_default(),
        None if call.context.name == "ln" => ".".into(),
        None => return error(format!("missing destination file operand after '{}'", sources[0])),
    };
    let keeps_link = call.context.name == "ln" && call.has("n");
    let entry = call.entry(&target, if keeps_link { LastLink::Keep } else { LastLink::Follow });
    if entry.is_ok_and(|entry| entry.node.is_folder()) && !call.has("T") {
        let destination = |source: &str| {
            join(
                &target,
                if call.has("parents") {
                    source.trim_start_matches('/')
                } else {
                    base_name(source)
                },
            )
        };
        return Ok(sources
            .into_iter()
            .map(|source| (source.clone(), destination(&source)))
            .collect());
    }
    if sources.len() > 1 || call.has("t") || call.has("parents") {
        return error(format!("target '{target}': Not a directory"));
    }
    Ok(vec![(sources.remove(0), target)])
}

/// Whether `-n`, `-u` and `-i` allow `source` to replace what is at `destination`.
async fn may_replace(call: &mut Call<'_>, source: &Node, destination: &str, answers: &mut Input) -> Result<bool> {
    let Ok(old) = call.entry(destination, LastLink::Keep) else {
        return Ok(true);
    };
    // For `cp`, `-f` is about files that cannot be opened, and overrides nothing.
    let keys: &[&str] = if call.context.name == "cp" {
        &["n", "i"]
    } else {
        &["n", "i", "f"]
    };
    match call.last_of(keys) {
        Some("n") => Ok(false),
        _ if call.has("u") && old.node.modified >= source.modified => Ok(false),
        Some("i") => call.confirm(answers, &format!("overwrite '{destination}'")).await,
        _ => Ok(true),
    }
}

/// Whether `name` is the one name of the file that `source` is or leads to, so that replacing it loses the content.
fn holds_content_of(call: &Call<'_>, name: &str, source: &str) -> bool {
    let place = paths::place(call, name).ok();
    call.exists(name) && (place == paths::place(call, source).ok() || place == paths::real_path(call, source).ok())
}

/// Renames `name` if it exists and a backup was asked for. Returns the name of the backup.
fn back_up(call: &mut Call<'_>, name: &str, source: &str) -> Result<Option<String>> {
    if call.last_of(&["b", "backup", "S"]).is_none() || !call.exists(name) {
        return Ok(None);
    }
    let setting = |key, variable| call.value(key).or(call.context.env.get(variable).cloned());
    let suffix = setting("S", "SIMPLE_BACKUP_SUFFIX").unwrap_or("~".into());
    let control = setting("backup", "VERSION_CONTROL").unwrap_or("existing".into());
    let prefix = format!("{}.~", base_name(name));
    let siblings = call.children(&call.entry(folder_name(name), LastLink::Follow)?)?;
    let number_of = |entry: &Entry| {
        base_name(&entry.path)
            .strip_prefix(&prefix)?
            .strip_suffix('~')?
            .parse::<u32>()
            .ok()
    };
    let backup = match (control.as_str(), siblings.iter().filter_map(number_of).max()) {
        ("none" | "off", _) => return Ok(None),
        ("simple" | "never", _) | ("existing" | "nil", None) => format!("{name}{suffix}"),
        ("numbered" | "t" | "existing" | "nil", last) => format!("{name}.~{}~", u64::from(last.unwrap_or(0)) + 1),
        _ => return unsupported(format!("--backup={control}")),
    };
    if holds_content_of(call, &backup, source) {
        return error(format!("backing up '{name}' might destroy source '{source}'"));
    }
    call.at(name, |tree, path| tree.rename(path, &call.path(&backup)))
        .about(format!("cannot backup '{name}'"))?;
    Ok(Some(backup))
}

fn report(call: &mut Call<'_>, verb: &str, source: &str, destination: &str, backup: Option<String>) -> Result {
    let backup = backup.map(|name| format!(" (backup: '{name}')")).unwrap_or_default();
    if call.has("v") {
        call.print(format!("{verb}'{source}' -> '{destination}'{backup}\n"))
    } else {
        Ok(())
    }
}

fn same_file<T>(source: &str, destination: &str) -> Result<T> {
    error(format!("'{source}' and '{destination}' are the same file"))
}

pub(super) async fn mv(call: &mut Call<'_>) -> Result {
    let mut answers = call.open("-").await?;
    let mut written = HashSet::new();
    for (source, destination) in pairs(call)? {
        let result = match call
            .entry(&source, LastLink::Keep)
            .about(format!("cannot stat '{source}'"))
        {
            Ok(_) if written.contains(&destination) && call.last_of(&["n", "backup"]).is_none() => error(format!(
                "will not overwrite just-created '{destination}' with '{source}'"
            )),
            Ok(source) => move_one(call, &source, &destination, &mut answers).await,
            Err(failure) => Err(failure),
        };
        written.extend(call.recover(result)?.map(|()| destination));
    }
    Ok(())
}

async fn move_one(call: &mut Call<'_>, source: &Entry, destination: &str, answers: &mut Input) -> Result {
    let target = call
        .entry(&source.path, LastLink::Follow)
        .map_or(source.inode, |target| target.inode);
    let old = call.entry(destination, LastLink::Keep);
    if !call.has("n") && old.is_ok_and(|old| old.inode == source.inode || old.inode == target) {
        return same_file(&source.path, destination);
    }
    let subject = format!("cannot move '{}' to '{destination}'", source.path);
    let is_folder = call
        .entry(source.path.trim_end_matches('/'), LastLink::Keep)?
        .node
        .is_folder();
    if !is_folder && (destination.ends_with('/') || source.path.ends_with('/')) {
        return error(format!("{subject}: Not a directory"));
    }
    if !may_replace(call, &source.node, destination, answers).await? {
        return Ok(());
    }
    let backup = back_up(call, destination, &source.path)?;
    call.at(destination, |tree, path| tree.rename(&call.path(&source.path), path))
        .about(subject)?;
    report(call, "renamed ", &source.path, destination, backup)
}

pub(super) async fn ln(call: &mut Call<'_>) -> Result {
    let mut answers = call.open("-").await?;
    for (target, name) in pairs(call)? {
        if call.last_of(&["i", "f"]) == Some("i")
            && call.exists(&name)
            && !call.confirm(&mut answers, &format!("replace '{name}'")).await?
        {
            continue;
        }
        let result = link_one(call, target, &name).about(format!("failed to create link '{name}'"));
        call.recover(result)?;
    }
    Ok(())
}

fn link_one(call: &mut Call<'_>, mut target: String, name: &str) -> Result {
    let is_symbolic = call.has("s");
    if !is_symbolic && call.entry(&target, LastLink::Keep).about(&target)?.node.is_folder() {
        return error(format!("{target}: hard link not allowed for directory"));
    }
    if target.is_empty() || (name.ends_with('/') && !call.exists(name)) {
        return error("No such file or directory");
    }
    if call.has("r") {
        target = paths::relative_path(call, &target, folder_name(name))?;
    }
    let replaces = call.last_of(&["i", "f"]).is_some();
    if replaces && holds_content_of(call, name, &target) {
        return same_file(&target, name);
    }
    let backup = back_up(call, name, &target)?;
    call.at(name, |tree, path| {
        if replaces && tree.get(path, LastLink::Keep).is_ok_and(|old| !old.is_folder()) {
            tree.remove(path)?;
        }
        if is_symbolic {
            tree.create(path, Node::link(&names::to_bytes(&target)))
        } else {
            tree.hard_link(&call.path(&target), path)
        }
    })?;
    if call.has("v") {
        let backup = backup.map(|backup| format!("'{backup}' ~ ")).unwrap_or_default();
        call.print(format!(
            "{backup}'{name}' {} '{target}'\n",
            if is_symbolic { "->" } else { "=>" }
        ))?;
    }
    Ok(())
}

struct Copier {
    keeps_mode: bool,
    keeps_time: bool,
    /// The copy of each file so far, if hard links are to be kept.
    copies: Option<HashMap<Inode, String>>,
    answers: Input,
}

pub(super) async fn cp(call: &mut Call<'_>) -> Result {
    let mut kept = call
        .values(&["preserve"])
        .into_iter()
        .map(|(_, list)| list + ",")
        .collect::<String>();
    if call.has("p") || (call.has("preserve") && kept.is_empty()) {
        kept += "mode,timestamps";
    }
    if let Some(unknown) = kept
        .split(',')
        .find(|name| !["", "mode", "timestamps", "ownership", "links", "all"].contains(name))
    {
        return unsupported(format!("--preserve={unknown}"));
    }
    let keeps = |attribute| call.has("a") || kept.contains("all") || kept.contains(attribute);
    let mut copier = Copier {
        keeps_mode: keeps("mode"),
        keeps_time: keeps("timestamps"),
        copies: (keeps("links") || call.has("d")).then(HashMap::new),
        answers: call.open("-").await?,
    };
    let mut written = HashSet::new();
    for (source, destination) in pairs(call)? {
        let result =
            if written.contains(&destination) && !call.is_folder(&source) && call.last_of(&["n", "backup"]).is_none() {
                error(format!(
                    "will not overwrite just-created '{destination}' with '{source}'"
                ))
            } else {
                copier.copy_operand(call, &source, &destination).await
            };
        written.extend(call.recover(result)?.map(|()| destination));
    }
    Ok(())
}

impl Copier {
    async fn copy_operand(&mut self, call: &mut Call<'_>, source: &str, destination: &str) -> Result {
        if source == "/dev/stdin"
            || source.starts_with("/dev/fd/")
            || matches!(destination, "/dev/stdout" | "/dev/stderr")
        {
            let data = call.read(source).await?;
            return call.store(destination, &data, false).await;
        }
        let is_recursive = call.has("r") || call.has("a");
        let links = call
            .last_of(&["a", "d", "P", "L", "H"])
            .unwrap_or(if is_recursive { "P" } else { "L" });
        let follow_if = |follows| if follows { LastLink::Follow } else { LastLink::Keep };
        let root = call
            .entry(source, follow_if(matches!(links, "L" | "H")))
            .about(format!("cannot stat '{source}'"))?;
        if root.node.is_folder() && !is_recursive {
            return error(format!("-r not specified; omitting directory '{source}'"));
        }
        if !root.node.is_folder() && destination.ends_with('/') {
            return error(format!("cannot create regular file '{destination}': Not a directory"));
        }
        if call.has("parents") {
            call.make_folders(folder_name(destination))?;
        }
        if root.node.is_folder()
            && paths::real_path(call, destination).is_ok_and(|inner| {
                paths::real_path(call, source).is_ok_and(|outer| join(&inner, "").starts_with(&join(&outer, "")))
            })
        {
            return error(format!(
                "cannot copy a directory, '{source}', into itself, '{destination}'"
            ));
        }
        let entries = call.walk(root, follow_if(links == "L"), |_| true)?;
        let mut folders = Vec::new();
        for entry in entries {
            let below = entry.path[source.len()..].trim_start_matches('/');
            let destination = if below.is_empty() {
                destination.into()
            } else {
                join(destination, below)
            };
            if entry.node.is_folder() {
                self.make_folder(call, &entry, &destination)?;
                folders.push((entry, destination));
            } else {
                let result = self.copy_file(call, &entry, &destination).await;
                call.recover(result)?;
            }
        }
        // Adding files changes a folder's time, so the folders come last.
        folders
            .iter()
            .try_for_each(|(entry, destination)| self.keep_attributes(call, &entry.node, destination))
    }

    fn make_folder(&self, call: &mut Call<'_>, source: &Entry, destination: &str) -> Result {
        if call.is_folder(destination) {
            return Ok(());
        }
        let folder = Node::folder(source.node.mode & 0o1777 & !call.umask);
        call.at(destination, |tree, path| tree.create(path, folder))
            .about(format!("cannot create directory '{destination}'"))?;
        report(call, "", &source.path, destination, None)
    }

    async fn copy_file(&mut self, call: &mut Call<'_>, source: &Entry, destination: &str) -> Result {
        let is_link = matches!(source.node.content, Content::Link(_));
        let old = call.entry(destination, if is_link { LastLink::Keep } else { LastLink::Follow });
        let is_written_through =
            !call.has("remove-destination") && old.as_ref().is_ok_and(|old| old.inode == source.inode);
        if !call.has("n") && (is_written_through || holds_content_of(call, destination, &source.path)) {
            if call.last_of(&["l", "b", "backup", "S"]).is_some() {
                return unsupported(format!("a link or a backup when '{destination}' is also the source"));
            }
            return same_file(&source.path, destination);
        }
        if !may_replace(call, &source.node, destination, &mut self.answers).await? {
            return Ok(());
        }
        let backup = back_up(call, destination, &source.path)?;
        let makes_link = call.has("l") || call.has("s");
        if call.exists(destination) && (call.has("remove-destination") || (makes_link && call.has("f"))) {
            call.at(destination, Tree::remove)?;
        } else if old.is_err() && call.exists(destination) {
            return error(format!("not writing through dangling symlink '{destination}'"));
        }
        if call.has("s") && !source.path.starts_with('/') && folder_name(destination) != "." {
            return error(format!(
                "{destination}: can make relative symbolic links only in current directory"
            ));
        }
        let earlier_copy = self
            .copies
            .as_ref()
            .and_then(|copies| copies.get(&source.inode))
            .filter(|_| !call.exists(destination));
        let copied = call.at(destination, |tree, path| {
            let data = match (&source.node.content, earlier_copy) {
                _ if call.has("s") => return tree.create(path, Node::link(&names::to_bytes(&source.path))),
                _ if call.has("l") => return tree.hard_link(&call.path(&source.path), path),
                (_, Some(copy)) => return tree.hard_link(&call.path(copy), path),
                (Content::Link(target), _) => return tree.replace(path, Node::link(target)),
                (Content::File(data), _) => data.clone(),
                (Content::Device(Device::Null), _) => Default::default(),
                // An endless device would fill any disk, so this fails as `StorageFull`.
                _ => return tree.require_room(u64::MAX, 0),
            };
            match tree.inode(path, LastLink::Follow) {
                Ok(_) => tree.write(path, data),
                Err(_) => tree.create(
                    path,
                    Node::new(Content::File(data), source.node.mode & 0o777 & !call.umask),
                ),
            }
        });
        copied.about(format!("cannot create regular file '{destination}'"))?;
        if let Some(copies) = &mut self.copies {
            copies.insert(source.inode, destination.into());
        }
        if !makes_link {
            self.keep_attributes(call, &source.node, destination)?;
        }
        report(call, "", &source.path, destination, backup)
    }

    fn keep_attributes(&self, call: &Call<'_>, source: &Node, destination: &str) -> Result {
        call.at(destination, |tree, path| {
            if self.keeps_mode && !matches!(source.content, Content::Link(_)) {
                tree.set_mode(path, source.mode)?;
            }
            if self.keeps_time {
                tree.set_modified(path, source.modified)
            } else {
                Ok(())
            }
        })
    }
}

pub(super) async fn install(call: &mut Call<'_>) -> Result {
    let mode = call
        .value("m")
        .map_or(Ok(0o755), |text| mode::apply(&text, 0, call.has("d"), 0))?;
    call.umask = 0o022;
    if call.has("d") {
        return call.for_each(call.required_operands()?, |call, name| {
            install_folders(call, name)?;
            call.at(name, |tree, path| tree.set_mode(path, mode))
        });
    }
    if call.has("D") {
        let last = call.required_operands()?.pop().unwrap_or_default();
        install_folders(call, &call.value("t").unwrap_or(folder_name(&last).into()))?;
    }
    for (source, destination) in pairs(call)? {
        let inode = |name| call.entry(name, LastLink::Follow).map(|entry| entry.inode).ok();
        if inode(&source).is_some() && inode(&source) == inode(&destination) {
            return same_file(&source, &destination);
        }
        let Some(data) = call.try_read(&source).await? else {
            continue;
        };
        let mut node = Node::new(Content::File(data), mode);
        if call.has("p") {
            node.modified = call.entry(&source, LastLink::Follow)?.node.modified;
        }
        if call.has("v") && call.exists(&destination) && !call.is_folder(&destination) {
            call.print(format!("removed '{destination}'\n"))?;
        }
        report(call, "", &source, &destination, None)?;
        let installed = call.at(&destination, |tree, path| tree.replace(path, node));
        call.recover(installed.about(format!("cannot create regular file '{destination}'")))?;
    }
    Ok(())
}

fn install_folders(call: &mut Call<'_>, name: &str) -> Result {
    for folder in call.make_folders(name)? {
        if call.has("v") {
            call.print(format!("install: creating directory '{folder}'\n"))?;
        }
    }
    Ok(())
}

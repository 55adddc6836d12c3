//! `ls` and `tree`, as they print when stdout is not a terminal.

use std::cmp::Reverse;

use chrono::{TimeDelta, Utc};

use super::call::{Call, Context, Result, unsupported};
use super::date;
use super::files::{Entry, base_name, join};
use super::pattern::Globs;
use super::sizes::human_size;
use super::stat::{FULL_TIME, disk_usage, link_count, mode_text, modified, shown_size};
use crate::shell::charset::Charset;
use crate::shell::names;
use crate::tree::{Content, LastLink, Node};

/// A file, and the name to show for it.
type Item = (String, Entry);

fn is_long(call: &Call<'_>) -> bool {
    call.last_of(&["l", "n", "g", "o", "full-time", "m"])
        .is_some_and(|key| key != "m")
}

pub(super) async fn ls(call: &mut Call<'_>) -> Result {
    call.error_code = 2;
    if call.has("color") && !matches!(call.value("color").as_deref(), Some("auto" | "never" | "none" | "tty")) {
        return unsupported("--color, but for auto and never");
    }
    match call.value("sort").as_deref() {
        None => {}
        Some("size") => call.options.set("S", String::new()),
        Some("time") => call.options.set("t", String::new()),
        Some("extension") => call.options.set("X", String::new()),
        Some(other) => return unsupported(format!("--sort={other}")),
    }
    let follows_operands = call.has("L") || !(is_long(call) || call.has("d") || call.has("F"));
    let mut items = Vec::new();
    call.for_each(call.operands_or("."), |call, name| {
        let entry = call
            .entry(name, LastLink::Keep)
            .about(format!("cannot access '{name}'"))?;
        let is_followed = follows_operands && (call.has("L") || call.is_folder(name));
        items.push((
            name.to_owned(),
            if is_followed {
                call.entry(name, LastLink::Follow).about(name)?
            } else {
                entry
            },
        ));
        Ok(())
    })?;
    sort(call, &mut items);
    let (folders, files): (Vec<_>, Vec<_>) = items
        .into_iter()
        .partition(|(_, entry)| entry.node.is_folder() && !call.has("d"));
    print_items(call, &files, &folders)?;
    let ignored = Globs::of_option(call, "I")?;
    let has_headers = call.operands.len() > 1 || call.has("R");
    let mut is_first = files.is_empty();
    let mut stack: Vec<_> = folders.into_iter().rev().map(|(_, folder)| folder).collect();
    while let Some(folder) = stack.pop() {
        if has_headers {
            call.print(format!(
                "{}{}:\n",
                if std::mem::take(&mut is_first) { "" } else { "\n" },
                folder.path
            ))?;
        }
        let mut entries = call.children(&folder)?;
        match call.last_of(&["a", "A"]) {
            Some("a") => entries.extend(
                [".", ".."]
                    .iter()
                    .flat_map(|name| call.entry(&join(&folder.path, name), LastLink::Keep)),
            ),
            Some(_) => {}
            None => entries.retain(|entry| !base_name(&entry.path).starts_with('.')),
        }
        let mut items = Vec::new();
        for entry in entries
            .into_iter()
            .filter(|entry| !ignored.matches(base_name(&entry.path)))
        {
            let entry = if call.has("L") {
                call.entry(&entry.path, LastLink::Follow).unwrap_or(entry)
            } else {
                entry
            };
            items.push((base_name(&entry.path).to_owned(), entry));
        }
        sort(call, &mut items);
        if is_long(call) {
            let total: u64 = items.iter().map(|(_, entry)| disk_usage(&entry.node)).sum();
            call.print(format!(
                "total {}\n",
                if call.has("h") {
                    human_size(total, 1024)
                } else {
                    (total / 1024).to_string()
                }
            ))?;
        }
        print_items(call, &items, &[])?;
        if call.has("R") {
            let below = items
                .into_iter()
                .rev()
                .filter(|(name, entry)| entry.node.is_folder() && name != "." && name != "..");
            stack.extend(below.map(|(_, entry)| entry));
        }
    }
    Ok(())
}

fn sort(call: &Call<'_>, items: &mut [Item]) {
    items.sort_by_cached_key(|(name, _)| names::to_bytes(name));
    match call.last_of(&["S", "t", "X"]) {
        Some("S") => items.sort_by_key(|(_, entry)| Reverse(shown_size(&entry.node))),
        Some("t") => items.sort_by_key(|(_, entry)| Reverse(entry.node.modified)),
        Some(_) => items.sort_by_cached_key(|(name, _)| name.rfind('.').map(|dot| name[dot..].to_owned())),
        None => {}
    }
    if call.has("r") {
        items.reverse();
    }
    if call.has("group-directories-first") {
        items.sort_by_cached_key(|(_, entry)| !call.is_folder(&entry.path));
    }
}

/// What `-F` and `-p` put after a name.
fn indicator(call: &Call<'_>, node: &Node) -> &'static str {
    match (call.last_of(&["F", "p"]), &node.content) {
        (Some(_), Content::Folder(_)) => "/",
        (Some("F"), Content::Link(_)) => "@",
        (Some("F"), Content::File(_)) if node.mode & 0o111 != 0 => "*",
        _ => "",
    }
}

/// Prints `items`, in columns that are wide enough for `others` too.
fn print_items(call: &mut Call<'_>, items: &[Item], others: &[Item]) -> Result {
    let mut rows = Vec::new();
    for (_, entry) in items.iter().chain(others) {
        let mut cells = Vec::from_iter(call.has("i").then(|| entry.inode.to_string()));
        if is_long(call) {
            let size = shown_size(&entry.node);
            let owner = if call.has("n") { "0" } else { "root" };
            cells.extend([mode_text(&entry.node), link_count(call, entry)?.to_string()]);
            cells.extend((!call.has("g")).then(|| owner.into()));
            cells.extend((!call.has("o") && !call.has("G")).then(|| owner.into()));
            cells.push(if call.has("h") {
                human_size(size, 1024)
            } else {
                size.to_string()
            });
        }
        rows.push(cells);
    }
    let column_count = rows.first().map_or(0, Vec::len);
    let widths: Vec<_> = (0..column_count)
        .map(|column| rows.iter().map(|row| row[column].len()).max().unwrap_or(0))
        .collect();
    let uses_commas = call.last_of(&["m", "l", "1"]) == Some("m");
    let mut column = 0;
    for (index, ((name, entry), cells)) in items.iter().zip(rows).enumerate() {
        let mut line: String = cells
            .iter()
            .zip(&widths)
            .map(|(cell, width)| format!("{cell:>width$} "))
            .collect();
        if is_long(call) {
            line += &format!("{} ", time_text(call, &entry.node)?);
        }
        line += name;
        match &entry.node.content {
            Content::Link(target) if is_long(call) => {
                let mark = call.entry(&entry.path, LastLink::Follow).ok().filter(|_| call.has("F"));
                line += &format!(
                    " -> {}{}",
                    names::to_text(target),
                    mark.map_or("", |target| indicator(call, &target.node))
                );
            }
            _ => line += indicator(call, &entry.node),
        }
        if index > 0 {
            let fits = uses_commas && column + line.len() + 2 < 80;
            call.print(if fits {
                ", "
            } else if uses_commas {
                ",\n"
            } else {
                "\n"
            })?;
            column = if fits { column + 2 } else { 0 };
        }
        column += line.len();
        call.print(line)?;
    }
    call.print(if items.is_empty() { "" } else { "\n" })
}

fn time_text(call: &Call<'_>, node: &Node) -> Result<String> {
    let time = modified(node);
    let is_recent = (TimeDelta::zero()..TimeDelta::hours(4383)).contains(&(Utc::now() - time));
    let style = call.value("time-style");
    let format = match style.as_deref() {
        None if !call.has("full-time") => {
            if is_recent {
                "%b %e %H:%M"
            } else {
                "%b %e  %Y"
            }
        }
        None | Some("full-iso") => FULL_TIME,
        Some("long-iso") => "%F %H:%M",
        Some(style) => style
            .strip_prefix('+')
            .map_or_else(|| unsupported(format!("--time-style={style}")), Ok)?,
    };
    date::format(date::in_zone(call, time)?, format)
}

/// How `tree` draws, and how many folders and files it has shown.
struct Drawing {
    ignored: Globs,
    max_depth: usize,
    folders: usize,
    files: usize,
}

pub(super) async fn tree(call: &mut Call<'_>) -> Result {
    let globs = call
        .values(&["I"])
        .into_iter()
        .flat_map(|(_, globs)| globs.split('|').map(str::to_owned).collect::<Vec<_>>());
    match call.value("charset").map(|name| name.to_lowercase()).as_deref() {
        None => {}
        Some("ascii") if call.charset == Charset::Bytes => {}
        Some(other) => return unsupported(format!("--charset={other}")),
    }
    let max_depth = call
        .number::<std::num::NonZeroUsize>("L")?
        .map_or(usize::MAX, Into::into);
    let mut drawing = Drawing {
        ignored: Globs::new(globs)?,
        max_depth,
        folders: 0,
        files: 0,
    };
    for name in call.operands_or(".") {
        if !call.is_folder(&name) {
            return unsupported(format!("'{name}', which is not a folder"));
        }
        let root = call.entry(&name, LastLink::Follow)?;
        call.print(format!("{name}{}\n", indicator(call, &root.node)))?;
        let shown_before = drawing.folders + drawing.files;
        drawing.draw(call, &root, "", 1)?;
        drawing.folders += usize::from(drawing.folders + drawing.files > shown_before);
    }
    let Drawing { folders, files, .. } = drawing;
    let mut report = format!("\n{folders} director{}", if folders == 1 { "y" } else { "ies" });
    if !call.has("d") {
        report += &format!(", {files} file{}", if files == 1 { "" } else { "s" });
    }
    if call.has("noreport") {
        Ok(())
    } else {
        call.print(report + "\n")
    }
}

impl Drawing {
    fn draw(&mut self, call: &mut Call<'_>, folder: &Entry, indent: &str, depth: usize) -> Result {
        let [branch, last_branch, trunk] = match call.charset {
            Charset::Bytes => ["|-- ", "`-- ", "|   "],
            Charset::Utf8 => ["├── ", "└── ", "│\u{a0}\u{a0} "],
        };
        let mut entries = call.children(folder)?;
        entries.retain(|entry| {
            let name = base_name(&entry.path);
            (call.has("a") || !name.starts_with('.'))
                && !self.ignored.matches(name)
                && (!call.has("d") || call.is_folder(&entry.path))
        });
        if call.has("dirsfirst") {
            entries.sort_by_cached_key(|entry| !call.is_folder(&entry.path));
        }
        for (index, entry) in entries.iter().enumerate() {
            let is_last = index + 1 == entries.len();
            let mut name = if call.has("f") {
                &entry.path
            } else {
                base_name(&entry.path)
            }
            .to_owned();
            if call.charset == Charset::Bytes {
                let shown = |byte: u8| match byte {
                    b' ' | b'\\' => format!("\\{}", char::from(byte)),
                    b'!'..=b'~' => char::from(byte).into(),
                    _ => format!("\\{byte:03o}"),
                };
                name = names::to_bytes(&name).into_iter().map(shown).collect();
            }
            if let Content::Link(target) = &entry.node.content {
                name += &format!(" -> {}", names::to_text(target));
            }
            if let Ok(target) = call.entry(&entry.path, LastLink::Follow) {
                name += indicator(call, &target.node);
            }
            call.print(format!(
                "{indent}{}{name}\n",
                if is_last { last_branch } else { branch }
            ))?;
            *if call.is_folder(&entry.path) {
                &mut self.folders
            } else {
                &mut self.files
            } += 1;
            if depth < self.max_depth {
                self.draw(
                    call,
                    entry,
                    &format!("{indent}{}", if is_last { "    " } else { trunk }),
                    depth + 1,
                )?;
            }
        }
        Ok(())
    }
}

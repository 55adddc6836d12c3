//! `ln`, `stat` and `touch`. The interpreter's own know no hard links, owners or times of links.

use std::io;
use std::sync::Arc;
use std::time::UNIX_EPOCH;

use bashkit::{CommandContext, Result};

use super::{bundled, fail};
use crate::shell::interpreter::plain;
use crate::shell::names::{self, resolve};
use crate::shell::workplace::Workplace;
use crate::tree::{Content, Inode, LastLink, MAX_NAME, Node, Tree};

fn has_flag(arguments: &[String], short: char, long: &str) -> bool {
    let is_it =
        |flag: &String| flag == long || (flag.starts_with('-') && !flag.starts_with("--") && flag.contains(short));
    arguments.iter().take_while(|argument| *argument != "--").any(is_it)
}

pub(super) async fn touch(place: &Arc<Workplace>, call: CommandContext<'_>) -> Result<i32> {
    if call.args.is_empty() || call.args.iter().any(|argument| argument.starts_with('-')) {
        let follows = !has_flag(call.args, 'h', "--no-dereference");
        return bundled(plain(place).follow_symlinks(follows), place, &call, Vec::new()).await;
    }
    let mut code = 0;
    for file in call.args {
        match place.with_tree(|tree| tree.touch(&resolve(call.cwd, file))) {
            Err(bashkit::Error::Io(cause)) => code = fail(&call, format!("cannot touch '{file}': {cause}")).await?,
            other => other?,
        }
    }
    Ok(code)
}

pub(super) async fn ln(place: &Arc<Workplace>, call: CommandContext<'_>) -> Result<i32> {
    if has_flag(call.args, 's', "--symbolic") {
        return bundled(plain(place), place, &call, Vec::new()).await;
    }
    let (flags, operands): (Vec<_>, Vec<_>) = call.args.iter().partition(|argument| argument.starts_with('-'));
    let ([target, name], true) = (&operands[..], flags.iter().all(|flag| *flag == "-f")) else {
        return fail(&call, "for a hard link, this backend takes only: ln [-f] TARGET NAME").await;
    };
    let linked = place.with_tree(|tree| {
        let (source, mut path) = (resolve(call.cwd, target), resolve(call.cwd, name));
        if tree.get(&path, LastLink::Follow).is_ok_and(Node::is_folder) {
            path = resolve(
                call.cwd,
                &format!("{name}/{}", target.rsplit('/').next().unwrap_or_default()),
            );
        }
        let inode = tree.inode(&source, LastLink::Keep)?;
        if !flags.is_empty() && tree.inode(&path, LastLink::Keep).is_ok_and(|old| old != inode) {
            tree.remove(&path, false)?;
        }
        tree.hard_link(&source, &path)
    });
    match linked {
        Err(bashkit::Error::Io(cause)) => fail(&call, format!("failed to create hard link '{name}': {cause}")).await,
        other => other.map(|()| 0),
    }
}

pub(super) async fn stat(place: &Arc<Workplace>, call: CommandContext<'_>) -> Result<i32> {
    let (mut format, mut files, mut last_link, mut of_file_system) = (None, Vec::new(), LastLink::Keep, false);
    let mut words = call.args.iter().map(String::as_str);
    while let Some(word) = words.next() {
        match word {
            "-L" | "--dereference" => last_link = LastLink::Follow,
            "-f" | "--file-system" => of_file_system = true,
            "-c" | "--format" => format = words.next().map(|format| format!("{format}\n")),
            "--" => files.extend(words.by_ref()),
            _ if !word.starts_with('-') => files.push(word),
            _ => match (
                word.strip_prefix("--format=").or(word.strip_prefix("-c")),
                word.strip_prefix("--printf="),
            ) {
                (Some(given), _) => format = Some(format!("{given}\n")),
                (_, Some(given)) => format = Some(given.replace(r"\n", "\n").replace(r"\t", "\t")),
                _ => return fail(&call, format!("this backend does not take the option '{word}'")).await,
            },
        }
    }
    let Some(format) = format.filter(|_| !files.is_empty()) else {
        return bundled(plain(place), place, &call, Vec::new()).await;
    };
    let mut code = 0;
    for file in files {
        let described = place.with_tree(|tree| {
            let inode = tree.inode(&resolve(call.cwd, file), last_link)?;
            fill(&format, |letter| match letter {
                '%' => Some("%".into()),
                'n' => Some(file.into()),
                'l' if of_file_system => Some(MAX_NAME.to_string()),
                _ if of_file_system => None,
                _ => field(tree, inode, file, letter),
            })
        });
        match described {
            Err(bashkit::Error::Io(cause)) => code = fail(&call, format!("cannot stat '{file}': {cause}")).await?,
            text => super::streams::write(place, &call, text?.as_bytes()).await?,
        }
    }
    Ok(code)
}

fn fill(format: &str, field: impl Fn(char) -> Option<String>) -> io::Result<String> {
    let (mut text, mut letters) = (String::new(), format.chars());
    while let Some(next) = letters.next() {
        if next != '%' {
            text.push(next);
            continue;
        }
        let letter = letters.next().unwrap_or('%');
        text += &field(letter).ok_or_else(|| io::Error::other(format!("this backend has no format %{letter}")))?;
    }
    Ok(text)
}

fn field(tree: &Tree, inode: Inode, name: &str, letter: char) -> Option<String> {
    let node = tree.node(inode);
    let (kind, mark) = match &node.content {
        Content::File(data) if data.is_empty() => ("regular empty file", '-'),
        Content::File(_) => ("regular file", '-'),
        Content::Folder(_) => ("directory", 'd'),
        Content::Link(_) => ("symbolic link", 'l'),
        Content::Device(_) => ("character special file", 'c'),
    };
    Some(match (letter, &node.content) {
        ('N', Content::Link(target)) => format!("'{name}' -> '{}'", names::to_text(target)),
        ('N', _) => format!("'{name}'"),
        ('F', _) => kind.into(),
        ('a', _) => format!("{:o}", node.mode),
        ('A', _) => std::iter::once(mark).chain(permissions(node.mode)).collect(),
        ('s', _) => node.size().to_string(),
        ('h', _) => node.links.to_string(),
        ('i', _) => inode.to_string(),
        ('u' | 'g', _) => "0".into(),
        ('U' | 'G', _) => "root".into(),
        ('Y', _) => node.modified.duration_since(UNIX_EPOCH).ok()?.as_secs().to_string(),
        _ => return None,
    })
}

fn permissions(mode: u32) -> impl Iterator<Item = char> {
    [(6, 0o4000, 's'), (3, 0o2000, 's'), (0, 0o1000, 't')]
        .into_iter()
        .flat_map(move |(shift, special, mark)| {
            let letter = |bit: u32, letter| if mode >> shift & bit != 0 { letter } else { '-' };
            let last = match (mode & special != 0, letter(1, 'x')) {
                (false, plain) => plain,
                (true, 'x') => mark,
                (true, _) => mark.to_ascii_uppercase(),
            };
            [letter(4, 'r'), letter(2, 'w'), last]
        })
}

//! `ln`, `stat` and `touch`. The interpreter's bundled versions know nothing of hard links, owners, or the times of
//! symlinks.

use std::io;
use std::sync::Arc;
use std::time::UNIX_EPOCH;

use bashkit::{CommandContext, Result};

use super::{fail, run_bundled};
use crate::shell::context::ShellContext;
use crate::shell::interpreter::base_builder;
use crate::shell::names::{self, resolve};
use crate::tree::{Content, Inode, LastLink, MAX_NAME, Node, Tree};

fn has_flag(arguments: &[String], short: char, long: &str) -> bool {
    let is_the_flag =
        |flag: &String| flag == long || (flag.starts_with('-') && !flag.starts_with("--") && flag.contains(short));
    arguments
        .iter()
        .take_while(|argument| *argument != "--")
        .any(is_the_flag)
}

pub(super) async fn touch(shell: &Arc<ShellContext>, call: CommandContext<'_>) -> Result<i32> {
    if call.args.is_empty() || call.args.iter().any(|argument| argument.starts_with('-')) {
        let follows_symlinks = !has_flag(call.args, 'h', "--no-dereference");
        return run_bundled(
            base_builder(shell).follow_symlinks(follows_symlinks),
            shell,
            &call,
            Vec::new(),
        )
        .await;
    }
    let mut code = 0;
    for file in call.args {
        match shell.with_tree(|tree| tree.touch(&resolve(call.cwd, file))) {
            Err(bashkit::Error::Io(cause)) => code = fail(&call, format!("cannot touch '{file}': {cause}")).await?,
            other => other?,
        }
    }
    Ok(code)
}

pub(super) async fn ln(shell: &Arc<ShellContext>, call: CommandContext<'_>) -> Result<i32> {
    if has_flag(call.args, 's', "--symbolic") {
        return run_bundled(base_builder(shell), shell, &call, Vec::new()).await;
    }
    let (flags, operands): (Vec<_>, Vec<_>) = call.args.iter().partition(|argument| argument.starts_with('-'));
    let (target, name) = match &operands[..] {
        [target, name] if flags.iter().all(|flag| *flag == "-f") => (target, name),
        _ => return fail(&call, "for a hard link, this backend takes only: ln [-f] TARGET NAME").await,
    };
    let linked = shell.with_tree(|tree| {
        let source = resolve(call.cwd, target);
        let mut path = resolve(call.cwd, name);
        if tree.get(&path, LastLink::Follow).is_ok_and(Node::is_folder) {
            path = resolve(
                call.cwd,
                &format!("{name}/{}", target.rsplit('/').next().unwrap_or_default()),
            );
        }
        let inode = tree.inode(&source, LastLink::Keep)?;
        if !flags.is_empty() && tree.inode(&path, LastLink::Keep).is_ok_and(|old| old != inode) {
            tree.remove(&path)?;
        }
        tree.hard_link(&source, &path)
    });
    match linked {
        Err(bashkit::Error::Io(cause)) => fail(&call, format!("failed to create hard link '{name}': {cause}")).await,
        other => other.map(|()| 0),
    }
}

pub(super) async fn stat(shell: &Arc<ShellContext>, call: CommandContext<'_>) -> Result<i32> {
    let mut format = None;
    let mut files = Vec::new();
    let mut last_link = LastLink::Keep;
    let mut of_file_system = false;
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
    let format = match format {
        Some(format) if !files.is_empty() => format,
        _ => return run_bundled(base_builder(shell), shell, &call, Vec::new()).await,
    };
    let mut code = 0;
    for file in files {
        let described = shell.with_tree(|tree| {
            let inode = tree.inode(&resolve(call.cwd, file), last_link)?;
            expand_format(&format, |letter| match letter {
                '%' => Some("%".into()),
                'n' => Some(file.into()),
                'l' if of_file_system => Some(MAX_NAME.to_string()),
                _ if of_file_system => None,
                _ => field(tree, inode, file, letter),
            })
        });
        match described {
            Err(bashkit::Error::Io(cause)) => code = fail(&call, format!("cannot stat '{file}': {cause}")).await?,
            text => super::streams::write(shell, &call, text?.as_bytes()).await?,
        }
    }
    Ok(code)
}

/// Replaces each `%LETTER` in a `stat` format by `field(LETTER)`.
fn expand_format(format: &str, field: impl Fn(char) -> Option<String>) -> io::Result<String> {
    let mut text = String::new();
    let mut letters = format.chars();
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

/// The value of `stat`'s `%LETTER` for a file, or `None` if this backend lacks that format.
fn field(tree: &Tree, inode: Inode, name: &str, letter: char) -> Option<String> {
    let node = tree.node(inode);
    let (kind, kind_letter) = match &node.content {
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
        ('A', _) => std::iter::once(kind_letter).chain(permissions(node.mode)).collect(),
        ('s', _) => node.size().to_string(),
        ('h', _) => node.links.to_string(),
        ('i', _) => inode.to_string(),
        ('u' | 'g', _) => "0".into(),
        ('U' | 'G', _) => "root".into(),
        ('Y', _) => node.modified.duration_since(UNIX_EPOCH).ok()?.as_secs().to_string(),
        _ => return None,
    })
}

/// The nine permission characters of `ls -l`, such as `rwsr-xr-x`.
fn permissions(mode: u32) -> impl Iterator<Item = char> {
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

//! Tools that compute paths.

use super::call::{Call, Context, Result, error};
use super::files::{base_name, folder_name, join};
use crate::shell::names;
use crate::tree::{Content, LastLink};

/// Which components of a path may be missing.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Missing {
    None,
    Last,
    Any,
}

/// The absolute form of a path, without `.` and `..`, and without symlinks if `follows_links`.
fn canonical(call: &Call<'_>, name: &str, missing: Missing, follows_links: bool) -> Result<String> {
    const MAX_LINKS: usize = 40;
    let components = |path: &str| {
        path.split('/')
            .rev()
            .filter(|part| !part.is_empty())
            .map(str::to_owned)
            .collect::<Vec<_>>()
    };
    if name.is_empty() {
        return error("No such file or directory");
    }
    let mut remaining = components(&names::to_text(&call.path(name)));
    let mut path = String::from("/");
    let mut links_followed = 0;
    while let Some(component) = remaining.pop() {
        let next = match component.as_str() {
            "." => continue,
            ".." => folder_name(&path).into(),
            component => join(&path, component),
        };
        match call.entry(&next, LastLink::Keep).map(|entry| entry.node.content) {
            Ok(Content::Link(target)) if follows_links => {
                links_followed += 1;
                if links_followed > MAX_LINKS {
                    return error("Too many levels of symbolic links");
                }
                if target.starts_with(b"/") {
                    path.truncate(1);
                }
                remaining.extend(components(&names::to_text(&target)));
            }
            Ok(Content::File(_)) if !remaining.is_empty() && missing != Missing::Any => {
                return error("Not a directory");
            }
            Err(failure) if missing == Missing::None || (missing == Missing::Last && !remaining.is_empty()) => {
                return Err(failure);
            }
            _ => path = next,
        }
    }
    Ok(path)
}

pub(super) fn real_path(call: &Call<'_>, name: &str) -> Result<String> {
    canonical(call, name, Missing::Last, true)
}

/// The folder entry that `name` stands for: its real path, but for a symlink at the end.
pub(super) fn place(call: &Call<'_>, name: &str) -> Result<String> {
    Ok(join(&real_path(call, folder_name(name))?, base_name(name)))
}

/// The path that leads from the folder `from` to `name`.
pub(super) fn relative_path(call: &Call<'_>, name: &str, from: &str) -> Result<String> {
    Ok(relative(
        &canonical(call, name, Missing::Any, true)?,
        &canonical(call, from, Missing::Any, true)?,
    ))
}

fn relative(path: &str, from: &str) -> String {
    let [path, from] = [path, from].map(|path| path.split('/').filter(|part| !part.is_empty()).collect::<Vec<_>>());
    let shared = path
        .iter()
        .zip(&from)
        .take_while(|(first, second)| first == second)
        .count();
    let steps = [&vec![".."; from.len() - shared], &path[shared..]].concat();
    if steps.is_empty() { ".".into() } else { steps.join("/") }
}

fn print_path(call: &mut Call<'_>, path: &str) -> Result {
    call.print(format!("{path}{}", char::from(call.line_end())))
}

fn missing_of(call: &Call<'_>) -> Missing {
    match call.last_of(&["e", "m", "f"]) {
        Some("e") => Missing::None,
        Some("m") => Missing::Any,
        _ => Missing::Last,
    }
}

pub(super) async fn realpath(call: &mut Call<'_>) -> Result {
    let resolve = |call: &Call<'_>, name: &str| {
        let missing = if call.has("s") && !call.has("e") {
            Missing::Any
        } else {
            missing_of(call)
        };
        canonical(call, name, missing, !call.has("s")).about(name)
    };
    let base = call
        .value("relative-to")
        .map(|folder| resolve(call, &folder))
        .transpose()?;
    call.for_each(call.required_operands()?, |call, name| {
        let path = resolve(call, name)?;
        print_path(call, &base.as_ref().map_or(path.clone(), |base| relative(&path, base)))
    })
}

pub(super) async fn readlink(call: &mut Call<'_>) -> Result {
    call.for_each(call.required_operands()?, |call, name| {
        let path = match call.entry(name, LastLink::Keep).map(|entry| entry.node.content) {
            _ if call.last_of(&["e", "m", "f"]).is_some() => canonical(call, name, missing_of(call), true).ok(),
            Ok(Content::Link(target)) => Some(names::to_text(&target)),
            _ => None,
        };
        match path {
            Some(path) if call.has("n") && call.operands.len() == 1 => call.print(path)?,
            Some(path) => print_path(call, &path)?,
            None => call.exit_code = 1,
        }
        Ok(())
    })
}

pub(super) async fn basename(call: &mut Call<'_>) -> Result {
    let mut names = call.required_operands()?;
    let suffix = match names.len() {
        _ if call.has("a") || call.has("s") => call.value("s"),
        1 => None,
        2 => names.pop(),
        _ => return error(format!("extra operand '{}'", names[2])),
    };
    call.for_each(names, |call, name| {
        let name = base_name(name);
        print_path(
            call,
            suffix
                .as_ref()
                .and_then(|suffix| name.strip_suffix(suffix))
                .filter(|stem| !stem.is_empty())
                .unwrap_or(name),
        )
    })
}

pub(super) async fn dirname(call: &mut Call<'_>) -> Result {
    call.for_each(call.required_operands()?, |call, name| {
        print_path(call, folder_name(name))
    })
}

pub(super) async fn which(call: &mut Call<'_>) -> Result {
    let search_path = call.context.env.get("PATH").cloned().unwrap_or_default();
    call.exit_code = call.operands.is_empty().into();
    call.for_each(call.operands.clone(), |call, name| {
        let mut paths: Vec<_> = if name.contains('/') {
            vec![name.into()]
        } else {
            search_path.split(':').map(|folder| join(folder, name)).collect()
        };
        paths.retain(|path| {
            call.entry(path, LastLink::Follow)
                .is_ok_and(|file| !file.node.is_folder() && file.node.mode & 0o111 != 0)
        });
        paths.truncate(if call.has("a") { usize::MAX } else { 1 });
        call.exit_code |= i32::from(paths.is_empty());
        paths.iter().try_for_each(|path| print_path(call, path))
    })
}

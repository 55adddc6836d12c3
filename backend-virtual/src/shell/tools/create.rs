//! Tools that make empty files and folders: `mkdir`, `mktemp` and `touch`.

use std::time::SystemTime;

use super::call::{Call, Context, Result, error};
use super::files::join;
use super::{date, mode, paths};
use crate::shell::file_system::create_with_umask;
use crate::tree::{LastLink, Node};

pub(super) async fn mkdir(call: &mut Call<'_>) -> Result {
    let mode = call
        .value("m")
        .map(|text| mode::apply(&text, 0o777, true, call.umask))
        .transpose()?;
    call.for_each(call.required_operands()?, |call, name| {
        let made = if call.has("p") {
            call.make_folders(name)?
        } else {
            call.at(name, |tree, path| tree.create(path, Node::folder(0o777 & !call.umask)))
                .about(format!("cannot create directory '{name}'"))?;
            vec![name.into()]
        };
        if let Some(mode) = mode.filter(|_| !made.is_empty()) {
            call.at(name, |tree, path| tree.set_mode(path, mode))?;
        }
        for folder in made {
            if call.has("v") {
                call.print(format!("mkdir: created directory '{folder}'\n"))?;
            }
        }
        Ok(())
    })
}

pub(super) async fn mktemp(call: &mut Call<'_>) -> Result {
    const LETTERS: &[u8] = b"abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789";
    let [template] = &call.operands_or("tmp.XXXXXXXXXX")[..] else {
        return error("too many templates");
    };
    let (stem, suffix) = template.split_at(template.rfind('X').map_or(0, |index| index + 1));
    let prefix = stem.trim_end_matches('X');
    let mut random = vec![0; stem.len() - prefix.len()];
    if random.len() < 3 {
        return error(format!("too few X's in template '{template}'"));
    }
    let suffix = call.value("suffix").unwrap_or(suffix.into());
    let given_folder = call.value("p").or(call.value("tmpdir"));
    let is_in_temporary_folder = call.operands.is_empty() || call.last_of(&["p", "tmpdir", "t"]).is_some();
    let folder = given_folder
        .or(call.context.env.get("TMPDIR").cloned())
        .filter(|folder| !folder.is_empty());
    let prefix = if is_in_temporary_folder {
        join(folder.as_deref().unwrap_or("/tmp"), prefix)
    } else {
        prefix.into()
    };
    let name = loop {
        getrandom::fill(&mut random).or_else(error)?;
        let letters: String = random
            .iter()
            .map(|byte| char::from(LETTERS[usize::from(*byte) % LETTERS.len()]))
            .collect();
        let name = format!("{prefix}{letters}{suffix}");
        if !call.exists(&name) {
            break name;
        }
    };
    if !call.has("u") {
        let node = if call.has("d") {
            Node::folder(0o700 & !call.umask)
        } else {
            Node::file(Vec::new(), 0o600 & !call.umask)
        };
        call.at(&name, |tree, path| tree.create(path, node))
            .about(format!("failed to create '{name}'"))?;
    }
    call.print(name + "\n")
}

pub(super) async fn touch(call: &mut Call<'_>) -> Result {
    let time: Option<SystemTime> = match &call.values(&["d", "t", "r"])[..] {
        [] => None,
        [("d", text)] => Some(date::parse(call, text)?.into()),
        [("t", text)] => Some(date::parse_stamp(call, text)?.into()),
        [(_, file)] => Some(call.entry(file, LastLink::Follow).about(file)?.node.modified),
        _ => return super::call::unsupported("more than one of -d, -t and -r"),
    };
    call.for_each(call.required_operands()?, |call, name| {
        let last_link = if call.has("h") {
            LastLink::Keep
        } else {
            LastLink::Follow
        };
        if call.entry(name, last_link).is_err() {
            if call.has("c") {
                return Ok(());
            } else if name.ends_with('/') || call.has("h") {
                return error(format!("setting times of '{name}': No such file or directory"));
            }
            let created = call.at(name, |tree, path| {
                create_with_umask(tree, path, call.umask).and_then(|()| tree.touch(path))
            });
            created.about(format!("cannot touch '{name}'"))?;
        }
        // No tool shows the time of access, so none is kept.
        if call.has("a") && !call.has("m") {
            return Ok(());
        }
        let target = if call.has("h") {
            name.into()
        } else {
            paths::real_path(call, name)?
        };
        call.at(&target, |tree, path| {
            tree.set_modified(path, time.unwrap_or_else(SystemTime::now))
        })
    })
}

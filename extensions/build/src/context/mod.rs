//! The build's context: the one folder on the host that `COPY` and `ADD` can read. Every method blocks.

mod ignore;

use std::ffi::OsString;
use std::fs::File;
use std::io::{self, Read};
use std::os::unix::ffi::OsStrExt;
use std::path::{Component, Path, PathBuf};

use cap_std::fs::{Dir, FileTypeExt, MetadataExt};
use sandkit_core::internal::escaped;
use sandkit_core::{Entry, Error, ErrorKind, FileKind, GuestPath, Metadata, Result};
use sha2::{Digest, Sha256};

use self::ignore::IgnoreRules;
use crate::dockerfile::{excerpt, invalid};
use crate::locate::require_inside;
use crate::pattern;

const IGNORE_FILE: &str = ".dockerignore";
const MAX_SYMLINK_HOPS: usize = 40;
const CHUNK_BYTES: u64 = 256 << 10;

pub(crate) struct Context {
    /// No path through this handle leaves the folder, even if a link changes meanwhile.
    root: Dir,
    rules: IgnoreRules,
}

/// One file or folder that a source names or matches.
pub(crate) struct Match {
    /// The last name as the source has it, before any link is followed.
    pub(crate) name: GuestPath,
    pub(crate) is_folder: bool,
    /// The file under that name, or what the folder holds, with each folder before its content.
    pub(crate) files: Vec<ContextFile>,
}

pub(crate) struct ContextFile {
    pub(crate) entry: Entry,
    /// The path from the context's folder.
    pub(crate) host_path: PathBuf,
    /// The digest of a regular file's content.
    pub(crate) digest: Option<String>,
}

impl Context {
    pub(crate) fn open(folder: &Path, dockerfile: &Path) -> Result<Self> {
        let root = Dir::open_ambient_dir(folder, cap_std::ambient_authority())
            .map_err(|cause| Error::io(format_args!("cannot open the context {}", folder.display()), cause))?;
        let own_rules = dockerfile.with_added_extension(&IGNORE_FILE[1..]);
        let rules_file = [own_rules, folder.join(IGNORE_FILE)]
            .into_iter()
            .find(|file| file.is_file());
        let read_rules = |file: PathBuf| {
            require_inside(&file, file.parent().unwrap_or(folder))?;
            IgnoreRules::read(&file)
        };
        let rules = rules_file.map(read_rules).transpose()?;
        Ok(Self {
            root,
            rules: rules.unwrap_or_default(),
        })
    }

    /// What `source` names. A pattern may match nothing, as in Docker.
    pub(crate) fn find(&self, source: &str) -> Result<Vec<Match>> {
        let mut paths = vec![PathBuf::new()];
        for name in pattern::clean_names(source) {
            paths = if pattern::has_wildcard(name) {
                self.expand_wildcard(&paths, name)?
            } else {
                paths.iter().map(|path| path.join(name)).collect()
            };
        }
        let found = paths.iter().filter_map(|path| self.read_match(path).transpose());
        let matches = found.collect::<Result<Vec<_>>>()?;
        if matches.is_empty() && !pattern::has_wildcard(source) {
            let reason = match paths.first() {
                Some(path) if self.rules.ignores(path) => ", since .dockerignore leaves it out",
                Some(path) if source.contains("..") || self.root.symlink_metadata(path).is_ok() => {
                    ", which a path or a link cannot leave"
                }
                _ => "",
            };
            let message = format!("`{}` is not in the context{reason}", excerpt(source));
            return Err(Error::new(ErrorKind::NotFound, message));
        }
        Ok(matches)
    }

    fn expand_wildcard(&self, folders: &[PathBuf], name_pattern: &str) -> Result<Vec<PathBuf>> {
        let expression = pattern::for_name(name_pattern)?;
        let mut paths = Vec::new();
        for folder in folders {
            let real_folder = self.resolve(folder)?;
            if self.root.is_dir(Path::new(".").join(&real_folder)) {
                let names = self.sorted_names(&real_folder)?.into_iter();
                paths.extend(
                    names
                        .filter(|name| expression.is_match(name.as_bytes()))
                        .map(|name| folder.join(name)),
                );
                pattern::check_match_count(paths.len())?;
            }
        }
        Ok(paths)
    }

    /// `None` if nothing is at `path`, or the rules leave it out.
    fn read_match(&self, path: &Path) -> Result<Option<Match>> {
        let real_path = self.resolve(path)?;
        let name = GuestPath::from(path.file_name().unwrap_or_default().as_bytes());
        if !self.root.exists(Path::new(".").join(&real_path)) || (real_path != path && self.rules.ignores(path)) {
            return Ok(None);
        }
        let is_folder = self.root.is_dir(Path::new(".").join(&real_path));
        let mut files = Vec::new();
        if is_folder {
            self.add_content(&real_path, &"".into(), &mut files)?;
        } else {
            self.add(real_path.clone(), name.clone(), &mut files)?;
        }
        let is_present = !files.is_empty() || (is_folder && !self.rules.ignores(&real_path));
        Ok(is_present.then_some(Match { name, is_folder, files }))
    }

    fn add_content(&self, folder: &Path, guest_folder: &GuestPath, files: &mut Vec<ContextFile>) -> Result<()> {
        for name in self.sorted_names(folder)? {
            self.add(folder.join(&name), guest_folder.join(name.as_bytes()), files)?;
        }
        Ok(())
    }

    fn add(&self, host_path: PathBuf, guest_path: GuestPath, files: &mut Vec<ContextFile>) -> Result<()> {
        let is_ignored = self.rules.ignores(&host_path);
        if is_ignored && !self.rules.may_keep_some_of(&host_path) {
            return Ok(());
        }
        let found = self.root.symlink_metadata(&host_path).map_err(read_error(&host_path))?;
        // Docker leaves sockets out too.
        if (is_ignored && !found.is_dir()) || found.file_type().is_socket() {
            return Ok(());
        }
        let mut metadata = Metadata::new(FileKind::Folder, found.mode() & 0o7777);
        metadata.modified = found.modified().map_err(read_error(&host_path))?.into_std();
        let mut digest = None;
        if found.is_symlink() {
            let target = self
                .root
                .read_link_contents(&host_path)
                .map_err(read_error(&host_path))?;
            metadata.kind = FileKind::Symlink;
            metadata.link_target = Some(target.as_os_str().as_bytes().into());
        } else if found.is_file() {
            metadata.kind = FileKind::File;
            metadata.size = found.len();
            digest = Some(self.read_chunks(&host_path, |_| Ok(()))?);
        } else if !found.is_dir() {
            let message = format!(
                "{} is a pipe or a device, which cannot be copied",
                escaped(&host_path.to_string_lossy())
            );
            return Err(Error::new(ErrorKind::Unsupported, message).with_fix("list it in .dockerignore"));
        }
        let count_before = files.len();
        files.push(ContextFile {
            entry: Entry::new(guest_path.clone(), metadata),
            host_path: host_path.clone(),
            digest,
        });
        if found.is_dir() {
            self.add_content(&host_path, &guest_path, files)?;
            if is_ignored && files.len() == count_before + 1 {
                files.pop();
            }
        }
        Ok(())
    }

    fn sorted_names(&self, folder: &Path) -> Result<Vec<OsString>> {
        let entries = self
            .root
            .read_dir(Path::new(".").join(folder))
            .map_err(read_error(folder))?;
        let names: io::Result<Vec<_>> = entries.map(|entry| Ok(entry?.file_name())).collect();
        let mut names = names.map_err(read_error(folder))?;
        names.sort();
        Ok(names)
    }

    /// Follows the links in `path` as if the context were the root.
    fn resolve(&self, path: &Path) -> Result<PathBuf> {
        let mut resolved = PathBuf::new();
        let mut unresolved = path.to_owned();
        let mut hops = 0;
        loop {
            let mut components = unresolved.components();
            let Some(next) = components.next() else {
                return Ok(resolved);
            };
            let mut rest = components.as_path().to_owned();
            match next {
                Component::RootDir => resolved.clear(),
                Component::ParentDir => drop(resolved.pop()),
                Component::Normal(name) => match self.root.read_link_contents(resolved.join(name)) {
                    Ok(_) if hops == MAX_SYMLINK_HOPS => {
                        return Err(invalid(format!(
                            "`{}` leads through too many links",
                            excerpt(&path.to_string_lossy())
                        )));
                    }
                    Ok(target) => {
                        hops += 1;
                        rest = target.join(rest);
                    }
                    Err(_) => resolved.push(name),
                },
                Component::CurDir | Component::Prefix(_) => {}
            }
            unresolved = rest;
        }
    }

    pub(crate) fn open_file(&self, path: &Path) -> Result<File> {
        Ok(self.root.open(path).map_err(read_error(path))?.into_std())
    }

    /// Gives a file's content to `deliver`, and returns its digest.
    pub(crate) fn read_chunks(&self, path: &Path, mut deliver: impl FnMut(Vec<u8>) -> Result<()>) -> Result<String> {
        let file = self.open_file(path)?;
        let mut hasher = Sha256::new();
        loop {
            let mut chunk = Vec::new();
            if (&file)
                .take(CHUNK_BYTES)
                .read_to_end(&mut chunk)
                .map_err(read_error(path))?
                == 0
            {
                return Ok(hex::encode(hasher.finalize()));
            }
            hasher.update(&chunk);
            deliver(chunk)?;
        }
    }

    /// Like [`read_chunks`](Self::read_chunks). Fails if the content is not the one for which the step has its cache key.
    pub(crate) fn read_unchanged(&self, file: &ContextFile, deliver: impl FnMut(Vec<u8>) -> Result<()>) -> Result<()> {
        if Some(self.read_chunks(&file.host_path, deliver)?) != file.digest {
            let message = format!(
                "{} changed during the build",
                escaped(&file.host_path.to_string_lossy())
            );
            return Err(
                Error::new(ErrorKind::Conflict, message).with_fix("build again, or list the file in .dockerignore")
            );
        }
        Ok(())
    }
}

pub(crate) fn read_error(path: &Path) -> impl Fn(io::Error) -> Error {
    move |cause| {
        Error::io(
            format_args!("cannot read {} in the context", escaped(&path.to_string_lossy())),
            cause,
        )
    }
}

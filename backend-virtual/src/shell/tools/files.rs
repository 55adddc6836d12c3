//! How a tool reaches files and stdin. Paths resolve in the tree itself, since the interpreter would drop a final `/`
//! and resolve `..` without following symlinks.

use std::io;
use std::sync::Arc;

use super::call::{Call, Context, Result, Stream, error, unsupported};
use crate::shell::context::yield_turn;
use crate::shell::file_system::{create_with_umask, read_device};
use crate::shell::names;
use crate::tree::{Content, Device, Inode, LastLink, Node, Tree, linux_error};

/// The size of one read or write, which is more than the interpreter's pipes hold.
pub(super) const BLOCK_SIZE: usize = 64 * 1024;

/// A file, under the path by which the tool reached it.
#[derive(Clone)]
pub(super) struct Entry {
    pub(super) path: String,
    pub(super) inode: Inode,
    pub(super) node: Node,
}

pub(super) enum Source {
    Stdin,
    /// A file's content, and how much of it has been read.
    File(Arc<Vec<u8>>, usize),
    Endless(Device),
}

/// An input that is read in blocks or in lines.
pub(super) struct Input {
    pub(super) source: Source,
    /// Whether any block so far had a NUL byte.
    pub(super) has_nul: bool,
    buffer: Vec<u8>,
    position: usize,
}

pub(super) fn join(folder: &str, name: &str) -> String {
    format!("{folder}{}{name}", if folder.ends_with('/') { "" } else { "/" })
}

/// The last component of a path, without the slashes after it.
pub(super) fn base_name(path: &str) -> &str {
    match path.trim_end_matches('/') {
        "" => &path[..path.len().min(1)],
        path => path.rsplit('/').next().unwrap_or(path),
    }
}

pub(super) fn folder_name(path: &str) -> &str {
    match path.trim_end_matches('/').rsplit_once('/') {
        Some((folder, _)) if !folder.trim_end_matches('/').is_empty() => folder.trim_end_matches('/'),
        _ if path.starts_with('/') => "/",
        _ => ".",
    }
}

/// The lines of `data`, without their ends.
pub(super) fn lines(data: &[u8], end: u8) -> impl DoubleEndedIterator<Item = &[u8]> {
    data.split_inclusive(move |byte| *byte == end)
        .map(move |line| line.strip_suffix(&[end]).unwrap_or(line))
}

impl Call<'_> {
    pub(super) fn path(&self, name: &str) -> Vec<u8> {
        names::resolve(self.context.cwd, name)
    }

    /// Runs `work` on the tree and the path that `name` stands for.
    pub(super) fn at<T>(&self, name: &str, work: impl FnOnce(&mut Tree, &[u8]) -> io::Result<T>) -> Result<T> {
        if name.is_empty() {
            return Err(linux_error(io::ErrorKind::NotFound).into());
        }
        Ok(self.shell.with_tree(|tree| Ok(work(tree, &self.path(name))))??)
    }

    pub(super) fn entry(&self, name: &str, last_link: LastLink) -> Result<Entry> {
        self.at(name, |tree, path| {
            let inode = tree.inode(path, last_link)?;
            Ok(Entry {
                path: name.into(),
                inode,
                node: tree.node(inode).clone(),
            })
        })
    }

    pub(super) fn exists(&self, name: &str) -> bool {
        self.entry(name, LastLink::Keep).is_ok()
    }

    pub(super) fn is_folder(&self, name: &str) -> bool {
        self.entry(name, LastLink::Follow)
            .is_ok_and(|entry| entry.node.is_folder())
    }

    /// The entries of a folder, by name. Anything else has none.
    pub(super) fn children(&mut self, folder: &Entry) -> Result<Vec<Entry>> {
        let mut children = Vec::new();
        for name in folder.node.names().into_iter().flat_map(|names| names.keys()) {
            let path = join(&folder.path, &names::to_text(name));
            self.hold(path.as_bytes())?;
            children.push(self.entry(&path, LastLink::Keep).about(&path)?);
        }
        Ok(children)
    }

    /// `root` and everything below it, each folder before its content. What `keep` rejects is left out, with all that
    /// is below it.
    pub(super) fn walk(&mut self, root: Entry, links: LastLink, keep: impl Fn(&Entry) -> bool) -> Result<Vec<Entry>> {
        let mut entries = Vec::new();
        let mut ancestors = Vec::new();
        let mut stack = vec![(0, root)];
        while let Some((depth, mut entry)) = stack.pop() {
            ancestors.truncate(depth);
            if links == LastLink::Follow {
                let target = self.entry(&entry.path, links).about(&entry.path);
                let Some(target) = self.recover(target)? else { continue };
                entry = target;
            }
            if ancestors.contains(&entry.inode) {
                return unsupported(format!("following the loop of symlinks at '{}'", entry.path));
            }
            if keep(&entry) {
                ancestors.push(entry.inode);
                stack.extend(self.children(&entry)?.into_iter().rev().map(|child| (depth + 1, child)));
                entries.push(entry);
            }
        }
        Ok(entries)
    }

    /// Opens a file, or stdin for `-`.
    pub(super) async fn open(&mut self, name: &str) -> Result<Input> {
        let source = match name {
            "-" | "/dev/stdin" | "/dev/fd/0" => Source::Stdin,
            // Only the interpreter knows the files of process substitutions.
            _ if name.starts_with("/dev/fd/") => match self.context.fs.read_file(name.as_ref()).await {
                Err(bashkit::Error::Io(cause)) => return error(format!("{name}: {cause}")),
                data => Source::File(data?.into(), 0),
            },
            _ => match self.entry(name, LastLink::Follow).about(name)?.node.content {
                Content::File(data) => Source::File(data, 0),
                Content::Device(Device::Null) => Source::File(Arc::default(), 0),
                Content::Device(device) => Source::Endless(device),
                _ => return error(format!("{name}: Is a directory")),
            },
        };
        Ok(Input {
            source,
            has_nul: false,
            buffer: Vec::new(),
            position: 0,
        })
    }

    /// Opens a file, or reports why that failed.
    pub(super) async fn try_open(&mut self, name: &str) -> Result<Option<Input>> {
        let input = self.open(name).await;
        self.recover(input)
    }

    /// Reads the next block, after writing the output so far.
    pub(super) async fn read_block(&mut self, input: &mut Input) -> Result<Option<Vec<u8>>> {
        self.flush().await?;
        yield_turn().await;
        let block = match &mut input.source {
            Source::Stdin => {
                let block = self.context.stdin.read_chunk().await?.unwrap_or_default();
                self.shell.require_intact(&block).or_else(unsupported)?;
                self.shell.release_memory(&block);
                block
            }
            Source::File(data, read) => {
                let block = data[*read..data.len().min(*read + BLOCK_SIZE)].to_vec();
                *read += block.len();
                block
            }
            Source::Endless(device) => read_device(*device, BLOCK_SIZE)?,
        };
        input.has_nul |= memchr::memchr(0, &block).is_some();
        Ok(Some(block).filter(|block| !block.is_empty()))
    }

    /// Reads the next line, with its end if it has one.
    pub(super) async fn read_line(&mut self, input: &mut Input, end: u8) -> Result<Option<Vec<u8>>> {
        let mut line = Vec::new();
        loop {
            let rest = &input.buffer[input.position..];
            if let Some(index) = memchr::memchr(end, rest) {
                line.extend_from_slice(&rest[..=index]);
                input.position += index + 1;
                return Ok(Some(line));
            }
            line.extend_from_slice(rest);
            self.require_room(line.len())?;
            input.buffer = self.read_block(input).await?.unwrap_or_default();
            input.position = 0;
            if input.buffer.is_empty() {
                return Ok(Some(line).filter(|line| !line.is_empty()));
            }
        }
    }

    /// Reads all of a file, or of stdin for `-`.
    pub(super) async fn read(&mut self, name: &str) -> Result<Arc<Vec<u8>>> {
        let mut input = self.open(name).await?;
        if let Source::File(data, _) = input.source {
            self.hold(&data)?;
            return Ok(data);
        }
        let mut data = Vec::new();
        while let Some(block) = self.read_block(&mut input).await? {
            self.hold(&block)?;
            data.extend(block);
        }
        Ok(data.into())
    }

    /// Reads all of a file, or reports why that failed.
    pub(super) async fn try_read(&mut self, name: &str) -> Result<Option<Arc<Vec<u8>>>> {
        let data = self.read(name).await;
        self.recover(data)
    }

    /// Creates or empties a file.
    pub(super) async fn create(&mut self, name: &str) -> Result {
        self.store(name, &[], false).await
    }

    pub(super) async fn append(&mut self, name: &str, data: &[u8]) -> Result {
        self.store(name, data, true).await
    }

    pub(super) async fn store(&mut self, name: &str, data: &[u8], append: bool) -> Result {
        match name {
            "/dev/stdout" | "/dev/fd/1" => self.write(data),
            "/dev/stderr" | "/dev/fd/2" => self.emit(Stream::Stderr, data),
            _ if name.starts_with("/dev/fd/") => Ok(self.context.fs.append_file(name.as_ref(), data).await?),
            _ => {
                let stored = self.at(name, |tree, path| {
                    create_with_umask(tree, path, self.umask)?;
                    if append {
                        tree.append(path, data)
                    } else {
                        tree.write(path, data.to_vec().into())
                    }
                });
                stored.about(name)
            }
        }
    }

    /// Makes a folder and its parents, and returns the names of those that were missing.
    pub(super) fn make_folders(&self, name: &str) -> Result<Vec<String>> {
        let mut made = Vec::new();
        for end in name
            .match_indices('/')
            .map(|(index, _)| index)
            .filter(|end| *end > 0)
            .chain([name.len()])
        {
            let folder = if name[end..].bytes().all(|byte| byte == b'/') {
                name
            } else {
                &name[..end]
            };
            if !self.is_folder(folder) {
                self.at(folder, |tree, path| {
                    tree.create(path, Node::folder(0o777 & !self.umask))
                })
                .about(format!("cannot create directory '{folder}'"))?;
                made.push(folder.into());
            }
        }
        Ok(made)
    }

    /// Asks a question on stderr, and reads the answer from stdin.
    pub(super) async fn confirm(&mut self, answers: &mut Input, question: &str) -> Result<bool> {
        self.emit(
            Stream::Stderr,
            format!("{}: {question}? ", self.context.name).as_bytes(),
        )?;
        let answer = self.read_line(answers, b'\n').await?;
        Ok(answer.is_some_and(|answer| matches!(answer[0], b'y' | b'Y')))
    }
}

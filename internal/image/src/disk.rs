//! Makes an image into an ext4 disk, without root and without mounting anything.
//!
//! `mke2fs` copies the unpacked files, which this user owns. `debugfs` then gives each file its real owner, mode and
//! capabilities.

use std::collections::BTreeMap;
use std::ffi::OsStr;
use std::fs::{self, File, Permissions};
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use sandkit_protocol::layer::format::CAPABILITY_XATTR;

use crate::error::invalid;
use crate::unpack::{FileOwner, FileOwners, UnpackSummary};

const BLOCK_BYTES: u64 = 4096;
const SPARE_BLOCKS: u64 = 2048;
const SPARE_INODES: u64 = 64;
/// The size of the largest form of file capabilities, `vfs_ns_cap_data`.
const MAX_CAPABILITY_BYTES: usize = 24;

/// The programs of e2fsprogs that make a disk.
#[derive(Debug, Clone)]
pub struct DiskTools {
    /// The path of `mke2fs`.
    pub mke2fs: PathBuf,
    /// The path of `debugfs`.
    pub debugfs: PathBuf,
}

/// Checks that `/dev`, `/proc` and `/sys` are folders or absent. A backend cannot check that once they are in a disk.
pub(crate) fn require_mount_points(root: &Path) -> io::Result<()> {
    for name in ["dev", "proc", "sys"] {
        if root
            .join(name)
            .symlink_metadata()
            .is_ok_and(|metadata| !metadata.is_dir())
        {
            return Err(invalid(format!("the image's /{name} is not a folder")));
        }
    }
    Ok(())
}

/// Writes the content of the folder `tree` to the new file `disk`. Files in `tree` are made readable on the way.
pub(crate) fn write(tools: &DiskTools, tree: &Path, unpacked: &UnpackSummary, disk: &Path) -> io::Result<()> {
    let PreparedTree {
        mut script,
        blocks,
        inodes,
    } = prepare_tree(tree, &unpacked.owners)?;
    for (path, capabilities) in &unpacked.capabilities {
        script.set_capabilities(path.strip_prefix(tree).unwrap_or(path), capabilities)?;
    }
    let script_file = disk.with_extension("script");
    fs::write(&script_file, script.text)?;

    // A generous allowance for the file system's own structures, such as the inode table.
    let overhead_blocks = blocks / 10 + inodes / 8 + SPARE_BLOCKS;
    File::create_new(disk)?.set_len((blocks + overhead_blocks) * BLOCK_BYTES)?;
    let inode_count = inodes + SPARE_INODES;
    let options = format!("-q -t ext4 -b {BLOCK_BYTES} -m 0 -O ^has_journal,^resize_inode -N {inode_count} -d");
    run(Command::new(&tools.mke2fs).args(options.split(' ')).args([tree, disk]))?;

    // debugfs exits with 0 even if its commands fail. Errors show as lines of stderr after its one-line banner.
    let stderr = run(Command::new(&tools.debugfs)
        .args(["-w", "-f"])
        .args([&script_file, disk]))?;
    if let Some(error) = stderr.lines().nth(1) {
        return Err(io::Error::other(format!("debugfs: {error}")));
    }
    fs::remove_file(script_file)?;
    // A jailed VMM runs as another user.
    fs::set_permissions(disk, Permissions::from_mode(0o444))
}

/// How large a tree is, and the script that corrects its owners and modes in the disk.
#[derive(Default)]
struct PreparedTree {
    script: DebugfsScript,
    blocks: u64,
    inodes: u64,
}

/// Walks `tree`, and makes each file readable for `mke2fs`.
fn prepare_tree(tree: &Path, owners: &FileOwners) -> io::Result<PreparedTree> {
    // All names of a hard link share one owner.
    let owners_by_inode: BTreeMap<_, _> = owners
        .iter()
        .filter_map(|(path, owner)| Some((path.symlink_metadata().ok()?.ino(), *owner)))
        .collect();
    let mut prepared = PreparedTree::default();
    let mut unvisited = vec![tree.to_owned()];
    while let Some(path) = unvisited.pop() {
        let metadata = path.symlink_metadata()?;
        let path_in_disk = path.strip_prefix(tree).unwrap_or(&path);
        let owner = owners_by_inode.get(&metadata.ino()).unwrap_or(&FileOwner::ROOT);
        if metadata.uid() != owner.uid {
            prepared.script.set_inode_field(path_in_disk, "uid", owner.uid)?;
        }
        if metadata.gid() != owner.gid {
            prepared.script.set_inode_field(path_in_disk, "gid", owner.gid)?;
        }
        let read_bits = if metadata.is_dir() { 0o500 } else { 0o400 };
        if metadata.mode() & read_bits != read_bits {
            prepared.script.set_inode_field(path_in_disk, "mode", metadata.mode())?;
            fs::set_permissions(&path, Permissions::from_mode(metadata.mode() | read_bits))?;
        }
        if metadata.is_dir() {
            for child in path.read_dir()? {
                unvisited.push(child?.path());
            }
        }
        prepared.blocks += metadata.len().div_ceil(BLOCK_BYTES) + 1;
        prepared.inodes += 1;
    }
    Ok(prepared)
}

/// Commands for `debugfs`.
///
/// `debugfs` takes the rest of a line of over 1,023 bytes for another command, and a command can run programs.
/// So no line holds a whole path: the script changes folder one name at a time.
#[derive(Default)]
struct DebugfsScript {
    text: Vec<u8>,
    current_folder: PathBuf,
}

impl DebugfsScript {
    fn set_inode_field(&mut self, path: &Path, field: &str, value: u32) -> io::Result<()> {
        // `sif` is short for `set_inode_field`.
        self.add_command("sif", path, &format!(" {field} {value}"))
    }

    fn set_capabilities(&mut self, path: &Path, value: &[u8]) -> io::Result<()> {
        if value.len() > MAX_CAPABILITY_BYTES {
            return Err(invalid(format!("the capabilities of {path:?} are malformed")));
        }
        let escaped: String = value.iter().map(|byte| format!("\\{byte:03o}")).collect();
        self.add_command("ea_set", path, &format!(" {CAPABILITY_XATTR} {escaped}"))
    }

    fn add_command(&mut self, command: &str, path: &Path, arguments: &str) -> io::Result<()> {
        if path.as_os_str().as_bytes().iter().any(|byte| b"\n\r".contains(byte)) {
            return Err(invalid(format!(
                "{path:?} has a line break in its name, so its owner cannot be set"
            )));
        }
        let folder = path.parent().unwrap_or(path);
        if self.current_folder != folder {
            self.text.extend(b"cd /\n");
            for name in folder {
                self.add_line("cd", name, "");
            }
            self.current_folder = folder.to_owned();
        }
        let name = path.file_name().unwrap_or(".".as_ref());
        self.add_line(command, name, arguments);
        Ok(())
    }

    /// Adds the line `COMMAND "./NAME"ARGUMENTS`. A quote in the name is escaped by doubling it.
    fn add_line(&mut self, command: &str, name: &OsStr, arguments: &str) {
        self.text.extend(command.as_bytes());
        self.text.extend(b" \"./");
        for &byte in name.as_bytes() {
            if byte == b'"' {
                self.text.push(b'"');
            }
            self.text.push(byte);
        }
        self.text.push(b'"');
        self.text.extend(arguments.as_bytes());
        self.text.push(b'\n');
    }
}

/// Runs `command` to its end, and returns its stderr.
fn run(command: &mut Command) -> io::Result<String> {
    let output = command.stdin(Stdio::null()).stdout(Stdio::null()).output()?;
    let stderr = String::from_utf8_lossy(output.stderr.trim_ascii()).into_owned();
    if !output.status.success() {
        return Err(io::Error::other(format!(
            "{}: {stderr}",
            command.get_program().display()
        )));
    }
    Ok(stderr)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_script_has_one_quoted_name_to_a_line() {
        let mut script = DebugfsScript::default();
        script.set_inode_field("a/b\"c".as_ref(), "uid", 1).unwrap();
        script.set_inode_field("a/d".as_ref(), "gid", 2).unwrap();
        assert!(script.set_inode_field("a/e\nf".as_ref(), "uid", 1).is_err());
        let expected = "cd /\ncd \"./a\"\nsif \"./b\"\"c\" uid 1\nsif \"./d\" gid 2\n";
        assert_eq!(String::from_utf8(script.text).unwrap(), expected);
    }
}

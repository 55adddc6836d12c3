//! Makes an image into an ext4 disk, without root and without mounting anything.
//!
//! `mke2fs` copies the unpacked files, which this user owns. `debugfs` then gives each its real owner and mode.

use std::collections::BTreeMap;
use std::ffi::OsStr;
use std::fs::{self, File, Permissions};
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use crate::failure::invalid;

const BLOCK: u64 = 4096;

/// The programs of e2fsprogs that make a disk.
#[derive(Debug, Clone)]
pub struct DiskTools {
    /// Its `mke2fs`.
    pub mke2fs: PathBuf,
    /// Its `debugfs`.
    pub debugfs: PathBuf,
}

/// The owners that an image gives, by where they were unpacked. The rest are root's.
pub(crate) type Owners = BTreeMap<PathBuf, (u32, u32)>;

/// What a backend checks of a folder, and cannot see in a disk.
pub(crate) fn require_mount_points(root: &Path) -> io::Result<()> {
    let is_wrong = |name: &&str| root.join(name).symlink_metadata().is_ok_and(|found| !found.is_dir());
    ["dev", "proc", "sys"]
        .into_iter()
        .find(is_wrong)
        .map_or(Ok(()), |name| {
            Err(invalid(format!("the image's /{name} is not a folder")))
        })
}

/// Writes what `tree` holds to `disk`. It opens up the modes in `tree`.
pub(crate) fn write(tools: &DiskTools, tree: &Path, owners: &Owners, disk: &Path) -> io::Result<()> {
    let (mut script, mut blocks, mut inodes, mut unvisited) = (Script::default(), 0, 0_u64, vec![tree.to_owned()]);
    // The names of a hard link share one owner.
    let owners: BTreeMap<_, _> = owners
        .iter()
        .filter_map(|(path, owner)| Some((path.symlink_metadata().ok()?.ino(), *owner)))
        .collect();
    while let Some(path) = unvisited.pop() {
        let found = path.symlink_metadata()?;
        let (uid, gid) = owners.get(&found.ino()).copied().unwrap_or((0, 0));
        let needed = if found.is_dir() { 0o500 } else { 0o400 };
        let fields = [
            ("uid", uid, found.uid() != uid),
            ("gid", gid, found.gid() != gid),
            ("mode", found.mode(), found.mode() & needed != needed),
        ];
        for (field, value, _) in fields.into_iter().filter(|(.., differs)| *differs) {
            script.set(path.strip_prefix(tree).unwrap_or(&path), field, value)?;
        }
        if found.mode() & needed != needed {
            fs::set_permissions(&path, Permissions::from_mode(found.mode() | needed))?;
        }
        if found.is_dir() {
            unvisited.extend(
                path.read_dir()?
                    .map(|entry| Ok(entry?.path()))
                    .collect::<io::Result<Vec<_>>>()?,
            );
        }
        (blocks, inodes) = (blocks + found.len().div_ceil(BLOCK) + 1, inodes + 1);
    }
    let script_file = disk.with_extension("script");
    fs::write(&script_file, script.text)?;
    File::create_new(disk)?.set_len((blocks + blocks / 10 + inodes / 8 + 2048) * BLOCK)?;
    let options = format!(
        "-q -t ext4 -b {BLOCK} -m 0 -O ^has_journal,^resize_inode -N {} -d",
        inodes + 64
    );
    run(Command::new(&tools.mke2fs).args(options.split(' ')).args([tree, disk]))?;
    // It succeeds whatever its commands do, and complains after its banner.
    let said = run(Command::new(&tools.debugfs)
        .args(["-w", "-f"])
        .args([&script_file, disk]))?;
    said.lines().nth(1).map_or(Ok(()), |complaint| {
        Err(io::Error::other(format!("debugfs: {complaint}")))
    })?;
    fs::remove_file(script_file)?;
    // A jailed monitor is another user.
    fs::set_permissions(disk, Permissions::from_mode(0o444))
}

/// Commands for `debugfs`. It would take the end of a line of over 1,023 bytes for another command,
/// which can run programs, so no line has more than one name.
#[derive(Default)]
struct Script {
    text: Vec<u8>,
    folder: PathBuf,
}

impl Script {
    fn set(&mut self, path: &Path, field: &str, value: u32) -> io::Result<()> {
        if path.as_os_str().as_bytes().iter().any(|byte| b"\n\r".contains(byte)) {
            return Err(invalid(format!(
                "{path:?} has a line break in its name, so its owner cannot be set"
            )));
        }
        let folder = path.parent().unwrap_or(path);
        if self.folder != folder {
            self.text.extend(b"cd /\n");
            folder.iter().for_each(|name| self.add("cd", name, ""));
            self.folder = folder.to_owned();
        }
        self.add(
            "sif",
            path.file_name().unwrap_or(".".as_ref()),
            &format!(" {field} {value}"),
        );
        Ok(())
    }

    fn add(&mut self, command: &str, name: &OsStr, rest: &str) {
        let quoted = name
            .as_bytes()
            .split(|byte| *byte == b'"')
            .collect::<Vec<_>>()
            .join(&b"\"\""[..]);
        self.text
            .extend([command.as_bytes(), b" \"./", &quoted, b"\"", rest.as_bytes(), b"\n"].concat());
    }
}

/// Returns its stderr.
fn run(command: &mut Command) -> io::Result<String> {
    let output = command.stdin(Stdio::null()).stdout(Stdio::null()).output()?;
    let said = String::from_utf8_lossy(output.stderr.trim_ascii()).into_owned();
    if output.status.success() {
        Ok(said)
    } else {
        Err(io::Error::other(format!("{}: {said}", command.get_program().display())))
    }
}

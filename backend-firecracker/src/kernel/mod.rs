//! The guest's kernel, and the initramfs that holds its drivers and the agent.
//!
//! ```text
//! kernels-v1/KEY/vmlinux    an ELF file, which is all that Firecracker 1.16 boots
//!                modules/   numbered in the order of loading
//!                name       the kernel's version, or the path of an ELF kernel
//!            default        a symbolic link to one KEY
//! ```

mod package;

use std::fs::{self, File, Permissions};
use std::io::{self, Read, Write};
use std::os::unix::fs::{MetadataExt, PermissionsExt, symlink};
use std::path::{Path, PathBuf};

use sandkit_core::internal::Home;
use sandkit_core::{Error, ErrorKind, Result};
use sandkit_host::StaticProgram;
use sandkit_protocol::vm::MODULES_FOLDER;
use sha2::{Digest, Sha256};

const CACHE: &str = "kernels-v1";
const VMLINUX: &str = "vmlinux";
const NAME_FILE: &str = "name";
const DEFAULT_LINK: &str = "default";
const ELF_MAGIC: &[u8] = b"\x7fELF";
/// A Debian package is an `ar` archive.
const AR_MAGIC: &[u8] = b"!<arch>\n";
const PREPARE_FIX: &str =
    "run `sandkit kernel PACKAGE.deb` on a package such as Debian's linux-image-VERSION-cloud-amd64";

#[derive(Debug)]
pub(crate) struct Kernel {
    folder: PathBuf,
    pub(crate) name: String,
}

/// A cache key that changes whenever one of `files` is replaced or modified, or `settings` change.
pub(crate) fn fingerprint(files: &[&Path], settings: impl std::fmt::Debug) -> io::Result<String> {
    let identities = files.iter().map(|file| {
        file.metadata().map(|metadata| {
            (
                file,
                metadata.ino(),
                metadata.len(),
                metadata.mtime(),
                metadata.mtime_nsec(),
            )
        })
    });
    Ok(hex::encode(
        &Sha256::digest(format!(
            "{:?} {settings:?}",
            identities.collect::<io::Result<Vec<_>>>()?
        ))[..16],
    ))
}

/// Prepares the kernel in `source` and makes it the default. Returns the kernel's name.
pub(crate) fn make_default(source: &Path, home: &Home) -> Result<String> {
    let kernel = Kernel::prepare(source, home)?;
    let link = || {
        let scratch = tempfile::tempdir_in(kernel.folder.with_file_name(""))?;
        symlink(
            kernel.folder.file_name().unwrap_or_default(),
            scratch.path().join(DEFAULT_LINK),
        )?;
        fs::rename(
            scratch.path().join(DEFAULT_LINK),
            kernel.folder.with_file_name(DEFAULT_LINK),
        )
    };
    link()
        .map_err(|cause| Error::io("cannot make the kernel the default", cause))
        .map(|()| kernel.name)
}

impl Kernel {
    pub(crate) fn find(chosen: Option<&str>, home: &Home) -> Result<Self> {
        match chosen {
            Some(source) => Self::prepare(source.as_ref(), home),
            None => Self::open(&home.cache_folder(CACHE)?.join(DEFAULT_LINK)).map_err(|_| {
                Error::new(ErrorKind::Unavailable, "no guest kernel has been prepared").with_fix(PREPARE_FIX)
            }),
        }
    }

    fn open(folder: &Path) -> io::Result<Self> {
        Ok(Self {
            name: fs::read_to_string(folder.join(NAME_FILE))?,
            folder: folder.canonicalize()?,
        })
    }

    /// Unpacks `source` into the cache, unless it is there.
    fn prepare(source: &Path, home: &Home) -> Result<Self> {
        let cache = home.cache_folder(CACHE)?;
        let prepare = || {
            let folder = cache.join(fingerprint(&[&source.canonicalize()?], package::OPTIONAL_MODULES)?);
            if !folder.exists() {
                let scratch = tempfile::tempdir_in(&cache)?;
                unpack(source, scratch.path())?;
                // Another process may have unpacked the same kernel meanwhile.
                fs::rename(scratch.path(), &folder)
                    .or_else(|cause| if folder.exists() { Ok(()) } else { Err(cause) })?;
            }
            Self::open(&folder)
        };
        prepare().map_err(|cause| {
            Error::io(format_args!("cannot use {} as a kernel", source.display()), cause).with_fix(PREPARE_FIX)
        })
    }

    pub(crate) fn vmlinux(&self) -> PathBuf {
        self.folder.join(VMLINUX)
    }

    /// The path of the initramfs, which is made once for each build of the agent.
    pub(crate) fn initramfs(&self) -> io::Result<PathBuf> {
        let path = self.folder.join(format!("initramfs-{}", StaticProgram::GUEST.hash));
        if path.exists() {
            return Ok(path);
        }
        let mut members = vec![
            ("init".to_owned(), 0o100_755, StaticProgram::GUEST.bytes()?),
            (MODULES_FOLDER.to_owned(), 0o040_755, Vec::new()),
        ];
        for module in self.folder.join(MODULES_FOLDER).read_dir()? {
            let module = module?;
            members.push((
                format!("{MODULES_FOLDER}/{}", module.file_name().display()),
                0o100_644,
                fs::read(module.path())?,
            ));
        }
        let members = members
            .into_iter()
            .map(|(name, mode, content)| (cpio::NewcBuilder::new(&name).mode(mode), io::Cursor::new(content)));
        let mut scratch = tempfile::NamedTempFile::new_in(&self.folder)?;
        scratch.write_all(&cpio::write_cpio(members, Vec::new())?)?;
        make_world_readable(scratch.path())?;
        // If another process made the file meanwhile, that file stays: its inode is in the keys of boot snapshots.
        scratch.persist_noclobber(&path).ok();
        Ok(path)
    }
}

fn unpack(source: &Path, folder: &Path) -> io::Result<()> {
    let mut magic = Vec::new();
    File::open(source)?
        .take(AR_MAGIC.len() as u64)
        .read_to_end(&mut magic)?;
    let package::Contents { name, vmlinux, modules } = if magic.starts_with(ELF_MAGIC) {
        package::Contents {
            name: source.canonicalize()?.display().to_string(),
            vmlinux: fs::read(source)?,
            modules: Vec::new(),
        }
    } else if magic == AR_MAGIC {
        package::read(File::open(source)?)?
    } else {
        return Err(package::invalid("it is neither an ELF kernel nor a Debian package"));
    };
    fs::create_dir(folder.join(MODULES_FOLDER))?;
    for (index, (name, module)) in modules.iter().enumerate() {
        fs::write(
            folder.join(MODULES_FOLDER).join(format!("{index:02}-{name}.ko")),
            module,
        )?;
    }
    fs::write(folder.join(VMLINUX), vmlinux)?;
    make_world_readable(&folder.join(VMLINUX))?;
    fs::write(folder.join(NAME_FILE), name)
}

/// A jailed VMM runs as another user.
fn make_world_readable(file: &Path) -> io::Result<()> {
    fs::set_permissions(file, Permissions::from_mode(0o444))
}

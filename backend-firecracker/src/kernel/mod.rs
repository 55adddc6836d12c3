//! The guest's kernel, and the initramfs that holds its drivers and the agent.
//!
//! ```text
//! kernels-v1/KEY/vmlinux    an ELF file, which is all that Firecracker 1.16 boots
//!                modules/   numbered in the order of loading
//!                name
//!            default        a link to one of them
//! ```

mod package;

use std::fs::{self, File, Permissions};
use std::io::{self, Read, Write};
use std::os::unix::fs::{MetadataExt, PermissionsExt, symlink};
use std::path::{Path, PathBuf};

use sandkit_core::internal::Home;
use sandkit_core::{Error, ErrorKind, Result};
use sandkit_host::GuestProgram;
use sandkit_protocol::machine::MODULES;
use sha2::{Digest, Sha256};

const CACHE: &str = "kernels-v1";
const PROGRAM: &str = "vmlinux";
const NAME: &str = "name";
const DEFAULT: &str = "default";
const ELF: &[u8] = b"\x7fELF";
const PREPARE: &str = "run `sandkit kernel PACKAGE.deb` on a package such as Debian's linux-image-VERSION-cloud-amd64";

#[derive(Debug)]
pub(crate) struct Kernel {
    folder: PathBuf,
    pub(crate) name: String,
}

/// Changes whenever one of `files` does, or `rest`.
pub(crate) fn fingerprint(files: &[&Path], rest: impl std::fmt::Debug) -> io::Result<String> {
    let facts = files.iter().map(|file| {
        file.metadata()
            .map(|found| (file, found.ino(), found.len(), found.mtime(), found.mtime_nsec()))
    });
    Ok(hex::encode(
        &Sha256::digest(format!("{:?} {rest:?}", facts.collect::<io::Result<Vec<_>>>()?))[..16],
    ))
}

/// Returns its name.
pub(crate) fn make_default(source: &Path, home: &Home) -> Result<String> {
    let kernel = Kernel::prepare(source, home)?;
    let link = || {
        let scratch = tempfile::tempdir_in(kernel.folder.with_file_name(""))?;
        symlink(
            kernel.folder.file_name().unwrap_or_default(),
            scratch.path().join(DEFAULT),
        )?;
        fs::rename(scratch.path().join(DEFAULT), kernel.folder.with_file_name(DEFAULT))
    };
    link()
        .map_err(|cause| Error::io("cannot make the kernel the default", cause))
        .map(|()| kernel.name)
}

impl Kernel {
    pub(crate) fn find(chosen: Option<&str>, home: &Home) -> Result<Self> {
        match chosen {
            Some(source) => Self::prepare(source.as_ref(), home),
            None => Self::at(&home.cache_folder(CACHE)?.join(DEFAULT))
                .map_err(|_| Error::new(ErrorKind::Unavailable, "no guest kernel has been prepared").with_fix(PREPARE)),
        }
    }

    fn at(folder: &Path) -> io::Result<Self> {
        Ok(Self {
            name: fs::read_to_string(folder.join(NAME))?,
            folder: folder.canonicalize()?,
        })
    }

    fn prepare(source: &Path, home: &Home) -> Result<Self> {
        let cache = home.cache_folder(CACHE)?;
        let prepare = || {
            let folder = cache.join(fingerprint(&[&source.canonicalize()?], ())?);
            if !folder.exists() {
                let scratch = tempfile::tempdir_in(&cache)?;
                unpack(source, scratch.path())?;
                // Another process may have been quicker.
                fs::rename(scratch.path(), &folder)
                    .or_else(|cause| if folder.exists() { Ok(()) } else { Err(cause) })?;
            }
            Self::at(&folder)
        };
        prepare().map_err(|cause| {
            Error::io(format_args!("cannot use {} as a kernel", source.display()), cause).with_fix(PREPARE)
        })
    }

    pub(crate) fn program(&self) -> PathBuf {
        self.folder.join(PROGRAM)
    }

    /// Made once for each build of the agent.
    pub(crate) fn initramfs(&self) -> io::Result<PathBuf> {
        let path = self.folder.join(format!("initramfs-{}", GuestProgram::HASH));
        if path.exists() {
            return Ok(path);
        }
        let mut members = vec![
            ("init".to_owned(), 0o100_755, GuestProgram::BYTES.to_vec()),
            (MODULES.to_owned(), 0o040_755, Vec::new()),
        ];
        for module in self.folder.join(MODULES).read_dir()? {
            let module = module?;
            members.push((
                format!("{MODULES}/{}", module.file_name().display()),
                0o100_644,
                fs::read(module.path())?,
            ));
        }
        let members = members
            .into_iter()
            .map(|(name, mode, content)| (cpio::NewcBuilder::new(&name).mode(mode), io::Cursor::new(content)));
        let mut scratch = tempfile::NamedTempFile::new_in(&self.folder)?;
        scratch.write_all(&cpio::write_cpio(members, Vec::new())?)?;
        open_to_jail(scratch.path())?;
        // The first one stays, since booted machines are known by it.
        scratch.persist_noclobber(&path).ok();
        Ok(path)
    }
}

fn unpack(source: &Path, folder: &Path) -> io::Result<()> {
    let mut start = Vec::new();
    File::open(source)?.take(8).read_to_end(&mut start)?;
    let package::Contents { name, program, modules } = match start.starts_with(ELF) {
        true => package::Contents {
            name: source.canonicalize()?.display().to_string(),
            program: fs::read(source)?,
            modules: Vec::new(),
        },
        false if start == b"!<arch>\n" => package::read(File::open(source)?)?,
        false => return Err(package::invalid("it is neither an ELF kernel nor a Debian package")),
    };
    fs::create_dir(folder.join(MODULES))?;
    for (index, (name, module)) in modules.iter().enumerate() {
        fs::write(folder.join(MODULES).join(format!("{index:02}-{name}.ko")), module)?;
    }
    fs::write(folder.join(PROGRAM), program)?;
    open_to_jail(&folder.join(PROGRAM))?;
    fs::write(folder.join(NAME), name)
}

/// A jailed monitor is another user.
fn open_to_jail(file: &Path) -> io::Result<()> {
    fs::set_permissions(file, Permissions::from_mode(0o444))
}

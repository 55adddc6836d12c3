//! The entries of a layer, which is a tar with GNU long names and PAX attributes.
//!
//! A deletion is an empty file named `.wh.NAME`. A real file of such a name has the attribute
//! `SANDKIT.literal`, and an extended attribute is `SANDKIT.xattr.HEX_NAME=HEX_VALUE`.
//!
//! A *capture* is such a tar on its way from a sandbox to the store of layers. It may also have [`Stamp`]s, sparse
//! files, and entries that only tell the store something. No archive has those.

use std::io::{self, Read};

use tar::{EntryType, Header};

use super::{Stamp, Time};

/// Starts the name of an entry that deletes a path.
pub const WHITEOUT_PREFIX: &[u8] = b".wh.";
const PAX_LITERAL_KEY: &str = "SANDKIT.literal";
const PAX_XATTR_PREFIX: &str = "SANDKIT.xattr.";
/// Starts the key of the PAX record in which an image's layer has an extended attribute.
pub const IMAGE_XATTR_PREFIX: &str = "SCHILY.xattr.";
const PAX_STAMP_KEY: &str = "SANDKIT.stamp";
const PAX_SPARSE_SIZE_KEY: &str = "SANDKIT.size";
// The type flags of a capture's own kinds. Release 0.1.0 refuses each of them.
const SPARSE_FLAG: u8 = b'H';
const UNCHANGED_FLAG: u8 = b'U';
const AS_IN_IMAGE_FLAG: u8 = b'J';
const CLOCK_FLAG: u8 = b'T';
/// The name of the pseudo-entry in which GNU tar stores a long name or link target.
const GNU_LONG_LINK: &[u8] = b"././@LongLink";
/// The room in a header for a name or a link's target.
const SHORT_NAME: usize = 100;
/// The extended attribute that holds a file's capabilities.
pub const CAPABILITY_XATTR: &str = "security.capability";
/// The size of a tar block, to which every header and file is padded.
pub const BLOCK: usize = 512;

/// Turns an extended attribute's name and value into a PAX record's key and value.
type XattrEncoder = fn(&[u8], &[u8]) -> (String, Vec<u8>);

/// One entry of a layer, without its content.
#[derive(Debug, Clone, Default)]
pub struct Member {
    /// The absolute path.
    pub path: Vec<u8>,
    /// The type of entry.
    pub kind: Kind,
    /// The permission bits.
    pub mode: u32,
    /// The uid and gid.
    pub owner: (u32, u32),
    /// The modification time, as seconds and nanoseconds since 1970.
    pub modified: Time,
    /// The names and values of the extended attributes that a layer [keeps](is_kept_xattr).
    pub xattrs: Vec<(Vec<u8>, Vec<u8>)>,
    /// In a capture, identifies this version of a regular file.
    pub stamp: Option<Stamp>,
}

/// The type of a [`Member`].
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub enum Kind {
    /// A whiteout: the image's entry at this path is deleted.
    #[default]
    Deleted,
    /// A folder.
    Folder,
    /// A file of this size, whose content follows.
    File(u64),
    /// A symbolic link to this target.
    Symlink(Vec<u8>),
    /// Another name for the earlier entry at this absolute path.
    HardLink(Vec<u8>),
    /// A file with holes. Its [content](super::content) is the extents that hold data.
    SparseFile {
        /// The file's size, with its holes.
        size: u64,
        /// The length of the content that follows.
        packed_size: u64,
    },
    /// In a capture: a file that an earlier capture had under this stamp. The entry has no other metadata.
    Unchanged(Stamp),
    /// In a capture: the sandbox wrote this path, and it still counts as the image's.
    AsInImage,
    /// In a capture: the entry's time is the file system's clock, from before any file was read.
    Clock,
}

/// Splits an absolute path after its last slash.
fn folder_and_name(path: &[u8]) -> (&[u8], &[u8]) {
    path.split_at(path.iter().rposition(|byte| *byte == b'/').map_or(0, |slash| slash + 1))
}

impl Member {
    /// Appends the entry's headers to `output`. A file's content and padding must follow.
    pub fn write(&self, output: &mut Vec<u8>) -> io::Result<()> {
        let encode = |name: &[u8], value: &[u8]| {
            (
                format!("{PAX_XATTR_PREFIX}{}", hex::encode(name)),
                hex::encode(value).into(),
            )
        };
        self.write_with(encode, output)
    }

    /// Like [`write`](Self::write), with the extended attributes as a container engine reads them.
    pub fn write_for_image(&self, output: &mut Vec<u8>) -> io::Result<()> {
        let encode = |name: &[u8], value: &[u8]| {
            (
                format!("{IMAGE_XATTR_PREFIX}{}", String::from_utf8_lossy(name)),
                value.into(),
            )
        };
        self.write_with(encode, output)
    }

    fn write_with(&self, encode_xattr: XattrEncoder, output: &mut Vec<u8>) -> io::Result<()> {
        self.write_pax_attributes(encode_xattr, output)?;

        let (folder, name) = folder_and_name(&self.path);
        let stored_path = match self.kind {
            Kind::Deleted => [folder, WHITEOUT_PREFIX, name].concat(),
            Kind::Folder => [folder, name, b"/"].concat(),
            _ => self.path.clone(),
        };
        let stamp_text;
        let (entry_type, link_target): (_, &[u8]) = match &self.kind {
            Kind::Deleted | Kind::File(_) => (EntryType::Regular, b""),
            Kind::Folder => (EntryType::Directory, b""),
            Kind::Symlink(target) => (EntryType::Symlink, target),
            Kind::HardLink(target) => (EntryType::Link, &target[1..]),
            Kind::SparseFile { .. } => (EntryType::new(SPARSE_FLAG), b""),
            // Most entries of a capture are of this kind, so the stamp goes where it needs no further block.
            Kind::Unchanged(stamp) => {
                stamp_text = stamp.to_string();
                (EntryType::new(UNCHANGED_FLAG), stamp_text.as_bytes())
            }
            Kind::AsInImage => (EntryType::new(AS_IN_IMAGE_FLAG), b""),
            Kind::Clock => (EntryType::new(CLOCK_FLAG), b""),
        };
        let size = match self.kind {
            Kind::File(size) | Kind::SparseFile { packed_size: size, .. } => size,
            _ => 0,
        };
        let (uid, gid) = self.owner;
        let (seconds, _) = self.modified;

        // `tar::Builder` would normalise names and link targets, which must stay as they are.
        let mut header = Header::new_gnu();
        let fields = header.as_old_mut();
        put_name(&stored_path[1..], &mut fields.name, EntryType::GNULongName, output);
        put_name(link_target, &mut fields.linkname, EntryType::GNULongLink, output);
        header.set_entry_type(entry_type);
        header.set_size(size);
        header.set_mode(self.mode);
        header.set_uid(uid.into());
        header.set_gid(gid.into());
        header.set_mtime(seconds.try_into().unwrap_or(0));
        header.set_cksum();
        output.extend(header.as_bytes());
        Ok(())
    }

    /// Appends a PAX header with whatever a plain header cannot hold, if there is any.
    fn write_pax_attributes(&self, encode_xattr: XattrEncoder, output: &mut Vec<u8>) -> io::Result<()> {
        let mut attributes = Vec::new();
        let (seconds, nanos) = self.modified;
        if seconds < 0 {
            attributes.push(("mtime".to_owned(), seconds.to_string()));
        } else if nanos != 0 {
            attributes.push(("mtime".to_owned(), format!("{seconds}.{nanos:09}")));
        }
        let (_, name) = folder_and_name(&self.path);
        if self.kind != Kind::Deleted && name.starts_with(WHITEOUT_PREFIX) {
            attributes.push((PAX_LITERAL_KEY.to_owned(), "1".to_owned()));
        }
        if let Some(stamp) = self.stamp {
            attributes.push((PAX_STAMP_KEY.to_owned(), stamp.to_string()));
        }
        if let Kind::SparseFile { size, .. } = self.kind {
            attributes.push((PAX_SPARSE_SIZE_KEY.to_owned(), size.to_string()));
        }
        let mut attributes = Vec::from_iter(attributes.into_iter().map(|(key, value)| (key, value.into_bytes())));
        attributes.extend(self.xattrs.iter().map(|(name, value)| encode_xattr(name, value)));
        if attributes.is_empty() {
            return Ok(());
        }
        let mut builder = tar::Builder::new(Vec::new());
        builder.append_pax_extensions(attributes.iter().map(|(key, value)| (key.as_str(), &value[..])))?;
        output.append(builder.get_mut());
        Ok(())
    }

    /// Reads an entry's headers.
    ///
    /// # Errors
    /// `InvalidData` for a malformed entry, and for a name that could lead outside the root.
    pub fn read(entry: &mut tar::Entry<impl Read>) -> io::Result<Self> {
        let mut member = Self::from_header(entry)?;
        let mut is_literal = false;
        for attribute in entry.pax_extensions()?.into_iter().flatten() {
            let attribute = attribute?;
            let key = attribute.key().unwrap_or_default();
            let value = attribute.value().unwrap_or_default();
            if key == PAX_LITERAL_KEY {
                is_literal = true;
            } else if key == "mtime" {
                member.modified = parse_time(value).ok_or_else(|| invalid("a time"))?;
            } else if key == PAX_STAMP_KEY {
                member.stamp = Stamp::parse(value);
            } else if let (PAX_SPARSE_SIZE_KEY, Kind::SparseFile { size, .. }) = (key, &mut member.kind) {
                *size = value.parse().map_err(|_| invalid("a size"))?;
            } else if let Some(name) = key.strip_prefix(PAX_XATTR_PREFIX) {
                let xattr = parse_xattr(name, value).ok_or_else(|| invalid("an extended attribute"))?;
                member.xattrs.push(xattr);
            }
        }
        if is_literal {
            return Ok(member);
        }
        let (folder, name) = folder_and_name(&member.path);
        match name.strip_prefix(WHITEOUT_PREFIX) {
            // The last is OCI's opaque whiteout, which sandkit never writes.
            Some(b"" | b"." | b".." | b".wh..opq") => Err(invalid("a deletion")),
            Some(deleted) => Ok(Self {
                path: [folder, deleted].concat(),
                ..Self::default()
            }),
            None => Ok(member),
        }
    }

    fn from_header(entry: &tar::Entry<impl Read>) -> io::Result<Self> {
        let header = entry.header();
        let link_target = entry.link_name_bytes().unwrap_or_default();
        Ok(Self {
            path: absolute(&entry.path_bytes())?,
            mode: header.mode()? & 0o7777,
            owner: (owner_id(header.uid()?)?, owner_id(header.gid()?)?),
            modified: (header.mtime()?.try_into().map_err(|_| invalid("a time"))?, 0),
            kind: match header.entry_type() {
                EntryType::Regular => Kind::File(entry.size()),
                EntryType::Directory => Kind::Folder,
                EntryType::Symlink => Kind::Symlink(link_target.into_owned()),
                EntryType::Link => Kind::HardLink(absolute(&link_target)?),
                other => match other.as_byte() {
                    SPARSE_FLAG => Kind::SparseFile {
                        size: 0,
                        packed_size: entry.size(),
                    },
                    UNCHANGED_FLAG => {
                        let stamp = str::from_utf8(&link_target).ok().and_then(Stamp::parse);
                        Kind::Unchanged(stamp.ok_or_else(|| invalid("a stamp"))?)
                    }
                    AS_IN_IMAGE_FLAG => Kind::AsInImage,
                    CLOCK_FLAG => Kind::Clock,
                    _ => return Err(invalid("the type of an entry")),
                },
            },
            xattrs: Vec::new(),
            stamp: None,
        })
    }
}

/// Refuses `u32::MAX`, which means "leave unchanged" to `chown`.
fn owner_id(number: u64) -> io::Result<u32> {
    match u32::try_from(number) {
        Ok(id) if id != u32::MAX => Ok(id),
        _ => Err(invalid("an owner")),
    }
}

fn parse_xattr(hex_name: &str, hex_value: &str) -> Option<(Vec<u8>, Vec<u8>)> {
    let name = hex::decode(hex_name).ok().filter(|name| is_kept_xattr(name))?;
    Some((name, hex::decode(hex_value).ok()?))
}

/// Whether an extended attribute is the workload's own, and not the kernel's or an overlay's.
pub fn is_kept_xattr(name: &[u8]) -> bool {
    let Some(rest) = name.strip_prefix(b"user.") else {
        return name == CAPABILITY_XATTR.as_bytes();
    };
    !["overlay.", "fuseoverlayfs.", "containers."]
        .iter()
        .any(|owner| rest.starts_with(owner.as_bytes()))
}

/// How many zeros follow content of `size` bytes.
pub fn padding(size: u64) -> usize {
    usize::try_from(size.next_multiple_of(BLOCK as u64) - size).unwrap_or(0)
}

/// Writes `name` to a header's `field`. A longer name also gets a GNU pseudo-entry of type `long_form` in `output`.
fn put_name(name: &[u8], field: &mut [u8; SHORT_NAME], long_form: EntryType, output: &mut Vec<u8>) {
    let fitting = name.len().min(SHORT_NAME);
    field[..fitting].copy_from_slice(&name[..fitting]);
    if name.len() > SHORT_NAME {
        let size_with_nul = name.len() as u64 + 1;
        let mut header = Header::new_gnu();
        header.as_old_mut().name[..GNU_LONG_LINK.len()].copy_from_slice(GNU_LONG_LINK);
        header.set_entry_type(long_form);
        header.set_size(size_with_nul);
        header.set_cksum();
        output.extend(header.as_bytes().iter().chain(name));
        output.resize(output.len() + 1 + padding(size_with_nul), 0);
    }
}

/// Turns a tar's relative name into an absolute path. Refuses NUL bytes, and `.`, `..` or empty components.
fn absolute(name: &[u8]) -> io::Result<Vec<u8>> {
    let name = name.strip_suffix(b"/").unwrap_or(name);
    if name.contains(&0)
        || name
            .split(|byte| *byte == b'/')
            .any(|part| matches!(part, b"" | b"." | b".."))
    {
        return Err(invalid(&format!("the name `{}`", name.escape_ascii())));
    }
    Ok([b"/", name].concat())
}

/// Parses PAX's `SECONDS[.FRACTION]` as seconds and nanoseconds.
fn parse_time(text: &str) -> Option<Time> {
    let (seconds, fraction) = text.split_once('.').unwrap_or((text, ""));
    Some((seconds.parse().ok()?, format!("{fraction:0<9.9}").parse().ok()?))
}

pub(super) fn invalid(what: &str) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, format!("{what} in the layer is not valid"))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn round_trip(member: &Member) -> io::Result<Member> {
        let mut bytes = Vec::new();
        member.write(&mut bytes)?;
        Member::read(&mut tar::Archive::new(&bytes[..]).entries()?.next().unwrap()?)
    }

    #[test]
    fn odd_names_targets_and_times_stay_exact() {
        let long = [&b"/a\n\xff/"[..], &[b'n'; 255]].concat();
        for (path, kind, modified) in [
            (
                long.clone(),
                Kind::Symlink([&b".//x/../"[..], &[b't'; 300], b"/"].concat()),
                (7, 5),
            ),
            (b"/.wh.real".to_vec(), Kind::File(0), (-86400, 0)),
            ([&b"/"[..], &[b'e'; 100]].concat(), Kind::HardLink(long), (1 << 34, 0)),
            ([&b"/"[..], &[b'f'; 100]].concat(), Kind::Folder, (0, 0)),
        ] {
            let xattrs = vec![(b"user.a=b".to_vec(), b"\n\0".to_vec())];
            let member = Member {
                path,
                kind,
                mode: 0o4711,
                owner: (4_000_000_000, 7),
                modified,
                xattrs,
                stamp: Stamp::parse("1 2 3"),
            };
            assert_eq!(format!("{:?}", round_trip(&member).unwrap()), format!("{member:?}"));
        }
        let deleted = round_trip(&Member {
            path: b"/a/.wh.b".to_vec(),
            ..Member::default()
        })
        .unwrap();
        assert_eq!((&deleted.path[..], deleted.kind), (&b"/a/.wh.b"[..], Kind::Deleted));
    }

    #[test]
    fn names_that_lead_elsewhere_are_refused() {
        for (path, kind) in [
            ("/../a", Kind::Folder),
            ("//a", Kind::Folder),
            ("/a/..", Kind::Deleted),
            ("/a", Kind::HardLink(b"/../b".to_vec())),
        ] {
            assert!(
                round_trip(&Member {
                    path: path.into(),
                    kind,
                    ..Member::default()
                })
                .is_err(),
                "{path}"
            );
        }
    }
}

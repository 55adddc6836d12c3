//! The entries of a layer, which is a tar with GNU long names and PAX attributes.
//!
//! A deletion is an empty file named `.wh.NAME`. A real file of such a name has the attribute
//! `SANDKIT.literal`, and an extended attribute is `SANDKIT.xattr.HEX_NAME=HEX_VALUE`.

use std::io::{self, Read};

use tar::{EntryType, Header};

const WHITEOUT: &[u8] = b".wh.";
const LITERAL: &str = "SANDKIT.literal";
const XATTR: &str = "SANDKIT.xattr.";
/// The room in a header for a name or a link's target.
const SHORT_NAME: usize = 100;
/// What a tar rounds everything up to.
pub const BLOCK: usize = 512;

/// One entry.
#[derive(Debug, Clone, Default)]
pub struct Member {
    /// Its absolute path.
    pub path: Vec<u8>,
    /// What it is.
    pub kind: Kind,
    /// Its permission bits.
    pub mode: u32,
    /// Its user and group.
    pub owner: (u32, u32),
    /// Seconds and nanoseconds since 1970.
    pub modified: (i64, u32),
    /// Its `user.` attributes, by name.
    pub xattrs: Vec<(Vec<u8>, Vec<u8>)>,
}

/// What an entry is.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub enum Kind {
    /// What the image has there is gone.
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
}

/// Splits an absolute path after its last slash.
fn folder_and_name(path: &[u8]) -> (&[u8], &[u8]) {
    path.split_at(path.iter().rposition(|byte| *byte == b'/').map_or(0, |slash| slash + 1))
}

impl Member {
    /// Appends all that comes before the content.
    pub fn write(&self, output: &mut Vec<u8>) -> io::Result<()> {
        let (folder, name) = folder_and_name(&self.path);
        let (kind, stored, size, link): (_, &[&[u8]], _, &[u8]) = match &self.kind {
            Kind::Deleted => (EntryType::Regular, &[folder, WHITEOUT, name], 0, b""),
            Kind::Folder => (EntryType::Directory, &[folder, name, b"/"], 0, b""),
            Kind::File(size) => (EntryType::Regular, &[folder, name], *size, b""),
            Kind::Symlink(target) => (EntryType::Symlink, &[folder, name], 0, target),
            Kind::HardLink(first) => (EntryType::Link, &[folder, name], 0, &first[1..]),
        };
        let (seconds, nanos) = self.modified;
        let mut attributes = Vec::new();
        if nanos != 0 && seconds >= 0 {
            attributes.push(("mtime".to_owned(), format!("{seconds}.{nanos:09}")));
        } else if seconds < 0 {
            attributes.push(("mtime".to_owned(), seconds.to_string()));
        }
        if self.kind != Kind::Deleted && name.starts_with(WHITEOUT) {
            attributes.push((LITERAL.to_owned(), "1".to_owned()));
        }
        attributes.extend(
            self.xattrs
                .iter()
                .map(|(key, value)| (format!("{XATTR}{}", hex::encode(key)), hex::encode(value))),
        );

        let mut builder = tar::Builder::new(Vec::new());
        builder.append_pax_extensions(attributes.iter().map(|(key, value)| (key.as_str(), value.as_bytes())))?;
        output.append(builder.get_mut());

        // The builder would tidy names and targets, and they must stay as they are.
        let mut header = Header::new_gnu();
        let fields = header.as_old_mut();
        put_name(&stored.concat()[1..], &mut fields.name, EntryType::GNULongName, output);
        put_name(link, &mut fields.linkname, EntryType::GNULongLink, output);
        header.set_entry_type(kind);
        header.set_size(size);
        header.set_mode(self.mode);
        header.set_uid(self.owner.0.into());
        header.set_gid(self.owner.1.into());
        header.set_mtime(seconds.try_into().unwrap_or(0));
        header.set_cksum();
        output.extend(header.as_bytes());
        Ok(())
    }

    /// Reads an entry's description, and refuses a name that could lead anywhere unexpected.
    pub fn read(entry: &mut tar::Entry<impl Read>) -> io::Result<Self> {
        let header = entry.header();
        let id = |number: u64| {
            u32::try_from(number)
                .ok()
                .filter(|id| *id != u32::MAX)
                .ok_or_else(|| invalid("an owner"))
        };
        let mut member = Self {
            path: absolute(&entry.path_bytes())?,
            mode: header.mode()? & 0o7777,
            owner: (id(header.uid()?)?, id(header.gid()?)?),
            modified: (header.mtime()?.try_into().map_err(|_| invalid("a time"))?, 0),
            ..Self::default()
        };
        let link = entry.link_name_bytes().unwrap_or_default();
        member.kind = match header.entry_type() {
            EntryType::Regular => Kind::File(entry.size()),
            EntryType::Directory => Kind::Folder,
            EntryType::Symlink => Kind::Symlink(link.into_owned()),
            EntryType::Link => Kind::HardLink(absolute(&link)?),
            _ => return Err(invalid("the type of an entry")),
        };
        let mut literal = false;
        for attribute in entry.pax_extensions()?.into_iter().flatten() {
            let attribute = attribute?;
            let (key, value) = (
                attribute.key().unwrap_or_default(),
                attribute.value().unwrap_or_default(),
            );
            literal |= key == LITERAL;
            if key == "mtime" {
                member.modified = parse_time(value).ok_or_else(|| invalid("a time"))?;
            } else if let Some(name) = key.strip_prefix(XATTR) {
                let pair = hex::decode(name)
                    .ok()
                    .filter(|name| is_kept_xattr(name))
                    .zip(hex::decode(value).ok());
                member
                    .xattrs
                    .push(pair.ok_or_else(|| invalid("an extended attribute"))?);
            }
        }
        let (folder, name) = folder_and_name(&member.path);
        match name.strip_prefix(WHITEOUT).filter(|_| !literal) {
            Some(b"" | b"." | b".." | b".wh..opq") => Err(invalid("a deletion")),
            Some(deleted) => Ok(Self {
                path: [folder, deleted].concat(),
                ..Self::default()
            }),
            None => Ok(member),
        }
    }
}

/// Whether an extended attribute is the workload's own, and not the kernel's or an overlay's.
pub fn is_kept_xattr(name: &[u8]) -> bool {
    let Some(rest) = name.strip_prefix(b"user.") else {
        return false;
    };
    !["overlay.", "fuseoverlayfs.", "containers."]
        .iter()
        .any(|owner| rest.starts_with(owner.as_bytes()))
}

/// How many zeros follow content of `size` bytes.
pub fn padding(size: u64) -> usize {
    usize::try_from(size.next_multiple_of(BLOCK as u64) - size).unwrap_or(0)
}

fn put_name(name: &[u8], field: &mut [u8; SHORT_NAME], long_form: EntryType, output: &mut Vec<u8>) {
    let fitting = name.len().min(SHORT_NAME);
    field[..fitting].copy_from_slice(&name[..fitting]);
    if name.len() > SHORT_NAME {
        let (mut header, size) = (Header::new_gnu(), name.len() as u64 + 1);
        header.as_old_mut().name[..13].copy_from_slice(b"././@LongLink");
        header.set_entry_type(long_form);
        header.set_size(size);
        header.set_cksum();
        output.extend(header.as_bytes().iter().chain(name));
        output.resize(output.len() + 1 + padding(size), 0);
    }
}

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

fn parse_time(text: &str) -> Option<(i64, u32)> {
    let (seconds, fraction) = text.split_once('.').unwrap_or((text, ""));
    Some((seconds.parse().ok()?, format!("{fraction:0<9.9}").parse().ok()?))
}

fn invalid(what: &str) -> io::Error {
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

//! `gzip`, `bzip2` and their relatives. Compressed bytes differ from those of GNU's `gzip`, and mean the same.

use std::io::Read;

use super::call::{Call, Context, Result, error, unsupported};
use super::files::BLOCK_SIZE;
use crate::tree::{Content, LastLink, Node, Tree};

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Format {
    Gzip,
    Bzip2,
}

impl Format {
    pub(super) fn of(data: &[u8]) -> Option<Self> {
        match data {
            [0x1f, 0x8b, ..] => Some(Self::Gzip),
            [b'B', b'Z', b'h', ..] => Some(Self::Bzip2),
            _ => None,
        }
    }

    pub(super) fn compress(self, call: &Call<'_>, data: &[u8], level: Option<u32>) -> Result<Vec<u8>> {
        match self {
            Self::Gzip => read_all(
                call,
                flate2::read::GzEncoder::new(data, flate2::Compression::new(level.unwrap_or(6))),
            ),
            Self::Bzip2 => read_all(
                call,
                bzip2::read::BzEncoder::new(data, bzip2::Compression::new(level.unwrap_or(9))),
            ),
        }
    }

    pub(super) fn decompress(self, call: &Call<'_>, data: &[u8]) -> Result<Vec<u8>> {
        match self {
            _ if Self::of(data) != Some(self) => error("not in the expected compressed format"),
            Self::Gzip => read_all(call, flate2::read::MultiGzDecoder::new(data)),
            Self::Bzip2 => read_all(call, bzip2::read::MultiBzDecoder::new(data)),
        }
    }
}

/// Reads in blocks, so that a stop or the memory limit ends even a decompression bomb.
pub(super) fn read_all(call: &Call<'_>, mut reader: impl Read) -> Result<Vec<u8>> {
    let mut data = Vec::new();
    while reader.by_ref().take(BLOCK_SIZE as u64).read_to_end(&mut data)? > 0 {
        call.require_room(data.len())?;
    }
    Ok(data)
}

pub(super) async fn compress(call: &mut Call<'_>) -> Result {
    for name in call.operands_or("-") {
        let result = convert(call, &name).await;
        call.recover(result)?;
        call.release_input();
    }
    Ok(())
}

async fn convert(call: &mut Call<'_>, name: &str) -> Result {
    let tool = call.context.name;
    let (format, suffix, tar_suffix) = if tool.starts_with('b') {
        (Format::Bzip2, ".bz2", ".tbz2")
    } else {
        (Format::Gzip, ".gz", ".tgz")
    };
    let decompresses = call.has("d") || call.has("t") || !matches!(tool, "gzip" | "bzip2");
    let is_filter = call.has("c") || call.has("t") || tool.ends_with("cat") || name == "-";
    let with_suffix = format!("{name}{suffix}");
    let name = if decompresses && !call.exists(name) && call.exists(&with_suffix) {
        &with_suffix
    } else {
        name
    };
    let data = call.read(name).await?;
    let level = call
        .last_of(&["1", "2", "3", "4", "5", "6", "7", "8", "9"])
        .and_then(|digit| digit.parse().ok());
    let converted = |call: &Call<'_>| match decompresses {
        true if is_filter && call.has("f") && Format::of(&data).is_none() => Ok(data.to_vec()),
        true => format.decompress(call, &data).about(name),
        false => format.compress(call, &data, level),
    };
    if is_filter {
        let output = converted(call)?;
        return if call.has("t") { Ok(()) } else { call.write(&output) };
    }
    let source = call.entry(name, LastLink::Keep)?.node;
    let destination = match (name.strip_suffix(suffix), name.strip_suffix(tar_suffix)) {
        _ if !matches!(source.content, Content::File(_)) || source.links > 1 => {
            return unsupported(format!("replacing the link '{name}'"));
        }
        (None, None) if !decompresses => format!("{name}{suffix}"),
        (Some(stem), _) if decompresses => stem.into(),
        (_, Some(stem)) if decompresses => format!("{stem}.tar"),
        _ => return unsupported(format!("the suffix of '{name}' in this direction")),
    };
    if call.exists(&destination) && !call.has("f") {
        call.exit_code = if format == Format::Gzip { 2 } else { 1 };
        return call.warn(format!("{destination} already exists; not overwritten"));
    }
    let node = Node {
        modified: source.modified,
        ..Node::file(converted(call)?, source.mode)
    };
    call.at(&destination, |tree, path| tree.replace(path, node))
        .about(&destination)?;
    if call.has("k") {
        Ok(())
    } else {
        call.at(name, Tree::remove)
    }
}

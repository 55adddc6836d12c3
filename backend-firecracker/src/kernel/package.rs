//! Takes a kernel and the drivers that a guest needs out of a Debian package.

use std::collections::{HashMap, HashSet};
use std::io::{self, BufRead, BufReader, Read};

/// The drivers that a guest needs, besides their dependencies. A kernel may have any of them built in.
const REQUIRED_MODULES: [&str; 5] = [
    "virtio_mmio",
    "virtio_blk",
    "ext4",
    "overlay",
    "vmw_vsock_virtio_transport",
];
/// Not every kernel has these modules. ext4 loads the first by an alias, so no `depends=` names it. The agent's link
/// needs the second.
pub(super) const OPTIONAL_MODULES: [&str; 2] = ["crc32c_generic", "veth"];
/// The starts of the paths that can hold those modules and their dependencies.
const MODULE_FOLDERS: [&str; 7] = [
    "/crypto/",
    "/drivers/block/",
    "/drivers/net/veth.",
    "/drivers/virtio/",
    "/fs/",
    "/lib/",
    "/net/vmw_vsock/",
];
const LZ4_BLOCK_BYTES: usize = 8 << 20;
const LZ4_LEGACY_MAGIC: &[u8] = b"\x02\x21\x4c\x18";
const GZIP_MAGIC: &[u8] = b"\x1f\x8b";

// Offsets in a bzImage's setup header, from the x86 boot protocol.
const SETUP_SECTORS_AT: usize = 0x1f1;
const HEADER_MAGIC_AT: usize = 0x202;
const PAYLOAD_OFFSET_AT: usize = 0x248;
const PAYLOAD_LENGTH_AT: usize = 0x24c;
const SECTOR_BYTES: usize = 512;

pub(super) struct Contents {
    pub(super) name: String,
    pub(super) vmlinux: Vec<u8>,
    /// Each module's name and bytes, in the order of loading.
    pub(super) modules: Vec<(String, Vec<u8>)>,
}

pub(super) fn invalid(reason: impl Into<String>) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidInput, reason.into())
}

pub(super) fn read(package: impl Read) -> io::Result<Contents> {
    let mut package = ar::Archive::new(package);
    while let Some(member) = package.next_entry() {
        let member = member?;
        if member.header().identifier().starts_with(b"data.tar") {
            return read_files(tar::Archive::new(decompressing_reader(BufReader::new(member))?));
        }
    }
    Err(invalid("the package has no files"))
}

fn read_files(mut files: tar::Archive<impl Read>) -> io::Result<Contents> {
    let mut kernel = None;
    let mut compressed_modules = HashMap::new();
    let mut built_in = HashSet::new();
    for entry in files.entries()? {
        let mut entry = entry?;
        let path = entry.path()?.to_string_lossy().into_owned();
        let mut content = || {
            let mut bytes = Vec::new();
            entry.read_to_end(&mut bytes).map(|_| bytes)
        };
        let is_in_module_folder = path
            .split_once("/kernel")
            .is_some_and(|(_, inside)| MODULE_FOLDERS.iter().any(|folder| inside.starts_with(folder)));
        if let Some((_, version)) = path.split_once("boot/vmlinuz-") {
            kernel = Some((version.to_owned(), content()?));
        } else if path.ends_with("/modules.builtin") {
            built_in.extend(String::from_utf8_lossy(&content()?).lines().filter_map(module_name));
        } else if is_in_module_folder && let Some(name) = module_name(&path) {
            compressed_modules.insert(name, content()?);
        }
    }
    let (name, image) = kernel.ok_or_else(|| {
        invalid("the package has no /boot/vmlinuz-VERSION; a meta-package only names the one that has")
    })?;
    let mut modules = Vec::new();
    for name in OPTIONAL_MODULES {
        if compressed_modules.contains_key(name) && !built_in.contains(name) {
            add_module(name, &compressed_modules, &mut modules)?;
        }
    }
    for name in REQUIRED_MODULES {
        if !built_in.contains(name) {
            add_module(name, &compressed_modules, &mut modules)?;
        }
    }
    Ok(Contents {
        name,
        vmlinux: extract_vmlinux(&image)?,
        modules,
    })
}

fn module_name(path: &str) -> Option<String> {
    Some(path.rsplit('/').next()?.split_once(".ko")?.0.replace('-', "_"))
}

/// Adds `name` after all that it depends on.
fn add_module(
    name: &str,
    compressed_modules: &HashMap<String, Vec<u8>>,
    ordered: &mut Vec<(String, Vec<u8>)>,
) -> io::Result<()> {
    if ordered.iter().any(|(added, _)| added == name) {
        return Ok(());
    }
    let module = decompress(
        compressed_modules
            .get(name)
            .ok_or_else(|| invalid(format!("the package lacks the driver {name}")))?,
    )?;
    let needs = module
        .split(|byte| *byte == 0)
        .find_map(|field| field.strip_prefix(b"depends="))
        .unwrap_or_default();
    for needed in String::from_utf8_lossy(needs)
        .replace('-', "_")
        .split(',')
        .filter(|needed| !needed.is_empty() && *needed != name)
    {
        add_module(needed, compressed_modules, ordered)?;
    }
    ordered.push((name.to_owned(), module));
    Ok(())
}

/// An x86 kernel is an ELF file, compressed behind a header. On arm64 Firecracker boots the image itself.
fn extract_vmlinux(image: &[u8]) -> io::Result<Vec<u8>> {
    if image.get(HEADER_MAGIC_AT..HEADER_MAGIC_AT + 4) != Some(b"HdrS") {
        return decompress(image);
    }
    let u32_at = |offset: usize| Some(u32::from_le_bytes(*image.get(offset..)?.first_chunk()?) as usize);
    let payload = || {
        let start = (usize::from(image[SETUP_SECTORS_AT]) + 1) * SECTOR_BYTES + u32_at(PAYLOAD_OFFSET_AT)?;
        image.get(start..start + u32_at(PAYLOAD_LENGTH_AT)?)
    };
    let payload = payload()
        .filter(|payload| payload.len() > 8)
        .ok_or_else(|| invalid("its kernel is cut short"))?;
    // The payload ends with its uncompressed size in 4 bytes. Only in gzip is that size part of the format.
    let elf = decompress(if payload.starts_with(GZIP_MAGIC) {
        payload
    } else {
        &payload[..payload.len() - 4]
    })?;
    if elf.starts_with(super::ELF_MAGIC) {
        Ok(elf)
    } else {
        Err(invalid("its kernel is compressed with none of gzip, lz4, xz and zstd"))
    }
}

fn decompress(bytes: &[u8]) -> io::Result<Vec<u8>> {
    let mut plain = Vec::new();
    // The kernel's lz4 is the legacy format: blocks, each after its length.
    let Some(mut blocks) = bytes.strip_prefix(LZ4_LEGACY_MAGIC) else {
        return decompressing_reader(bytes)?.read_to_end(&mut plain).map(|_| plain);
    };
    while let Some((length, rest)) = blocks.split_first_chunk() {
        let block;
        (block, blocks) = rest
            .split_at_checked(u32::from_le_bytes(*length) as usize)
            .ok_or_else(|| invalid("its kernel is cut short"))?;
        plain.extend(lz4_flex::block::decompress(block, LZ4_BLOCK_BYTES).map_err(io::Error::other)?);
    }
    Ok(plain)
}

fn decompressing_reader<'a>(mut stream: impl BufRead + 'a) -> io::Result<Box<dyn Read + 'a>> {
    Ok(match stream.fill_buf()? {
        [0x1f, 0x8b, ..] => Box::new(flate2::bufread::GzDecoder::new(stream)),
        [0x28, 0xb5, 0x2f, 0xfd, ..] => Box::new(zstd::Decoder::with_buffer(stream)?),
        [0xfd, b'7', b'z', ..] => Box::new(lzma_rust2::XzReader::new(stream, true)),
        _ => Box::new(stream),
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A header of one sector, and then `elf` as the kernel compresses it.
    fn boot_image(elf: &[u8]) -> Vec<u8> {
        let mut image = vec![0; 1024];
        let payload = [zstd::encode_all(elf, 0).unwrap(), vec![0; 4]].concat();
        image[0x1f1] = 1;
        image[0x202..0x206].copy_from_slice(b"HdrS");
        image[0x24c..0x250].copy_from_slice(&u32::try_from(payload.len()).unwrap().to_le_bytes());
        [image, payload].concat()
    }

    fn package(files: &[(&str, &[u8])]) -> Vec<u8> {
        let mut data = tar::Builder::new(Vec::new());
        let mut package = ar::Builder::new(Vec::new());
        for (path, content) in files {
            let mut header = tar::Header::new_gnu();
            header.set_size(content.len() as u64);
            data.append_data(&mut header, path, *content).unwrap();
        }
        let data = data.into_inner().unwrap();
        package
            .append(&ar::Header::new(b"data.tar".into(), data.len() as u64), &data[..])
            .unwrap();
        package.into_inner().unwrap()
    }

    #[test]
    fn drivers_come_after_what_they_need_and_a_missing_one_is_named() {
        let image = boot_image(b"\x7fELF kernel");
        let files: [(&str, &[u8]); 5] = [
            ("boot/vmlinuz-9.9", &image),
            (
                "lib/modules/9.9/modules.builtin",
                b"a/virtio_mmio.ko\na/virtio_blk.ko\na/ext4.ko\na/overlay.ko\n",
            ),
            (
                "lib/modules/9.9/kernel/net/vmw_vsock/vmw_vsock_virtio_transport.ko",
                b"\0depends=vsock\0",
            ),
            ("lib/modules/9.9/kernel/fs/unwanted.ko", b""),
            ("lib/modules/9.9/kernel/net/vmw_vsock/vsock.ko", b"\0depends=\0"),
        ];
        let Contents { name, vmlinux, modules } = read(&package(&files)[..]).unwrap();
        assert_eq!((&*name, &*vmlinux), ("9.9", &b"\x7fELF kernel"[..]));
        assert_eq!(
            modules.iter().map(|(name, _)| name).collect::<Vec<_>>(),
            ["vsock", "vmw_vsock_virtio_transport"]
        );

        let refusal = |files| read(&package(files)[..]).err().unwrap().to_string();
        assert_eq!(refusal(&files[..4]), "the package lacks the driver vsock");
        assert!(refusal(&files[1..]).contains("meta-package"));
        assert!(extract_vmlinux(&image[..1030]).is_err_and(|cause| cause.to_string().contains("cut short")));
    }
}

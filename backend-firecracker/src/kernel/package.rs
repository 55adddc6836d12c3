//! Takes a kernel and the drivers that a guest needs out of a Debian package.

use std::collections::{HashMap, HashSet};
use std::io::{self, BufRead, BufReader, Read};

/// With what they depend on. A kernel may have any of them built in.
const NEEDED: [&str; 5] = [
    "virtio_mmio",
    "virtio_blk",
    "ext4",
    "overlay",
    "vmw_vsock_virtio_transport",
];
/// ext4 asks for this one by another name, where it exists.
const CHECKSUMS: &str = "crc32c_generic";
/// The folders of modules that can hold those.
const PLACES: [&str; 6] = [
    "/crypto/",
    "/drivers/block/",
    "/drivers/virtio/",
    "/fs/",
    "/lib/",
    "/net/vmw_vsock/",
];
const LZ4_BLOCK: usize = 8 << 20;

pub(super) struct Contents {
    pub(super) name: String,
    pub(super) program: Vec<u8>,
    /// In the order of loading.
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
            return read_files(tar::Archive::new(decompressed(BufReader::new(member))?));
        }
    }
    Err(invalid("the package has no files"))
}

fn read_files(mut files: tar::Archive<impl Read>) -> io::Result<Contents> {
    let (mut kernel, mut packed, mut built_in) = (None, HashMap::new(), HashSet::new());
    for entry in files.entries()? {
        let mut entry = entry?;
        let path = entry.path()?.to_string_lossy().into_owned();
        let mut content = || {
            let mut bytes = Vec::new();
            entry.read_to_end(&mut bytes).map(|_| bytes)
        };
        let is_near = path
            .split_once("/kernel")
            .is_some_and(|(_, inside)| PLACES.iter().any(|place| inside.starts_with(place)));
        if let Some((_, version)) = path.split_once("boot/vmlinuz-") {
            kernel = Some((version.to_owned(), content()?));
        } else if path.ends_with("/modules.builtin") {
            built_in.extend(String::from_utf8_lossy(&content()?).lines().filter_map(module_name));
        } else if let Some(name) = module_name(&path).filter(|_| is_near) {
            packed.insert(name, content()?);
        }
    }
    let (name, image) = kernel.ok_or_else(|| {
        invalid("the package has no /boot/vmlinuz-VERSION; a meta-package only names the one that has")
    })?;
    let mut modules = Vec::new();
    for name in packed
        .contains_key(CHECKSUMS)
        .then_some(CHECKSUMS)
        .into_iter()
        .chain(NEEDED)
        .filter(|name| !built_in.contains(*name))
    {
        add_module(name, &packed, &mut modules)?;
    }
    Ok(Contents {
        name,
        program: elf_of(&image)?,
        modules,
    })
}

fn module_name(path: &str) -> Option<String> {
    Some(path.rsplit('/').next()?.split_once(".ko")?.0.replace('-', "_"))
}

/// Adds `name` after all that it depends on.
fn add_module(name: &str, packed: &HashMap<String, Vec<u8>>, ordered: &mut Vec<(String, Vec<u8>)>) -> io::Result<()> {
    if ordered.iter().any(|(added, _)| added == name) {
        return Ok(());
    }
    let module = unpacked(
        packed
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
        add_module(needed, packed, ordered)?;
    }
    ordered.push((name.to_owned(), module));
    Ok(())
}

/// An x86 kernel is an ELF file, compressed behind a header. On arm64 Firecracker boots the image itself.
fn elf_of(image: &[u8]) -> io::Result<Vec<u8>> {
    if image.get(0x202..0x206) != Some(b"HdrS") {
        return unpacked(image);
    }
    let number = |place: usize| Some(u32::from_le_bytes(*image.get(place..)?.first_chunk()?) as usize);
    let payload = || {
        let start = (usize::from(image[0x1f1]) + 1) * 512 + number(0x248)?;
        image.get(start..start + number(0x24c)?)
    };
    let payload = payload()
        .filter(|payload| payload.len() > 8)
        .ok_or_else(|| invalid("its kernel is cut short"))?;
    // Its plain size follows, which only gzip takes for its own.
    let elf = unpacked(if payload.starts_with(b"\x1f\x8b") {
        payload
    } else {
        &payload[..payload.len() - 4]
    })?;
    if elf.starts_with(super::ELF) {
        Ok(elf)
    } else {
        Err(invalid("its kernel is compressed with none of gzip, lz4, xz and zstd"))
    }
}

fn unpacked(bytes: &[u8]) -> io::Result<Vec<u8>> {
    let mut plain = Vec::new();
    // The kernel's lz4 is the old form: blocks, each after its length.
    let Some(mut blocks) = bytes.strip_prefix(b"\x02\x21\x4c\x18") else {
        return decompressed(bytes)?.read_to_end(&mut plain).map(|_| plain);
    };
    while let Some((length, rest)) = blocks.split_first_chunk() {
        let block;
        (block, blocks) = rest
            .split_at_checked(u32::from_le_bytes(*length) as usize)
            .ok_or_else(|| invalid("its kernel is cut short"))?;
        plain.extend(lz4_flex::block::decompress(block, LZ4_BLOCK).map_err(io::Error::other)?);
    }
    Ok(plain)
}

fn decompressed<'a>(mut stream: impl BufRead + 'a) -> io::Result<Box<dyn Read + 'a>> {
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
        let (mut image, payload) = (vec![0; 1024], [zstd::encode_all(elf, 0).unwrap(), vec![0; 4]].concat());
        image[0x1f1] = 1;
        image[0x202..0x206].copy_from_slice(b"HdrS");
        image[0x24c..0x250].copy_from_slice(&u32::try_from(payload.len()).unwrap().to_le_bytes());
        [image, payload].concat()
    }

    fn package(files: &[(&str, &[u8])]) -> Vec<u8> {
        let (mut data, mut package) = (tar::Builder::new(Vec::new()), ar::Builder::new(Vec::new()));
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
        let Contents { name, program, modules } = read(&package(&files)[..]).unwrap();
        assert_eq!((&*name, &*program), ("9.9", &b"\x7fELF kernel"[..]));
        assert_eq!(
            modules.iter().map(|(name, _)| name).collect::<Vec<_>>(),
            ["vsock", "vmw_vsock_virtio_transport"]
        );

        let refusal = |files| read(&package(files)[..]).err().unwrap().to_string();
        assert_eq!(refusal(&files[..4]), "the package lacks the driver vsock");
        assert!(refusal(&files[1..]).contains("meta-package"));
        assert!(elf_of(&image[..1030]).is_err_and(|cause| cause.to_string().contains("cut short")));
    }
}

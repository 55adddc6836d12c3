//! Helpers that the fuzzers in `bin/` share.

#![forbid(unsafe_code)]

const TAR_BLOCK_SIZE: usize = 512;
/// Where a tar header has the magic word `ustar`.
const TAR_MAGIC_OFFSET: usize = 257;

/// Corrects the checksum of each block that looks like a tar header. A fuzzer would rarely get past that check itself.
pub fn with_tar_checksums(input: &[u8]) -> Vec<u8> {
    let mut tar = input.to_vec();
    for block in tar
        .chunks_exact_mut(TAR_BLOCK_SIZE)
        .filter(|block| block[TAR_MAGIC_OFFSET..].starts_with(b"ustar"))
    {
        let mut header = tar::Header::from_byte_slice(block).clone();
        header.set_cksum();
        block.copy_from_slice(header.as_bytes());
    }
    tar
}

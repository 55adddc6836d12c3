//! Reads a layer that a hostile guest may have written, in bounded memory.

use std::cell::Cell;
use std::io::{self, BufReader, Read};

use sandkit_protocol::layer::format::Member;

/// The `tar` crate holds an entry's name and attributes in memory, however long they claim to be.
const MAX_HEADER_BYTES: u64 = 4 << 20;
const BUFFER_BYTES: usize = 256 << 10;

/// Calls `visit` with each member of `layer` and its content, until `visit` fails.
pub(crate) fn for_each_member(
    layer: impl Read,
    mut visit: impl FnMut(Member, &mut dyn Read) -> io::Result<()>,
) -> io::Result<()> {
    let budget = Cell::new(MAX_HEADER_BYTES);
    let mut archive = tar::Archive::new(BudgetedReader {
        inner: BufReader::with_capacity(BUFFER_BYTES, layer),
        budget: &budget,
    });
    for entry in archive.entries()? {
        let mut entry = entry?;
        budget.set(entry.size().saturating_add(MAX_HEADER_BYTES));
        visit(Member::read(&mut entry)?, &mut entry)?;
        io::copy(&mut entry, &mut io::sink())?;
        budget.set(MAX_HEADER_BYTES);
    }
    Ok(())
}

/// Fails once more bytes are read than `budget` allows.
struct BudgetedReader<'a, R> {
    inner: R,
    budget: &'a Cell<u64>,
}

impl<R: Read> Read for BudgetedReader<'_, R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let length = self.inner.read(buffer)?;
        let Some(remaining) = self.budget.get().checked_sub(length as u64) else {
            return Err(io::Error::other("an entry's description is too long"));
        };
        self.budget.set(remaining);
        Ok(length)
    }
}

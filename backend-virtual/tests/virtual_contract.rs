//! The conformance suite on the virtual backend.

use sandkit_core::Capability::{Diff, DiskLimit, FilesSnapshot, Labels, Lifetime, MemoryLimit, Stdin};
use sandkit_core::Registry;

sandkit_conformance::suite!({
    let mut registry = Registry::new();
    registry.register(sandkit_virtual::Virtual::new())?;
    let required = [Stdin, Labels, Lifetime, FilesSnapshot, Diff, MemoryLimit, DiskLimit];
    Ok(sandkit_conformance::Suite::new(registry.open("virtual").await?).require(required))
});

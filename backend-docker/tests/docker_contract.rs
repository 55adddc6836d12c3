//! The contract on the real engine, with the capabilities that this backend must have.

mod common;

use sandkit_core::Capability;

sandkit_conformance::suite!({
    use Capability::{DirectNetwork, DiskLimit, MemorySnapshot};
    // An engine that the tests start has no bridge.
    let excused = [DiskLimit, MemorySnapshot, DirectNetwork];
    let required = Capability::all().filter(|capability| !excused.contains(capability));
    Ok(sandkit_conformance::Suite::new(common::open("").await?)
        .image(common::test_image())
        .require(required))
});

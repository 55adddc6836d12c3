//! The contract on the real engine, with the capabilities that this backend must have.

mod common;

use sandkit_core::Capability;

sandkit_conformance::suite!({
    use Capability::{AllowList, DirectNetwork, DiskLimit, MemorySnapshot, PublicNetwork};
    let excused = [DiskLimit, MemorySnapshot, AllowList, PublicNetwork, DirectNetwork];
    let required = Capability::all().filter(|capability| !excused.contains(capability));
    Ok(sandkit_conformance::Suite::new(common::open("").await?).image(common::test_image()).require(required))
});

//! The contract on the real engine, with the capabilities that this backend must have.

mod common;

use sandkit_core::Capability;

sandkit_conformance::suite!({
    let required = Capability::all()
        .filter(|capability| ![Capability::DiskLimit, Capability::MemorySnapshot].contains(capability));
    Ok(sandkit_conformance::Suite::new(common::open("").await?).image(common::test_image()).require(required))
});

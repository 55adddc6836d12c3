//! The contract on the real `runsc`, with the capabilities that this backend must have.

mod common;

use sandkit_core::Capability::{self, *};

sandkit_conformance::suite!({
    let as_root = [User, SeveralUsers, MemorySnapshot, MemoryLimit, CpuLimit];
    let required = Capability::all()
        .filter(|capability| ![DiskLimit, PrivilegeEscalation].contains(capability))
        .filter(|capability| rustix::process::getuid().is_root() || !as_root.contains(capability));
    Ok(sandkit_conformance::Suite::new(common::open("").await?).image(common::test_image()).require(required))
});

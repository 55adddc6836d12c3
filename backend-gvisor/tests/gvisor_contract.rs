//! The contract on the real `runsc`, with the capabilities that this backend must have.

mod common;

use sandkit_core::Capability::{self, *};

sandkit_conformance::suite!({
    let backend = common::open("").await?;
    let mut excused = vec![DiskLimit, DirectNetwork];
    if !rustix::process::getuid().is_root() {
        excused.extend([
            User,
            SeveralUsers,
            PrivilegeEscalation,
            MemorySnapshot,
            MemoryLimit,
            CpuLimit,
        ]);
    }
    // Debian 12's and Debian 13's.
    if ["~20221219", "~20240729"]
        .iter()
        .any(|date| backend.details()["runtime"].contains(date))
    {
        excused.extend([Terminal, PrivilegeEscalation]);
    }
    let required = Capability::all().filter(|capability| !excused.contains(capability));
    Ok(sandkit_conformance::Suite::new(backend)
        .image(common::test_image())
        .require(required))
});

//! The contract on a real cluster, under the documented role.

mod common;

use std::process::ExitCode;

use sandkit_conformance::{Suite, run_as_tests};
use sandkit_core::Capability::{self, *};

fn main() -> ExitCode {
    common::lab::enter_lab(6).unwrap_or_else(|| {
        run_as_tests(async {
            let excused = [
                Mounts,
                Images,
                FilesSnapshot,
                MemorySnapshot,
                LayerArchives,
                Diff,
                ProcessLimit,
                DiskLimit,
            ];
            let required = Capability::all().filter(|capability| !excused.contains(capability));
            Ok(Suite::new(common::open("lease=9s").await?)
                .image(common::IMAGE)
                .require(required))
        })
    })
}

//! The contract on a root file system from a tar, through an overlay.

mod common;

sandkit_conformance::suite!(Ok(common::suite("")
    .await?
    .image(common::provided("SANDKIT_TEST_IMAGE"))));

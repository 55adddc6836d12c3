//! The contract on an image, with a bubblewrap that has no overlay flags.

mod common;

use common::{provided, suite};

sandkit_conformance::suite!({
    let settings = format!("program={}", provided("SANDKIT_TEST_OLD_BWRAP"));
    Ok(suite(&settings).await?.image(provided("SANDKIT_TEST_IMAGE")).quick())
});

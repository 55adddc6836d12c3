//! The guide's backend keeps the contract. `scripts/test-install` does the same from outside the workspace.

#[allow(unreachable_pub, reason = "it is a library there")]
#[path = "../../testing/own-backend/src/lib.rs"]
mod own_backend;

include!("../../testing/own-backend/tests/own_backend.rs");

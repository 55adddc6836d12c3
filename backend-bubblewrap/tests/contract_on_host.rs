//! The contract on the default image.

mod common;

sandkit_conformance::suite!(common::suite("").await);

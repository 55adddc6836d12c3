//! The contract on the default image.

mod common;

sandkit_conformance::suite!(Ok(common::suite("").await?.quick()));

//! Serde, `check`, lines, typed settings and ignore rules.

mod builders;
mod output;
mod serialized;
mod upload;

use sandkit::{Sandbox, Spec};

async fn spawn(spec: Spec) -> Sandbox {
    let backend = sandkit::open("bubblewrap").await.unwrap();
    backend.spawn(spec.with_image("host")).await.unwrap()
}

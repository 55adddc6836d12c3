//! The wrappers that `sandkit::wrap_backends` adds for the whole process.
//!
//! They live here because the backends' builders apply them too, and a backend cannot depend on the crate `sandkit`.

use std::sync::{Arc, Mutex};

use sandkit_support::lock;

use crate::Backend;

type Wrapper = Arc<dyn Fn(Backend) -> Backend + Send + Sync>;

/// Innermost first.
static WRAPPERS: Mutex<Vec<Wrapper>> = Mutex::new(Vec::new());

/// Adds `wrapper` around the earlier ones.
pub fn add_global_wrapper(wrapper: impl Fn(Backend) -> Backend + Send + Sync + 'static) {
    lock(&WRAPPERS).push(Arc::new(wrapper));
}

/// Passes `backend` through every wrapper.
pub fn apply_global_wrappers(backend: Backend) -> Backend {
    let wrappers = lock(&WRAPPERS).clone();
    wrappers.iter().fold(backend, |backend, wrapper| wrapper(backend))
}

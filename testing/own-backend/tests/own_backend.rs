// The conformance suite on the guide's backend.

use std::sync::Arc;

use sandkit::{Backend, Capability};
use sandkit_conformance::Suite;

sandkit_conformance::suite!(Ok(
    Suite::new(Backend::new(Arc::new(own_backend::Folders))).require([Capability::Stdin])
));

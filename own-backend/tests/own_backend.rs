// The conformance suite on the guide's backend.

use sandkit::{Backend, Capability};
use sandkit_conformance::Suite;

sandkit_conformance::suite!(Ok(
    Suite::new(Backend::new(std::sync::Arc::new(own_backend::Folders))).require([Capability::Stdin])
));

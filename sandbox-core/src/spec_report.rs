//! What a backend would make of a spec, found without starting a sandbox.

use serde::{Deserialize, Serialize};

use crate::driver::Description;
use crate::{Caveat, Error, Spec};

/// The result of [`Registry::check`](crate::Registry::check).
#[derive(Debug, Default, Serialize, Deserialize)]
#[non_exhaustive]
pub struct SpecReport {
    /// Each reason for which a spawn would be refused. A spawn gives only the first.
    pub refusals: Vec<Error>,
    /// The caveats that the sandbox would have.
    pub caveats: Vec<Caveat>,
    /// Why the backend cannot be opened here. The rest of the report is then about the backend's
    /// [best case](crate::Registry::best_case).
    pub unavailable: Option<Error>,
}

impl SpecReport {
    /// A report with no refusal and no caveat.
    pub fn new() -> Self {
        Self::default()
    }

    /// What follows from a backend's capabilities and caveats alone.
    pub(crate) fn from_description(description: Description, spec: &Spec) -> Self {
        let refusals = spec.refusals(&description);
        let mut caveats = description.caveats;
        caveats.retain(|caveat| caveat.can_affect(spec));
        Self {
            refusals,
            caveats,
            unavailable: None,
        }
    }
}

//! Tells the user of a new sandbox's caveats.

use std::fs::File;

use sandkit::internal::Home;
use sandkit::{Caveat, Sandbox, Spec};

use crate::print;

/// The state folder that has an empty file for each caveat which has been printed.
const PRINTED_FOLDER: &str = "caveats-printed";

/// Prints each caveat that concerns `spec`. Any other caveat is printed only the first time that a sandbox has it.
pub(crate) fn report(sandbox: &Sandbox, spec: &Spec) {
    for caveat in sandbox.caveats() {
        if caveat.is_likely_to_affect(spec) || !has_been_printed(sandbox.id().backend(), caveat) {
            print::note(format_args!("caveat {caveat}"));
        }
    }
}

/// Also marks the caveat as printed. Without a usable home, no caveat counts as printed.
fn has_been_printed(backend: &str, caveat: &Caveat) -> bool {
    let Ok(folder) = Home::from_env().and_then(|home| home.state_folder(PRINTED_FOLDER)) else {
        return false;
    };
    let marked = File::create_new(folder.join(format!("{backend}-{}", caveat.name())));
    marked.is_err_and(|cause| cause.kind() == std::io::ErrorKind::AlreadyExists)
}

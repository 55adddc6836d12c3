//! The backend's settings, typed.

use std::path::Path;

use sandkit_core::{backend_builder, setting_choices};

use crate::Bubblewrap;

backend_builder! {
    /// Opens the backend `bubblewrap` with typed settings.
    BubblewrapBuilder for Bubblewrap {
        /// Sets the `bwrap` to run. The default is the one on `PATH`.
        program(impl AsRef<Path>) => path;
        /// Sets how many users a sandbox has. The default is several, where this user has the ids.
        users(BubblewrapUsers) => text;
        /// Sets the folder for state and caches. The default is `SANDKIT_HOME`, or the XDG folders.
        home(impl AsRef<Path>) => path;
    }
}

setting_choices! {
    /// How many users a sandbox has.
    BubblewrapUsers {
        /// A single user, who owns every file.
        One = "one",
        /// Several users. Opening the backend fails where this user lacks the ids.
        Several = "several",
    }
}

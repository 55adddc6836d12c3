//! The backend's settings, typed.

use sandkit_core::{backend_builder, setting_choices};

use crate::E2b;

backend_builder! {
    /// Opens the backend `e2b` with typed settings.
    E2bBuilder for hosted E2b {
        /// Sets the template for a spec with no image. The default is `base`.
        template(impl Into<String>) => text;
        /// Sets the template for each image that a spec may name, as pairs of an image and a template.
        templates(impl IntoIterator<Item = (impl Into<String>, impl Into<String>)>) => pairs;
        /// With `false`, looks up no image's variables.
        image_env(bool) => switch;
        /// Sets who can reach a sandbox's ports through E2B's own URLs.
        ports(E2bPorts) => text;
    }
}

setting_choices! {
    /// Who can reach a sandbox's ports through E2B's own URLs.
    E2bPorts {
        /// Only a client with the sandbox's token. The default.
        Private = "private",
        /// Anyone.
        Public = "public",
    }
}

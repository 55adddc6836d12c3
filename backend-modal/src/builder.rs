//! The backend's settings, typed.

use crate::Modal;

sandkit_core::backend_builder! {
    /// Opens the backend `modal` with typed settings.
    ModalBuilder for hosted Modal {
        /// Sets the Modal app that holds the sandboxes. The default is `sandkit`.
        app(impl Into<String>) => text;
        /// Sets the image for a spec with none. The default is `debian:bookworm-slim`.
        image(impl Into<String>) => text;
        /// Sets other names for Modal to pull, as pairs of a spec's image and a name.
        images(impl IntoIterator<Item = (impl Into<String>, impl Into<String>)>) => pairs;
    }
}

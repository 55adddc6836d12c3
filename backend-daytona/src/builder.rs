//! The backend's settings, typed.

use crate::Daytona;

sandkit_core::backend_builder! {
    /// Opens the backend `daytona` with typed settings.
    DaytonaBuilder for hosted Daytona {
        /// Sets Daytona's image for a spec with none.
        image(impl Into<String>) => text;
        /// Sets Daytona's name for each image that a spec may name, as pairs of an image and a name.
        images(impl IntoIterator<Item = (impl Into<String>, impl Into<String>)>) => pairs;
    }
}

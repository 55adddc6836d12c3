//! The backend's settings, typed.

use crate::Vercel;

sandkit_core::backend_builder! {
    /// Opens the backend `vercel` with typed settings.
    VercelBuilder for hosted Vercel {
        /// Sets Vercel's image for a spec with none.
        image(impl Into<String>) => text;
        /// Sets Vercel's name for each image that a spec may name, as pairs of an image and a name.
        images(impl IntoIterator<Item = (impl Into<String>, impl Into<String>)>) => pairs;
    }
}

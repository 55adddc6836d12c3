//! Recognises the pictures that models can look at.

use sandkit_core::{ByteSize, Bytes};

/// Models' APIs take 5 MB for an image, after base64 has added a third.
pub(crate) const MAX_IMAGE_SIZE: ByteSize = ByteSize::kib(3600);

/// A picture for the model to look at.
#[derive(Clone, PartialEq, Eq)]
#[non_exhaustive]
pub struct ToolImage {
    /// `image/png`, `image/jpeg`, `image/gif` or `image/webp`.
    pub media_type: String,
    /// The file's bytes.
    pub data: Bytes,
}

impl std::fmt::Debug for ToolImage {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "ToolImage({}, {} bytes)", self.media_type, self.data.len())
    }
}

/// The media type of a picture that starts with these bytes.
pub(crate) fn media_type_of(start: &[u8]) -> Option<&'static str> {
    if start.starts_with(b"\x89PNG\r\n\x1a\n") {
        Some("image/png")
    } else if start.starts_with(b"\xff\xd8\xff") {
        Some("image/jpeg")
    } else if (start.starts_with(b"GIF87a") || start.starts_with(b"GIF89a")) && crate::text::is_binary(start) {
        // A text can start with those letters too.
        Some("image/gif")
    } else if start.starts_with(b"RIFF") && start.get(8..15) == Some(b"WEBPVP8") {
        Some("image/webp")
    } else {
        None
    }
}

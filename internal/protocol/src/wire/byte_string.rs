//! Byte strings in JSON.

use serde::{Deserialize, Serialize};

/// Any bytes: a JSON string when they are UTF-8, and otherwise an array of numbers.
#[derive(Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(into = "JsonForm", from = "JsonForm")]
pub struct ByteString(pub Vec<u8>);

#[derive(Serialize, Deserialize)]
#[serde(untagged)]
enum JsonForm {
    Text(String),
    Bytes(Vec<u8>),
}

impl From<ByteString> for JsonForm {
    fn from(bytes: ByteString) -> Self {
        String::from_utf8(bytes.0).map_or_else(|invalid| Self::Bytes(invalid.into_bytes()), Self::Text)
    }
}

impl From<JsonForm> for ByteString {
    fn from(form: JsonForm) -> Self {
        match form {
            JsonForm::Text(text) => Self(text.into_bytes()),
            JsonForm::Bytes(bytes) => Self(bytes),
        }
    }
}

impl std::fmt::Debug for ByteString {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "b\"{}\"", self.0.escape_ascii())
    }
}

impl ByteString {
    /// Copies a path or an argument.
    pub fn from_os_str(text: impl AsRef<std::ffi::OsStr>) -> Self {
        Self(text.as_ref().as_encoded_bytes().to_vec())
    }

    /// The bytes as a path.
    #[cfg(unix)]
    pub fn as_path(&self) -> &std::path::Path {
        <std::ffi::OsStr as std::os::unix::ffi::OsStrExt>::from_bytes(&self.0).as_ref()
    }
}

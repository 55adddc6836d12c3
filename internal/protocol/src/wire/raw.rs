//! Byte strings in JSON.

use serde::{Deserialize, Serialize};

/// Any bytes: a JSON string when they are UTF-8, and otherwise an array of numbers.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(into = "Form", from = "Form")]
pub struct Raw(pub Vec<u8>);

#[derive(Serialize, Deserialize)]
#[serde(untagged)]
enum Form {
    Text(String),
    Bytes(Vec<u8>),
}

impl From<Raw> for Form {
    fn from(raw: Raw) -> Self {
        String::from_utf8(raw.0).map_or_else(|invalid| Self::Bytes(invalid.into_bytes()), Self::Text)
    }
}

impl From<Form> for Raw {
    fn from(form: Form) -> Self {
        match form {
            Form::Text(text) => Self(text.into_bytes()),
            Form::Bytes(bytes) => Self(bytes),
        }
    }
}

impl Raw {
    /// A copy of a path or an argument.
    pub fn os(text: impl AsRef<std::ffi::OsStr>) -> Self {
        Self(text.as_ref().as_encoded_bytes().to_vec())
    }

    /// The bytes as a path.
    #[cfg(unix)]
    pub fn as_path(&self) -> &std::path::Path {
        <std::ffi::OsStr as std::os::unix::ffi::OsStrExt>::from_bytes(&self.0).as_ref()
    }
}

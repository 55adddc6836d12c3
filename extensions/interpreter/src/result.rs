//! A value that a cell shows, in each of its formats.

use std::collections::BTreeMap;
use std::fmt;

use base64::prelude::{BASE64_STANDARD, Engine};
use sandkit_core::Bytes;
use serde::Deserialize;
use serde_json::Value;

use crate::json_size;

/// More than sandkit's own code in the kernel ever puts in a table.
const MAX_TABLE_VALUES: usize = 1_000_000;

/// Something that a cell displayed, or the value of its last expression. One value has several formats, each under
/// its MIME type: a pandas table has `text/plain`, `text/html` and [`TABLE`](Self::TABLE).
#[derive(Clone, PartialEq, Eq)]
#[non_exhaustive]
pub struct CellResult {
    /// Whether this is the value of the last expression.
    pub is_main: bool,
    /// The content by MIME type. Pictures and PDFs are the file's own bytes, and all else is UTF-8.
    pub formats: BTreeMap<String, Bytes>,
    /// The MIME types whose content did not fit in the [output cap](crate::Cell::output_cap).
    pub left_out: Vec<String>,
}

/// A pandas `DataFrame`. A missing value is `null`, and a value that JSON lacks is text: a date is in ISO 8601.
#[derive(Debug, Clone, PartialEq, Deserialize)]
#[non_exhaustive]
pub struct Table {
    /// The columns' names.
    pub columns: Vec<String>,
    /// The label of each row.
    pub index: Vec<Value>,
    /// The first rows: as many as hold 200,000 values, the index included.
    pub rows: Vec<Vec<Value>>,
    /// How many rows the whole table has.
    pub total_rows: u64,
}

impl CellResult {
    /// The MIME type of a [`Table`], in JSON.
    pub const TABLE: &str = "application/vnd.sandkit.table+json";
    /// The MIME type of a matplotlib chart's data, in JSON. It needs the package `e2b-charts` in the image.
    pub const CHART: &str = "application/vnd.e2b.chart+json";

    /// Whether Jupyter carries this MIME type in base64.
    pub fn is_binary(mime_type: &str) -> bool {
        mime_type == "application/pdf" || (mime_type.starts_with("image/") && mime_type != "image/svg+xml")
    }

    pub(crate) fn decode(is_main: bool, texts: BTreeMap<String, String>, left_out: Vec<String>) -> Self {
        let decode = |(mime_type, text): (String, String)| {
            // Kernels break base64 into lines. Content that is not base64 after all is passed on as it came.
            let decoded = Self::is_binary(&mime_type).then(|| BASE64_STANDARD.decode(text.replace(['\n', '\r'], "")));
            let content = decoded.and_then(Result::ok).unwrap_or_else(|| text.into_bytes());
            (mime_type, Bytes::from(content))
        };
        Self {
            is_main,
            formats: texts.into_iter().map(decode).collect(),
            left_out,
        }
    }

    /// The format `mime_type`, if the result has it and it is text.
    pub fn text_of(&self, mime_type: &str) -> Option<&str> {
        str::from_utf8(self.formats.get(mime_type)?).ok()
    }

    /// The value as the language prints it.
    pub fn text(&self) -> Option<&str> {
        self.text_of("text/plain")
    }

    /// The value as HTML. The cell wrote it, so show it only where a script can do no harm.
    pub fn html(&self) -> Option<&str> {
        self.text_of("text/html")
    }

    /// The bytes of a PNG file, such as a matplotlib chart.
    pub fn png(&self) -> Option<&Bytes> {
        self.formats.get("image/png")
    }

    /// The rows of a pandas `DataFrame`.
    pub fn table(&self) -> Option<Table> {
        let json = self.formats.get(Self::TABLE)?;
        json_size::has_at_most(json, MAX_TABLE_VALUES).then(|| serde_json::from_slice(json).ok())?
    }
}

impl fmt::Debug for CellResult {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("CellResult")
            .field("is_main", &self.is_main)
            .field("text", &self.text())
            .field("formats", &self.formats.keys())
            .field("left_out", &self.left_out)
            .finish()
    }
}

//! Bounds the texts in an entry, whose lengths a workload may choose.

use std::collections::BTreeMap;

use crate::spec::NAME_LABEL;

const MAX_TEXT_BYTES: usize = 4096;
const MAX_LIST_BYTES: usize = 6 * MAX_TEXT_BYTES;
/// An allowance for the quotes and the comma around each item of a JSON list.
const LIST_ITEM_OVERHEAD: usize = 4;

/// The start of `text`, with bytes that are not UTF-8 escaped, and then its whole length if it was too long.
pub(super) fn truncate(text: impl AsRef<[u8]>) -> String {
    let bytes = text.as_ref();
    let mut kept = escape_invalid_utf8(&bytes[..bytes.len().min(MAX_TEXT_BYTES)]);
    if bytes.len() > MAX_TEXT_BYTES {
        kept.push_str(&format!("… ({} bytes)", bytes.len()));
    }
    kept
}

/// As many of `texts` as fit in an entry, each truncated, and then the number of those that did not fit.
pub(super) fn truncate_list(texts: impl ExactSizeIterator<Item = impl AsRef<[u8]>>) -> Vec<String> {
    let count = texts.len();
    let mut kept = Vec::new();
    let mut size = 0;
    for text in texts.map(truncate) {
        size += text.len() + LIST_ITEM_OVERHEAD;
        if size > MAX_LIST_BYTES {
            kept.push(format!("… ({} more)", count - kept.len()));
            break;
        }
        kept.push(text);
    }
    kept
}

/// As many of `labels` as fit in an entry, each truncated. The sandbox's name is always among them.
pub(super) fn truncate_labels(labels: &BTreeMap<String, String>) -> BTreeMap<String, String> {
    let mut kept = BTreeMap::new();
    let mut size = 0;
    for (key, value) in labels {
        let key = truncate(key);
        let value = truncate(value);
        size += key.len() + value.len() + 2 * LIST_ITEM_OVERHEAD;
        if size <= MAX_LIST_BYTES || key == NAME_LABEL {
            kept.insert(key, value);
        }
    }
    kept
}

/// `bytes` as text, with each byte that is not UTF-8 written as `\xNN`.
pub(super) fn escape_invalid_utf8(bytes: &[u8]) -> String {
    let mut text = String::new();
    for chunk in bytes.utf8_chunks() {
        text.push_str(chunk.valid());
        text.extend(chunk.invalid().escape_ascii().map(char::from));
    }
    text
}

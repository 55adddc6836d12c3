//! Bounds the texts in an entry, whose lengths a workload may choose.

const MAX_TEXT_BYTES: usize = 4096;
const MAX_LIST_BYTES: usize = 6 * MAX_TEXT_BYTES;
/// An allowance for the quotes and the comma around each item of a JSON list.
const LIST_ITEM_OVERHEAD: usize = 4;

/// The start of `text`, with bytes that are not UTF-8 escaped, and then its whole length if it was too long.
pub(super) fn truncate(text: impl AsRef<[u8]>) -> String {
    let bytes = text.as_ref();
    let mut kept = String::new();
    for chunk in bytes[..bytes.len().min(MAX_TEXT_BYTES)].utf8_chunks() {
        kept.push_str(chunk.valid());
        kept.extend(chunk.invalid().escape_ascii().map(char::from));
    }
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

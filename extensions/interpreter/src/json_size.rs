//! Bounds what the guest's JSON costs the host, where one value takes many times the bytes of its text.

/// Whether `json` holds at most about `max` values. Reads no further than it must, and allocates nothing.
pub(crate) fn has_at_most(json: &[u8], max: usize) -> bool {
    let mut is_in_string = false;
    let mut is_escaped = false;
    let mut separators = json.iter().filter(|byte| {
        let was_escaped = std::mem::replace(&mut is_escaped, false);
        match byte {
            _ if was_escaped => {}
            b'\\' => is_escaped = true,
            b'"' => is_in_string = !is_in_string,
            b',' | b'[' | b'{' => return !is_in_string,
            _ => {}
        }
        false
    });
    separators.nth(max).is_none()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_what_is_outside_strings_counts() {
        let three_values = br#"[1, "a,[\",\\", 3]"#;
        assert!(has_at_most(three_values, 3) && !has_at_most(three_values, 2));
    }
}

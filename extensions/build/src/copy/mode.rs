//! The value of `--chmod`.

use sandkit_core::Result;

use crate::dockerfile::{excerpt, invalid};

/// Octal permission bits, or changes to them in the notation of `chmod`, such as `u+x,go-w`.
#[derive(Clone)]
pub(crate) struct ModeChange(String);

impl ModeChange {
    pub(crate) fn parse(text: String) -> Result<Self> {
        match changed_mode(&text, 0, false) {
            Some(_) => Ok(Self(text)),
            None => Err(invalid(format!(
                "`--chmod` takes a mode such as 755 or u+x, and not `{}`",
                excerpt(&text)
            ))),
        }
    }

    pub(crate) fn as_str(&self) -> &str {
        &self.0
    }

    pub(super) fn apply(&self, mode: u32, is_folder: bool) -> u32 {
        changed_mode(&self.0, mode, is_folder).unwrap_or(mode)
    }
}

/// `None` if `change` is malformed.
fn changed_mode(change: &str, mut mode: u32, is_folder: bool) -> Option<u32> {
    if change.starts_with(|c: char| c.is_ascii_digit()) {
        return u32::from_str_radix(change, 8).ok().filter(|bits| *bits <= 0o7777);
    }
    for clause in change.split(',') {
        let (classes, action) = clause.split_at(clause.find(['+', '-', '='])?);
        let class_bits = |class| match class {
            'u' => Some(0o4700),
            'g' => Some(0o2070),
            'o' => Some(0o1007),
            'a' => Some(0o7777),
            _ => None,
        };
        let permission_bits = |permission| match permission {
            'r' => Some(0o444),
            'w' => Some(0o222),
            'x' => Some(0o111),
            'X' => Some(if is_folder || mode & 0o111 != 0 { 0o111 } else { 0 }),
            's' => Some(0o6000),
            't' => Some(0o1000),
            _ => None,
        };
        let classes = if classes.is_empty() { "a" } else { classes };
        let mask = classes
            .chars()
            .try_fold(0, |bits, class| Some(bits | class_bits(class)?))?;
        let bits = mask
            & action[1..]
                .chars()
                .try_fold(0, |bits, letter| Some(bits | permission_bits(letter)?))?;
        mode = match &action[..1] {
            "+" => mode | bits,
            "-" => mode & !bits,
            _ => mode & !mask | bits,
        };
    }
    Some(mode)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn modes_change_as_under_chmod() {
        for (change, expected) in [
            ("0750", 0o750),
            ("+x", 0o755),
            ("u=rwX,go=", 0o600),
            ("a-r,g+ws", 0o2220),
        ] {
            assert_eq!(changed_mode(change, 0o644, false), Some(expected), "{change}");
        }
        for malformed in ["", "888", "17777", "x", "z+x", "u+q"] {
            assert_eq!(changed_mode(malformed, 0o644, false), None, "{malformed}");
        }
    }
}

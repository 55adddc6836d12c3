//! The shell that runs command lines.

use serde::{Deserialize, Serialize};

/// Linux refuses a single argument of 128 KiB or more (`MAX_ARG_STRLEN`).
pub(crate) const MAX_ARGUMENT_BYTES: usize = 128 * 1024 - 1;

/// A POSIX shell and the flags that make it run the next argument. The default is `/bin/sh -c`.
///
/// An image that sets up its tools in a start-up file needs `Shell::new(["bash", "-lc"])` for
/// `~/.profile`, or `Shell::new(["bash", "-ic"])` for `~/.bashrc`.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(transparent)]
pub struct Shell(Vec<String>);

impl Shell {
    /// Makes a shell from the program and its flags.
    pub fn new(argv: impl IntoIterator<Item = impl Into<String>>) -> Self {
        Self(argv.into_iter().map(Into::into).collect())
    }

    /// `bash -c`.
    pub fn bash() -> Self {
        Self::new(["bash", "-c"])
    }

    /// The program and its flags.
    pub fn argv(&self) -> &[String] {
        &self.0
    }

    pub(crate) fn validate(&self) -> crate::Result<()> {
        if self.0.len() < 2 {
            return Err(
                crate::Error::invalid("a shell is a program and the flag that runs a line")
                    .with_fix(r#"write it as ["bash", "-c"]"#),
            );
        }
        Ok(())
    }

    /// The argv that runs `line`. A line too long for one argument is split over several, which the shell concatenates
    /// and evaluates.
    pub(crate) fn argv_for_line(&self, line: &[u8]) -> Vec<Vec<u8>> {
        let mut argv: Vec<Vec<u8>> = self.0.iter().map(|word| word.clone().into_bytes()).collect();
        if line.len() <= MAX_ARGUMENT_BYTES {
            argv.push(line.to_vec());
            return argv;
        }
        let parts = line.chunks(MAX_ARGUMENT_BYTES);
        let parameters: String = (1..=parts.len()).map(|index| format!("${{{index}}}")).collect();
        argv.extend([format!("eval \"set --;{parameters}\"").into_bytes(), b"sh".to_vec()]);
        argv.extend(parts.map(<[u8]>::to_vec));
        argv
    }
}

impl Default for Shell {
    fn default() -> Self {
        Self::new(["/bin/sh", "-c"])
    }
}

/// Whether a shell takes `name` as the name of a variable.
pub(crate) fn is_variable_name(name: &str) -> bool {
    name.starts_with(|c: char| c.is_ascii_alphabetic() || c == '_')
        && name.chars().all(|c| c.is_ascii_alphanumeric() || c == '_')
}

/// Quotes `word`, so that a shell reads it literally.
pub(crate) fn quote(word: &[u8]) -> Vec<u8> {
    let escaped = word
        .split(|byte| *byte == b'\'')
        .collect::<Vec<_>>()
        .join(&b"'\\''"[..]);
    [b"'", escaped.as_slice(), b"'"].concat()
}

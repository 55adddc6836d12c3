//! The options of a new context.

use std::collections::BTreeMap;
use std::fmt;

use sandkit_core::internal::validate_env;
use sandkit_core::{Error, ErrorKind, GuestPath, Result};
use serde_json::{Value, json};

const MAX_LANGUAGE_LENGTH: usize = 64;

/// Options for [`Interpreter::create_context`](crate::Interpreter::create_context).
#[derive(Clone, Default)]
pub struct ContextOptions {
    language: Option<String>,
    cwd: Option<GuestPath>,
    env: BTreeMap<String, String>,
}

impl ContextOptions {
    /// Python, in the work folder.
    pub fn new() -> Self {
        Self::default()
    }

    /// Chooses the kernel, by its language or by its name in Jupyter, in any letter case.
    #[must_use]
    pub fn language(mut self, language: impl Into<String>) -> Self {
        self.language = Some(language.into());
        self
    }

    /// Starts the kernel in `folder`. A relative path starts at the work folder.
    #[must_use]
    pub fn cwd(mut self, folder: impl Into<GuestPath>) -> Self {
        self.cwd = Some(folder.into());
        self
    }

    /// Sets an environment variable for the kernel, which overrides the sandbox's. The context's description in the
    /// sandbox keeps the value.
    #[must_use]
    pub fn env(mut self, name: impl Into<String>, value: impl Into<String>) -> Self {
        self.env.insert(name.into(), value.into());
        self
    }

    /// Checks the options, and returns them as the server stores them. `workdir` is where relative paths start.
    pub(crate) fn to_json(&self, workdir: &GuestPath) -> Result<Value> {
        validate_env(&self.env)?;
        let cwd = self
            .cwd
            .as_ref()
            .map_or_else(|| workdir.clone(), |cwd| workdir.join(cwd));
        let Some(cwd) = cwd.to_str().filter(|cwd| !cwd.contains('\0')) else {
            let message = "a context's folder must be UTF-8, with no NUL byte";
            return Err(Error::new(ErrorKind::InvalidInput, message));
        };
        let kernel = normalize_language(self.language.as_deref().unwrap_or("python"))?;
        Ok(json!({ "kernel": kernel, "cwd": cwd, "env": self.env }))
    }
}

/// The name in lower case, with the usual abbreviations spelled out.
pub(crate) fn normalize_language(language: &str) -> Result<String> {
    let name = language.trim().to_lowercase();
    let is_allowed = |c: char| c.is_ascii_alphanumeric() || "._-+#".contains(c);
    if !(1..=MAX_LANGUAGE_LENGTH).contains(&name.len()) || !name.chars().all(is_allowed) {
        let shown: String = language.chars().take(MAX_LANGUAGE_LENGTH).collect();
        let message = format!("{shown:?} is not the name of a language or of a kernel");
        return Err(Error::new(ErrorKind::InvalidInput, message).with_fix("write a name such as python, r or bash"));
    }
    Ok(match name.as_str() {
        "py" | "python3" => "python".to_owned(),
        "js" => "javascript".to_owned(),
        "ts" => "typescript".to_owned(),
        "sh" => "bash".to_owned(),
        _ => name,
    })
}

impl fmt::Debug for ContextOptions {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ContextOptions")
            .field("language", &self.language)
            .field("cwd", &self.cwd)
            .field("env", &self.env.keys())
            .finish()
    }
}

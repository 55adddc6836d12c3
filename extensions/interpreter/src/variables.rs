//! Environment variables for one cell. Jupyter's protocol has none, so silent code sets them and restores them.

use std::collections::BTreeMap;

use sandkit_core::internal::validate_env;
use sandkit_core::{Error, ErrorKind, Result};
use serde_json::json;

/// The code that sets `env` in a kernel of `language`, and the code that puts the old values back. `None` if `env` is
/// empty.
pub(crate) fn set_and_restore(language: &str, env: &BTreeMap<String, String>) -> Result<Option<(String, String)>> {
    if env.is_empty() {
        return Ok(None);
    }
    validate_env(env)?;
    match language {
        "python" => Ok(Some(in_python(env))),
        "r" => Ok(Some(in_r(env))),
        "bash" => in_bash(env).map(Some),
        _ => {
            let message = format!("a cell in {language:?} cannot have variables of its own");
            Err(Error::new(ErrorKind::Unsupported, message).with_fix("set them on the context or on the sandbox"))
        }
    }
}

/// JSON's strings and objects are Python's too. The code has its own globals, so it leaves no name behind.
fn in_python(env: &BTreeMap<String, String>) -> (String, String) {
    let set = "import os; os._sandkit_saved = {name: os.getenv(name) for name in new}; os.environ.update(new)";
    let restore = "import os\n\
                   for name, old in vars(os).pop('_sandkit_saved').items():\n \
                   os.environ.pop(name, None) if old is None else os.environ.update({name: old})";
    let exec = "__import__('builtins').exec";
    (
        format!("{exec}({}, {{'new': {}}})", json!(set), json!(env)),
        format!("{exec}({}, {{}})", json!(restore)),
    )
}

/// JSON's strings are R's too.
fn in_r(env: &BTreeMap<String, String>) -> (String, String) {
    let pairs: Vec<_> = env
        .iter()
        .map(|(name, value)| format!("{} = {}", json!(name), json!(value)))
        .collect();
    let set = format!(
        "local({{ new <- list({}); options(sandkit.saved = Sys.getenv(names(new), NA, names = TRUE)); \
         do.call(Sys.setenv, new) }})",
        pairs.join(", ")
    );
    let restore = "local({ old <- getOption('sandkit.saved'); options(sandkit.saved = NULL); Sys.unsetenv(names(old)); \
                   if (!all(is.na(old))) do.call(Sys.setenv, as.list(old[!is.na(old)])) })";
    (set, restore.to_owned())
}

fn in_bash(env: &BTreeMap<String, String>) -> Result<(String, String)> {
    let is_identifier = |name: &str| {
        !name.starts_with(|c: char| c.is_ascii_digit()) && name.chars().all(|c| c.is_ascii_alphanumeric() || c == '_')
    };
    if let Some(name) = env.keys().find(|name| !is_identifier(name)) {
        let message = format!("bash cannot set a variable named {name:?}");
        return Err(Error::new(ErrorKind::InvalidInput, message));
    }
    // The kernel types the code on a terminal, where control characters have a meaning.
    let escape = |byte: u8| match byte {
        byte if byte.is_ascii_alphanumeric() => char::from(byte).to_string(),
        byte => format!("\\x{byte:02x}"),
    };
    let exports: String = env
        .iter()
        .map(|(name, value)| format!("; export {name}=$'{}'", value.bytes().map(escape).collect::<String>()))
        .collect();
    let names = env.keys().map(String::as_str).collect::<Vec<_>>().join(" ");
    Ok((
        format!("_sandkit_saved=$(declare -p {names} 2>/dev/null || true){exports}"),
        format!("unset {names}; eval \"$_sandkit_saved\"; unset _sandkit_saved"),
    ))
}

//! The hidden built-ins that a rewritten script calls in `$(…)`.
//!
//! The first argument of each is `$?`. Each exits with that, so that the substitution leaves `$?` as it was.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use bashkit::{BashBuilder, Builtin, BuiltinContext, ExecResult, Result, async_trait};

use crate::command::StopReason;
use crate::shell::context::ShellContext;
use crate::shell::file_system::create_with_umask;
use crate::shell::{names, regex_operand, tools};

/// Takes `>` or `>>` and a path. Opens the file as that operator does, and prints its absolute path.
pub(in crate::shell) const OPEN_OUTPUT: &str = "__sandkit_open";
/// Prints a second word unless an [`OPEN_OUTPUT`] has just succeeded, which keeps the redirected command from running.
pub(in crate::shell) const CHECK_OUTPUT: &str = "__sandkit_opened";
/// Takes the pieces from `regex_operand`, and prints their regular expression in the syntax of the interpreter's `=~`.
pub(in crate::shell) const TRANSLATE_REGEX: &str = "__sandkit_regex";
/// Refuses the values with which `${name/pattern/$value}` would not be bash's.
pub(in crate::shell) const CHECK_REPLACEMENT: &str = "__sandkit_replacement";

const SPECIAL_REPLACEMENT: &str = "the virtual backend does not support `&` or `\\\\` in the unquoted variable of \
    `${name/pattern/$variable}`, where bash expands them. Quote it: `${name/pattern/\"$variable\"}`";

pub(super) fn add_all(builder: BashBuilder, shell: &Arc<ShellContext>) -> BashBuilder {
    let has_opened = Arc::new(AtomicBool::new(false));
    let names = [OPEN_OUTPUT, CHECK_OUTPUT, TRANSLATE_REGEX, CHECK_REPLACEMENT];
    names.into_iter().fold(builder, |builder, name| {
        let expansion = Expansion {
            name,
            shell: Arc::clone(shell),
            has_opened: Arc::clone(&has_opened),
        };
        builder.builtin(name, Box::new(expansion))
    })
}

struct Expansion {
    name: &'static str,
    shell: Arc<ShellContext>,
    has_opened: Arc<AtomicBool>,
}

#[async_trait]
impl Builtin for Expansion {
    async fn execute(&self, call: BuiltinContext<'_>) -> Result<ExecResult> {
        let Some((status, arguments)) = call.args.split_first() else {
            return Ok(ExecResult::default());
        };
        let mut result = ExecResult::with_code(String::new(), status.parse().unwrap_or(0));
        match self.name {
            OPEN_OUTPUT => match self.open(&call, arguments)? {
                Ok(path) => {
                    self.has_opened.store(true, Ordering::Relaxed);
                    result.stdout = path.into();
                }
                Err(message) => result.stderr = format!("bash: {message}\n").into(),
            },
            CHECK_OUTPUT if !self.has_opened.swap(false, Ordering::Relaxed) => {
                let separator = call.variables.get("IFS").map_or(Some(' '), |all| all.chars().next());
                let words = separator.map(|separator| format!("-{separator}-"));
                result.stdout = words.unwrap_or_default().into();
            }
            TRANSLATE_REGEX => match tools::translate_extended_regex(&regex_operand::join(arguments)) {
                Ok(regex) => result.stdout = regex.into(),
                Err(what) => result.stderr = self.shell.refuse("[[", &what).into(),
            },
            CHECK_REPLACEMENT
                if arguments
                    .iter()
                    .any(|value| value.contains('&') || value.contains(r"\\")) =>
            {
                self.shell.command.stop(StopReason::Refused(SPECIAL_REPLACEMENT));
            }
            _ => {}
        }
        Ok(result)
    }
}

impl Expansion {
    /// Returns the path to redirect to, or the message of bash's error.
    fn open(&self, call: &BuiltinContext<'_>, arguments: &[String]) -> Result<std::result::Result<String, String>> {
        let [operator, name] = arguments else {
            return Ok(Err("ambiguous redirect".into()));
        };
        if name.is_empty() || name.ends_with('/') || name.starts_with("/dev/") {
            return Ok(Ok(name.clone()));
        }
        // The interpreter will resolve `..` by name, and both must mean the same file.
        let path = names::absolute(&bashkit::normalize_path(&call.cwd.join(name)));
        // Under `set -C`, the interpreter must still find the file as it was.
        if call.variables.get("SHOPT_C").is_some_and(|value| value == "1") {
            return Ok(Ok(names::to_text(&path)));
        }
        self.shell.adopt_umask(call);
        let umask = self.shell.umask();
        self.shell.with_tree(|tree| {
            let opened = create_with_umask(tree, &path, umask).and_then(|()| match operator.as_str() {
                ">>" => tree.append(&path, &[]),
                _ => tree.write(&path, Arc::default()),
            });
            Ok(match opened {
                Ok(()) => Ok(names::to_text(&path)),
                Err(cause) => Err(format!("{name}: {cause}")),
            })
        })
    }
}

//! Wraps a session's line in the script that loads and saves the session's state.

use std::collections::BTreeMap;
use std::fmt;

use super::state::StateFolder;
use crate::driver::{ExecMode, ExecRequest};
use crate::redact::Redacted;
use crate::shell::{is_variable_name, quote};
use crate::{Command, Error, GuestPath, Result, Sandbox};

/// The exit code of a call that finds no saved state. The caller's own line may exit with this code too.
pub(super) const STATE_LOST_EXIT_CODE: i32 = 125;

/// What a driver can know about a command that a [`Session`](crate::Session) runs. `Debug` hides the line.
#[derive(Clone)]
pub struct SessionCall {
    folder: StateFolder,
    /// Whether another call of the session may run at the same time.
    may_overlap: bool,
    line: Vec<u8>,
    /// The folder that middleware has chosen for the line.
    pub(crate) cwd: Option<GuestPath>,
}

impl SessionCall {
    pub(super) fn new(folder: StateFolder, may_overlap: bool) -> Self {
        Self {
            folder,
            may_overlap,
            line: Vec::new(),
            cwd: None,
        }
    }

    /// The session's name, if it has one.
    pub fn name(&self) -> Option<&str> {
        self.folder.name.as_deref()
    }

    /// The line as the caller wrote it, after a `set --` of any arguments.
    pub fn line(&self) -> &[u8] {
        &self.line
    }

    /// The folder that has the session's state. If the file `state` is missing there, the script runs no line, prints
    /// this path last on stderr, and exits with 125.
    pub fn state_folder(&self) -> GuestPath {
        (&self.folder.path).into()
    }

    /// The request that runs `command` in the session.
    ///
    /// Only middleware can give the command variables or a folder. They stay out of [`line`](Self::line), so that the
    /// next layer's rules still match the line.
    pub(crate) fn into_request(mut self, command: Command, sandbox: &Sandbox, mode: ExecMode) -> Result<ExecRequest> {
        if command.user.is_some() || command.shell.is_some() {
            return Err(Error::invalid(
                "a session's line cannot have its own `user` or `with_shell`",
            ));
        }
        if let Some(name) = command.env.keys().find(|name| !is_variable_name(name)) {
            return Err(Error::invalid(format!("a session cannot keep the variable {name:?}"))
                .with_fix("use letters, digits and `_` in its name, with no digit first"));
        }
        self.line = command.line_bytes();
        self.cwd = command.cwd.clone().map(|cwd| sandbox.resolve(cwd)).transpose()?;

        let script = self.script(&command.env)?;
        let command = command.with_line(script).with_shell(self.folder.shell.clone());
        let mut request = command.into_request(sandbox, mode)?;
        request.session = Some(self);
        Ok(request)
    }

    fn script(&self, env: &BTreeMap<String, String>) -> Result<Vec<u8>> {
        // common.sh saves more carefully when the call has an id, which costs two more forks.
        let (set_call_id, note_loaded_state) = if self.may_overlap {
            let id = crate::id::random_name()?;
            (format!("__sandkit_call={id}; "), " __sandkit_note_loaded;")
        } else {
            (String::new(), "")
        };
        let (hold_variables, export_variables) = carry_past_state(env);
        // Options load last, with stderr hidden, so that `set -x` traces only the caller's line.
        let before = format!(
            "__sandkit={}; {set_call_id}{hold_variables}\
             [ -f $__sandkit/state ] || {{ echo sandkit: session state lost: $__sandkit >&2; exit {STATE_LOST_EXIT_CODE}; }}; \
             case ${{BASH_VERSION-}} in '') . $__sandkit/posix ;; *) . $__sandkit/bash ;; esac; \
             {{ eval \"$__sandkit_options\";{note_loaded_state} }} 2>/dev/null; eval ",
            self.folder.path
        );
        // The line may have replaced the trap that saves the state.
        let after = "; { __sandkit_save; } 2>/dev/null";
        let mut line = export_variables.into_bytes();
        if let Some(cwd) = &self.cwd {
            line.extend([b"cd ", quote(cwd.as_bytes()).as_slice(), b" || exit; "].concat());
        }
        line.extend(&self.line);
        Ok([before.as_bytes(), &quote(&line), after.as_bytes()].concat())
    }
}

/// The statements to run before and after the state is loaded, since loading unsets the request's variables.
///
/// The values wait in the positional parameters. They are never in the script, which records and `ps` show.
fn carry_past_state(env: &BTreeMap<String, String>) -> (String, String) {
    if env.is_empty() {
        return Default::default();
    }
    let values = Vec::from_iter(env.keys().map(|name| format!("\"${{{name}-}}\"")));
    let assignment = |(name, position): (&String, usize)| format!("{name}=\"${{{position}}}\"");
    let assignments = Vec::from_iter(env.keys().zip(1..).map(assignment));
    (
        format!("set -- {}; ", values.join(" ")),
        format!("export {} || exit; set --; ", assignments.join(" ")),
    )
}

impl fmt::Debug for SessionCall {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("SessionCall")
            .field("name", &self.name())
            .field("line", &Redacted::new(&self.line))
            .finish_non_exhaustive()
    }
}

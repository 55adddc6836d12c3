//! `id`, for a sandbox whose one user is root.

use bashkit::{Builtin, BuiltinContext, ExecResult, Result, async_trait};

pub(super) struct Id;

#[async_trait]
impl Builtin for Id {
    async fn execute(&self, call: BuiltinContext<'_>) -> Result<ExecResult> {
        let mut all_flags = String::new();
        for argument in call.args {
            match argument.strip_prefix('-') {
                Some(flags) if flags.chars().all(|flag| "ugGnr".contains(flag)) => all_flags += flags,
                Some(_) => return Ok(ExecResult::err(format!("id: unsupported option '{argument}'\n"), 1)),
                None if matches!(argument.as_str(), "root" | "0") => {}
                None => return Ok(ExecResult::err(format!("id: '{argument}': no such user\n"), 1)),
            }
        }
        Ok(ExecResult::ok(
            match (all_flags.contains(['u', 'g', 'G']), all_flags.contains('n')) {
                (true, true) => "root\n",
                (true, false) => "0\n",
                (false, _) => "uid=0(root) gid=0(root) groups=0(root)\n",
            },
        ))
    }
}

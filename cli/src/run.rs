//! `run` and `exec`: run one command, in a new sandbox or in an existing one.

use std::ffi::OsString;

use sandkit::{Command, Error, ErrorKind, Result, Sandbox, Secret, Spec, Upload};

use crate::args::{ExecArgs, RunArgs};
use crate::backends::BackendChoice;
use crate::checkout::{self, SpawnedSandbox};
use crate::config::{self, set_if_some};
use crate::values::{CopyPaths, Timeout};
use crate::{OWN_FAILURE, copy, exec, features, print, progress, signals, variables};

pub(crate) async fn run(choice: &BackendChoice, args: RunArgs) -> Result<u8> {
    let exclusions = copy::exclusions(args.exclusions, !args.copy_in.is_empty())?;
    let spec = config::for_one_command(config::spec_from(choice, &args.start, args.spec).await?)?;
    let spec = fit_lifetime_to_timeout(spec, args.command.timeout)?;
    // The sandbox is kept outside the future that an interrupt drops, so that the teardown below still runs.
    let mut spawned = None;
    let code = signals::unless_interrupted(async {
        let new_sandbox = SpawnedSandbox::spawn(choice, spec, args.start.workspace).await?;
        let spawned = spawned.insert(new_sandbox.for_call(&describe_call("run", &args.argv)));
        progress::clear();
        let work = async {
            copy_in(&spawned.sandbox, args.copy_in, &exclusions).await?;
            let command = exec::build_command(&args.argv, &args.command);
            let code = exec::execute(&spawned.sandbox, command, &args.command).await?;
            Ok(copy_out(&spawned.sandbox, args.copy_out, code).await)
        };
        spawned.within_lifetime(work).await
    })
    .await;
    SpawnedSandbox::end_after(spawned, code).await
}

async fn copy_in(sandbox: &Sandbox, paths: Vec<CopyPaths>, exclusions: &Upload) -> Result<()> {
    for CopyPaths { host, guest } in paths {
        copy::upload(&sandbox.files(), &host, guest.into(), exclusions.clone()).await?;
    }
    Ok(())
}

/// Returns the command's exit code, `code`, unless that is 0 and a copy fails.
async fn copy_out(sandbox: &Sandbox, paths: Vec<CopyPaths>, mut code: u8) -> u8 {
    // A path that is missing must not stop the other paths from being copied.
    for CopyPaths { host, guest } in paths {
        if let Err(error) = copy::download(&sandbox.files(), guest.into(), &host).await {
            print::note(error);
            if code == 0 {
                code = OWN_FAILURE;
            }
        }
    }
    code
}

/// Makes the sandbox outlive the command's timeout. If the sandbox ended first, the command's outcome would be lost.
fn fit_lifetime_to_timeout(spec: Spec, timeout: Option<Timeout>) -> Result<Spec> {
    let Some(Timeout::After(timeout)) = timeout else {
        return Ok(spec);
    };
    let lifetime = spec.get_lifetime();
    if timeout < lifetime {
        return Ok(spec);
    }
    if spec.sets_lifetime() {
        let error = Error::new(ErrorKind::InvalidInput, "the timeout is not shorter than the lifetime");
        return Err(error.with_fix("raise --lifetime"));
    }
    Ok(spec.lifetime(timeout.saturating_add(lifetime)))
}

pub(crate) async fn exec(choice: &BackendChoice, args: ExecArgs) -> Result<u8> {
    features::require_workspaces_if_any_exist()?;
    let mut command = exec::build_command(&args.argv, &args.command);
    for (name, value) in variables::collect(&args.env)? {
        command = command.env(name, value);
    }
    command = set_if_some(command, args.user, Command::user);
    command = set_if_some(command, args.workdir, Command::cwd);
    let mut secrets = Vec::new();
    for name_and_host in args.secret {
        secrets.push(name_and_host.parse::<Secret>()?.read_from_env()?);
    }

    let sandbox = choice.connect_to(&args.id).await?;
    for secret in secrets {
        sandbox.supply_secret(secret).await?;
    }
    if args.detach {
        return exec::start_detached(&sandbox, command, &args.command).await;
    }
    let call = describe_call("exec", &args.argv);
    checkout::save_after(&sandbox, &call, exec::execute(&sandbox, command, &args.command)).await
}

/// What a workspace's version says of the command that made it, such as `exec: make test`.
fn describe_call(verb: &str, argv: &[OsString]) -> String {
    format!("{verb}: {}", argv.join(" ".as_ref()).display())
}

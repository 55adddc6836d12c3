//! `run` and `exec`: run one command, in a new sandbox or in an existing one.

use sandkit::{Command, Error, ErrorKind, Result, Sandbox, Secret, Spec};

use crate::args::{CommandArgs, ExecArgs, RunArgs};
use crate::backends::BackendChoice;
use crate::checkout::{self, SpawnedSandbox};
use crate::config::{self, set_if_some};
use crate::values::{CopyPaths, Timeout};
use crate::{OWN_FAILURE, copy, exec, features, print, progress, signals};

pub(crate) async fn run(choice: &BackendChoice, args: RunArgs) -> Result<u8> {
    let spec = config::for_one_command(config::spec_from(args.start.from, args.spec)?)?;
    let spec = fit_lifetime_to_timeout(spec, args.command.timeout)?;
    // The sandbox is kept outside the future that an interrupt drops, so that the teardown below still runs.
    let mut spawned = None;
    let code = signals::unless_interrupted(async {
        let new_sandbox = SpawnedSandbox::spawn(choice, spec, args.start.workspace).await?;
        let spawned = spawned.insert(new_sandbox.for_call(&describe_call("run", &args.command)));
        progress::clear();
        let work = copy_and_execute(&spawned.sandbox, args.copy_in, &args.command, args.copy_out);
        spawned.within_lifetime(work).await
    })
    .await;
    SpawnedSandbox::end_after(spawned, code).await
}

async fn copy_and_execute(
    sandbox: &Sandbox,
    copy_in: Vec<CopyPaths>,
    command_args: &CommandArgs,
    copy_out: Vec<CopyPaths>,
) -> Result<u8> {
    for CopyPaths { host, guest } in copy_in {
        copy::upload(&sandbox.files(), &host, guest.into()).await?;
    }
    let mut code = exec::execute(sandbox, exec::build_command(command_args), command_args).await?;
    // A path that is missing must not stop the other paths from being copied.
    for CopyPaths { host, guest } in copy_out {
        if let Err(error) = copy::download(&sandbox.files(), guest.into(), &host).await {
            print::note(error);
            if code == 0 {
                code = OWN_FAILURE;
            }
        }
    }
    Ok(code)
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
    let mut command = exec::build_command(&args.command);
    for (name, value) in args.env {
        command = command.env(name, value);
    }
    command = set_if_some(command, args.user, Command::user);
    let mut secrets = Vec::new();
    for name_and_host in args.secret {
        secrets.push(name_and_host.parse::<Secret>()?.read_from_env()?);
    }

    let sandbox = choice.connect(&args.id).await?;
    for secret in secrets {
        sandbox.supply_secret(secret).await?;
    }
    let call = describe_call("exec", &args.command);
    checkout::save_after(&sandbox, &call, exec::execute(&sandbox, command, &args.command)).await
}

/// What a workspace's version says of the command that made it, such as `exec: make test`.
fn describe_call(verb: &str, command: &CommandArgs) -> String {
    format!("{verb}: {}", command.argv.join(" ".as_ref()).display())
}

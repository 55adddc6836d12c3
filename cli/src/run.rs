//! `run` and `exec`.

use sandkit::{Error, ErrorKind, Result, Secret, Spec};

use crate::args::{ExecArgs, RunArgs};
use crate::checkout::{self, Started};
use crate::lifecycle::Choice;
use crate::values::Timeout;
use crate::{config, copy, exec, signals};

pub(crate) async fn run(
    backend: &Choice,
    RunArgs {
        copy_in,
        copy_out,
        command,
        start,
        spec,
    }: RunArgs,
) -> Result<u8> {
    let spec = outlasting(config::spec_from(start.from, spec)?, command.timeout)?;
    let mut started = None;
    let code = signals::unless_interrupted(async {
        let sandbox = &started
            .insert(Started::spawn(backend, spec, start.workspace).await?)
            .sandbox;
        crate::progress::clear();
        for (host, guest) in copy_in {
            copy::upload(&sandbox.files(), &host, guest.into()).await?;
        }
        let mut code = exec::execute(sandbox, exec::command(&command), &command).await?;
        // One that is missing must not cost the others.
        for (guest, host) in copy_out {
            if let Err(error) = copy::download(&sandbox.files(), guest.into(), &host).await {
                crate::print::note(error);
                code = if code == 0 { crate::OWN_FAILURE } else { code };
            }
        }
        Ok(code)
    })
    .await;
    Started::end_after(started, code).await
}

/// A sandbox that ended before the timeout would take the command's outcome with it.
fn outlasting(spec: Spec, timeout: Option<Timeout>) -> Result<Spec> {
    match timeout {
        Some(Timeout::After(timeout)) if timeout >= spec.get_lifetime() => {
            if spec.sets_lifetime() {
                return Err(
                    Error::new(ErrorKind::InvalidInput, "the timeout is not shorter than the lifetime")
                        .with_fix("raise --lifetime"),
                );
            }
            let lifetime = timeout.saturating_add(spec.get_lifetime());
            Ok(spec.lifetime(lifetime))
        }
        _ => Ok(spec),
    }
}

pub(crate) async fn exec(
    backend: &Choice,
    ExecArgs {
        id,
        env,
        user,
        secret,
        command: args,
    }: ExecArgs,
) -> Result<u8> {
    let command = env
        .into_iter()
        .fold(exec::command(&args), |command, (name, value)| command.env(name, value));
    let secrets = secret
        .iter()
        .map(|text| text.parse::<Secret>()?.read_from_env())
        .collect::<Result<Vec<_>>>()?;
    let sandbox = backend.connect(&id).await?;
    for secret in secrets {
        sandbox.supply_secret(secret).await?;
    }
    let code = exec::execute(&sandbox, user.into_iter().fold(command, sandkit::Command::user), &args).await?;
    checkout::save(&sandbox).await.map(|()| code)
}

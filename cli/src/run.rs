//! `run` and `exec`.

use sandkit::{Result, Sandbox};

use crate::args::{ExecArgs, RunArgs};
use crate::lifecycle::Choice;
use crate::{config, copy, exec, signals};

pub(crate) async fn run(backend: &Choice, RunArgs { copy_in, copy_out, command, spec }: RunArgs) -> Result<u8> {
    let spec = config::spec(spec)?;
    let mut spawned: Option<Sandbox> = None;
    let code = signals::unless_interrupted(async {
        let sandbox = spawned.insert(backend.open().await?.spawn(spec).await?);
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
    let torn_down = match spawned {
        Some(sandbox) => sandbox.teardown().await,
        None => Ok(()),
    };
    code.and_then(|code| torn_down.map(|()| code))
}

pub(crate) async fn exec(backend: &Choice, ExecArgs { id, env, user, command: args }: ExecArgs) -> Result<u8> {
    let command = env.into_iter().fold(exec::command(&args), |command, (name, value)| command.env(name, value));
    exec::execute(&backend.connect(&id).await?, user.into_iter().fold(command, sandkit::Command::user), &args).await
}

//! A sandbox's entry point: its log, its exit, its restarts and its health.

use std::time::Duration;

use sandkit_core::{
    ByteSize, Command, ErrorKind, HealthCheck, HealthTest, ImageConfig, Outcome, Restart, Signal, Spec,
};

use crate::assertions::{ensure, ensure_eq, expect_error};
use crate::context::{Checked, Context, Stop};
use crate::workload::{read_until, run_shell};

checks! {
    its_log_and_exit_outlast_it [Entrypoint],
    it_restarts_until_it_succeeds_or_is_signalled [Entrypoint],
    health_is_awaited_and_a_failure_has_the_log [Entrypoint],
    an_image_keeps_its_configuration_and_runs_it_on_request [Entrypoint, Commit],
}

fn with_health_test(line: &str) -> ImageConfig {
    let mut check = HealthCheck::default();
    check.test = HealthTest::ShellLine(line.into());
    check.interval = Some(Duration::from_millis(200));
    let mut config = ImageConfig::default();
    config.health_check = Some(check);
    config
}

async fn its_log_and_exit_outlast_it(cx: Context) -> Checked {
    let sandbox = cx.spawn_default().await?;
    expect_error(sandbox.entrypoint().wait().await, ErrorKind::NotFound)?;
    let missing = sandbox.start_entrypoint(Command::new("/no/such"), Restart::Never).await;
    expect_error(missing, ErrorKind::NotReady)?;
    let command = Command::shell("echo out; echo err >&2; read line; exit 3").open_stdin();
    sandbox.start_entrypoint(command.clone(), Restart::Never).await?;
    expect_error(
        sandbox.start_entrypoint(command, Restart::Never).await,
        ErrorKind::AlreadyExists,
    )?;
    sandbox.entrypoint().write("go\n").await?;
    ensure_eq(sandbox.entrypoint().wait().await?.outcome, Outcome::Exited(3))?;
    let output = sandbox.entrypoint().output().into_output(ByteSize::kib(1)).await?;
    ensure_eq((&*output.stdout_text(), &*output.stderr_text()), ("out\n", "err\n"))?;
    ensure_eq(run_shell(&sandbox, "echo alive").await?, "alive\n")
}

async fn it_restarts_until_it_succeeds_or_is_signalled(cx: Context) -> Checked {
    let (retried, endless) = cx.spawn_pair(cx.spec()).await?;
    let third_time_lucky = Command::shell("echo start | tee -a starts; [ $(wc -l <starts) = 3 ]");
    retried
        .start_entrypoint(third_time_lucky, Restart::OnFailure(Some(5)))
        .await?;
    let output = retried.entrypoint().output().into_output(ByteSize::kib(1)).await?;
    ensure_eq(
        (output.outcome, &*output.stdout_text()),
        (Outcome::Exited(0), "start\nstart\nstart\n"),
    )?;

    let stays_second_time = Command::shell("[ -e ran ] || exec touch ran; echo again; exec sleep 1000");
    endless.start_entrypoint(stays_second_time, Restart::Always).await?;
    let mut events = endless.entrypoint().output();
    cx.with_timeout("the restart", read_until(&mut events, "again\n"))
        .await??;
    endless.entrypoint().signal(Signal::TERM).await?;
    let exit = cx.with_timeout("the exit", endless.entrypoint().wait()).await??;
    ensure_eq(exit.outcome, Outcome::Signalled(Signal::TERM))
}

async fn health_is_awaited_and_a_failure_has_the_log(cx: Context) -> Checked {
    let sandbox = cx.spawn_default().await?;
    let service = Command::shell("echo starting; until [ -e tested ]; do sleep 0.05; done; touch ready; sleep 1000");
    sandbox.start_entrypoint(service, Restart::Never).await?;
    let mut patient = with_health_test("[ -e ready ] || ! touch tested");
    patient
        .health_check
        .iter_mut()
        .for_each(|check| check.retries = Some(300));
    sandbox.wait_healthy(&patient).await?;
    run_shell(&sandbox, "test -e ready").await?;
    let error = expect_error(
        sandbox.wait_healthy(&with_health_test("echo sick; false")).await,
        ErrorKind::NotReady,
    )?;
    let has_both = error.message().contains("| sick") && error.message().contains("| starting");
    ensure(has_both, format!("it lacks the test's output or the log: {error}"))
}

async fn an_image_keeps_its_configuration_and_runs_it_on_request(cx: Context) -> Checked {
    let source = cx.spawn_default().await?;
    if source.info().await?.image == "host" {
        return Err(Stop::Skipped("the image `host` cannot be committed".into()));
    }
    let mut config = with_health_test("test -e /ran");
    config
        .health_check
        .iter_mut()
        .for_each(|check| check.retries = Some(300));
    config.entrypoint = ["sh", "-c", "echo $0 $PWD >/part; mv /part /ran; exec sleep 1000"]
        .map(String::from)
        .into();
    config.command = vec!["argument".into()];
    // No registry has this host, so a name that the backend failed to find reaches nobody.
    let name = format!("localhost:1/entrypoint-{}", cx.run_id.to_lowercase());
    source.commit_with(&name, config.clone()).await?;
    let stored = cx.backend().inspect_image(&name).await;
    let spec = cx.with_run_label(Spec::image(&name));
    let (plain, started) = tokio::join!(cx.spawn(spec.clone()), cx.spawn(spec.wait_healthy()));
    cx.backend().remove_image(&name).await?;
    ensure_eq(stored?.config, config)?;
    ensure_eq(run_shell(&started?, "cat /ran").await?, "argument /\n")?;
    expect_error(plain?.entrypoint().wait().await, ErrorKind::NotFound).map(drop)
}

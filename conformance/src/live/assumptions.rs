//! What sandkit assumes of a service's commands, files and ports.

use std::time::Duration;

use futures_util::TryStreamExt;
use sandkit_core::{ByteSize, Command, Filter, Outcome, Signal, TerminalSize};
use tokio::io::AsyncReadExt;

use super::{Step, Trial, steps};
use crate::assertions::{ensure, ensure_eq, expect_success};
use crate::context::{Checked, RUN_LABEL, Stop, fail};
use crate::workload::{pseudo_random_bytes, read_to_exit, read_until, run_shell, shell_succeeds};

pub(super) const STEPS: &[Step] = steps! {
    exit_codes_and_binary_output_arrive [NativePrograms],
    large_variables_and_arguments_arrive,
    a_large_file_goes_both_ways,
    large_output_arrives_whole [Processes],
    input_arrives_while_a_command_runs [Processes, Stdin],
    a_fatal_signal_is_named [NativePrograms],
    a_timeout_kills_the_whole_tree [NativePrograms],
    a_terminal_can_be_opened [Terminal],
    file_changes_are_reported [Watch],
    a_port_can_be_reached [Ports, Processes],
    another_user_gains_no_privileges [SeveralUsers],
    it_has_the_size_that_was_asked_for,
    another_client_finds_it_by_its_label [Labels, Detach],
};

async fn exit_codes_and_binary_output_arrive(trial: &Trial) -> Checked {
    let command = Command::shell(r"printf '\377\0\r\n'; echo error >&2; exit 3");
    let output = trial.sandbox.exec(command).await?;
    ensure_eq(output.outcome, Outcome::Exited(3))?;
    ensure_eq(&output.stdout[..], b"\xff\0\r\n")?;
    ensure_eq(output.stderr_text(), "error\n")
}

async fn large_variables_and_arguments_arrive(trial: &Trial) -> Checked {
    // These sizes are on both sides of what a backend puts in one request.
    for size in [500, 6000, 100_000] {
        let text = "x".repeat(size);
        let line = format!("argument={text}; echo ${{#VARIABLE}} ${{#argument}}");
        let output = trial.sandbox.exec(Command::shell(line).env("VARIABLE", text)).await?;
        ensure_eq(expect_success(output)?, format!("{size} {size}\n"))?;
    }
    Ok(())
}

async fn a_large_file_goes_both_ways(trial: &Trial) -> Checked {
    let content = pseudo_random_bytes(1_200_000);
    trial.sandbox.files().write("large", content.clone()).await?;
    let read_back = trial.sandbox.files().read("large").await?;
    ensure(read_back == content, "the file has changed on its way")
}

async fn large_output_arrives_whole(trial: &Trial) -> Checked {
    const LINES: u32 = 500_000;
    let expected: String = (1..=LINES).map(|number| format!("{number}\n")).collect();
    let command = Command::shell(format!("seq {LINES}"));
    let (_process, output) = trial.sandbox.stream(command).await?;
    let (stdout, _) = read_to_exit(output).await?;
    let lengths = format!("{} bytes arrived in place of {}", stdout.len(), expected.len());
    ensure(stdout == expected.as_bytes(), lengths)
}

async fn input_arrives_while_a_command_runs(trial: &Trial) -> Checked {
    let process = trial.sandbox.start(Command::new("cat").open_stdin()).await?;
    let mut output = process.output();
    process.write("first\n").await?;
    read_until(&mut output, "first\n").await?;
    process.close_stdin().await?;
    ensure_eq(process.wait().await?.outcome, Outcome::Exited(0))
}

async fn a_fatal_signal_is_named(trial: &Trial) -> Checked {
    let output = trial.sandbox.exec(Command::shell("kill -USR1 $$")).await?;
    ensure_eq(output.outcome, Outcome::Signalled(Signal::USR1))
}

async fn a_timeout_kills_the_whole_tree(trial: &Trial) -> Checked {
    let line = "(perl -e 'setpgrp; sleep 600' & echo $! >orphan); sleep 600";
    let command = Command::shell(line).timeout(Duration::from_secs(3));
    ensure_eq(trial.sandbox.exec(command).await?.outcome, Outcome::TimedOut)?;
    let pid = trial.sandbox.files().read_text("orphan").await?;
    let probe = format!("kill -0 {}", pid.trim().parse::<u32>()?);
    let has_ended = || async { Ok(!shell_succeeds(&trial.sandbox, &probe).await?) };
    trial.cx.wait_until("the orphan to end", has_ended).await
}

async fn a_terminal_can_be_opened(trial: &Trial) -> Checked {
    let command = Command::shell("test -t 0 && echo terminal").terminal(TerminalSize::default());
    ensure_eq(expect_success(trial.sandbox.exec(command).await?)?, "terminal\r\n")
}

async fn file_changes_are_reported(trial: &Trial) -> Checked {
    run_shell(&trial.sandbox, "mkdir watched").await?;
    let mut changes = trial.sandbox.files().watch("watched").await?;
    run_shell(&trial.sandbox, "mkdir watched/new").await?;
    let change = trial.cx.with_timeout("the change", changes.try_next()).await??;
    let path = change.ok_or_else(|| fail("the watch ended"))?.path.to_string();
    ensure(path.ends_with("/watched/new"), format!("it reported {path:?}"))
}

async fn a_port_can_be_reached(trial: &Trial) -> Checked {
    const SERVER: &str = r#"use IO::Socket::INET; $| = 1;
        my $listener = IO::Socket::INET->new(LocalAddr => '127.0.0.1', Listen => 1) or die "$!\n";
        print $listener->sockport, "\n";
        print { $listener->accept } 'greeting';"#;
    let command = Command::new("perl").args(["-e", SERVER]);
    let (_server, mut server_output) = trial.sandbox.stream(command).await?;
    let port = read_until(&mut server_output, "\n").await?.trim().parse()?;
    let mut greeting = String::new();
    trial.sandbox.dial(port).await?.read_to_string(&mut greeting).await?;
    ensure_eq(greeting, "greeting")
}

async fn another_user_gains_no_privileges(trial: &Trial) -> Checked {
    let install = Command::shell("mkdir -m 755 /live && cp $(command -v id) /live/id && chmod 4755 /live/id");
    expect_success(trial.sandbox.exec(install.user("0")).await?)?;
    let command = Command::new("/live/id").arg("-u").user("1234").cwd("/");
    ensure_eq(expect_success(trial.sandbox.exec(command).await?)?, "1234\n")
}

async fn it_has_the_size_that_was_asked_for(trial: &Trial) -> Checked {
    let options = &trial.options;
    if options.memory.is_none() && options.cpus.is_none() {
        return Err(Stop::Skipped("neither memory nor CPUs were asked for".into()));
    }
    let number = async |line| Checked::Ok(run_shell(&trial.sandbox, line).await?.trim().parse::<u32>()?);
    if let Some(asked) = options.memory {
        let seen = ByteSize::kib(number("grep MemTotal /proc/meminfo | tr -dc 0-9").await?.into());
        // The kernel keeps some of a machine's memory out of this total.
        let is_enough = seen.as_u64() >= asked.as_u64() / 4 * 3;
        ensure(is_enough, format!("programs see {seen} of memory"))?;
    }
    if let Some(asked) = options.cpus {
        let seen = number("nproc").await?;
        ensure(f64::from(seen) >= asked, format!("programs see {seen} CPUs"))?;
    }
    Ok(())
}

async fn another_client_finds_it_by_its_label(trial: &Trial) -> Checked {
    let backend = trial.cx.backend();
    let id = trial.sandbox.id();
    let filter = Filter::all().label(RUN_LABEL, &trial.cx.run_id);
    // A service's list may lag behind.
    let is_listed = || async { Ok(backend.list(filter.clone()).await?.iter().any(|info| info.id == *id)) };
    trial.cx.wait_until("the sandbox to be listed", is_listed).await?;
    trial.sandbox.files().write("shared", "by both").await?;
    ensure_eq(run_shell(&backend.connect(id).await?, "cat shared").await?, "by both")
}

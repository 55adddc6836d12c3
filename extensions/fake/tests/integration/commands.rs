//! Rules and replies.

use sandkit_core::{ByteSize, Command, ErrorKind, NotStarted, Outcome, Secret, Signal, Spec, TerminalSize};
use sandkit_fake::{Fake, Pattern, Reply};

use crate::{kind, seconds, spawn};

#[tokio::test]
async fn one_rule_answers_an_argv_a_shell_line_and_a_session() {
    let (fake, sandbox) = spawn().await;
    fake.on("git commit -m 'a b'", Reply::exit(3).stdout("out").stderr("err"));
    let line = "git commit -m 'a b'";
    let session = sandbox.session().await.unwrap();
    let outputs = [
        sandbox.exec(Command::new("git").args(["commit", "-m", "a b"])).await,
        sandbox.exec(Command::shell(line)).await,
        session.run(line).await,
    ];
    for output in outputs.map(Result::unwrap) {
        assert_eq!(output.outcome, Outcome::Exited(3));
        assert_eq!((&*output.stdout_text(), &*output.stderr_text()), ("out", "err"));
    }
    assert_eq!(fake.lines(), [line; 3]);
    let commands = fake.commands();
    assert_eq!(commands[0].argv.as_ref().unwrap(), &["git", "commit", "-m", "a b"]);
    assert!(!commands[1].is_in_session && commands[2].is_in_session);
    assert_eq!(fake.file_calls(), []);
}

#[tokio::test]
async fn a_named_session_reopens_and_a_closed_one_is_not_found() {
    let (fake, sandbox) = spawn().await;
    fake.on("*", Reply::success());
    let first = sandbox.named_session("build").await.unwrap();
    let second = sandbox.named_session("build").await.unwrap();
    assert_eq!(sandbox.sessions().await.unwrap(), ["build"]);
    assert!(second.run("make").await.unwrap().success());
    first.close().await.unwrap();
    assert_eq!(kind(second.run("make").await), Some(ErrorKind::NotFound));
    let streamed = async {
        let (_, events) = second.stream(Command::shell("make")).await?;
        events.into_output(ByteSize::kib(1)).await
    };
    assert_eq!(kind(streamed.await), Some(ErrorKind::NotFound));
}

#[tokio::test]
async fn an_unmatched_command_is_an_error_that_shows_the_rules() {
    let (fake, sandbox) = spawn().await;
    fake.on("cargo test*", Reply::success());
    fake.on(Pattern::exact("rm *"), Reply::success());
    let error = sandbox.exec(Command::shell("rm -rf target")).await.unwrap_err();
    let expected = r#"exec on fake: no rule matches the command "rm -rf target"
  rules:
    "cargo test*"
    exactly "rm *"
  fix: add a rule, such as `fake.on("rm -rf target", Reply::success())`"#;
    assert_eq!(error.to_string(), expected);
    assert_eq!(kind(sandbox.start(Command::new("x")).await), Some(ErrorKind::Other));
    assert_eq!(fake.unmatched_lines(), ["rm -rf target", "x"]);
}

#[tokio::test]
async fn the_first_matching_rule_answers_and_a_sequence_repeats_its_end() {
    let (fake, sandbox) = spawn().await;
    fake.on(Pattern::predicate(|command| command.cwd == "/tmp"), Reply::exit(9));
    fake.on_sequence("make", [Reply::exit(1), Reply::exit(2)]);
    fake.on("*", Reply::exit(7));
    let make = Command::new("make");
    let mut codes = Vec::new();
    for command in [
        make.clone(),
        make.clone().cwd("/tmp"),
        make.clone(),
        make,
        Command::new("ls"),
    ] {
        codes.extend(sandbox.exec(command).await.unwrap().outcome.code());
    }
    assert_eq!(codes, [1, 9, 2, 2, 7]);
}

#[tokio::test]
async fn a_closure_reads_the_files_and_may_call_the_fake() {
    let (fake, sandbox) = spawn().await;
    let same_fake = fake.clone();
    fake.on_with("cat *", move |command, sandbox| {
        same_fake.on("later", Reply::success());
        let content = sandbox.read(&command.line["cat ".len()..]).unwrap();
        Reply::success().stdout(content).stdout(&command.stdin)
    });
    sandbox.files().write("a", "file, ").await.unwrap();
    let output = sandbox.exec(Command::shell("cat a").stdin("input")).await.unwrap();
    assert_eq!(output.stdout_text(), "file, input");
    assert!(sandbox.exec(Command::new("later")).await.unwrap().success());
}

#[tokio::test]
async fn a_command_is_seen_with_its_whole_context() {
    let fake = Fake::new();
    fake.on("env", Reply::success());
    let secret = Secret::new("TOKEN", "example.com", "hunter2");
    let spec = Spec::new().env("A", "spec").env("B", "spec").secret(secret.clone());
    let sandbox = fake.backend().spawn(spec).await.unwrap();
    let command = Command::new("env").env("B", "own").cwd("/tmp").user("ann");
    sandbox.exec(command.timeout(seconds(5))).await.unwrap();
    let seen = &fake.commands()[0];
    let values = Vec::from_iter(seen.env.values());
    assert_eq!(values, ["spec", "own", &secret.placeholder()]);
    assert_eq!((&seen.sandbox, &*seen.user), (sandbox.id(), "ann"));
    assert_eq!((&seen.cwd, seen.timeout), (&"/tmp".into(), Some(seconds(5))));
}

#[tokio::test]
async fn every_outcome_can_be_scripted() {
    let (fake, sandbox) = spawn().await;
    let missing = NotStarted::NoSuchProgram;
    for (reply, outcome) in [
        (Reply::signal(Signal::TERM), Outcome::Signalled(Signal::TERM)),
        (Reply::timed_out(), Outcome::TimedOut),
        (Reply::out_of_memory(), Outcome::OutOfMemory),
        (Reply::not_started(missing), Outcome::NotStarted(missing)),
    ] {
        fake.clear_rules();
        fake.on("x", reply);
        assert_eq!(sandbox.exec(Command::new("x")).await.unwrap().outcome, outcome);
    }
    let elsewhere = sandbox.exec(Command::new("x").cwd("missing")).await.unwrap();
    assert_eq!(elsewhere.outcome, Outcome::NotStarted(NotStarted::NoSuchCwd));
}

#[tokio::test(start_paused = true)]
async fn a_timeout_cuts_off_the_later_steps() {
    let (fake, sandbox) = spawn().await;
    let slow = Reply::success().stdout("early").delay(seconds(90));
    fake.on("slow", slow.write_file("done", "").stdout(" late"));

    let cut = sandbox.exec(Command::new("slow").timeout(seconds(60))).await.unwrap();
    assert_eq!((cut.outcome, cut.duration), (Outcome::TimedOut, seconds(60)));
    assert_eq!(cut.stdout_text(), "early");
    tokio::time::sleep(seconds(60)).await;
    assert!(!sandbox.files().exists("done").await.unwrap());

    let whole = sandbox.exec(Command::new("slow")).await.unwrap();
    assert_eq!((&*whole.stdout_text(), whole.duration), ("early late", seconds(90)));
    assert!(sandbox.files().exists("done").await.unwrap());
}

#[tokio::test(start_paused = true)]
async fn dropping_the_call_kills_the_command() {
    let (fake, sandbox) = spawn().await;
    fake.on("slow", Reply::success().delay(seconds(10)).write_file("done", ""));
    let call = sandbox.exec(Command::new("slow"));
    tokio::time::timeout(seconds(1), call).await.unwrap_err();
    tokio::time::sleep(seconds(60)).await;
    assert!(!sandbox.files().exists("done").await.unwrap());
}

#[tokio::test]
async fn the_output_cap_and_a_terminal_apply() {
    let (fake, sandbox) = spawn().await;
    fake.on("x", Reply::success().stdout("01234").stderr("56789"));
    let command = Command::new("x").terminal(TerminalSize::default());
    let output = sandbox.exec(command.output_cap(ByteSize::bytes(4))).await.unwrap();
    assert_eq!((&*output.stdout_text(), output.stdout_dropped), ("0189", 6));
}

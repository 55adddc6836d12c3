//! `check`, lines, and a process as a reader and a writer.

use futures_util::TryStreamExt;
use sandkit::{ByteSize, Command, ErrorKind, LineEvent, Lines, NotStarted, Outcome, Output, Spec, TerminalSize};
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt};

use super::spawn;

#[tokio::test]
async fn check_quotes_the_end_of_stderr_and_keeps_the_output() {
    let sandbox = spawn(Spec::new()).await;
    let output = sandbox.exec(Command::shell("echo fine; echo note >&2")).await.unwrap();
    assert_eq!(output.check().unwrap().stdout, b"fine\n");

    let failing = Command::shell(r"echo out; seq 5000 >&2; printf '\033[2Jboom\n' >&2; exit 3");
    let output = sandbox.exec(failing).await.unwrap();
    let error = output.clone().check().unwrap_err();
    assert_eq!(error.kind(), ErrorKind::CommandFailed);
    let message = error.to_string();
    assert!(message.starts_with("the command exited with code 3. Its stderr ends:\n"));
    assert!(message.ends_with("\n  | 5000\n  | \\u{1b}[2Jboom"), "{message}");
    assert!(!message.contains("| 1000\n"));
    assert_eq!(error.into_output(), Some(output));
}

#[test]
fn check_falls_back_to_stdout_and_names_every_kind_of_failure() {
    let message = |output: Output| output.check().unwrap_err().to_string();
    assert_eq!(
        message(
            Output::new(Outcome::TimedOut)
                .with_stdout("step 1\r\n")
                .with_stderr("\n")
        ),
        "the command timed out. Its stdout ends:\n  | step 1"
    );
    assert_eq!(
        message(Output::new(Outcome::NotStarted(NotStarted::NoSuchUser))),
        "the command was not started: no such user"
    );
}

#[tokio::test]
async fn no_collected_line_spans_the_dropped_middle() {
    let sandbox = spawn(Spec::new()).await;
    let command = Command::shell(r"printf 'a\nbbbbbbbb\ncccccccc\nd'").output_cap(ByteSize::bytes(8));
    let output = sandbox.exec(command).await.unwrap();
    assert_eq!(Vec::from_iter(output.stdout_lines()), ["a", "bb", "cc", "d"]);
    assert_eq!(output.stderr_lines().count(), 0);
}

/// The lines of stdout and of stderr, with `…` after a cut one, and the outcome.
async fn read_all(mut lines: Lines) -> (Vec<String>, Vec<String>, Outcome) {
    let mut stdout = Vec::new();
    let mut stderr = Vec::new();
    while let Some(event) = lines.try_next().await.unwrap() {
        let (stream, line) = match event {
            LineEvent::Stdout(line) => (&mut stdout, line),
            LineEvent::Stderr(line) => (&mut stderr, line),
            LineEvent::Exit(exit) => {
                assert!(lines.next().await.is_none());
                assert_eq!(lines.exit(), Some(&exit));
                return (stdout, stderr, exit.outcome);
            }
            other => panic!("{other:?}"),
        };
        stream.push(format!("{line}{}", if line.is_cut() { "…" } else { "" }));
    }
    panic!("the lines ended with no exit");
}

#[tokio::test]
async fn lines_are_joined_across_chunks_and_the_streams_stay_apart() {
    let sandbox = spawn(Spec::new()).await;
    let script = r"printf 'ready\ncaf\303'; printf 'e1' >&2; read _; printf '\251\r\n\nlast'; printf 'e2' >&2; exit 4";
    let process = sandbox.start(Command::shell(script).open_stdin()).await.unwrap();
    let mut lines = process.lines();
    let first = lines.next().await.unwrap().unwrap();
    assert!(matches!(first, LineEvent::Stdout(line) if line.text() == "ready"));
    process.write("\n").await.unwrap();
    let (stdout, stderr, outcome) = read_all(lines).await;
    assert_eq!(stdout, ["café", "", "last"]);
    assert_eq!(stderr, ["e1e2"]);
    assert_eq!(outcome, Outcome::Exited(4));
}

#[tokio::test]
async fn a_terminals_lines_lose_their_cr_and_a_long_line_comes_in_pieces() {
    let sandbox = spawn(Spec::new()).await;
    let command = Command::shell("echo abcde; echo éééé").terminal(TerminalSize::new(80, 24));
    let lines = sandbox.stream(command).await.unwrap().1.lines();
    let (stdout, ..) = read_all(lines.max_line_length(ByteSize::bytes(5))).await;
    assert_eq!(stdout, ["abcde", "éé…", "éé"]);
}

#[tokio::test]
async fn a_process_is_a_reader_and_a_writer() {
    let sandbox = spawn(Spec::new()).await;
    let command = Command::shell("cat; echo bye >&2; exit 2").open_stdin();
    let process = sandbox.start(command).await.unwrap();
    let mut stdin = process.stdin();
    let mut stdout = process.stdout();

    stdin.write_all(b"no flush\n").await.unwrap();
    let mut line = String::new();
    stdout.read_line(&mut line).await.unwrap();
    assert_eq!(line, "no flush\n");

    let sent = Vec::from_iter((0..=250_u8).cycle().take(3 << 20));
    let mut received = Vec::new();
    let send = async {
        stdin.write_all(&sent).await?;
        stdin.shutdown().await
    };
    tokio::try_join!(send, stdout.read_to_end(&mut received)).unwrap();
    assert!(received == sent);
    assert_eq!(stdout.exit().unwrap().outcome, Outcome::Exited(2));
    assert_eq!(stdout.stderr_tail(), b"bye\n");

    stdin.write_all(b"late").await.unwrap();
    assert_eq!(stdin.flush().await.unwrap_err().kind(), std::io::ErrorKind::BrokenPipe);
}

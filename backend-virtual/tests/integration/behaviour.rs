//! What is particular to this backend: what it refuses, what it hides, and where it lives.

use std::sync::Arc;

use crate::common::{open, run, shell, spawn};
use sandkit_core::driver::{BackendDriver, BackendFactory, Settings, async_trait};
use sandkit_core::{
    Command, Error, ErrorKind, Export, Filter, NotStarted, Outcome, Registry, Result, Shell, SnapshotId, SnapshotKind,
    Spec,
};

const PLAINLY: &str = "runs no native programs";

#[tokio::test]
async fn a_native_program_is_not_found_and_the_message_says_why() {
    let sandbox = spawn(Spec::new()).await;
    sandbox
        .files()
        .write_with_mode("script", "#!/usr/bin/env python3\necho wrong\n", 0o755)
        .await
        .unwrap();
    sandbox
        .files()
        .write_with_mode("binary", b"\x7fELF\x02\x01\x01\0\necho wrong\n", 0o755)
        .await
        .unwrap();
    for program in ["python3", "curl", "wget", "git", "./script", "./binary"] {
        for (command, outcome) in [
            (Command::new(program), Outcome::NotStarted(NotStarted::NoSuchProgram)),
            (Command::shell(program), Outcome::Exited(127)),
        ] {
            let output = sandbox.exec(command).await.unwrap();
            assert!(
                output.outcome == outcome && output.stderr_text().contains(PLAINLY),
                "{program}: {output:?}"
            );
        }
    }
    assert!(!shell(&sandbox, "command -v python3").await.success());
}

#[tokio::test]
async fn scripts_run_and_what_cannot_start_says_why() {
    let sandbox = spawn(Spec::new()).await;
    sandbox
        .files()
        .write_with_mode("/usr/local/bin/tool", "#!/bin/sh\necho \"ran $1\"\n", 0o755)
        .await
        .unwrap();
    sandbox.files().write("plain", "#!/bin/sh\n").await.unwrap();
    assert_eq!(
        sandbox.exec(Command::new("tool").arg("a b")).await.unwrap().stdout,
        b"ran a b\n"
    );
    for (command, reason) in [
        (Command::new("./plain"), NotStarted::NotExecutable),
        (Command::new("true").cwd("missing"), NotStarted::NoSuchCwd),
        (Command::new("cd"), NotStarted::NoSuchProgram),
    ] {
        assert_eq!(
            sandbox.exec(command).await.unwrap().outcome,
            Outcome::NotStarted(reason)
        );
    }
}

#[tokio::test]
async fn nothing_of_the_host_shows_and_nothing_reaches_it() {
    let (sandbox, host) = (spawn(Spec::new()).await, tempfile::tempdir().unwrap());
    let listener = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    listener.set_nonblocking(true).unwrap();
    assert_eq!(
        run(&sandbox, "env | cut -d= -f1; hostname; id -un; echo $UID").await,
        "HOME\nPATH\nPWD\nUSER\nsandbox\nroot\n0\n"
    );
    let port = listener.local_addr().unwrap().port();
    assert!(
        !shell(&sandbox, &format!("echo x >/dev/tcp/127.0.0.1/{port}"))
            .await
            .success()
    );
    assert_eq!(listener.accept().unwrap_err().kind(), std::io::ErrorKind::WouldBlock);
    let write = Command::shell(r#"mkdir -p "$1" && echo x >"$1/file""#).arg(host.path().to_str().unwrap());
    assert!(sandbox.exec(write).await.unwrap().success());
    assert_eq!(host.path().read_dir().unwrap().count(), 0);
}

#[tokio::test]
async fn what_it_cannot_honour_is_refused_by_name() {
    let backend = open().await;
    let with_shell = |argv: &[&str]| Spec::new().shell(Shell::new(argv.iter().copied()));
    for (spec, named) in [
        (Spec::image("python:3.12"), "`image`"),
        (Spec::new().user("1234"), "`user`"),
        (Spec::new().detached(), "one process"),
        (with_shell(&["zsh", "-c"]), "`shell`"),
        (with_shell(&["bash", "-lc"]), "`shell`"),
        (with_shell(&["bash", "-ic"]), "`shell`"),
        (with_shell(&["bash", "--posix", "-c"]), "`shell`"),
    ] {
        let error = backend.spawn(spec).await.unwrap_err();
        assert!(
            error.kind() == ErrorKind::Unsupported && error.to_string().contains(named),
            "{error}"
        );
    }
    let sandbox = spawn(with_shell(&["bash", "-euo", "pipefail", "-c"])).await;
    assert_eq!(shell(&sandbox, "false | true; echo unreached").await.stdout, b"");
    let error = sandbox.stream(Command::new("cat").open_stdin()).await.unwrap_err();
    assert!(
        error.kind() == ErrorKind::Unsupported && error.message().contains("`open_stdin`"),
        "{error}"
    );
    let other = Command::shell("true").with_shell(Shell::new(["fish", "-c"]));
    assert_eq!(sandbox.exec(other).await.unwrap_err().kind(), ErrorKind::Unsupported);
}

#[tokio::test]
async fn output_is_never_lost_without_a_word() {
    let sandbox = spawn(Spec::new()).await;
    let jobs = "echo first; sleep 600 & (sleep 0.01; echo job; touch done) & until [ -e done ]; do sleep 0.05; done";
    assert_eq!(run(&sandbox, jobs).await, "first\njob\n");
    sandbox
        .files()
        .write("script", "exec 2>&1; echo lost >&2")
        .await
        .unwrap();
    for line in ["exec 2>&1; echo lost >&2", "sh script"] {
        let output = shell(&sandbox, line).await;
        assert!(
            !output.success() && output.stderr_text().contains("cannot redirect"),
            "{output:?}"
        );
    }
    assert_eq!(run(&sandbox, "exec 3>file; echo kept >&3; cat file").await, "kept\n");
}

#[tokio::test]
async fn its_own_commands_give_what_linux_gives() {
    let sandbox = spawn(Spec::new()).await;
    for (line, expected) in [
        (
            "echo a >one; ln one two; echo b >>two; cat one; stat -c '%h %A %U' one",
            "a\nb\n2 -rw-r--r-- root\n",
        ),
        (
            "ln -s one link; touch -h -d @5 link; touch -d @7 link; stat -c %Y link; stat -L -c %Y link",
            "5\n7\n",
        ),
        ("seq 3 -2 -1; seq -w 9 10; seq -s, 2", "3\n1\n-1\n09\n10\n1,2\n"),
        (
            "seq 5 | head -2; seq 5 | head -n -4; head --bytes=1 one; head -n1 <(echo x); head -qn1 one two",
            "1\n2\n1\nax\na\na\n",
        ),
        (
            r"echo -n a; echo -e 'b\tc'; echo -eE 'd\t' -n; echo --help",
            "ab\tc\nd\\t -n\n--help\n",
        ),
        ("timeout 0.05 sleep 1m; echo $?; timeout 0 echo ran", "124\nran\n"),
    ] {
        assert_eq!(run(&sandbox, line).await, expected, "{line}");
    }
}

/// The image that `differential` compares with lacks these tools, so their results on Debian 12 are written out.
#[tokio::test]
async fn tools_beyond_the_test_image_give_what_debians_give() {
    let sandbox = spawn(Spec::new()).await;
    for (line, expected) in [
        (
            "seq 9 >a; sed 5d a >b; diff -u a b >p; sed -i '1i 0' a; patch a <p; paste -s a",
            "patching file a\nHunk #1 succeeded at 3 (offset 1 line).\n0\t1\t2\t3\t4\t6\t7\t8\t9\n",
        ),
        (
            "xxd -r -p <<<e90a | xxd",
            "00000000: e90a                                     ..\n",
        ),
        (
            "printf ab | hexdump -C",
            "00000000  61 62                                             |ab|\n00000002\n",
        ),
        ("printf 'a,b\\nccc,d\\n' | column -t -s,", "a    b\nccc  d\n"),
        ("A=1 envsubst <<<'$A ${A} ${A:-x} $'", "1 1 ${A:-x} $\n"),
        (
            "mkdir -p t/u; touch t/f t/u/g; tree t",
            "t\n|-- f\n`-- u\n    `-- g\n\n2 directories, 2 files\n",
        ),
        (
            "echo z >z; chmod 700 z; bzip2 z; bunzip2 z.bz2; stat -c %a z; cat z",
            "700\nz\n",
        ),
        ("printf 'caf\\xe9\\n' >l; rg caf l | od -An -tx1", " 63 61 66 e9 0a\n"),
    ] {
        assert_eq!(run(&sandbox, line).await, expected, "{line}");
    }
}

#[tokio::test]
async fn a_refusal_names_the_tool_and_leaves_a_session_working() {
    let session = spawn(Spec::new()).await.session_with(Shell::bash()).await.unwrap();
    let output = session
        .run("kept=1; odd=$(printf '\\351'); sort --bogus; echo next")
        .await
        .unwrap();
    assert_eq!(
        (output.outcome, &*output.stdout_text(), &*output.stderr_text()),
        (
            Outcome::Exited(2),
            "next\n",
            "sort: the virtual backend does not support the option --bogus\n"
        )
    );
    let output = session.run("echo $kept").await.unwrap();
    assert!(output.success() && output.stdout == b"1\n", "{output:?}");
}

#[tokio::test]
async fn commands_reach_files_of_any_name() {
    let sandbox = spawn(Spec::new()).await;
    sandbox.files().write(&b"from/a\nb\xff"[..], "odd").await.unwrap();
    assert_eq!(
        run(&sandbox, "cp -r from to; rm from/*; rmdir from; cat to/a*").await,
        "odd"
    );
    assert_eq!(sandbox.files().read(&b"to/a\nb\xff"[..]).await.unwrap(), b"odd");
}

#[tokio::test]
async fn a_session_keeps_functions_arrays_and_aliases() {
    let session = spawn(Spec::new()).await.session_with(Shell::bash()).await.unwrap();
    assert!(
        session
            .run("greet() { echo \"hi $1\"; }; list=(a 'b c'); alias say=echo")
            .await
            .unwrap()
            .success()
    );
    let output = session.run("greet \"${list[1]}\"; say there").await.unwrap();
    assert_eq!(
        (&*output.stdout_text(), &*output.stderr_text()),
        ("hi b c\nthere\n", "")
    );
}

#[tokio::test]
async fn sandboxes_and_snapshots_belong_to_the_process() {
    let (sandbox, second) = (spawn(Spec::new().label("test", "shared")).await, open().await);
    sandbox.files().write("file", "kept").await.unwrap();
    let snapshot = sandbox.snapshot(SnapshotKind::Files).await.unwrap();
    assert_eq!(
        second.list(Filter::all().label("test", "shared")).await.unwrap()[0].id,
        *sandbox.id()
    );
    assert_eq!(
        run(&second.spawn(Spec::snapshot(snapshot.id)).await.unwrap(), "cat file").await,
        "kept"
    );
    let error = second
        .spawn(Spec::snapshot(SnapshotId::random("virtual").unwrap()))
        .await
        .unwrap_err();
    assert!(
        error.kind() == ErrorKind::NotFound && error.message().contains("in this process"),
        "{error}"
    );
}

#[cfg(target_os = "linux")]
#[tokio::test]
async fn folders_move_to_bubblewrap_and_back() {
    let mut registry = Registry::new();
    registry.register(sandkit_bubblewrap::Bubblewrap::new()).unwrap();
    let (source, host) = (spawn(Spec::new()).await, tempfile::tempdir().unwrap());
    let file = host.path().join("archive");
    run(&source, "echo virtual >log").await;
    source.export_with(&file, Export::new().folder(".")).await.unwrap();
    let native = registry
        .open("bubblewrap")
        .await
        .unwrap()
        .spawn(Spec::archive(&file))
        .await
        .unwrap();
    run(&native, "echo native >>log").await;
    native.export_with(&file, Export::new().folder(".")).await.unwrap();
    native.teardown().await.unwrap();
    assert_eq!(
        open().await.spawn(Spec::archive(&file)).await.unwrap_err().kind(),
        ErrorKind::Unsupported
    );
    assert_eq!(
        run(&spawn(Spec::archive(&file).with_image("none")).await, "cat log").await,
        "virtual\nnative\n"
    );
}

/// A local backend whose runtime is not installed.
struct Missing(&'static str);

#[async_trait]
impl BackendFactory for Missing {
    fn name(&self) -> &str {
        self.0
    }

    fn joins_auto(&self) -> bool {
        true
    }

    async fn open(&self, _: Settings) -> Result<Arc<dyn BackendDriver>> {
        Err(Error::new(ErrorKind::Unavailable, format!("{} is not installed", self.0)).with_fix("install it"))
    }
}

#[tokio::test]
async fn auto_never_picks_it_and_offers_it_when_nothing_else_is_usable() {
    for names in [&[][..], &["first"], &["first", "second"]] {
        let mut registry = Registry::new();
        names.iter().for_each(|name| registry.register(Missing(name)).unwrap());
        assert!(!registry.open("auto").await.unwrap_err().to_string().contains("virtual"));

        registry.register(sandkit_virtual::Virtual::new()).unwrap();
        let error = registry.open("auto").await.unwrap_err();
        assert_eq!(error.kind(), ErrorKind::Unavailable);
        assert!(
            error
                .fix()
                .is_some_and(|fix| fix.contains("`virtual`") && fix.contains(PLAINLY)),
            "{error}"
        );
        assert_eq!(error.to_string().matches("install it").count(), names.len(), "{error}");
    }
}

/// The reference image has no `less` to compare with.
#[tokio::test]
async fn less_copies_its_input() {
    let output = shell(&spawn(Spec::new()).await, r"printf 'a\377\n' >f; less f; less <f").await;
    assert_eq!(output.stdout[..], *b"a\xff\na\xff\n");
}

#[tokio::test]
async fn a_session_keeps_exported_and_rewritten_functions() {
    let session = spawn(Spec::new()).await.session_with(Shell::bash()).await.unwrap();
    let definition = r#"f() { { [[ abc =~ ^"$1" ]] && echo "${2/b/$1}"; } >out; cat out; }; export -f f"#;
    assert!(session.run(definition).await.unwrap().success());
    for _ in 0..2 {
        let output = session.run("f a xb; bash -c 'f ab yb'").await.unwrap();
        assert_eq!(output.stdout_text(), "xa\nyab\n", "{output:?}");
    }
}

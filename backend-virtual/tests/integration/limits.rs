//! Hogs and deep nesting end at a limit that is named, and the interpreter's other limits are lifted.

use crate::common::{open, run, shell, spawn};
use sandkit_core::{ByteSize, Command, ErrorKind, Outcome, SnapshotKind, Spec};

fn small() -> Spec {
    Spec::new().memory(ByteSize::mib(16))
}

#[tokio::test]
async fn the_default_limits_are_reported() {
    let info = spawn(Spec::new()).await.info().await.unwrap();
    assert_eq!(
        (info.default_limits.memory, info.default_limits.disk),
        (Some(ByteSize::gib(2)), Some(ByteSize::gib(1)))
    );
    let info = spawn(small()).await.info().await.unwrap();
    assert_eq!(
        (info.default_limits.memory, info.default_limits.disk),
        (None, Some(ByteSize::mib(8)))
    );
}

/// Each hog is bounded, so a limit that fails harms nothing.
#[tokio::test]
async fn a_memory_hog_ends_at_the_limit() {
    let sandbox = spawn(small()).await;
    for hog in [
        "x=a; for _ in {1..27}; do x=$x$x; done",
        "a=(xxxxxxxx); for _ in {1..20}; do a+=(\"${a[@]}\"); done",
        "set -- ''; for _ in {1..20}; do set -- \"$@\" \"$@\"; done",
        "x=$(seq 9000); for _ in {1..2000}; do echo \"$x\"; done >f",
        "x=$(yes | head -c 100M)",
        "x=$(head -c 100M /dev/zero)",
        "head -c 100M /dev/zero | sort",
        "yes | head -c 1M | sort",
        "seq 10000000 | wc -l",
        "echo x | sed ':a; s/.*/&&&&&&&&/; /z/!ba'",
        "for _ in {1..9}; do head -c 1M /dev/zero | gzip >>f.gz; done; zcat f.gz",
        "yes a | head -2000 >f; join f f",
        "head -c 1M /dev/zero >f; for _ in {1..100}; do sort f; done >/dev/null",
    ] {
        let output = shell(&sandbox, &format!("echo before; {hog}; echo after")).await;
        assert_eq!(
            (output.outcome, &*output.stdout_text()),
            (Outcome::OutOfMemory, "before\n"),
            "{hog}"
        );
        assert!(
            output.stderr_text().contains("`memory` limit of 16MiB"),
            "{hog}: {output:?}"
        );
    }
}

#[tokio::test]
async fn files_end_at_the_limit_however_small_they_are() {
    for hog in [
        "head -c 100M /dev/zero >f",
        "touch {1..5000}",
        "mkdir {1..5000}",
        "cp /dev/zero f",
    ] {
        let output = shell(&spawn(Spec::new().disk(ByteSize::mib(1))).await, hog).await;
        assert!(
            !output.success() && output.stderr_text().contains("files may take 1MiB"),
            "{hog}: {output:?}"
        );
    }
}

#[tokio::test]
async fn a_snapshot_that_does_not_fit_is_refused() {
    let (backend, source) = (open().await, spawn(Spec::new()).await);
    source.files().write("large", vec![0; 2 << 20]).await.unwrap();
    let snapshot = source.snapshot(SnapshotKind::Files).await.unwrap();
    let refusal = backend
        .spawn(Spec::snapshot(snapshot.id).disk(ByteSize::mib(1)))
        .await
        .unwrap_err();
    assert_eq!(refusal.kind(), ErrorKind::StorageFull);
}

#[tokio::test]
async fn deep_nesting_is_a_failure_that_names_its_limit() {
    let sandbox = spawn(Spec::new()).await;
    for (line, named) in [
        ("f() { f; }; f".into(), "function depth"),
        ("echo 'sh s' >s; sh s".into(), "nesting depth"),
        ("echo '. ./s' >s; . ./s".into(), "source depth"),
        (r#"x='eval "$x"'; eval "$x""#.into(), "16MiB of stack"),
        (r#"x='echo $(eval "$x")'; eval "$x""#.into(), "substitution depth"),
        ("{ ".repeat(100_000), "too deep"),
        ("time ".repeat(200_000), "500 times"),
        ("x=1; ".repeat(100_000), "100000"),
        ("env ".repeat(10_000), "16 commands"),
        (format!("find . {}", "'(' ".repeat(10_000)), "2000 operators"),
    ] {
        let output = shell(&sandbox, &line).await;
        assert!(
            !output.success() && output.stderr_text().contains(named),
            "{line:.40}: {:.300}",
            output.stderr_text()
        );
    }
}

#[tokio::test]
async fn a_deep_tree_can_be_copied_and_removed() {
    let sandbox = spawn(Spec::new()).await;
    let files = sandbox.files();
    files.mkdir("deep").await.unwrap();
    // Renames make it deeper than any path can be.
    for _ in 0..50 {
        let below = format!("next{}", "/d".repeat(400));
        files.mkdir(&below).await.unwrap();
        files.rename("deep", format!("{below}/d")).await.unwrap();
        files.rename("next", "deep").await.unwrap();
    }
    sandbox.fork(1).await.unwrap()[0]
        .files()
        .remove_all("deep")
        .await
        .unwrap();
    assert!(files.exists("deep/d").await.unwrap());
}

#[tokio::test]
async fn a_brace_expansion_is_whole_or_refused() {
    let sandbox = spawn(Spec::new()).await;
    assert_eq!(
        run(&sandbox, "set -- {1..10000}; echo $#; set -- {1..100}{1..100}; echo $#").await,
        "10000\n10000\n"
    );
    for line in ["echo {1..10001}", "echo {1..9999}{1..9999}{1..9999}"] {
        let error = sandbox.exec(Command::shell(line)).await.unwrap_err();
        assert!(
            error.kind() == ErrorKind::LimitExceeded && error.message().contains("10000 words"),
            "{error}"
        );
    }
}

#[tokio::test]
async fn the_interpreters_own_limits_cut_nothing_short() {
    let sandbox = spawn(Spec::new()).await;
    for (line, expected) in [
        ("for ((i = 0; i < 11000; i++)); do ((n++)); done; echo $n", "11000\n"),
        ("awk 'BEGIN { while (n < 20000) n++; print n }'", "20000\n"),
        (
            "yes \"$(seq -s, 200)\" | head -1500 >f; while read l; do true; ((n++)); done <f; echo $n",
            "1500\n",
        ),
        ("seq 200000 | tail -1", "200000\n"),
        ("cat /dev/zero | head -c 2M | wc -c", "2097152\n"),
        ("yes | head -n 20000 | wc -l", "20000\n"),
        ("head -c 11000000 /dev/zero >f; stat -c %s f", "11000000\n"),
        ("x=$(seq 200000); echo ${#x}", "1288894\n"),
        ("a=($(seq 110000)); echo ${#a[@]}", "110000\n"),
    ] {
        assert_eq!(run(&sandbox, line).await, expected, "{line}");
    }
    let output = shell(&sandbox, "head -c 2M </dev/zero >/dev/null").await;
    assert!(
        !output.success() && output.stderr_text().contains("a device gives 1MiB"),
        "{output:?}"
    );
}

#[tokio::test]
async fn only_so_many_commands_run_at_once() {
    let sandbox = spawn(Spec::new()).await;
    let mut streams = Vec::new();
    for _ in 0..256 {
        streams.push(sandbox.stream(Command::shell("sleep 600")).await.unwrap());
    }
    assert_eq!(
        shell(&sandbox, "true").await.outcome,
        Outcome::NotStarted(sandkit_core::NotStarted::NoResources)
    );
}

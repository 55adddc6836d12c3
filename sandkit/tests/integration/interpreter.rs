//! The interpreter on real kernels. The conformance suite has what depends on the backend.

use std::time::Duration;

use futures_util::future::try_join_all;
use sandkit::tools::Tools;
use sandkit::{ByteSize, Capability, Command, ErrorKind, Fork, Outcome, Sandbox, Signal, SnapshotKind, Spec};
use sandkit_interpreter::{Cell, CellEvent, CellOutcome, Context, ContextOptions, Interpreter};
use serde_json::json;

const CHARTS: &str = "import matplotlib.pyplot as plt\nplt.plot([1, 2])\nplt.show()\nplt.bar(['a'], [1]);";

fn data_image() -> Spec {
    Spec::image(std::env::var("SANDKIT_TEST_DATA_IMAGE").expect("run scripts/test")).user("root")
}

async fn spawn(backend: &str, spec: Spec) -> Sandbox {
    sandkit::open(backend).await.unwrap().spawn(spec).await.unwrap()
}

/// A context on ipykernel, and one on plain Python with the same packages.
async fn both_kernels(sandbox: &Sandbox) -> [Context; 2] {
    let interpreter = Interpreter::new(sandbox);
    let jupyter = interpreter.create_context(ContextOptions::new()).await.unwrap();
    sandbox.files().remove_all("/usr/local/share/jupyter").await.unwrap();
    let plain = interpreter.create_context(ContextOptions::new()).await.unwrap();
    assert!(jupyter.is_jupyter() && !plain.is_jupyter());
    [jupyter, plain]
}

async fn text(context: &Context, cell: impl Into<Cell>) -> String {
    let execution = context.run(cell).await.unwrap();
    assert!(execution.success(), "{execution:?}");
    execution.text().unwrap_or_default().to_owned()
}

fn within(seconds: u64, code: &str) -> Cell {
    Cell::new(code).timeout(Duration::from_secs(seconds))
}

#[tokio::test]
async fn both_kernels_give_values_errors_tables_and_charts() {
    let sandbox = spawn("bubblewrap", data_image().env("OUTER", "sandbox")).await;
    for context in both_kernels(&sandbox).await {
        let printed = context
            .run("import sys\nprint('ö')\nprint(1, file=sys.stderr)\n6 * 7")
            .await
            .unwrap();
        assert_eq!(
            (&*printed.stdout, &*printed.stderr, printed.text(), printed.count),
            ("ö\n", "1\n", Some("42"), Some(1))
        );
        assert_eq!(text(&context, "\u{feff}  a = 1\r\n  a + 1\r\n").await, "2");
        assert_eq!(text(&context, "import asyncio\nawait asyncio.sleep(0, 5)").await, "5");

        let raised = context
            .run("def fail():\n    raise ValueError('no')\nfail()")
            .await
            .unwrap();
        let error = raised.error.unwrap();
        assert_eq!(
            (raised.outcome, &*error.name, &*error.value),
            (CellOutcome::Raised, "ValueError", "no")
        );
        assert!(error.traceback.contains("raise ValueError('no')"), "{error:?}");
        assert!(
            !error.traceback.contains('\x1b') && !error.traceback.contains("<sandkit"),
            "{error:?}"
        );

        let frame = "import pandas as pd\n\
                     pd.DataFrame({'z': [1.5, None], 'day': pd.to_datetime(['2024-01-02', None]), 3: ['a', 'b']})";
        let shown = context.run(frame).await.unwrap();
        let table = shown.value().unwrap().table().unwrap();
        assert_eq!(table.columns, ["z", "day", "3"]);
        assert_eq!(
            json!(table.rows),
            json!([[1.5, "2024-01-02T00:00:00", "a"], [null, null, "b"]])
        );
        assert!(shown.value().unwrap().html().unwrap().contains("<table"));
        let large = context.run("pd.DataFrame({'a': range(300_000)})").await.unwrap();
        let table = large.value().unwrap().table().unwrap();
        assert_eq!((table.rows.len(), table.total_rows), (100_000, 300_000));
        let embeddings = context.run("pd.DataFrame({'a': [[0] * 998] * 1000})").await.unwrap();
        let table = embeddings.value().unwrap().table().unwrap();
        assert_eq!(
            (table.rows.len(), table.index.len(), table.total_rows),
            (799, 799, 1000)
        );
        let wide = "import numpy; pd.DataFrame({'a': [numpy.zeros(n, int) for n in (250_000, 900_000)]})";
        let table = context.run(wide).await.unwrap().value().unwrap().table().unwrap();
        assert_eq!((table.rows.len(), table.total_rows), (1, 2));
        assert_eq!(table.rows[0][0].as_array().map(Vec::len), Some(250_000));

        let charts = context.run(CHARTS).await.unwrap().results;
        assert_eq!(charts.len(), 2, "{charts:?}");
        assert!(charts.iter().all(|chart| chart.png().unwrap().starts_with(b"\x89PNG")));

        let read = "import os; print(os.environ['OUTER'], os.getenv('OWN'))";
        let with_env = Cell::new(read).env("OUTER", "cell").env("OWN", "'\"\\\n😀");
        assert_eq!(context.run(with_env).await.unwrap().stdout, "cell '\"\\\n😀\n");
        assert_eq!(context.run(read).await.unwrap().stdout, "sandbox None\n");
    }
}

#[tokio::test]
async fn both_kernels_run_what_scripts_do() {
    let sandbox = spawn("bubblewrap", data_image()).await;
    for name in ["random.py", "ipykernel_launcher.py"] {
        sandbox.files().write(name, "raise SystemExit").await.unwrap();
    }
    let contexts = both_kernels(&sandbox).await;
    sandbox.files().remove("random.py").await.unwrap();
    for context in contexts {
        let mixed = "import subprocess\nprint('first')\nsubprocess.run(['seq', '100000'])\nprint('last', end='')";
        let numbers: String = (1..=100_000).map(|number| format!("{number}\n")).collect();
        assert!(context.run(mixed).await.unwrap().stdout == format!("first\n{numbers}last"));

        let exited = context.run("print('a'); exit(1); print('b')").await.unwrap();
        assert_eq!((&*exited.stdout, &*exited.error.unwrap().name), ("a\n", "SystemExit"));
        context.run("display('no dict', raw=True)").await.unwrap();
        assert_eq!(
            (text(&context, "1 # a;").await, text(&context, "(1); # a").await),
            ("1".into(), "".into())
        );

        text(
            &context,
            "import asyncio, time; server = subprocess.Popen(['sleep', '3600'])",
        )
        .await;
        for endless in ["time.sleep(3600)", "await asyncio.sleep(3600)"] {
            let interrupted = context.run(within(1, endless)).await.unwrap();
            assert_eq!(interrupted.outcome, CellOutcome::TimedOut);
            let is_cancelled = context.is_jupyter() && endless.starts_with("await");
            let expected = if is_cancelled {
                "CancelledError"
            } else {
                "KeyboardInterrupt"
            };
            assert_eq!(interrupted.error.unwrap().name, expected);
            if endless.starts_with("time") {
                assert_eq!(text(&context, "server.poll() is None").await, "True");
            }
        }

        let agg = "import matplotlib\nmatplotlib.use('Agg')\nimport matplotlib.pyplot as plt\nplt.boxplot([1, 2]);";
        let drawn = context.run(agg).await.unwrap();
        assert!(drawn.results[0].png().is_some() && drawn.stderr.is_empty(), "{drawn:?}");
        let crashed = context
            .run("import os; print('last words'); os._exit(1)")
            .await
            .unwrap();
        assert_eq!(crashed.stdout, "last words\n");
    }
}

#[tokio::test]
async fn output_is_capped_and_the_loss_is_counted() {
    let sandbox = spawn("bubblewrap", data_image()).await;
    for context in both_kernels(&sandbox).await {
        let capped = |code| Cell::new(code).output_cap(ByteSize::bytes(1001));
        let flood = context
            .run(capped("print('start' + 'é' * 1_000_000 + 'end'); 1"))
            .await
            .unwrap();
        assert!(flood.stdout.starts_with("starté") && flood.stdout.ends_with("éend\n"));
        assert!(flood.stdout.len() <= 1001);
        assert_eq!(flood.stdout.len() as u64 + flood.dropped_bytes, 2_000_009);
        assert_eq!(flood.text(), Some("1"));

        let large = context.run(capped("'x' * 5000")).await.unwrap();
        assert_eq!(large.value().unwrap().left_out, ["text/plain"]);
        let many = context.run("for n in range(1010): display(n)\n'last'").await.unwrap();
        assert_eq!(
            (many.results.len(), many.dropped_results, many.text()),
            (1001, 10, Some("'last'"))
        );
    }
}

#[tokio::test]
async fn a_cell_that_ignores_interrupts_holds_the_kernel_until_a_restart() {
    let sandbox = spawn("bubblewrap", data_image()).await;
    let check = async |context: Context| {
        let stubborn = "import signal, time\nx = 1\nsignal.signal(signal.SIGINT, signal.SIG_IGN)\ntime.sleep(3600)";
        assert_eq!(
            context.run(within(2, stubborn)).await?.outcome,
            CellOutcome::StillRunning
        );
        assert_eq!(context.run(within(1, "x")).await?.outcome, CellOutcome::Busy);
        context.restart().await?;
        let fresh = context.run("'x' in globals()").await?;
        assert_eq!((fresh.text(), fresh.is_state_lost), (Some("False"), false));

        let mut events = context
            .stream("import time; print('a', flush=True); time.sleep(3600)")
            .await?;
        while !matches!(events.next().await.unwrap()?, CellEvent::Stdout(_)) {}
        context.close().await?;
        let killed = events.into_execution(|_| {}).await?;
        assert_eq!(
            killed.outcome,
            CellOutcome::KernelDied(Outcome::Signalled(Signal::KILL))
        );
        assert_eq!(context.run("1").await.unwrap_err().kind(), ErrorKind::NotFound);
        Ok::<_, sandkit::Error>(())
    };
    try_join_all(both_kernels(&sandbox).await.map(check)).await.unwrap();
    let left = sandbox.exec(Command::new("pgrep").arg("python")).await.unwrap();
    assert_eq!(left.outcome, Outcome::Exited(1), "{left:?}");
}

#[tokio::test]
async fn other_languages_run_and_bad_input_is_named() {
    let sandbox = spawn("bubblewrap", data_image()).await;
    let interpreter = Interpreter::new(&sandbox);
    // Clients that start the default context at once get the same one.
    let start = |_| async {
        Interpreter::new(&sandbox)
            .default_context("Bash")
            .await?
            .run("n=$((n + 1))")
            .await
    };
    try_join_all((0..3).map(start)).await.unwrap();
    let bash = interpreter.default_context("sh").await.unwrap();
    let echoed = bash
        .run(Cell::new("echo \"$n $OWN\"").env("OWN", "a'b $c"))
        .await
        .unwrap();
    assert_eq!(echoed.stdout, "3 a'b $c\n");
    assert_eq!(
        bash.run("cat <<'END'\r\n\ta!b\r\nEND\r\nread").await.unwrap().stdout,
        "\ta!b\n"
    );
    assert_eq!(bash.run("echo 'unclosed").await.unwrap().outcome, CellOutcome::Raised);
    assert_eq!(
        bash.run(within(1, "sleep 3600")).await.unwrap().outcome,
        CellOutcome::TimedOut
    );
    assert_eq!(bash.run("echo $n $PWD").await.unwrap().stdout, "3 /home/user\n");
    assert!(matches!(
        bash.run("set -e; false").await.unwrap().outcome,
        CellOutcome::KernelDied(_)
    ));

    for (options, kind, words) in [
        (
            ContextOptions::new().language("cobol"),
            ErrorKind::Unsupported,
            "bash, python",
        ),
        (
            ContextOptions::new().language("../x"),
            ErrorKind::InvalidInput,
            "not the name",
        ),
        (
            ContextOptions::new().cwd("missing"),
            ErrorKind::InvalidInput,
            "/missing",
        ),
        (
            ContextOptions::new().env("PYTHONHOME", "/none"),
            ErrorKind::NotReady,
            "PYTHONHOME",
        ),
    ] {
        let error = interpreter.create_context(options).await.unwrap_err();
        assert!(error.kind() == kind && error.to_string().contains(words), "{error}");
    }
    assert_eq!(interpreter.contexts().await.unwrap().len(), 1);

    sandbox.files().remove("/usr/bin/python3").await.unwrap();
    assert!(
        interpreter
            .run("1")
            .await
            .unwrap_err()
            .to_string()
            .contains("needs `python3`")
    );
    let in_process = Interpreter::new(&spawn("virtual", Spec::new()).await).run("1").await;
    assert!(in_process.unwrap_err().to_string().contains("`native_programs`"));
}

#[tokio::test]
async fn lost_state_is_never_silent() {
    let backend = sandkit::open("bubblewrap").await.unwrap();
    let has_limit = backend.capabilities().supports(Capability::MemoryLimit);
    let spec = if has_limit {
        data_image().memory(ByteSize::mib(300))
    } else {
        data_image()
    };
    let sandbox = backend.spawn(spec).await.unwrap();
    let interpreter = Interpreter::new(&sandbox);
    interpreter.run("x = 1").await.unwrap();

    let files_only = sandbox.fork(1).await.unwrap().remove(0);
    let copy = Interpreter::new(&files_only);
    assert!(copy.run("x").await.unwrap().is_state_lost);
    assert!(!copy.run("1").await.unwrap().is_state_lost);

    if has_limit {
        let greedy = interpreter
            .run("held = [b'x' * 2**24 for _ in range(100)]")
            .await
            .unwrap();
        assert_eq!(greedy.outcome, CellOutcome::KernelDied(Outcome::OutOfMemory));
        assert!(interpreter.run("1").await.unwrap().is_state_lost);
    }
}

#[tokio::test]
async fn a_context_is_closed_to_other_users() {
    use tokio::io::{AsyncReadExt, AsyncWriteExt};

    let sandbox = spawn("bubblewrap", data_image()).await;
    Interpreter::new(&sandbox).run("1").await.unwrap();
    let path = "/tmp/.sandkit-contexts-root/default-python.json";
    let descriptor: serde_json::Value = serde_json::from_slice(&sandbox.files().read(path).await.unwrap()).unwrap();
    let cell = json!({ "before": null, "code": "1", "after": null, "timeout": null, "output_cap": 100 });
    for (token, is_answered) in [(descriptor["token"].as_str().unwrap(), true), (&*"0".repeat(32), false)] {
        let mut stream = sandbox
            .dial(descriptor["port"].to_string().parse().unwrap())
            .await
            .unwrap();
        stream.write_all(format!("{token}\n{cell}\n").as_bytes()).await.unwrap();
        assert_eq!(stream.read_u8().await.is_ok(), is_answered);
    }

    if sandbox.capabilities().supports(Capability::SeveralUsers) {
        let give_away = Command::shell("chown -R user /tmp/.sandkit-contexts-root");
        assert!(sandbox.exec(give_away).await.unwrap().success());
        let refused = Interpreter::new(&sandbox).run("1").await.unwrap_err();
        assert!(refused.to_string().contains("not a private folder"), "{refused}");
    }
}

#[tokio::test]
async fn a_model_gets_text_and_charts_from_run_code() {
    let tools = Tools::new(&spawn("bubblewrap", data_image()).await).await.unwrap();
    let call = async |arguments| tools.call("run_code", arguments).await;
    let drawn = call(json!({ "code": format!("x = 42\n{CHARTS}") })).await;
    assert_eq!(drawn.images.len(), 2, "{}", drawn.text);
    assert!(drawn.text.contains("[picture 2]") && drawn.image.unwrap().media_type == "image/png");
    let flooded = call(json!({ "code": "print('y' * 10**6)\nx" })).await.text;
    assert!(
        flooded.len() <= 32 * 1024 && flooded.contains("--- results ---\n42"),
        "{flooded}"
    );
    let printed = call(json!({ "code": "for n in range(3): print(n, end='\\r')" }))
        .await
        .text;
    assert!(printed.ends_with("--- stdout ---\n2"), "no file may change: {printed}");
    let restarted = call(json!({ "code": "x", "restart": true })).await;
    assert!(
        !restarted.is_error && restarted.text.contains("NameError"),
        "{}",
        restarted.text
    );
}

#[tokio::test]
async fn a_memory_fork_of_a_loaded_table_gives_eight_clones_that_go_on_alone() {
    let source = spawn("gvisor", data_image()).await;
    let context = Interpreter::new(&source)
        .create_context(ContextOptions::new())
        .await
        .unwrap();
    text(
        &context,
        "import pandas as pd\nsales = pd.DataFrame({'amount': range(1000)})",
    )
    .await;
    let clones = source
        .fork_with(8, Fork::new().kind(SnapshotKind::Memory))
        .await
        .unwrap()
        .sandboxes;
    let open = async |clone| Interpreter::new(clone).open_context(context.id()).await;
    let copies = try_join_all(clones.iter().map(open)).await.unwrap();
    for (index, copy) in copies.iter().enumerate() {
        text(copy, format!("sales.amount += {index} + 1")).await;
    }
    let total = "int(sales.amount.sum())";
    for (index, copy) in copies.iter().enumerate() {
        assert_eq!(text(copy, total).await, (499_500 + 1000 * (index + 1)).to_string());
    }
    assert_eq!(text(&context, total).await, "499500");
    try_join_all(clones.iter().chain([&source]).map(Sandbox::teardown))
        .await
        .unwrap();
}

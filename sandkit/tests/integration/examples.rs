//! The examples run, and print what they promise.

use std::collections::BTreeSet;
use std::io::{BufRead, BufReader};
use std::path::PathBuf;
use std::process::{Command, Stdio};
use std::sync::LazyLock;

/// `scripts/test` builds the examples beside the tests.
static FOLDER: LazyLock<PathBuf> = LazyLock::new(|| {
    std::env::current_exe()
        .unwrap()
        .parent()
        .unwrap()
        .with_file_name("examples")
});

fn run(example: &str, args: &[&str]) -> String {
    let output = Command::new(FOLDER.join(example)).args(args).output().unwrap();
    assert!(output.status.success(), "{output:?}");
    String::from_utf8(output.stdout).unwrap()
}

#[test]
fn each_sub_agent_has_its_own_files_and_less_network() {
    let printed = run("sub_agents", &["bubblewrap"]);
    let mut lines: Vec<_> = printed.lines().collect();
    lines.sort_unstable();
    assert_eq!(
        lines,
        [
            r#"builder reached ["index"] and has ["builder.txt", "parent.txt", "survey.py"]"#,
            r#"parent reached ["docs", "index", "tracker"] and has ["parent.txt", "survey.py"]"#,
            r#"researcher reached ["docs"] and has ["parent.txt", "researcher.txt", "survey.py"]"#,
            r#"reviewer reached [] and has ["parent.txt", "reviewer.txt", "survey.py"]"#,
        ]
    );
}

#[test]
fn the_best_of_eight_is_the_one_that_passes() {
    let printed = run("best_of_eight", &["bubblewrap"]);
    assert_eq!(printed.matches("pass  ").count(), 1, "{printed}");
    assert!(
        printed.trim_end().ends_with("(year % 100 != 0 or year % 400 == 0)"),
        "{printed}"
    );
}

/// The output that the guide's `page` shows for its program.
fn promised_on(page: &str) -> String {
    let path = format!("{}/../docs/guide/{page}", env!("CARGO_MANIFEST_DIR"));
    let text = std::fs::read_to_string(path).unwrap();
    let (_, from_block) = text.split_once("```text\n").unwrap();
    from_block.split_once("```").unwrap().0.to_owned()
}

fn provided(variable: &str) -> String {
    std::env::var(variable).expect("run scripts/test")
}

#[test]
fn a_projects_tests_run() {
    let project = tempfile::tempdir().unwrap();
    std::fs::write(
        project.path().join("test_it.py"),
        "import unittest\nclass It(unittest.TestCase):\n  def test(self): pass",
    )
    .unwrap();
    let printed = run("run_tests", &[project.path().to_str().unwrap()]);
    assert!(
        printed.contains("Ran 1 test") && printed.contains("the tests exited with code 0"),
        "{printed}"
    );
}

#[test]
fn the_coding_agent_ends_with_a_patch() {
    let steps = [
        "run: The command failed",
        "run: The command succeeded",
        "a person must review the patch first",
        &promised_on("coding-agent.md"),
    ];
    let image = provided("SANDKIT_TEST_IMAGE");
    for args in [&[][..], &["docker", &image]] {
        let printed = run("coding_agent", args);
        assert!(steps.iter().all(|part| printed.contains(part)), "{printed}");
    }
}

#[test]
fn the_sweep_tells_a_fault_from_a_wrong_answer() {
    let expected = "right: passed\nwrong: failed\nendless: timed out\nunlucky: not scored (Gone)\nleft running: 0\n";
    assert_eq!(run("benchmark_sweep", &[]), expected);
    assert_eq!(promised_on("rust-eval.md"), expected);
}

#[test]
fn rollouts_share_a_start_and_nothing_else() {
    let printed = run("rollouts", &[]);
    let seeds: BTreeSet<_> = printed
        .lines()
        .filter_map(|line| line.strip_prefix("score 3 with seed ")?.split(' ').next())
        .collect();
    assert_eq!(seeds.len(), 8, "{printed}");
    assert!(printed.ends_with(&promised_on("rollouts.md")), "{printed}");
}

#[test]
fn the_web_app_is_installed_served_and_restarted() {
    let mut index = Command::new("python3");
    index.args([
        "-u",
        "-m",
        "http.server",
        "0",
        "--bind",
        "127.0.0.1",
        "--directory",
        &provided("SANDKIT_TEST_INDEX"),
    ]);
    let mut index = index.stdout(Stdio::piped()).stderr(Stdio::null()).spawn().unwrap();
    let serving = BufReader::new(index.stdout.as_mut().unwrap())
        .lines()
        .next()
        .unwrap()
        .unwrap();
    let port = serving.split(" port ").nth(1).unwrap().split(' ').next().unwrap();
    let (url, rule) = (
        format!("http://host.sandkit.internal:{port}/"),
        format!("127.0.0.1:{port}"),
    );
    let printed = std::panic::catch_unwind(|| run("web_app", &[&provided("SANDKIT_TEST_IMAGE"), &url, &rule]));
    index.kill().and_then(|()| index.wait()).unwrap();
    let (printed, expected) = (
        printed.unwrap(),
        ["Hello from Bottle", "Goodbye from Bottle", "GET / HTTP/1.", "allowed"],
    );
    assert!(expected.iter().all(|part| printed.contains(part)), "{printed}");
}

#[test]
fn the_session_outlives_each_process_that_uses_it() {
    let id = run("long_session", &["open", "bubblewrap"]);
    let answers = std::panic::catch_unwind(|| {
        ["total = 40", "print(total + 2)", "1 / 0"].map(|line| run("long_session", &["ask", id.trim(), line]))
    });
    run("long_session", &["close", id.trim()]);
    assert_eq!(
        answers.unwrap(),
        ["", "42\n", "ZeroDivisionError('division by zero')\n"]
    );
}

//! The examples run, and print what they promise.

#![allow(clippy::unwrap_used, reason = "a test's helpers may panic")]

use std::path::PathBuf;
use std::process::Command;
use std::sync::LazyLock;

/// A whole `cargo test` has built them already, and one that names this test has not.
static FOLDER: LazyLock<PathBuf> = LazyLock::new(|| {
    let built = Command::new(env!("CARGO")).args(["build", "--workspace", "--examples", "--locked"]).output().unwrap();
    assert!(built.status.success(), "{}", String::from_utf8_lossy(&built.stderr));
    std::env::current_exe().unwrap().parent().unwrap().with_file_name("examples")
});

fn run(example: &str, args: &[&str]) -> String {
    let home = tempfile::tempdir().unwrap();
    let output = Command::new(FOLDER.join(example)).args(args).env("SANDKIT_HOME", home.path()).output().unwrap();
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
    assert!(printed.trim_end().ends_with("(year % 100 != 0 or year % 400 == 0)"), "{printed}");
}

//! Runs the commands in `tests/commands` here and under bubblewrap, on Debian's bash and GNU tools.
//!
//! `equal.txt` has those that must give the same result, and `refused.txt` those that this backend must refuse by name.
//! Each line of a list is one command, in which `⏎` stands for a line break.

use std::collections::BTreeMap;
use std::path::Path;
use std::time::Duration;

use sandkit_core::{Command, FileKind, GuestPath, Outcome, Registry, Sandbox, Spec};

use crate::common::spawn;

const FOLDER: &str = "/t";
const REFUSAL: &str = "the virtual backend";

/// What a command left behind. Bytes are escaped, so that a failure is readable.
#[derive(Debug, PartialEq)]
struct Effects {
    outcome: Outcome,
    stdout: String,
    has_stderr: bool,
    /// The mode and the content or target of each path.
    files: BTreeMap<String, String>,
}

fn read_data(name: &str) -> String {
    let package = std::env::var("CARGO_MANIFEST_DIR").expect("cargo sets CARGO_MANIFEST_DIR");
    std::fs::read_to_string(Path::new(&package).join("tests/commands").join(name)).unwrap()
}

fn commands_in(list: &str) -> Vec<String> {
    let text = read_data(list);
    let lines = text.lines().filter(|line| !line.is_empty() && !line.starts_with("# "));
    lines.map(str::to_owned).collect()
}

fn bash(script: &str) -> Command {
    Command::new("bash")
        .arg("-c")
        .arg(script)
        .timeout(Duration::from_secs(30))
}

async fn read_tree(sandbox: &Sandbox) -> BTreeMap<String, String> {
    let files = sandbox.files();
    let mut tree = BTreeMap::new();
    let mut folders = vec![GuestPath::from(FOLDER)];
    while let Some(folder) = folders.pop() {
        for entry in files.list(folder.clone()).await.unwrap_or_default() {
            let path = folder.join(entry.path.as_bytes());
            let content = match entry.metadata.kind {
                FileKind::File => files.read(path.clone()).await.unwrap(),
                _ => entry
                    .metadata
                    .link_target
                    .map_or(Vec::new(), |target| target.as_bytes().to_vec()),
            };
            let (kind, mode) = (entry.metadata.kind, entry.metadata.mode);
            let description = format!("{kind:?} {mode:o} {}", content.escape_ascii());
            tree.insert(path.as_bytes().escape_ascii().to_string(), description);
            if kind == FileKind::Folder {
                folders.push(path);
            }
        }
    }
    tree
}

/// A sandbox in which each command starts from the fixture.
struct Bench {
    sandbox: Sandbox,
    /// The fixture's files, if no command has changed them since they were made.
    unchanged_files: Option<BTreeMap<String, String>>,
}

impl Bench {
    fn new(sandbox: Sandbox) -> Self {
        Self {
            sandbox,
            unchanged_files: None,
        }
    }

    /// Runs `line`, and returns its effects and its stderr.
    async fn observe(&mut self, line: &str) -> (Effects, String) {
        let sandbox = &self.sandbox;
        let files_before = match self.unchanged_files.take() {
            Some(files) => files,
            None => {
                let reset = format!(
                    "set -e; rm -rf {FOLDER}; mkdir {FOLDER}; cd {FOLDER}\n{}",
                    read_data("fixture.sh")
                );
                let output = sandbox.exec(bash(&reset)).await.unwrap();
                assert!(output.success(), "{output:?}");
                read_tree(sandbox).await
            }
        };
        let output = sandbox.exec(bash(&line.replace('⏎', "\n")).cwd(FOLDER)).await;
        let output = output.unwrap_or_else(|error| panic!("{line}: {error}"));
        let effects = Effects {
            outcome: output.outcome,
            stdout: output.stdout.escape_ascii().to_string(),
            has_stderr: !output.stderr.is_empty(),
            files: read_tree(sandbox).await,
        };
        // The comparison of files does not see their times.
        self.unchanged_files = Some(files_before).filter(|files| *files == effects.files && !line.contains("touch"));
        (effects, output.stderr_text().into_owned())
    }
}

#[tokio::test]
async fn commands_equal_bash_and_gnu_tools() {
    let image = std::env::var("SANDKIT_TEST_IMAGE").expect("scripts/test sets SANDKIT_TEST_IMAGE");
    let mut registry = Registry::new();
    registry.register(sandkit_bubblewrap::Bubblewrap::new()).unwrap();
    let bubblewrap = registry.open("bubblewrap").await.unwrap();
    let mut reference = Bench::new(bubblewrap.spawn(Spec::image(image)).await.unwrap());
    let mut subject = Bench::new(spawn(Spec::new()).await);

    let commands = commands_in("equal.txt");
    let mut differences = Vec::new();
    for line in &commands {
        let ((mut expected, _), (mut actual, stderr)) = tokio::join!(reference.observe(line), subject.observe(line));
        if expected != actual || stderr.contains(REFUSAL) {
            // Only the files that differ are worth showing.
            let expected_files = expected.files.clone();
            expected.files.retain(|path, file| actual.files.get(path) != Some(file));
            actual.files.retain(|path, file| expected_files.get(path) != Some(file));
            differences.push(format!(
                "$ {line}\n  bubblewrap: {expected:?}\n  virtual: {actual:?}\n  stderr: {stderr:?}"
            ));
        }
    }
    reference.sandbox.teardown().await.unwrap();
    assert!(differences.is_empty(), "\n{}", differences.join("\n"));
    assert!(commands.len() >= 300, "only {} commands were compared", commands.len());
}

/// Each line of `refused.txt` has what the message must name, then ` <= `, and then the command.
#[tokio::test]
async fn other_commands_are_refused_by_name_and_change_no_file() {
    let mut subject = Bench::new(spawn(Spec::new()).await);
    let (fixture, _) = subject.observe("true").await;
    for line in commands_in("refused.txt") {
        let (named, command) = line.split_once(" <= ").unwrap();
        let (effects, stderr) = subject.observe(command).await;
        let names_it = stderr
            .lines()
            .any(|message| message.contains(REFUSAL) && message.contains(named));
        assert!(
            names_it && matches!(effects.outcome, Outcome::Exited(1..)),
            "{command}: {:?}, {stderr}",
            effects.outcome
        );
        assert_eq!(effects.files, fixture.files, "{command}");
    }
}

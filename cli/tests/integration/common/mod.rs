//! Runs the real program in a home of its own.

pub(crate) mod busybox;
pub(crate) mod index;
pub(crate) mod ordinary_user;
pub(crate) mod project;
pub(crate) mod registry;
pub(crate) mod token_registry;

use std::cell::Cell;
use std::io::{BufRead, BufReader, Write};
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Output, Stdio};
use std::time::{Duration, Instant};

pub(crate) const BACKENDS: [&str; 3] = ["bubblewrap", "docker", "gvisor"];

/// Reads an environment variable that `scripts/test` sets.
pub(crate) fn provided(variable: &str) -> String {
    std::env::var(variable).expect("run scripts/test")
}

pub(crate) fn test_image() -> String {
    provided("SANDKIT_TEST_IMAGE")
}

/// What `images/data-analysis` builds.
pub(crate) fn data_image() -> String {
    provided("SANDKIT_TEST_DATA_IMAGE")
}

pub(crate) struct Machine {
    folder: tempfile::TempDir,
    pub(crate) program: PathBuf,
    pub(crate) home: PathBuf,
    has_sandboxes: Cell<bool>,
}

impl Machine {
    pub(crate) fn new() -> Self {
        let folder = tempfile::tempdir().unwrap();
        Self {
            home: folder.path().join("home"),
            folder,
            program: env!("CARGO_BIN_EXE_sandkit").into(),
            has_sandboxes: false.into(),
        }
    }

    pub(crate) fn path(&self, name: impl AsRef<Path>) -> PathBuf {
        self.folder.path().join(name)
    }

    pub(crate) fn write(&self, name: &str, content: impl AsRef<[u8]>) {
        std::fs::create_dir_all(self.path(name).parent().unwrap()).unwrap();
        std::fs::write(self.path(name), content).unwrap();
    }

    pub(crate) fn read(&self, name: &str) -> String {
        std::fs::read_to_string(self.path(name)).unwrap()
    }

    /// `words` are split at spaces. A `script` is added as `-- sh -c SCRIPT`.
    pub(crate) fn command(&self, words: &str, script: Option<&str>) -> Command {
        let mut command = Command::new(&self.program);
        command
            .args(words.split_whitespace())
            .args(script.into_iter().flat_map(|script| ["--", "sh", "-c", script]));
        command
            .current_dir(self.folder.path())
            .env("SANDKIT_HOME", &self.home)
            .env("SANDKIT_BACKEND", "bubblewrap");
        command.env("DOCKER_CONFIG", self.path("docker"));
        command
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .stderr(Stdio::piped());
        command
    }

    pub(crate) fn feed(&self, words: &str, script: Option<&str>, input: &[u8]) -> Output {
        let mut child = self.command(words, script).spawn().unwrap();
        let (mut stdin, input) = (child.stdin.take().unwrap(), input.to_vec());
        std::thread::spawn(move || stdin.write_all(&input));
        child.wait_with_output().unwrap()
    }

    pub(crate) fn run(&self, words: &str, script: Option<&str>) -> Output {
        self.feed(words, script, b"")
    }

    /// The stdout of a run that must succeed.
    pub(crate) fn ok(&self, words: &str, script: Option<&str>) -> String {
        let output = self.run(words, script);
        assert!(output.status.success(), "sandkit {words}: {output:?}");
        String::from_utf8(output.stdout).unwrap()
    }

    pub(crate) fn sandbox_folders(&self) -> usize {
        let count = |backend| {
            self.home
                .join("state")
                .join(backend)
                .read_dir()
                .map_or(0, Iterator::count)
        };
        count("bubblewrap") + count("gvisor") + count("firecracker")
    }

    /// The one line that a run prints.
    pub(crate) fn id(&self, words: &str) -> String {
        self.ok(words, None).trim_end().to_owned()
    }

    /// Starts a sandbox that ends with this machine, and so do its clones.
    pub(crate) fn create(&self, words: &str) -> String {
        self.has_sandboxes.set(true);
        self.id(&format!("create --label {} {words}", self.label()))
    }

    pub(crate) fn listed(&self) -> String {
        String::from_utf8(
            self.run(&format!("ls --backend auto --quiet --label {}", self.label()), None)
                .stdout,
        )
        .unwrap()
    }

    pub(crate) fn label(&self) -> String {
        format!("machine={}", self.folder.path().display())
    }

    /// The stderr of a run that sandkit must refuse.
    pub(crate) fn failure(&self, words: &str) -> String {
        let output = self.run(words, None);
        assert_eq!(output.status.code(), Some(125), "{words}: {output:?}");
        String::from_utf8(output.stderr).unwrap()
    }
}

/// Ends the detached sandboxes that it made, and any of a test that failed.
impl Drop for Machine {
    fn drop(&mut self) {
        if self.has_sandboxes.get() {
            self.run(&format!("rm {}", self.listed()), None);
        }
        if std::thread::panicking() {
            let ids = String::from_utf8_lossy(&self.run("ls --quiet", None).stdout).into_owned();
            self.run(&format!("rm {ids}"), None);
        }
    }
}

/// A `sandkit expose` that runs until it is dropped.
pub(crate) struct Exposed {
    program: Child,
    pub(crate) port: u16,
}

impl Exposed {
    pub(crate) fn start(machine: &Machine, words: &str) -> Self {
        let mut program = machine.command(&format!("expose {words}"), None).spawn().unwrap();
        let mut url = String::new();
        BufReader::new(program.stdout.take().unwrap())
            .read_line(&mut url)
            .unwrap();
        let port = url.trim().strip_prefix("http://127.0.0.1:").unwrap().parse().unwrap();
        Self { program, port }
    }
}

impl Drop for Exposed {
    fn drop(&mut self) {
        self.program.kill().and_then(|()| self.program.wait()).unwrap();
    }
}

/// Polls `condition` for up to a minute.
#[track_caller]
pub(crate) fn wait_until(awaited: &str, mut condition: impl FnMut() -> bool) {
    let started = Instant::now();
    while !condition() {
        assert!(
            started.elapsed() < Duration::from_secs(60),
            "gave up waiting for {awaited}"
        );
        std::thread::sleep(Duration::from_millis(50));
    }
}

pub(crate) fn json(text: impl AsRef<[u8]>) -> serde_json::Value {
    serde_json::from_slice(text.as_ref()).unwrap()
}

/// The stdout of a shell line on the host, run in the machine's folder with its Docker login.
pub(crate) fn host(machine: &Machine, line: &str) -> String {
    let mut shell = Command::new("sh");
    shell
        .args(["-ec", line])
        .current_dir(machine.path(""))
        .env("DOCKER_CONFIG", machine.path("docker"));
    let output = shell
        .env("SANDKIT_HOME", &machine.home)
        .env("SANDKIT", &machine.program)
        .output()
        .unwrap();
    assert!(output.status.success(), "{line}: {output:?}");
    String::from_utf8(output.stdout).unwrap()
}

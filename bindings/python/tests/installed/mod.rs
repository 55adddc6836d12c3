//! The package as pip would install it, with the native module that cargo has just built.
//!
//! maturin would compile every crate a second time, with other features. `scripts/test-install` tests a real wheel.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use tempfile::TempDir;

const PACKAGE: &str = env!("CARGO_MANIFEST_DIR");

/// The folder `site` for `PYTHONPATH`, and a sandkit home, in a temporary folder.
pub(crate) struct Installed {
    folder: TempDir,
    /// The Python that has Inspect, Harbor and the tools.
    prefix: PathBuf,
}

impl Installed {
    pub(crate) fn new(prefix: PathBuf) -> Self {
        let installed = Self {
            folder: tempfile::Builder::new()
                .prefix("py")
                .tempdir()
                .expect("a temporary folder"),
            prefix,
        };
        let site = installed.site();
        fs::create_dir(&site).expect("a new folder");
        run(Command::new("cp")
            .args(["-R", "python/sandkit"])
            .arg(&site)
            .current_dir(PACKAGE));
        let this_program = std::env::current_exe().expect("this program's path");
        let module = this_program.with_file_name("libsandkit_native.so");
        fs::copy(module, site.join("sandkit/_native.abi3.so"))
            .expect("the module, which cargo puts beside this program");
        let mut write_metadata = installed.command("maturin");
        run(write_metadata
            .args(["pep517", "write-dist-info", "--metadata-directory"])
            .arg(site));
        installed
    }

    /// One of the Python's programs, in the package's folder. It sees the package, and neither harness calls home.
    pub(crate) fn command(&self, program: &str) -> Command {
        let programs = self.prefix.join("bin");
        let inherited = std::env::var_os("PATH").unwrap_or_default();
        let path = std::env::join_paths([programs].into_iter().chain(std::env::split_paths(&inherited)));
        let mut command = Command::new(program);
        command
            .current_dir(PACKAGE)
            .env("PATH", path.expect("a valid PATH"))
            .env("PYTHONPATH", self.site())
            .env("PYTHONDONTWRITEBYTECODE", "1")
            .env("SANDKIT_HOME", self.path().join("home"))
            .env("SANDKIT_NETWORK", "none")
            .env("XDG_DATA_HOME", self.path().join("data"))
            .env("XDG_CACHE_HOME", self.path().join("cache"))
            .env("HARBOR_TELEMETRY", "off")
            .env("LITELLM_LOCAL_MODEL_COST_MAP", "True");
        command
    }

    pub(crate) fn path(&self) -> &Path {
        self.folder.path()
    }

    fn site(&self) -> PathBuf {
        self.path().join("site")
    }
}

/// Runs `command` with this program's stdout and stderr, and panics if it fails.
pub(crate) fn run(command: &mut Command) {
    let status = command.status().unwrap_or_else(|error| panic!("{command:?}: {error}"));
    assert!(status.success(), "{command:?}: {status}");
}

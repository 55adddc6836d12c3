//! Builds sandkit-guest as a static program, which this crate embeds.
//!
//! A nested cargo does the build, because one build cannot give a single crate its own linker flags and profile.
//! The nested cargo is always offline. sandkit-guest is also an ordinary dependency of this crate, so the outer cargo
//! has downloaded the sources.

use std::error::Error;
use std::hash::{DefaultHasher, Hasher};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs};

type Result<T> = std::result::Result<T, Box<dyn Error>>;

/// Names a static build of sandkit-guest to embed instead.
const PREBUILT: &str = "SANDKIT_GUEST_PREBUILT";
/// The wrap of `epoll_ctl` is for gVisor's save and restore: see sandkit-agent's `compat` module.
const RUSTFLAGS: [&str; 3] = [
    "-Ctarget-feature=+crt-static",
    "-Crelocation-model=static",
    "-Clink-arg=-Wl,--wrap=epoll_ctl",
];

fn main() -> Result<()> {
    println!("cargo::rerun-if-env-changed={PREBUILT}");
    println!("cargo::rerun-if-env-changed=DOCS_RS");
    let out_dir = PathBuf::from(env::var("OUT_DIR")?);
    let program = if let Some(path) = env::var_os(PREBUILT) {
        println!("cargo::rerun-if-changed={}", path.display());
        read(path.as_ref())?
    } else if env::var("CARGO_CFG_TARGET_OS")? == "linux" && env::var_os("DOCS_RS").is_none() {
        NestedBuild::prepare(out_dir.join("guest"))?.run()?
    } else {
        // Documentation needs no agent. On another system, a backend that needs one says how to supply it.
        Vec::new()
    };
    let mut hasher = DefaultHasher::new();
    hasher.write(&program);
    println!("cargo::rustc-env=SANDKIT_GUEST_HASH={:016x}", hasher.finish());
    Ok(fs::write(out_dir.join("sandkit-guest"), program)?)
}

fn read(path: &Path) -> Result<Vec<u8>> {
    Ok(fs::read(path).map_err(|cause| format!("cannot read {}: {cause}", path.display()))?)
}

/// A generated package whose only dependency is sandkit-guest.
struct NestedBuild {
    package: PathBuf,
    guest_source: PathBuf,
    cargo: PathBuf,
    target: String,
}

impl NestedBuild {
    fn prepare(package: PathBuf) -> Result<Self> {
        let guest_source = PathBuf::from(env::var("DEP_SANDKIT_GUEST_SOURCE")?);
        let main = "fn main() -> std::process::ExitCode { sandkit_guest::main() }";
        fs::create_dir_all(&package)?;
        fs::write(package.join("main.rs"), main)?;
        fs::write(package.join("Cargo.toml"), manifest(&guest_source))?;
        Ok(Self {
            package,
            guest_source,
            cargo: env::var("CARGO")?.into(),
            target: env::var("TARGET")?,
        })
    }

    /// Builds the program, and returns its bytes.
    fn run(&self) -> Result<Vec<u8>> {
        let config_folder = self.resolve_dependencies()?;
        let output = self.cargo("build", config_folder).arg("--release").output()?;
        if !output.status.success() {
            eprintln!("{}", String::from_utf8_lossy(&output.stderr));
            let fix = format!("It needs a static C library (libc6-dev, glibc-static), or set {PREBUILT}");
            return Err(format!("cannot build the guest agent. {fix}").into());
        }
        let program = self.package.join("target").join(&self.target).join("release/guest");
        self.watch_sources(&program.with_extension("d"))?;
        read(&program)
    }

    /// Chooses the dependencies' versions, and returns the folder in which cargo must run to find their sources.
    fn resolve_dependencies(&self) -> Result<&Path> {
        // A published package holds its own lock file. In a checkout, the workspace's governs.
        let shipped_locks = ["Cargo.lock", "../../Cargo.lock"].map(|name| self.guest_source.join(name));
        let shipped_lock = shipped_locks.iter().find(|path| path.exists());
        let shipped_lock = shipped_lock.ok_or("the package sandkit-guest has no lock file")?;
        println!("cargo::rerun-if-changed={}", shipped_lock.display());

        let lock = self.package.join("Cargo.lock");
        fs::write(&lock, read(shipped_lock)?)?;
        if let Ok(config_folder) = self.find_sources() {
            return Ok(config_folder);
        }
        // The outer build has its own lock file, and has downloaded only the versions in that one.
        println!("cargo::warning=the guest agent's locked dependencies are not downloaded; using those that are");
        fs::remove_file(&lock)?;
        self.find_sources()
    }

    /// Returns a folder from which cargo finds every dependency offline.
    ///
    /// Cargo reads `.cargo/config.toml` above its working folder. A project's mirror or vendored sources are named
    /// there, and the project holds either the target folder or the vendored copy of sandkit-guest.
    fn find_sources(&self) -> Result<&Path> {
        let mut stderr = Vec::new();
        for config_folder in [&self.package, &self.guest_source] {
            let output = self.cargo("tree", config_folder).output()?;
            if output.status.success() {
                return Ok(config_folder);
            }
            stderr = output.stderr;
        }
        eprintln!("{}", String::from_utf8_lossy(&stderr));
        Err(format!("the guest agent's dependencies are not downloaded. Run `cargo fetch`, or set {PREBUILT}").into())
    }

    /// Has the outer cargo rerun this script when a file in the nested cargo's dep-info file changes, or its manifest.
    fn watch_sources(&self, dep_info: &Path) -> Result<()> {
        let rule = fs::read_to_string(dep_info)?;
        let (_, sources) = rule.split_once(": ").ok_or("the dep-info file holds no rule")?;
        // Spaces separate the paths, and a backslash escapes a space within a path.
        for source in sources.replace("\\ ", "\0").split_whitespace() {
            let source = source.replace('\0', " ");
            if Path::new(&source).starts_with(&self.package) {
                continue;
            }
            println!("cargo::rerun-if-changed={source}");
            if let Some(package) = source.strip_suffix("/src/lib.rs") {
                println!("cargo::rerun-if-changed={package}/Cargo.toml");
            }
        }
        Ok(())
    }

    fn cargo(&self, subcommand: &str, config_folder: &Path) -> Command {
        let mut cargo = Command::new(&self.cargo);
        cargo.current_dir(config_folder).args([subcommand, "--offline"]);
        cargo.arg("--manifest-path").arg(self.package.join("Cargo.toml"));
        // An explicit target keeps the static flags away from procedural macros.
        cargo.args(["--target", &self.target]);
        cargo.env("CARGO_ENCODED_RUSTFLAGS", RUSTFLAGS.join("\x1f"));
        cargo.env("CARGO_TARGET_DIR", self.package.join("target"));
        cargo.env("CARGO_BUILD_BUILD_DIR", self.package.join("target"));
        cargo.env_remove("CARGO_BUILD_DEP_INFO_BASEDIR");
        cargo.env_remove("RUSTC_WORKSPACE_WRAPPER");
        cargo
    }
}

fn manifest(guest_source: &Path) -> String {
    format!(
        r#"[workspace]
[package]
name = "guest"
edition = "2024"
[[bin]]
name = "guest"
path = "main.rs"
[dependencies]
sandkit-guest = {{ path = {guest_source:?} }}
[profile.release]
opt-level = "s"
lto = true
panic = "abort"
strip = true
"#
    )
}

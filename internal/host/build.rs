//! Builds sandkit-guest and sandkit-router as static programs, which this crate embeds in compressed form.
//!
//! A nested cargo does each build, because one build cannot give a single crate its own linker flags and profile.
//! The nested cargo is always offline. Both crates are also ordinary dependencies of this crate, so the outer cargo
//! has downloaded the sources.

use std::error::Error;
use std::hash::{DefaultHasher, Hasher};
use std::io::Write;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs};

use flate2::Compression;
use flate2::write::DeflateEncoder;

type Result<T> = std::result::Result<T, Box<dyn Error>>;

/// Names a static build of sandkit-guest to embed instead. There is then no router.
const PREBUILT: &str = "SANDKIT_GUEST_PREBUILT";
const RUSTFLAGS: &str = "-Ctarget-feature=+crt-static\x1f-Crelocation-model=static";
/// As much of an ELF header as tells the architecture.
const ELF_START_BYTES: usize = 20;

/// A crate that becomes a static program.
struct Program {
    /// The crate's name, after `sandkit-`.
    name: &'static str,
    /// Whether to optimise at link time, which is slow. Every sandbox maps the guest, so its size counts.
    lto: bool,
    /// Flags for the last step alone, so that both programs share what their builds compile for the host.
    link_flags: &'static [&'static str],
}

const GUEST: Program = Program {
    name: "guest",
    lto: true,
    // The wrap of `epoll_ctl` is for gVisor's save and restore: see sandkit-agent's `compat` module.
    link_flags: &["-Clink-arg=-Wl,--wrap=epoll_ctl"],
};
const ROUTER: Program = Program {
    name: "router",
    lto: false,
    link_flags: &[],
};

fn main() -> Result<()> {
    println!("cargo::rerun-if-env-changed={PREBUILT}");
    println!("cargo::rerun-if-env-changed=DOCS_RS");
    let out_dir = PathBuf::from(env::var("OUT_DIR")?);
    let (guest, router) = if let Some(path) = env::var_os(PREBUILT) {
        println!("cargo::rerun-if-changed={}", path.display());
        (read(path.as_ref())?, Vec::new())
    } else if env::var("CARGO_CFG_TARGET_OS")? == "linux" && env::var_os("DOCS_RS").is_none() {
        let build = |program| NestedBuild::prepare(program, &out_dir)?.run();
        (build(&GUEST)?, build(&ROUTER)?)
    } else {
        // Documentation needs no agent. On another system, a backend that needs one says how to supply it.
        (Vec::new(), Vec::new())
    };
    embed(&GUEST, &guest, &out_dir)?;
    embed(&ROUTER, &router, &out_dir)
}

/// Writes the program for `include_bytes!`, and the Rust expression that describes it for `include!`.
fn embed(program: &Program, bytes: &[u8], out_dir: &Path) -> Result<()> {
    let name = program.name;
    let mut encoder = DeflateEncoder::new(Vec::new(), Compression::default());
    encoder.write_all(bytes)?;
    fs::write(out_dir.join(format!("{name}.deflate")), encoder.finish()?)?;
    let mut hasher = DefaultHasher::new();
    hasher.write(bytes);
    let expression = format!(
        r#"StaticProgram {{
    name: "{name}",
    hash: "{:016x}",
    size: {},
    start: &{:?},
    compressed: include_bytes!("{name}.deflate"),
}}"#,
        hasher.finish(),
        bytes.len(),
        &bytes[..bytes.len().min(ELF_START_BYTES)],
    );
    Ok(fs::write(out_dir.join(format!("{name}.rs")), expression)?)
}

fn read(path: &Path) -> Result<Vec<u8>> {
    Ok(fs::read(path).map_err(|cause| format!("cannot read {}: {cause}", path.display()))?)
}

/// A generated package whose only dependency is one program's crate.
struct NestedBuild {
    program: &'static Program,
    package: PathBuf,
    target_folder: PathBuf,
    source: PathBuf,
    cargo: PathBuf,
    target: String,
}

impl NestedBuild {
    fn prepare(program: &'static Program, out_dir: &Path) -> Result<Self> {
        let name = program.name;
        let source = PathBuf::from(env::var(format!("DEP_SANDKIT_{}_SOURCE", name.to_uppercase()))?);
        let package = out_dir.join(name);
        let main = format!("fn main() -> std::process::ExitCode {{ sandkit_{name}::main() }}");
        fs::create_dir_all(&package)?;
        // A newer file would have cargo link the program again.
        if fs::read_to_string(package.join("main.rs")).ok().as_ref() != Some(&main) {
            fs::write(package.join("main.rs"), main)?;
        }
        fs::write(package.join("Cargo.toml"), manifest(program, &source))?;
        Ok(Self {
            program,
            package,
            target_folder: out_dir.join("target"),
            source,
            cargo: env::var("CARGO")?.into(),
            target: env::var("TARGET")?,
        })
    }

    /// Builds the program, and returns its bytes.
    fn run(&self) -> Result<Vec<u8>> {
        let name = self.program.name;
        let config_folder = self.resolve_dependencies()?;
        let mut build = self.cargo("rustc", config_folder);
        let output = build.args(["--release", "--"]).args(self.program.link_flags).output()?;
        if !output.status.success() {
            eprintln!("{}", String::from_utf8_lossy(&output.stderr));
            let fix = format!("It needs a static C library (libc6-dev, glibc-static), or set {PREBUILT}");
            return Err(format!("cannot build sandkit-{name} as a static program. {fix}").into());
        }
        let program = self.target_folder.join(&self.target).join("release").join(name);
        self.watch_sources(&program.with_extension("d"))?;
        read(&program)
    }

    /// Chooses the dependencies' versions, and returns the folder in which cargo must run to find their sources.
    fn resolve_dependencies(&self) -> Result<&Path> {
        // A published package holds its own lock file. In a checkout, the workspace's governs.
        let shipped_locks = ["Cargo.lock", "../../Cargo.lock"].map(|name| self.source.join(name));
        let shipped_lock = shipped_locks.iter().find(|path| path.exists());
        let shipped_lock = shipped_lock.ok_or("a static program's package has no lock file")?;
        println!("cargo::rerun-if-changed={}", shipped_lock.display());

        let lock = self.package.join("Cargo.lock");
        fs::write(&lock, read(shipped_lock)?)?;
        if let Ok(config_folder) = self.find_sources() {
            return Ok(config_folder);
        }
        // The outer build has its own lock file, and has downloaded only the versions in that one.
        println!("cargo::warning=a static program's locked dependencies are not downloaded; using those that are");
        fs::remove_file(&lock)?;
        self.find_sources()
    }

    /// Returns a folder from which cargo finds every dependency offline.
    ///
    /// Cargo reads `.cargo/config.toml` above its working folder. A project's mirror or vendored sources are named
    /// there, and the project holds either the target folder or the vendored copy of the crate.
    fn find_sources(&self) -> Result<&Path> {
        let mut stderr = Vec::new();
        for config_folder in [&self.package, &self.source] {
            let output = self.cargo("tree", config_folder).output()?;
            if output.status.success() {
                return Ok(config_folder);
            }
            stderr = output.stderr;
        }
        eprintln!("{}", String::from_utf8_lossy(&stderr));
        Err(format!("a static program's dependencies are not downloaded. Run `cargo fetch`, or set {PREBUILT}").into())
    }

    /// Has the outer cargo rerun this script when a file in the nested cargo's dep-info file changes, or its manifest.
    fn watch_sources(&self, dep_info: &Path) -> Result<()> {
        let rule = fs::read_to_string(dep_info)?;
        let (_, sources) = rule.split_once(": ").ok_or("the dep-info file holds no rule")?;
        // Spaces separate the paths, and a backslash escapes a space within a path.
        for source in sources.replace("\\ ", "\0").split_whitespace() {
            let source = source.replace('\0', " ");
            if Path::new(&source).starts_with(&self.package) || Path::new(&source).starts_with(&self.target_folder) {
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
        cargo.env("CARGO_ENCODED_RUSTFLAGS", RUSTFLAGS);
        cargo.env("CARGO_TARGET_DIR", &self.target_folder);
        cargo.env("CARGO_BUILD_BUILD_DIR", &self.target_folder);
        cargo.env_remove("CARGO_BUILD_DEP_INFO_BASEDIR");
        cargo.env_remove("RUSTC_WORKSPACE_WRAPPER");
        cargo
    }
}

fn manifest(Program { name, lto, .. }: &Program, source: &Path) -> String {
    format!(
        r#"[workspace]
[package]
name = "{name}"
edition = "2024"
[[bin]]
name = "{name}"
path = "main.rs"
[dependencies]
sandkit-{name} = {{ path = {source:?} }}
[profile.release]
opt-level = "s"
lto = {lto}
panic = "abort"
strip = true
"#
    )
}

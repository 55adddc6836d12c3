//! Builds sandkit-guest as a static program, to be embedded.
//!
//! A second cargo does it, because one build cannot give a single crate its own linker flags and
//! profile. The guest is an ordinary dependency too, so all that it needs is downloaded already.

use std::error::Error;
use std::hash::{DefaultHasher, Hasher};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs};

/// Names a static build of the guest to embed instead.
const PREBUILT: &str = "SANDKIT_GUEST_PREBUILT";

fn main() -> Result<(), Box<dyn Error>> {
    println!("cargo::rerun-if-env-changed={PREBUILT}");
    let out = PathBuf::from(env::var("OUT_DIR")?);
    let read = |path: &Path| fs::read(path).map_err(|cause| format!("cannot read {}: {cause}", path.display()));
    let program = match env::var_os(PREBUILT) {
        Some(path) => {
            println!("cargo::rerun-if-changed={}", path.display());
            read(path.as_ref())?
        }
        None if env::var("CARGO_CFG_TARGET_OS")? == "linux" => read(&build(&out.join("guest"))?)?,
        // The backends that need no agent must build here. The others say how to get one when they are opened.
        None => Vec::new(),
    };
    let mut hasher = DefaultHasher::new();
    hasher.write(&program);
    println!("cargo::rustc-env=SANDKIT_GUEST_HASH={:016x}", hasher.finish());
    Ok(fs::write(out.join("sandkit-guest"), program)?)
}

fn build(folder: &Path) -> Result<PathBuf, Box<dyn Error>> {
    let source = PathBuf::from(env::var("DEP_SANDKIT_GUEST_SOURCE")?);
    for input in [".", "../agent", "../keeper", "../linux", "../protocol", "../support"] {
        println!("cargo::rerun-if-changed={}", source.join(input).display());
    }
    let target = env::var("TARGET")?;
    fs::create_dir_all(folder)?;
    fs::write(
        folder.join("main.rs"),
        "fn main() -> std::process::ExitCode { sandkit_guest::main() }",
    )?;
    fs::write(folder.join("Cargo.toml"), manifest(&source))?;

    // First with the versions that the workspace pins, then with whichever are at hand.
    let (pinned, lock) = (source.join("../../Cargo.lock"), folder.join("Cargo.lock"));
    let mut complaint = Vec::new();
    for (use_pinned, offline) in [(true, true), (false, true), (false, false)] {
        if !use_pinned {
            fs::remove_file(&lock).ok();
        } else if fs::read(&pinned)
            .and_then(|versions| fs::write(&lock, versions))
            .is_err()
        {
            continue;
        }
        let output = cargo(folder, &target)?.args(offline.then_some("--offline")).output()?;
        if output.status.success() {
            return Ok(folder.join("target").join(target).join("release/guest"));
        }
        complaint = output.stderr;
        if String::from_utf8_lossy(&complaint).contains("could not compile") {
            break;
        }
    }
    eprintln!("{}", String::from_utf8_lossy(&complaint));
    Err(format!(
        "cannot build the guest agent. It needs a static C library (libc6-dev, glibc-static), or set {PREBUILT}"
    )
    .into())
}

fn manifest(source: &Path) -> String {
    format!(
        r#"[workspace]
[package]
name = "guest"
edition = "2024"
[[bin]]
name = "guest"
path = "main.rs"
[dependencies]
sandkit-guest = {{ path = {source:?} }}
[profile.release]
opt-level = "s"
lto = true
panic = "abort"
strip = true
"#
    )
}

fn cargo(folder: &Path, target: &str) -> Result<Command, env::VarError> {
    let mut cargo = Command::new(env::var("CARGO")?);
    // An explicit target keeps the static flag away from procedural macros.
    cargo
        .current_dir(folder)
        .args(["build", "--release", "--target-dir", "target", "--target", target]);
    let flags = [
        "-Ctarget-feature=+crt-static",
        "-Crelocation-model=static",
        "-Clink-arg=-Wl,--wrap=epoll_ctl",
    ];
    cargo.env("CARGO_ENCODED_RUSTFLAGS", flags.join("\x1f"));
    cargo.env("CARGO_BUILD_BUILD_DIR", folder.join("target"));
    cargo.env_remove("RUSTC_WORKSPACE_WRAPPER");
    Ok(cargo)
}

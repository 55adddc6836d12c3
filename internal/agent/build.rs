//! Builds the library in `preload/`, which `src/compat/preload.rs` embeds for old versions of gVisor.

use std::env::var;
use std::error::Error;
use std::process::Command;

const PRELOAD: &str = "preload/stat.rs";

fn main() -> Result<(), Box<dyn Error>> {
    println!("cargo::rerun-if-changed={PRELOAD}");
    if var("CARGO_CFG_TARGET_OS")? != "linux" || var("CARGO_FEATURE_PROGRAM").is_err() {
        return Ok(());
    }
    let mut rustc = Command::new(var("RUSTC")?);
    rustc.args([
        PRELOAD,
        "--edition=2024",
        "--crate-type=cdylib",
        "-Dwarnings",
        "--target",
        &var("TARGET")?,
    ]);
    rustc.args([
        "-Copt-level=s",
        "-Cpanic=abort",
        "-Cstrip=symbols",
        "-Ctarget-feature=-crt-static",
    ]);
    // Every program loads the library, and each mapping costs that gVisor a few page faults.
    rustc.args(["-Crelro-level=off", "-Clink-arg=-Wl,-z,noseparate-code"]);
    // The library must name no C library, since it is loaded beside whichever one the image has.
    rustc.args(["-Clink-arg=-nostdlib", "-o", &format!("{}/stat.so", var("OUT_DIR")?)]);
    rustc.args(var("RUSTC_LINKER").map(|linker| format!("-Clinker={linker}")));
    // `--no-rosegment` saves one more mapping. Not every linker knows it, so a failed build is repeated without it.
    let portable_args: Vec<_> = rustc.get_args().map(ToOwned::to_owned).collect();
    let is_built = rustc.arg("-Clink-arg=-Wl,--no-rosegment").output()?.status.success()
        || Command::new(var("RUSTC")?).args(portable_args).status()?.success();
    if is_built {
        Ok(())
    } else {
        Err(format!("cannot build {PRELOAD}").into())
    }
}

//! Builds the library in `preload/`, and tells dependent build scripts where this source is.

use std::env::var;
use std::error::Error;
use std::process::Command;

const PRELOAD: &str = "preload/stat.rs";

fn main() -> Result<(), Box<dyn Error>> {
    println!("cargo::metadata=source={}", var("CARGO_MANIFEST_DIR")?);
    println!("cargo::rerun-if-changed={PRELOAD}");
    if var("CARGO_CFG_TARGET_OS")? != "linux" {
        return Ok(());
    }
    let mut rustc = Command::new(var("RUSTC")?);
    rustc.args([PRELOAD, "--edition=2024", "--crate-type=cdylib", "-Dwarnings", "--target", &var("TARGET")?]);
    rustc.args(["-Copt-level=s", "-Cpanic=abort", "-Cstrip=symbols", "-Ctarget-feature=-crt-static"]);
    // It must name no C library, since it is loaded beside whichever the image has.
    rustc.args(["-Clink-arg=-nostdlib", "-o", &format!("{}/stat.so", var("OUT_DIR")?)]);
    rustc.args(var("RUSTC_LINKER").map(|linker| format!("-Clinker={linker}")));
    if rustc.status()?.success() { Ok(()) } else { Err(format!("cannot build {PRELOAD}").into()) }
}

//! Tells the build script of sandkit-host where this source is.

fn main() -> Result<(), std::env::VarError> {
    println!("cargo::metadata=source={}", std::env::var("CARGO_MANIFEST_DIR")?);
    println!("cargo::rerun-if-changed=build.rs");
    Ok(())
}

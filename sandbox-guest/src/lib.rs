//! sandkit's one static program, and the protocols that it speaks.
//!
//! Inside a sandbox the program is the *agent*, which runs commands and serves files. On the host
//! it is the *keeper*, which owns a launched sandbox. One program serves both, so that a library
//! user has nothing to install.
//!
//! This crate is internal to sandkit: any release may change it.

pub mod accounts;
pub mod boot;
pub mod layer;
pub mod machine;
pub mod plan;
pub mod pod;
pub mod wire;

#[cfg(target_os = "linux")]
mod agent;
#[cfg(target_os = "linux")]
mod keeper;
#[cfg(target_os = "linux")]
mod os;

/// Runs the role that the first argument names.
#[cfg(target_os = "linux")]
pub fn main() -> std::process::ExitCode {
    let mut args = std::env::args_os().skip(1);
    let role = args.next().unwrap_or_default();
    let args: Vec<_> = args.collect();
    let done = match role.to_str() {
        // Every process of the agent shows this word, so it is none that a workload would `pkill`.
        Some("kept") => agent::kept::run(),
        Some("tunnelled") => agent::tunnelled::run(),
        Some("machine") => agent::machine::run(),
        Some("resident") => agent::resident::run(),
        Some("relay") => agent::resident::relay(),
        Some("tethered") => agent::tethered::run(),
        Some("offline") => os::interfaces::lower_all(),
        Some("describe") => pod::describe_image(),
        Some("keeper") => keeper::run(),
        Some("sweep") => keeper::sweep(&args),
        Some("root") => keeper::prepare_root_and_exec(&args),
        Some("layer") => layer::run(),
        _ => Err(std::io::Error::other("this program is started by sandkit, not by hand")),
    };
    match done {
        Ok(()) => std::process::ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("sandkit {}: {error}", role.display());
            std::process::ExitCode::FAILURE
        }
    }
}

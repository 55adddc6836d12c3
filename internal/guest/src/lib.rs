//! sandkit's one static program.
//!
//! Inside a sandbox the program is the *agent*, which runs commands and serves files. On the host
//! it is the *keeper*, which starts and removes a sandbox. One program serves both, so that a library
//! user has nothing to install.
//!
//! This crate is internal to sandkit: any release may change it.

#![cfg(all(feature = "program", target_os = "linux"))]

use sandkit_protocol::Role;

/// Runs the role that the first argument names.
pub fn main() -> std::process::ExitCode {
    let mut args = std::env::args_os().skip(1);
    let role = args.next().unwrap_or_default();
    let args: Vec<_> = args.collect();
    let done = match role.to_str().and_then(Role::from_argument) {
        Some(Role::HandoverAgent) => sandkit_agent::handover::run(),
        Some(Role::TunnelAgent) => sandkit_agent::tunnel::run(),
        Some(Role::VmAgent) => sandkit_agent::vm::run(),
        Some(Role::ContainerAgent) => sandkit_agent::container::run(),
        Some(Role::PodAgent) => sandkit_agent::pod::run(),
        Some(Role::Relay) => sandkit_agent::container::relay(),
        Some(Role::DisableNetwork) => sandkit_linux::interfaces::disable_all(),
        Some(Role::CreateLink) => sandkit_linux::link::create_veth_pair(),
        Some(Role::DescribeImage) => sandkit_agent::describe_image::run(),
        Some(Role::DescribeContainer) => sandkit_agent::describe_image::print(),
        Some(Role::Keeper) => sandkit_keeper::server::run(),
        Some(Role::Sweep) => sandkit_keeper::server::sweep(&args),
        Some(Role::PrepareRoot) => sandkit_keeper::server::prepare_root_and_exec(&args),
        Some(Role::ReadLayer) => sandkit_linux::layer::run(),
        Some(Role::InNamespace) => sandkit_linux::namespace_job::run(),
        Some(Role::CheckCapabilities) => sandkit_linux::check_capabilities(),
        None => Err(std::io::Error::other("this program is started by sandkit, not by hand")),
    };
    match done {
        Ok(()) => std::process::ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("sandkit {}: {error}", role.display());
            std::process::ExitCode::FAILURE
        }
    }
}

//! The `sandkit` program: parses arguments, calls the library and prints.
//!
//! [`main`] parses the command line ([`args`]), starts [`logging`] and calls [`dispatch`], which has one function for
//! each command. Every such function returns the program's exit code. The commands share these modules:
//!
//! - [`backends`] opens the backend that the user chose, and [`features`] refuses what this build leaves out.
//! - [`resolve`] finds the sandbox that a name or the start of an id means, and [`names`] keeps names unique.
//! - [`config`] builds a `Spec` from a [`spec_file`] and flags, and [`checkout`] spawns that spec, in a workspace if asked.
//! - [`exec`] connects a command in a sandbox to this program's [`streams`] and [`terminal`].
//! - [`mod@print`] and [`progress`] write for the user, and [`signals`] handles Ctrl-C.
//!
//! The program is a library only so that the Python package can carry it. Any release may change this library.

#![allow(rustdoc::private_intra_doc_links, reason = "only contributors read this page")]

mod args;
mod backends;
#[cfg(feature = "bench")]
mod bench;
mod build;
mod caveats;
#[cfg_attr(not(feature = "workspaces"), path = "checkout_disabled.rs")]
mod checkout;
mod config;
#[cfg(feature = "conformance")]
mod conformance;
mod copy;
mod disk_usage;
mod docker_hints;
mod doctor;
mod entrypoint;
mod exec;
mod features;
mod holder;
mod images;
#[cfg(all(feature = "firecracker", target_os = "linux"))]
mod kernel;
mod label_filter;
mod lifecycle;
mod log;
mod logging;
#[cfg(feature = "mcp")]
mod mcp;
mod names;
mod print;
mod progress;
mod remove;
mod resolve;
mod run;
#[cfg(feature = "serve")]
mod serve;
mod signals;
mod snapshots;
mod spec_check;
mod spec_file;
mod streams;
mod terminal;
mod up;
mod values;
mod variables;
mod volumes;
#[cfg(feature = "workspaces")]
mod workspaces;

use args::{Action, Cli};
use backends::BackendChoice;
use clap::{CommandFactory, Parser};
use sandkit::{Error, Result};
use sandkit_support::invocation;
use signals::unless_interrupted;
use tokio::runtime::Builder;
use tracing::level_filters::LevelFilter;

/// The exit code for a failure of sandkit itself, as `timeout` and `docker run` number it.
const OWN_FAILURE: u8 = 125;

/// Runs the command line of this process, and returns the exit code.
#[doc(hidden)]
pub fn main() -> u8 {
    // The parser of `--from` looks backends up by name, so a backend that this build leaves out must already have a
    // placeholder in the registry.
    features::register_placeholder_backends();
    let cli = match Cli::try_parse_from(invocation::command_line()) {
        Ok(cli) => cli,
        Err(error_or_help) => {
            error_or_help.print().ok();
            if let Some(hint) = docker_hints::hint_for(&error_or_help) {
                print::note(hint);
            }
            // Clap's own exit code, 2, could be taken for the exit code of the command in the sandbox.
            return if error_or_help.use_stderr() { OWN_FAILURE } else { 0 };
        }
    };
    run_to_completion(cli).unwrap_or_else(|error| {
        print::note(error);
        OWN_FAILURE
    })
}

/// Starts the diagnostic log if `SANDKIT_LOG` asks for one, for a process that never calls [`main`].
#[doc(hidden)]
pub fn log_if_asked() -> Result<()> {
    logging::init(LevelFilter::OFF)
}

fn run_to_completion(cli: Cli) -> Result<u8> {
    let is_server = matches!(cli.action, Action::Serve(_) | Action::Mcp(_));
    // These listings warn of what is too damaged to be listed.
    let is_listing = matches!(cli.action, Action::Ls(_) | Action::Snapshots(_));
    let default_log_level = if cli.verbose {
        LevelFilter::DEBUG
    } else if is_server || is_listing {
        LevelFilter::WARN
    } else {
        LevelFilter::OFF
    };
    logging::init(default_log_level)?;

    // A single-threaded runtime starts soonest, and only a server has work for more threads.
    let mut builder = if is_server {
        Builder::new_multi_thread()
    } else {
        Builder::new_current_thread()
    };
    let runtime = builder
        .enable_all()
        .build()
        .map_err(|cause| Error::io("cannot start", cause))?;
    let code = runtime.block_on(dispatch(&BackendChoice::new(cli.backend), cli.action));
    signals::shut_down(runtime);
    code
}

async fn dispatch(choice: &BackendChoice, action: Action) -> Result<u8> {
    match action {
        Action::Run(args) => run::run(choice, args).await,
        Action::Create(args) => unless_interrupted(lifecycle::create(choice, args)).await,
        Action::Exec(args) => unless_interrupted(run::exec(choice, args)).await,
        Action::Cp(args) => unless_interrupted(copy::cp(choice, args)).await,
        Action::Ls(args) => lifecycle::ls(choice, args).await,
        Action::Rm(args) => remove::rm(choice, args).await,
        Action::Df(format) => disk_usage::df(choice, &format).await,
        Action::Build(args) => unless_interrupted(build::build(choice, args)).await,
        Action::Up(args) => up::up(choice, args).await,
        Action::Down(args) => up::down(choice, args).await,
        Action::Volumes(args) => unless_interrupted(volumes::volumes(choice, args)).await,
        Action::Gc(format) => lifecycle::gc(choice, &format).await,
        Action::Stop { sandboxes, keep_memory } => {
            unless_interrupted(lifecycle::stop(choice, &sandboxes, keep_memory)).await
        }
        Action::Start { sandboxes, files_only } => {
            unless_interrupted(lifecycle::start(choice, &sandboxes, files_only)).await
        }
        Action::Pause(sandboxes) => lifecycle::pause(choice, &sandboxes).await,
        Action::Resume(sandboxes) => lifecycle::resume(choice, &sandboxes).await,
        Action::Snapshot(args) => unless_interrupted(snapshots::snapshot(choice, args)).await,
        Action::Snapshots(args) => snapshots::snapshots(choice, args).await,
        Action::Restore(args) => unless_interrupted(snapshots::restore(choice, args)).await,
        Action::Commit(args) => unless_interrupted(snapshots::commit(choice, args)).await,
        Action::Fork(args) => unless_interrupted(snapshots::fork(choice, args)).await,
        Action::Export(args) => unless_interrupted(snapshots::export(choice, args)).await,
        Action::Migrate(args) => unless_interrupted(snapshots::migrate(choice, args)).await,
        Action::Diff(args) => snapshots::diff(choice, args).await,
        Action::Log(args) => log::log(choice, args).await,
        Action::Images(args) => unless_interrupted(images::images(choice, args)).await,
        Action::Expose(args) => unless_interrupted(lifecycle::expose(choice, args)).await,
        #[cfg(feature = "conformance")]
        Action::Doctor(args) if args.live => unless_interrupted(conformance::live(choice, args)).await,
        #[cfg(not(feature = "conformance"))]
        Action::Doctor(args) if args.live => Err(features::fall_back_or_refuse("`doctor --live`", "conformance")),
        Action::Doctor(args) => match &args.config {
            Some(spec_file) => spec_check::check(choice, spec_file, &args).await,
            None => doctor::doctor(choice, &args.format).await,
        },
        Action::Completions { shell } => print_completions(shell),

        #[cfg(feature = "workspaces")]
        Action::Workspaces(args) => unless_interrupted(workspaces::workspaces(choice, args)).await,
        #[cfg(not(feature = "workspaces"))]
        Action::Workspaces(_) => Err(features::fall_back_or_refuse("the command `workspaces`", "workspaces")),

        #[cfg(all(target_os = "linux", feature = "firecracker"))]
        Action::Kernel { package, format } => kernel::kernel(choice, package, &format).await,
        #[cfg(all(target_os = "linux", not(feature = "firecracker")))]
        Action::Kernel { .. } => Err(features::fall_back_or_refuse("the command `kernel`", "firecracker")),

        #[cfg(feature = "serve")]
        Action::Serve(args) => serve::serve(choice, args).await,
        #[cfg(not(feature = "serve"))]
        Action::Serve(_) => Err(features::fall_back_or_refuse("the command `serve`", "serve")),

        #[cfg(feature = "mcp")]
        Action::Mcp(args) => mcp::mcp(choice, args).await,
        #[cfg(not(feature = "mcp"))]
        Action::Mcp(_) => Err(features::fall_back_or_refuse("the command `mcp`", "mcp")),

        #[cfg(feature = "conformance")]
        Action::Conformance(args) => conformance::conformance(choice, args).await,
        #[cfg(not(feature = "conformance"))]
        Action::Conformance(_) => Err(features::fall_back_or_refuse(
            "the command `conformance`",
            "conformance",
        )),

        #[cfg(feature = "bench")]
        Action::Bench(args) => unless_interrupted(bench::bench(choice, args)).await,
        #[cfg(not(feature = "bench"))]
        Action::Bench(_) => Err(features::fall_back_or_refuse("the command `bench`", "bench")),
    }
}

fn print_completions(shell: clap_complete::Shell) -> Result<u8> {
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut Cli::command(), "sandkit", &mut script);
    print::line(String::from_utf8_lossy(script.trim_ascii_end()))
}

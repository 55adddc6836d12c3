//! The `sandkit` program: parses arguments, calls the library and prints.

mod args;
mod bench;
mod checkout;
mod config;
mod conformance;
mod copy;
mod doctor;
mod exec;
mod images;
mod lifecycle;
mod log;
mod mcp;
mod print;
mod progress;
mod run;
mod serve;
mod signals;
mod snapshots;
mod streams;
mod terminal;
mod values;
mod workspaces;

use std::process::ExitCode;

use args::{Action, Cli};
use clap::{CommandFactory, Parser};
use sandkit::{Error, Result};
use tokio::runtime::Builder;

/// sandkit's own failure, as `timeout` and `docker run` number it.
const OWN_FAILURE: u8 = 125;

fn main() -> ExitCode {
    let cli = match Cli::try_parse() {
        Ok(cli) => cli,
        Err(complaint) => {
            complaint.print().ok();
            // Clap's usual 2 could be taken for the command's own code.
            return if complaint.use_stderr() {
                OWN_FAILURE.into()
            } else {
                ExitCode::SUCCESS
            };
        }
    };
    // One thread starts soonest, and only a server has work for more.
    let is_server = matches!(cli.action, Action::Serve(_) | Action::Mcp(_));
    let runtime = if is_server {
        Builder::new_multi_thread()
    } else {
        Builder::new_current_thread()
    }
    .enable_all()
    .build();
    let code = runtime
        .map_err(|cause| Error::io("cannot start", cause))
        .and_then(|runtime| {
            let code = runtime.block_on(perform(cli));
            signals::shut_down(runtime);
            code
        });
    code.unwrap_or_else(|error| {
        print::note(error);
        OWN_FAILURE
    })
    .into()
}

async fn perform(Cli { backend, action }: Cli) -> Result<u8> {
    let backend = lifecycle::Choice::new(backend);
    match action {
        Action::Run(args) => run::run(&backend, args).await,
        Action::Create(args) => signals::unless_interrupted(lifecycle::create(&backend, args)).await,
        Action::Exec(args) => signals::unless_interrupted(run::exec(&backend, args)).await,
        Action::Cp(args) => signals::unless_interrupted(copy::cp(&backend, args)).await,
        Action::Ls(args) => lifecycle::ls(&backend, args).await,
        Action::Rm { ids } => lifecycle::rm(&backend, &ids).await,
        Action::Gc(format) => lifecycle::gc(&backend, &format).await,
        Action::Pause { id } => backend.connect(&id).await?.pause().await.map(|()| 0),
        Action::Resume { id } => backend.connect(&id).await?.resume().await.map(|()| 0),
        Action::Snapshot(args) => signals::unless_interrupted(snapshots::snapshot(&backend, args)).await,
        Action::Snapshots(args) => snapshots::snapshots(&backend, args).await,
        Action::Fork(args) => signals::unless_interrupted(snapshots::fork(&backend, args)).await,
        Action::Export(args) => signals::unless_interrupted(snapshots::export(&backend, args)).await,
        Action::Migrate(args) => signals::unless_interrupted(snapshots::migrate(&backend, args)).await,
        Action::Diff(args) => snapshots::diff(&backend, args).await,
        Action::Log(args) => log::log(&backend, args).await,
        Action::Workspaces(args) => signals::unless_interrupted(workspaces::workspaces(&backend, args)).await,
        Action::Images(args) => signals::unless_interrupted(images::images(&backend, args)).await,
        #[cfg(target_os = "linux")]
        Action::Kernel { package, format } => images::kernel(&backend, package, &format).await,
        Action::Expose(args) => signals::unless_interrupted(lifecycle::expose(&backend, args)).await,
        Action::Serve(args) => serve::serve(&backend, args).await,
        Action::Mcp(args) => mcp::mcp(&backend, args).await,
        Action::Doctor(format) => doctor::doctor(&backend, &format).await,
        Action::Conformance(args) => conformance::conformance(&backend, args).await,
        Action::Bench(args) => signals::unless_interrupted(bench::bench(&backend, args)).await,
        Action::Completions { shell } => {
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut Cli::command(), "sandkit", &mut script);
            print::line(String::from_utf8_lossy(script.trim_ascii_end()))
        }
    }
}

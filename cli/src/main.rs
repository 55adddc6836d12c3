//! The `sandkit` program. Its code is in this package's library, which the Python package links too.

fn main() -> std::process::ExitCode {
    sandkit_cli::main().into()
}

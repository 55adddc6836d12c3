//! What sandkit's backends for hosted services (E2B, Daytona, Vercel and Modal) share.
//!
//! A service can create a VM and start a program in it. This crate builds the rest of sandkit's API on those two
//! abilities. The crate is internal to sandkit: any release may change it.
//!
//! # Modules
//!
//! | Module | Job |
//! |---|---|
//! | [`supervised`] | Commands, files and ports, through Perl scripts that travel with each request |
//! | [`vendor`] | A complete backend for a service that implements two traits |
//! | [`snapshots`] | Names, lists and deletes the snapshots that sandkit took on a service |
//! | [`lease`] | Ends a sandbox soon after its owner has died |
//! | [`descriptor`] | The stored description from which any client can connect to a sandbox |
//! | [`http`] | Requests with timeouts, retried only where that is safe |
//! | [`settings`] | Environment variables and settings that several backends have |
//! | [`weak_map`] | Values that are shared by key for as long as they are in use |
//!
//! # Traits
//!
//! | Trait | What it is | Implemented by |
//! |---|---|---|
//! | [`Vendor`](vendor::Vendor) | The service's API for VMs and snapshots | Each vendor's crate |
//! | [`ProcessApi`](vendor::ProcessApi) | The service's API for processes in one VM | Each vendor's crate |
//! | [`FileApi`](vendor::FileApi) | The service's API for files in one VM | A vendor's crate, if that API acts as root |
//! | [`SandboxTransport`](supervised::SandboxTransport) | Carries scripts and their I/O to one sandbox | [`vendor`] |
//! | [`SnapshotStore`](snapshots::SnapshotStore) | Where the service keeps snapshots | [`vendor`] |
//! | [`LeasedSandbox`](lease::LeasedSandbox) | A sandbox whose deadline can be moved | [`vendor`] |
//!
//! # One `exec` on Vercel
//!
//! The request goes down:
//!
//! 1. `vendor/sandbox.rs`: the sandbox's driver passes the request to its
//!    [`SupervisedDriver`](supervised::SupervisedDriver).
//! 2. `supervised/exec.rs` turns the request into parameters for the script `supervise.pl`.
//! 3. `supervised/payload.rs` packs the parameters and the stdin, and asks the `SandboxTransport` to start
//!    `perl -e SCRIPT`.
//! 4. `vendor/transport.rs` is that transport. It calls the `ProcessApi`, and remembers Vercel's id for the process.
//! 5. `commands.rs` in `sandkit-vercel` is that `ProcessApi`. It posts the command to Vercel through [`http`].
//! 6. In the VM, `supervise.pl` runs the user's command, and prints the command's output and exit as frames.
//!
//! The output comes back up, through one decoder for each layer:
//!
//! 7. `commands.rs` parses Vercel's JSON lines into [`ProgramEvent`](supervised::ProgramEvent)s.
//! 8. `supervised/base64_output.rs` decodes the script's stdout, because Vercel carries only text.
//! 9. `supervised/frames.rs` splits the bytes into frames.
//! 10. `supervised/output.rs` turns the frames into sandkit-core's events, and resumes the stream if it is cut.
//!
//! # Terms
//!
//! - A *command* is what the user runs. A *program* is what the service starts: always one of sandkit's scripts.
//! - A *service* is E2B, Daytona, Vercel or Modal. A *vendor's crate* is the backend for one service.
//! - The *supervisor* is the program that runs one command. A service calls any running program a *process*.
//! - The *owner* is the client that spawned the sandbox, unless the sandbox is detached.
//! - A stream is *cut* when its connection breaks before the last frame.
//! - A *timeout* limits a request. A *deadline* is the time at which the service will end a sandbox.
//! - A sandbox *expires* at the end of its lifetime. While it has an owner, its deadline is at most one lease away.

#![forbid(unsafe_code)]

pub mod descriptor;
pub mod http;
pub mod lease;
pub mod settings;
pub mod snapshots;
pub mod supervised;
pub mod vendor;
pub mod weak_map;

use sandkit_core::Result;

/// 24 random hexadecimal digits.
pub fn random_name() -> Result<String> {
    sandkit_core::internal::random::<12>().map(hex::encode)
}

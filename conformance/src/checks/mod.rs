//! The checks. Each file is one group, and each `async fn` that the file's `checks!` lists is one check.
//!
//! A check must never pass without having looked. An assertion that something is absent needs a positive control, and
//! a check that cannot test all that its name says returns [`Stop::Skipped`] with the reason.

use std::time::Instant;

use futures_util::future::BoxFuture;
use sandkit_core::Capability;

use crate::context::{Checked, Context, Stop};

/// Defines a group's `checks()` from lines of the form `function [NeededCapability, …],`.
///
/// A check is named `GROUP::FUNCTION`, where the group is the name of the module.
macro_rules! checks {
    ($($check:ident $([$($needs:ident),+])?,)+) => {
        pub(super) fn checks() -> Vec<super::Check> {
            vec![$(super::Check {
                name: super::check_name(module_path!(), stringify!($check)),
                needs: &[$($(sandkit_core::Capability::$needs),+)?],
                run: |context| {
                    let name = super::check_name(module_path!(), stringify!($check));
                    Box::pin(super::run_logged(name, $check(context)))
                },
            }),+]
        }
    };
}

mod archives;
mod capabilities;
mod commands;
mod commits;
mod detached_egress;
mod diff;
mod egress;
mod entrypoints;
mod files;
mod forks;
mod groups;
mod images;
mod interpreter;
mod isolation;
mod lifetime;
mod limits;
mod memory_snapshots;
mod mounts;
mod output;
mod pause;
mod persistence;
mod pool;
mod ports;
mod processes;
mod quotas;
mod readiness;
mod record;
mod rollbacks;
mod secrets;
mod sessions;
mod sizes;
mod snapshot_series;
mod snapshots;
mod terminal;
mod timeouts;
mod transparent_egress;
mod trees;
mod users;
mod watch;

/// One named check.
pub(crate) struct Check {
    pub(crate) name: String,
    /// The check is skipped unless the backend declares all of these capabilities.
    pub(crate) needs: &'static [Capability],
    pub(crate) run: fn(Context) -> BoxFuture<'static, Checked>,
}

/// Every check, group by group.
pub(crate) fn all() -> Vec<Check> {
    let groups = [
        archives::checks,
        capabilities::checks,
        commands::checks,
        commits::checks,
        detached_egress::checks,
        diff::checks,
        egress::checks,
        entrypoints::checks,
        files::checks,
        forks::checks,
        groups::checks,
        images::checks,
        interpreter::checks,
        isolation::checks,
        lifetime::checks,
        limits::checks,
        memory_snapshots::checks,
        mounts::checks,
        output::checks,
        pause::checks,
        persistence::checks,
        pool::checks,
        ports::checks,
        processes::checks,
        quotas::checks,
        readiness::checks,
        record::checks,
        rollbacks::checks,
        secrets::checks,
        sessions::checks,
        sizes::checks,
        snapshot_series::checks,
        snapshots::checks,
        terminal::checks,
        timeouts::checks,
        transparent_egress::checks,
        trees::checks,
        users::checks,
        watch::checks,
    ];
    groups.into_iter().flat_map(|group| group()).collect()
}

fn check_name(module_path: &str, function: &str) -> String {
    let group = module_path.rsplit("::").next().unwrap_or_default();
    format!("{group}::{function}")
}

/// Runs a check, and logs its start and its duration. A failure's reason is not logged, since it can quote a command.
async fn run_logged(name: String, check: impl Future<Output = Checked>) -> Checked {
    tracing::debug!(check = %name, "the check started");
    let started = Instant::now();
    let result = check.await;
    let verdict = match &result {
        Ok(()) => "passed",
        Err(Stop::Failed(_)) => "failed",
        Err(Stop::Skipped(_)) => "was skipped",
    };
    tracing::debug!(check = %name, elapsed = ?started.elapsed(), "the check {verdict}");
    result
}

//! The checks, a file for each group.

use futures_util::future::BoxFuture;
use sandkit_core::Capability;

use crate::context::{Checked, Context};

/// Lists a group's checks, each with the capabilities that it needs.
macro_rules! checks {
    ($($check:ident $([$($needs:ident),+])?,)+) => {
        pub(super) fn checks() -> Vec<super::Check> {
            let group = module_path!().rsplit("::").next().unwrap_or_default();
            vec![$(super::Check {
                name: format!("{group}::{}", stringify!($check)),
                needs: &[$($(sandkit_core::Capability::$needs),+)?],
                run: |context| Box::pin($check(context)),
            }),+]
        }
    };
}

mod archives;
mod capabilities;
mod commands;
mod diff;
mod egress;
mod files;
mod forks;
mod images;
mod isolation;
mod lifetime;
mod limits;
mod memory_snapshots;
mod mounts;
mod output;
mod pause;
mod pool;
mod ports;
mod processes;
mod quotas;
mod readiness;
mod record;
mod secrets;
mod sessions;
mod snapshots;
mod terminal;
mod timeouts;
mod trees;
mod users;
mod watch;

pub(crate) struct Check {
    pub(crate) name: String,
    pub(crate) needs: &'static [Capability],
    pub(crate) run: fn(Context) -> BoxFuture<'static, Checked>,
}

pub(crate) fn all() -> Vec<Check> {
    let groups = [
        archives::checks,
        capabilities::checks,
        commands::checks,
        diff::checks,
        egress::checks,
        files::checks,
        forks::checks,
        images::checks,
        isolation::checks,
        lifetime::checks,
        limits::checks,
        memory_snapshots::checks,
        mounts::checks,
        output::checks,
        pause::checks,
        pool::checks,
        ports::checks,
        processes::checks,
        quotas::checks,
        readiness::checks,
        record::checks,
        secrets::checks,
        sessions::checks,
        snapshots::checks,
        terminal::checks,
        timeouts::checks,
        trees::checks,
        users::checks,
        watch::checks,
    ];
    groups.into_iter().flat_map(|group| group()).collect()
}

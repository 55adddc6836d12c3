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

mod capabilities;
mod commands;
mod files;
mod images;
mod isolation;
mod lifetime;
mod limits;
mod mounts;
mod output;
mod processes;
mod sessions;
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
        capabilities::checks,
        commands::checks,
        files::checks,
        images::checks,
        isolation::checks,
        lifetime::checks,
        limits::checks,
        mounts::checks,
        output::checks,
        processes::checks,
        sessions::checks,
        terminal::checks,
        timeouts::checks,
        trees::checks,
        users::checks,
        watch::checks,
    ];
    groups.into_iter().flat_map(|group| group()).collect()
}

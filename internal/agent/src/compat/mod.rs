//! Workarounds that only old versions of gVisor's `runsc` need.
//!
//! | Part | Needed by |
//! |---|---|
//! | [`CgroupTracker`] | Versions without `PR_SET_CHILD_SUBREAPER`, such as Debian 12's of December 2022 |
//! | [`epoll`], and `--wrap=epoll_ctl` in sandkit-host's build script | Debian 12's version, after a restore |
//! | [`preload`], and this crate's `build.rs` and `preload/` | Versions before November 2023 |
//!
//! All three can go when the oldest supported `runsc` is Debian 13's, of July 2024.
//!
//! The tracker and the library are used only if a probe finds the defect. The `epoll` workarounds have no probe,
//! and are active on every version of gVisor.
//!
//! Smaller workarounds stay in the code that they affect:
//!
//! - `Egress::suspend`, and the check for TCP sockets in `checkpoint`: versions before July 2024.
//! - The check for deleted files in `checkpoint`: versions before July 2025.
//! - `reset_signal_dispositions` in `process::reaper`: a shortcut for versions without subreapers.
//! - `ReaperPool::next_event` and `ports::forward`: an old epoll misses a hang-up that arrives with data.

mod cgroup_tracker;
pub(crate) mod epoll;
pub(crate) mod preload;

pub(crate) use cgroup_tracker::CgroupTracker;

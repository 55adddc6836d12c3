//! What gVisor cannot do as Linux does, whichever flags it gets.

use sandkit_core::{Caveat, CaveatScope};

use crate::runsc::Runsc;

pub(crate) fn of(runsc: &Runsc) -> Vec<Caveat> {
    let other_backend = "use bubblewrap or docker";
    let mut caveats = vec![
        Caveat::new(
            "mount_locks_and_events",
            CaveatScope::Mounts,
            "in a mount, file locks, change events and new sockets stay inside the sandbox, so a database that the \
             host also has open can be corrupted",
            format!("keep the host off those files meanwhile, or {other_backend}"),
        ),
        Caveat::new(
            "no_32_bit_programs",
            CaveatScope::Rare,
            "32-bit programs do not run",
            other_backend,
        ),
        Caveat::new(
            "no_extended_attributes",
            CaveatScope::Rare,
            "a file cannot be given extended attributes, so `setcap`, `setfacl` and `setfattr` fail",
            other_backend,
        ),
        Caveat::new(
            "hard_link_locks",
            CaveatScope::Rare,
            "a lock or a watch on one name of a hard-linked file does not cover its other names",
            other_backend,
        ),
    ];
    if !runsc.has_whole_terminals() {
        caveats.push(Caveat::new(
            "no_dev_tty",
            CaveatScope::Rare,
            "/dev/tty does not open in a terminal that a program makes, so ssh under `expect` cannot ask for a password",
            format!("upgrade runsc, or {other_backend}"),
        ));
    }
    if !runsc.has_job_control() {
        caveats.push(Caveat::new(
            "no_terminal_signals",
            CaveatScope::Rare,
            "a terminal that a program opens, as tmux and sshd do, passes no Ctrl-C on and does not end with its child",
            "upgrade to a runsc from July 2024 or later",
        ));
        caveats.push(Caveat::new(
            "old_system_calls",
            CaveatScope::Rare,
            "`stat` and `ls` may fail under fakeroot, and a process may be unable to rename itself through /proc",
            "upgrade to a runsc from July 2024 or later",
        ));
    }
    if runsc.is_root {
        caveats.push(Caveat::new(
            "saving_host_sockets",
            CaveatScope::Rare,
            "while a process is connected to a socket in a mount, or for a minute after a connection to the sandbox's own address 198.18.0.1, saving memory fails and ends every process",
            "close that connection first, or choose the kind `files`",
        ));
    } else {
        caveats.push(sandkit_host::caveats::single_user(
            CaveatScope::Images,
            "run sandkit as root",
        ));
    }
    caveats
}

/// For a clone of memory that release 0.1.0 saved, whose kernel keeps the settings that it had.
pub(crate) fn stale_hard_links() -> Caveat {
    Caveat::new(
        "stale_hard_links",
        CaveatScope::Always,
        "writing to one file through two hard links can lose data, since an earlier sandkit saved this memory",
        "set `files_only`",
    )
}

//! Runs the program as an ordinary user: as `nobody` if the tests run as root, and otherwise as the tests' own user.

use std::process::{Command, Output};

use super::{Machine, host};

const NOBODY: u32 = 65534;

/// Whether the user has subordinate ids. Only root can choose, so any other user keeps the ids that this host gives.
#[derive(Clone, Copy)]
pub(crate) enum Ids {
    Single,
    Subordinate,
}

/// Has copies of its programs and of `image`, as `image.tar`, since the originals may be where only root can read.
pub(crate) fn ordinary_machine(image: &str) -> Machine {
    let mut machine = Machine::new();
    host(
        &machine,
        &format!(
            r#"copy() {{ ln "$1" "$2" 2>/dev/null || cp "$1" "$2"; }}
            copy "$SANDKIT" sandkit; copy '{image}' image.tar; copy "$SANDKIT_TEST_OLD_BWRAP" old-bwrap
            mkdir bin; copy "$SANDKIT_TEST_RUNSC" bin/runsc
            : >no-ids; echo {NOBODY}:300000:65536 >some-ids
            [ $(id -u) != 0 ] || chown {NOBODY}:{NOBODY} ."#
        ),
    );
    machine.program = machine.path("sandkit");
    machine
}

/// Runs a command of [`Machine::command`]. The host's `/etc/subuid` is covered in a private mount namespace.
pub(crate) fn without_root(machine: &Machine, mut command: Command, ids: Ids) -> Output {
    if !rustix::process::getuid().is_root() {
        return command.output().unwrap();
    }
    let table = match ids {
        Ids::Single => "no-ids",
        Ids::Subordinate => "some-ids",
    };
    let script = format!(
        r#"mount --bind {table} /etc/subuid; mount --bind {table} /etc/subgid
        exec setpriv --reuid {NOBODY} --regid {NOBODY} --clear-groups "$@""#
    );
    Command::new("unshare")
        .args(["--mount", "sh", "-ec", &script, "sh"])
        .arg(command.get_program())
        .args(command.get_args())
        .envs(command.get_envs().filter_map(|(name, value)| Some((name, value?))))
        .env("PATH", format!("{}:/usr/bin:/bin", machine.path("bin").display()))
        .current_dir(machine.path(""))
        .output()
        .unwrap()
}

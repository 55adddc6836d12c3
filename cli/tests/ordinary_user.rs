//! The contract through `sandkit conformance`, without root.

mod common;

use std::os::unix::process::CommandExt;
use std::process::Command;

use common::{Machine, json};

const NOBODY: u32 = 65534;

#[test]
fn the_contract_holds_without_root() {
    let mut machine = Machine::new();
    let is_root = rustix::process::getuid().is_root();
    // The originals may be where only root can read.
    let provided = |variable| std::env::var(variable).expect("run scripts/test").into();
    for (original, name) in [
        (machine.program.clone(), "sandkit"),
        (provided("SANDKIT_TEST_IMAGE"), "image.tar"),
        (provided("SANDKIT_TEST_OLD_BWRAP"), "old-bwrap"),
    ] {
        assert!(Command::new("cp").arg(original).arg(machine.path(name)).status().unwrap().success());
    }
    machine.program = machine.path("sandkit");
    if is_root {
        std::os::unix::fs::chown(machine.path(""), Some(NOBODY), Some(NOBODY)).unwrap();
    }
    for words in [
        "",
        "--image image.tar",
        "--image image.tar --backend bubblewrap?program=old-bwrap",
        "--image image.tar --backend gvisor",
    ] {
        let mut command = machine.command(&format!("conformance --json {words}"), None);
        if is_root {
            command.uid(NOBODY).gid(NOBODY).env("PATH", "/usr/bin:/bin");
        }
        let report = json(command.output().unwrap().stdout);
        for check in report["checks"].as_array().unwrap().iter().filter(|check| check["result"] != "passed") {
            let may_skip = ["_limit`", "`several_users`", "`memory_snapshot`", "requires none"]
                .iter()
                .chain(if words.ends_with("gvisor") {
                    &["`user`", "`terminal`", "host's kernel", "no extended attributes"][..]
                } else {
                    &[]
                })
                .any(|excuse| check["reason"].as_str().unwrap().contains(excuse));
            assert!(check["result"] == "skipped" && may_skip, "{words}: {check}");
        }
        assert!(report["passed"].as_u64().unwrap() > 120, "{report}");
        assert_eq!(machine.sandbox_folders(), 0);
    }
}

//! The blocks of `docs/reference/cli.md` on names and on YAML.

use super::block;
use crate::common::{Machine, host};

#[test]
fn a_sandbox_with_a_name() {
    let machine = Machine::new();
    let script = block("sandkit create --name notes");
    let printed = host(&machine, &format!("sandkit() {{ \"$SANDKIT\" \"$@\"; }}\n{script}"));
    let [_id, greeting, pid] = Vec::from_iter(printed.lines())[..] else {
        panic!("{printed}")
    };
    assert!(greeting == "hello" && pid.parse::<u32>().is_ok(), "{printed}");
    assert_eq!(machine.sandbox_folders(), 0);
}

#[test]
fn a_spec_in_yaml() {
    let machine = Machine::new();
    machine.write("spec.yaml", block("workdir: /work"));
    let printed = machine.ok("run --config spec.yaml", Some("test -d /data/doc && echo $PWD $CI"));
    assert_eq!(printed, "/work 1\n");
}

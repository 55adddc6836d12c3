//! A workspace loses no work: when a save or an apply falls short, the user hears of it and can get the files back.

use std::os::unix::fs::MetadataExt;
use std::process::Output;

use crate::common::{Machine, host, json};
use crate::workspaces::{GIT, has, with_project, work};

/// Runs `script` in the snapshot that a failed run names.
#[track_caller]
fn in_recovery_snapshot(machine: &Machine, failed: Output, script: &str) -> String {
    let stderr = String::from_utf8(failed.stderr).unwrap();
    assert_eq!(failed.status.code(), Some(125), "{stderr}");
    let (_, rest) = stderr.split_once("sandkit create --from ").expect(&stderr);
    let (snapshot, _) = rest.split_once('`').unwrap();
    machine.ok(&format!("run --from {snapshot}"), Some(script))
}

fn applied_paths(machine: &Machine, flags: &str) -> Vec<String> {
    let patch = json(machine.ok(&format!("workspaces apply w --yes --json {flags}"), None));
    let changes = patch["changes"].as_array().unwrap().iter();
    changes.map(|change| change["path"].as_str().unwrap().into()).collect()
}

#[test]
fn a_work_folder_that_was_moved_is_not_saved_as_empty() {
    let machine = with_project("echo old >file");
    for replacement in ["true", "ln -s /moved /workspace", "touch /workspace"] {
        let script = format!("echo new >file; cd /; mv /workspace /moved; {replacement}");
        let failed = machine.run("run --workspace w", Some(&script));
        assert_eq!(in_recovery_snapshot(&machine, failed, "cat /moved/file"), "new\n");
        assert_eq!(work(&machine, "cat file"), "old\n");
    }
}

#[test]
fn an_unreadable_file_is_in_the_exit_code_and_in_a_snapshot() {
    let machine = with_project("echo old >shut");
    let script = "echo new | tee shut open >/dev/null; chmod 0 shut";
    let failed = machine.run("run --workspace w --user 1000", Some(script));
    assert_eq!(
        in_recovery_snapshot(&machine, failed, "cd /workspace; chmod 600 shut; cat shut"),
        "new\n"
    );
    // A pipe has no content to lose.
    assert_eq!(work(&machine, "cat shut open; mkfifo pipe"), "old\nnew\n");
}

#[test]
fn over_the_size_limit_the_other_changes_are_saved() {
    let machine = with_project("echo old | tee code grown");
    let id = machine.create("--workspace w");
    let failed = machine.run(&format!("exec {id}"), Some("echo new >code; truncate -s 5G grown"));
    assert_eq!(failed.status.code(), Some(125));
    has(&String::from_utf8_lossy(&failed.stderr), "grown was not saved");
    has(&machine.failure("workspaces save w"), "grown was not saved");
    machine.ok("workspaces release w", None);
    assert_eq!(work(&machine, "cat code grown"), "new\nold\n");
}

#[test]
fn the_work_is_saved_before_the_lifetime_ends() {
    let machine = Machine::new();
    let run = machine.run("run --workspace w --lifetime 8s", Some("echo run >>log; sleep 600"));
    assert_eq!(run.status.code(), Some(125));
    has(&String::from_utf8_lossy(&run.stderr), "raise --lifetime");
    let id = machine.create("--workspace w --lifetime 12s");
    let exec = machine.run(&format!("exec {id}"), Some("echo exec >>log; sleep 600"));
    assert_eq!(exec.status.code(), Some(125));
    has(&machine.ok("workspaces diff w", None), "+run\n+exec\n");
}

#[test]
fn a_sandbox_stays_while_its_workspaces_state_is_unreadable() {
    let machine = with_project("true");
    let id = machine.create("--workspace w");
    let unrelated = machine.create("");
    let state = "home/state/workspaces/w/workspace.json";
    let whole = machine.read(state);
    for damage in ["truncate -s 50", "rm"] {
        host(&machine, &format!("{damage} {state}"));
        for words in [format!("exec {id} -- touch work"), format!("rm {id}")] {
            has(&machine.failure(&words), "cannot be saved to its workspace `w`");
        }
    }
    machine.ok(&format!("rm {unrelated}"), None);
    machine.write(state, whole);
    machine.ok(&format!("rm {id}"), None);
    assert_eq!(work(&machine, "ls"), "work\n");
}

#[test]
fn a_save_mends_damaged_contents_and_trees() {
    let machine = with_project("echo precious >file");
    for damaged_text in ["precious", "sha256"] {
        let id = machine.create("--workspace w");
        host(
            &machine,
            &format!("sed -i s/{damaged_text}/damage/ home/state/workspaces/w/objects/*"),
        );
        machine.ok(&format!("rm {id}"), None);
        assert_eq!(work(&machine, "cat file"), "precious\n");
    }
}

#[test]
fn a_workspace_can_be_released_on_a_full_disk() {
    let machine = Machine::new();
    machine.write(
        "full.sh",
        r#"mount -t tmpfs -o size=64m none home
        export SANDKIT_BACKEND=bubblewrap
        id=$($SANDKIT create --lifetime 5m --workspace w)
        $SANDKIT exec $id -- sh -c 'echo saved >file'
        $SANDKIT exec $id -- sh -c 'echo unsaved >file; cat /dev/zero >/fill' || :
        $SANDKIT rm $id || echo refused
        $SANDKIT workspaces release w
        $SANDKIT rm $id
        $SANDKIT run --workspace w -- cat file"#,
    );
    let printed = host(&machine, "mkdir home; unshare --map-root-user --mount sh -e full.sh");
    assert_eq!(printed, "refused\nsaved\n");
}

#[test]
fn the_longest_paths_open_again() {
    const DESCEND: &str = "import os, sys
while len(os.getcwd()) < 4090:
    os.makedirs('d' * 3, exist_ok=True); os.chdir('d' * 3)
exec(sys.argv[1])";
    let machine = with_project("true");
    machine.write("descend.py", DESCEND);
    let at_the_bottom = |code: &str| {
        let script = format!("python3 /tmp/descend.py \"{code}\"");
        machine.ok("run --workspace w --copy-in descend.py:/tmp/", Some(&script))
    };
    at_the_bottom("open('f', 'w').write('deep'); os.symlink('f', 'l')");
    assert_eq!(at_the_bottom("print(open('l').read())"), "deep\n");
}

#[test]
fn an_apply_judges_by_what_the_folder_has_now() {
    let machine = with_project("echo 0 | tee changed deleted own rejected; cp -a . ../fresh");
    work(&machine, "echo 1 | tee changed added own rejected; rm deleted");
    machine.ok("workspaces apply w --yes --keep rejected", None);
    work(&machine, "echo 2 >changed");
    assert_eq!(applied_paths(&machine, ""), ["changed"]);
    // As after `git checkout`: one file is back at an earlier version. The edit to the other is the user's own.
    host(&machine, "cd project; echo 1 >changed; echo mine >own");
    assert_eq!(applied_paths(&machine, ""), ["changed"]);
    host(&machine, "rm -r project; cp -a fresh project");
    assert_eq!(applied_paths(&machine, ""), ["added", "changed", "deleted", "own"]);
    assert_eq!(
        host(&machine, "cd project; grep . *"),
        "added:1\nchanged:2\nown:1\nrejected:0\n"
    );
}

#[test]
fn a_path_that_release_0_1_0_kept_stays_kept() {
    let machine = with_project("touch kept");
    work(&machine, "rm kept");
    machine.ok("workspaces apply w --yes --keep kept", None);
    let path = "home/state/workspaces/w/workspace.json";
    let mut state = json(machine.read(path));
    state.as_object_mut().unwrap().remove("kept").unwrap();
    machine.write(path, state.to_string());
    for _ in 0..2 {
        assert_eq!(applied_paths(&machine, ""), [""; 0]);
    }
}

#[test]
fn a_file_that_moves_to_an_ignored_name_is_written() {
    let machine = with_project(
        r"printf '*.log\nbuild\n' >.gitignore; mkdir -p tests/build
        for name in tests/same.log tests/edited.log tests/build/edited notes; do echo $name >$name; done; git add -f .",
    );
    work(
        &machine,
        "mv tests spec; echo more | tee -a spec/edited.log spec/build/edited spec/new.log spec/build/new; mv notes notes.log",
    );
    machine.ok("workspaces apply w --yes", None);
    assert_eq!(
        host(&machine, "cd project; find * -type f | sort"),
        "notes.log\nspec/build/edited\nspec/edited.log\nspec/same.log\n"
    );
}

#[test]
fn a_file_that_is_moved_and_edited_is_written_each_time() {
    let machine = with_project(
        "echo build >.gitignore; mkdir old; echo '*.gen' >old/.gitignore; echo 1 >old/a.gen; echo 2 >notes; git add -f .",
    );
    work(
        &machine,
        "mv old new; mkdir build; mv notes build; echo more | tee -a new/a.gen build/notes build/other",
    );
    machine.ok("workspaces apply w --yes", None);
    assert_eq!(
        host(&machine, "cd project; find * -type f | sort"),
        "build/notes\nnew/.gitignore\nnew/a.gen\n"
    );
    host(&machine, "rm -r project/build");
    assert_eq!(applied_paths(&machine, ""), ["build/notes"]);
}

#[test]
fn an_emptied_work_folder_gets_a_notice() {
    let machine = with_project("touch file");
    let run = machine.run(
        "run --workspace w",
        Some("cd /; mv /workspace /moved; mkdir /workspace"),
    );
    has(&String::from_utf8_lossy(&run.stderr), "the work folder has no files");
}

#[test]
fn a_nested_repository_has_its_own_ignore_rules() {
    let machine = with_project(&format!(
        r"printf '*.txt\nvendor\n' >.gitignore
        for repository in nested vendor/module; do
            git init -q $repository; cd $repository; echo '*.log' >.gitignore; echo secret >>.git/info/exclude
            touch plain.txt forced.log ignored.log secret; git add -f forced.log; {GIT} commit -qm one; cd -
        done
        git add -f vendor/module 2>/dev/null; touch vendor/other outer.txt"
    ));
    assert_eq!(
        work(&machine, "find * -type f ! -name .gitignore | sort"),
        "nested/forced.log\nnested/plain.txt\nvendor/module/forced.log\nvendor/module/plain.txt\n"
    );
    work(
        &machine,
        "for folder in nested vendor/module; do (cd $folder; touch new.txt new.log secret); done",
    );
    assert_eq!(applied_paths(&machine, ""), ["nested/new.txt", "vendor/module/new.txt"]);
}

#[test]
fn an_apply_keeps_what_the_patch_does_not_change() {
    let machine = with_project(
        r#"echo old | tee edited script; chmod 640 edited; touch -d @1000000000 script
        [ $(id -u) != 0 ] || chown 1234:5678 edited script
        /usr/bin/python3 -c 'import os; os.setxattr("edited", "user.note", b"kept")'"#,
    );
    let metadata = |name: &str| machine.path("project").join(name).metadata().unwrap();
    let owner = (metadata("edited").uid(), metadata("edited").gid());
    work(&machine, "echo new >edited; chmod +x script");
    assert_eq!(applied_paths(&machine, ""), ["edited", "script"]);
    let (edited, script) = (metadata("edited"), metadata("script"));
    assert_eq!(((edited.uid(), edited.gid()), edited.mode() & 0o777), (owner, 0o640));
    assert_eq!((script.mtime(), script.mode() & 0o100), (1_000_000_000, 0o100));
    let note = r#"/usr/bin/python3 -c 'import os; print(os.getxattr("project/edited", "user.note"))'"#;
    assert_eq!(host(&machine, note), "b'kept'\n");
}

#[test]
fn an_apply_removes_what_a_killed_one_left_and_nothing_else() {
    let machine = with_project("true");
    host(
        &machine,
        "cd project; for name in killed running mine; do mkdir .sandkit-apply-$name; touch .sandkit-apply-$name/0; done
        touch .sandkit-apply-mine/notes
        flock .sandkit-apply-running/writer.lock $SANDKIT workspaces apply w --yes",
    );
    assert_eq!(
        host(&machine, "ls -A project"),
        ".git\n.sandkit-apply-mine\n.sandkit-apply-running\n"
    );
}

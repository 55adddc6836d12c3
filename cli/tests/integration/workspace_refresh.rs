//! What a coding agent needs from a workspace: the host's newer files, the git history, and a useful undo.

use crate::common::{Machine, host, json};
use crate::workspaces::{GIT, has, with_project, work};

fn stderr_of_run(machine: &Machine) -> String {
    String::from_utf8(machine.run("run --workspace w -- true", None).stderr).unwrap()
}

fn calls(machine: &Machine) -> Vec<String> {
    let versions = json(machine.ok("workspaces versions w --json", None));
    let versions = versions.as_array().unwrap().iter().skip(1);
    versions
        .map(|version| version["call"].as_str().unwrap().into())
        .collect()
}

#[test]
fn a_refresh_brings_in_the_hosts_files_and_keeps_the_agents() {
    let machine =
        with_project("mkdir gone; echo 0 | tee both theirs ours same gone/file swap untracked; echo '*.o' >.gitignore");
    work(&machine, "echo agent | tee both ours built.o; echo 1 >same");
    assert!(!stderr_of_run(&machine).contains("moved on"));
    host(
        &machine,
        "cd project; rm -r gone swap; mkdir swap; echo host | tee both theirs new swap/file host.o; echo 1 >same
        echo untracked >>.gitignore",
    );
    has(
        &stderr_of_run(&machine),
        "changes to 6 files; `sandkit workspaces refresh w`",
    );

    let refreshed = machine.run("workspaces refresh w", None);
    assert_eq!(
        String::from_utf8(refreshed.stdout).unwrap(),
        "C .gitignore\nD gone/file\nA new\nD swap\nA swap/file\nC theirs\n"
    );
    has(
        &String::from_utf8(refreshed.stderr).unwrap(),
        "both has changed on both sides",
    );
    assert_eq!(
        work(&machine, "ls; cat both ours theirs swap/file"),
        "both\nbuilt.o\nnew\nours\nsame\nswap\ntheirs\nuntracked\nagent\nagent\nhost\nhost\n"
    );
    assert!(!stderr_of_run(&machine).contains("moved on"));
    // The host's own changes are no part of the patch, and the conflict is still one.
    let patch = json(machine.ok("workspaces diff w --json", None));
    assert_eq!(patch["changes"].as_array().unwrap().len(), 2, "{patch}");
    has(&machine.failure("workspaces apply w --yes"), "\n  both\n");
    machine.write("project/both", "merged\n");
    machine.ok("workspaces apply w --yes --keep both", None);
    assert_eq!(machine.ok("workspaces refresh w", None), "C both\n");
    // The host goes back to an old branch. That is no change of the agent's to apply again.
    machine.write("project/theirs", "0\n");
    assert_eq!(machine.ok("workspaces apply w --yes", None), "");
}

#[test]
fn a_rollback_past_a_refresh_undoes_nothing_on_the_host() {
    for applies_first in [false, true] {
        let machine = with_project("echo 0 | tee theirs ours");
        work(&machine, "echo agent >ours");
        if applies_first {
            machine.ok("workspaces apply w --yes", None);
        }
        host(&machine, "cd project; echo host | tee theirs new");
        machine.ok("workspaces refresh w", None);
        machine.ok("workspaces rollback w 1", None);
        machine.ok("workspaces apply w --yes", None);
        assert_eq!(host(&machine, "cd project; cat ours theirs new"), "agent\nhost\nhost\n");
        assert_eq!(machine.ok("workspaces refresh w", None), "A new\nC theirs\n");
    }
}

#[test]
fn a_file_that_was_applied_before_the_host_changed_it_is_no_conflict_after_a_rollback() {
    let machine = with_project("echo 0 >file");
    work(&machine, "echo agent >file");
    machine.ok("workspaces apply w --yes", None);
    machine.write("project/file", "host\n");
    machine.ok("workspaces refresh w", None);
    machine.ok("workspaces rollback w 1", None);
    assert_eq!(machine.ok("workspaces apply w --yes", None), "");
    assert_eq!(machine.ok("workspaces refresh w", None), "C file\n");
}

#[test]
fn a_diff_names_what_an_apply_would_write_again_and_an_empty_folder_is_not_brought_in() {
    let machine = with_project("echo 0 | tee file other");
    work(&machine, "echo agent >file");
    machine.ok("workspaces apply w --yes", None);
    machine.write("project/file", "0\n");
    has(
        &String::from_utf8_lossy(&machine.run("workspaces diff w", None).stderr),
        "would also write file",
    );
    host(&machine, "mv project moved; mkdir project");
    has(&machine.failure("workspaces refresh w"), "has no files");
}

#[test]
fn a_refresh_reaches_a_detached_sandbox_and_spares_what_is_unsaved() {
    let machine = with_project("mkdir tree; echo 0 | tee file shut tree/old");
    let id = machine.create("--workspace w --user 1000");
    machine.run(
        &format!("exec {id}"),
        Some("echo agent | tee shut tree/new; chmod 0 shut tree/new"),
    );
    host(&machine, "cd project; rm -r tree; echo host | tee file shut");
    assert_eq!(machine.ok("workspaces refresh w", None), "C file\nD tree/old\n");
    let script = "chmod 600 shut tree/new; cat file shut tree/*";
    assert_eq!(machine.ok(&format!("exec {id}"), Some(script)), "host\nagent\nagent\n");

    machine.ok("workspaces create empty", None);
    has(&machine.failure("workspaces refresh empty"), "did not start from");
}

#[test]
fn the_history_comes_on_request_and_without_the_hosts_settings() {
    let machine = Machine::new();
    host(
        &machine,
        &format!(
            "git init -qb main project; cd project; mkdir sub; echo 1 | tee file sub/file; git add .; {GIT} commit -qm one
            git tag v1; git branch side; git update-ref refs/remotes/origin/main HEAD; echo uncommitted >>file
            git remote add origin https://user:hunter2@example.invalid/app; echo hunter2 >.git/hooks/pre-push
            echo hunter2 | git hash-object -w --stdin >../dangling"
        ),
    );
    machine.ok("workspaces create w --from project --history", None);
    assert_eq!(
        work(
            &machine,
            "git log --format='%s%d' --decorate-refs-exclude=refs/host; git status --short; git fsck --no-progress"
        ),
        "one (HEAD -> main, tag: v1, origin/main, side)\n M file\n"
    );
    let leaks = format!(
        "! grep -r -e hunter2 -e project .git; ! git cat-file -e {}",
        machine.read("dangling")
    );
    assert_eq!(work(&machine, &leaks), "");
    assert_eq!(machine.ok("workspaces diff w", None), "");

    host(&machine, &format!("cd project; {GIT} commit -qam two"));
    work(
        &machine,
        "git config user.name Agent; mkdir .git/hooks; echo mine >.git/hooks/note",
    );
    assert_eq!(machine.ok("workspaces refresh w", None), "C .git\n");
    assert_eq!(
        work(
            &machine,
            "git log --format=%s; git status --short; git config user.name; cat .git/hooks/*"
        ),
        "two\none\nAgent\nmine\n"
    );
    // The agent's own commits are never replaced, and never reach the host's repository.
    work(&machine, &format!("echo agent >>file; {GIT} commit -qam agent"));
    host(&machine, &format!("cd project; {GIT} commit -qm three --allow-empty"));
    assert_eq!(json(machine.ok("workspaces refresh w --json", None))["kept"][0], ".git");
    assert_eq!(
        work(
            &machine,
            "git fsck --no-progress --no-dangling; git log --format=%s host; git log -1 --format=%s"
        ),
        "three\ntwo\none\nagent\n"
    );
    // Each refresh has added only the new objects.
    let objects = "git cat-file --batch-all-objects --batch-check | wc -l; git count-objects -v | awk '/^(count|in-pack)/ { n += $2 } END { print n }'";
    let counts = work(&machine, objects);
    assert_eq!(counts.lines().next(), counts.lines().last());
    work(&machine, "rm -r .git");
    assert_eq!(machine.ok("workspaces refresh w", None), "C .git\n");
    assert_eq!(
        work(&machine, "git fsck --no-progress; git log -1 --format=%s"),
        "three\n"
    );
    machine.ok("workspaces apply w --yes", None);
    assert_eq!(
        host(&machine, "cd project; git log -1 --format=%s; git status --short"),
        "three\n M file\n"
    );

    let url = format!("file://{}", machine.path("project").display());
    let log = machine.ok(
        &format!("run --workspace u --workspace-from {url} --workspace-history"),
        Some("git log --format=%s"),
    );
    assert_eq!(log, "three\ntwo\none\n");
    has(
        &machine.failure("workspaces create x --from project/sub --history"),
        "files from outside that folder",
    );
    machine.ok("workspaces create plain --from project", None);
    has(
        &machine.failure("run --workspace plain --workspace-from project --workspace-history -- true"),
        "started without its git history",
    );
}

#[test]
fn versions_name_their_calls_and_a_bare_rollback_passes_over_ignored_files() {
    let machine = with_project("echo cache >.gitignore; echo 0 >code");
    let id = machine.create("--workspace w");
    for script in [
        "echo 1 >code",
        "echo 2 >code",
        "mkdir cache; echo a >cache/x",
        "echo b >cache/x\n# \x1b[2J",
    ] {
        machine.ok(&format!("exec {id}"), Some(script));
    }
    machine.ok("workspaces rollback w", None);
    assert_eq!(machine.ok(&format!("exec {id}"), Some("ls; cat code")), "code\n1\n");
    assert_eq!(
        calls(&machine)[2..],
        [
            "exec: sh -c mkdir cache; echo a >cache/x",
            r"exec: sh -c echo b >cache/x\n# \u{1b}[2J",
            "rollback: 1"
        ]
    );
}

#[test]
fn a_rollback_keeps_a_file_that_no_version_has_in_a_snapshot() {
    let machine = with_project("echo old >shut");
    let id = machine.create("--workspace w --user 1000");
    machine.run(&format!("exec {id}"), Some("echo precious >shut; chmod 0 shut"));
    let notice = String::from_utf8(machine.run("workspaces rollback w start", None).stderr).unwrap();
    assert_eq!(machine.ok(&format!("exec {id}"), Some("cat shut")), "old\n");
    let snapshot = notice
        .split("--from ")
        .nth(1)
        .expect(&notice)
        .split(' ')
        .next()
        .unwrap();
    let script = "chmod 600 shut; cat shut";
    assert_eq!(
        machine.ok(&format!("run --from {snapshot}"), Some(script)),
        "precious\n"
    );
}

//! Durable workspaces, and the one way from them to the host's files.

use std::io::{BufRead, BufReader};
use std::os::unix::process::CommandExt;
use std::time::{Duration, Instant};

use crate::common::{Machine, host, json, test_image};

pub(crate) const GIT: &str = "git -c user.name=Test -c user.email=test@example.com";
const LISTING: &str =
    "find . -mindepth 1 -printf '%p %y %m %l\\n' | sort | cat -v; find . -type f -exec cksum {} + | sort | cat -v";

/// A workspace `w`, from a repository `project` that `prepare` fills.
pub(crate) fn with_project(prepare: &str) -> Machine {
    let machine = Machine::new();
    host(&machine, &format!("git init -q project; cd project; {prepare}"));
    machine.ok("workspaces create w --from project", None);
    machine
}

pub(crate) fn work(machine: &Machine, script: &str) -> String {
    machine.ok("run --workspace w", Some(&format!("set -e; {script}")))
}

fn listing(machine: &Machine, folder: &str) -> String {
    host(machine, &format!("cd {folder}; {LISTING}"))
}

#[track_caller]
pub(crate) fn has(text: &str, wanted: &str) {
    assert!(text.contains(wanted), "{wanted:?} is not in:\n{text}");
}

#[test]
fn the_files_go_from_backend_to_backend() {
    let machine = with_project("echo build >.gitignore; echo host >log");
    work(
        &machine,
        r#"mkdir empty build; seq 400000 >build/large; ln -s log link; echo x >"$(printf 'odd\n\377')"; chmod 750 build"#,
    );
    let before = work(&machine, LISTING);
    for flags in [
        format!("--backend docker --image {}", test_image()),
        "--backend gvisor --image host".into(),
    ] {
        assert_eq!(
            machine.ok(&format!("run --workspace w {flags}"), Some(LISTING)),
            before,
            "{flags}"
        );
    }
    let failed = machine.run(
        "run --workspace w --backend virtual",
        Some("echo virtual >>link; exit 3"),
    );
    assert_eq!(failed.status.code(), Some(3));
    assert_eq!(
        work(&machine, "cat log; wc -l <build/large; cat odd*"),
        "host\nvirtual\n400000\nx\n"
    );
    assert_eq!(machine.read("project/log"), "host\n");
}

#[test]
fn what_git_ignores_stays_on_its_side() {
    let machine = Machine::new();
    host(
        &machine,
        r"git init -q repo; cd repo; mkdir -p app/sub app/build; printf '\357\273\277*.log\r\n/app/build\r\n' >.gitignore
        echo mine >>.git/info/exclude; cd app; printf '!keep.log\n.env\n' >sub/.gitignore
        touch a.log mine code sub/keep.log sub/.env build/out build/forced; git add -f build/forced",
    );
    machine.ok("workspaces create w --from repo/app", None);
    assert_eq!(
        work(&machine, "find . -type f | sort"),
        "./build/forced\n./code\n./sub/.gitignore\n./sub/keep.log\n"
    );
    work(&machine, "echo 1 | tee b.log sub/.env build/new build/forced new");
    let patch = json(machine.ok("workspaces apply w --yes --json", None));
    assert_eq!(
        patch["changes"],
        serde_json::json!([{ "kind": "changed", "path": "build/forced" }, { "kind": "added", "path": "new" }])
    );
    assert_eq!(patch["left_out"], serde_json::json!(["b.log", "build", "sub/.env"]));
    assert_eq!(machine.read("repo/app/sub/.env"), "");
    // Once it is no longer ignored, it is a new file like any other.
    work(&machine, "echo '!b.log' >.gitignore");
    machine.ok("workspaces apply w --yes", None);
    assert_eq!(machine.read("repo/app/b.log"), "1\n");
}

#[test]
fn a_linked_work_tree_has_its_repositorys_own_rules() {
    let machine = Machine::new();
    host(
        &machine,
        &format!(
            "git init -q repo; cd repo; echo '*.{{js,map}}' >.gitignore; git add .; {GIT} commit -qm one; git worktree add -q ../linked
            echo secret >>.git/info/exclude; echo '*.key' >../mine; git config core.excludesFile $PWD/../mine
            cd ../linked; touch secret a.key a.js"
        ),
    );
    assert_eq!(
        machine.ok("run --workspace w --workspace-from linked", Some("ls -A")),
        ".gitignore\na.js\n"
    );
}

#[test]
fn closing_the_terminal_saves() {
    let machine = Machine::new();
    let mut command = machine.command("run --workspace w", Some("echo kept >file; echo written; sleep 60"));
    // SAFETY: `signal` may be called between fork and exec. Tests that run under `nohup` would pass its setting on.
    let mut run = unsafe {
        command.pre_exec(|| {
            libc::signal(libc::SIGHUP, libc::SIG_DFL);
            Ok(())
        })
    }
    .spawn()
    .unwrap();
    BufReader::new(run.stdout.as_mut().unwrap())
        .lines()
        .next()
        .unwrap()
        .unwrap();
    host(&machine, &format!("kill -HUP {}", run.id()));
    assert_eq!(
        (run.wait().unwrap().code(), &*work(&machine, "cat file")),
        (Some(129), "kept\n")
    );
}

#[test]
fn applying_gives_what_git_would_and_only_after_a_yes() {
    let machine = with_project(
        r"mkdir -p gone/deep tree; touch gone/deep/a tree/a file; seq 50 >long; printf 'a\r\nb\rc' >odd; echo 1 >script; ln -s file link",
    );
    work(
        &machine,
        r"rm -r gone tree file link; echo 1 >tree; mkdir file; echo 2 >file/inner; echo 3 >link; ln -s long 'é b'; touch empty
        sed -i '2d; 40s/$/!/' long; printf 'a\r\n\033[2Kb\rc\377' >odd; chmod +x script",
    );
    host(
        &machine,
        r#"cp -a project twin; "$SANDKIT" workspaces diff w | git -C twin apply 2>&1"#,
    );
    let before = listing(&machine, "project");
    let declined = machine.feed("workspaces apply w", None, b"n\n");
    assert_eq!(declined.status.code(), Some(1));
    has(&String::from_utf8(declined.stdout).unwrap(), r"+\u{1b}[2Kb\rc\xff");
    has(&machine.failure("workspaces apply w"), "pass --yes");
    assert_eq!(listing(&machine, "project"), before);
    assert!(machine.feed("workspaces apply w", None, b"y\n").status.success());
    assert_eq!(listing(&machine, "project"), listing(&machine, "twin"));
    assert_eq!(machine.ok("workspaces diff w", None), "");
    // A folder that has it all, as after an apply that was cut short, is no conflict.
    assert_eq!(machine.ok("workspaces apply w --to twin", None), "");
}

#[test]
fn a_conflict_writes_nothing() {
    let machine = with_project("mkdir tree; echo '*.o' >.gitignore; touch both edited deleted tree/a other");
    work(
        &machine,
        "echo agent | tee both deleted new clean; rm -r edited tree; touch tree",
    );
    host(
        &machine,
        "cd project; echo host | tee both edited new other tree/built.o; rm deleted",
    );
    let before = listing(&machine, "project");
    has(
        &machine.failure("workspaces apply w --yes"),
        "\n  both\n  deleted\n  edited\n  new\n  tree\n  fix",
    );
    assert_eq!(listing(&machine, "project"), before);
    host(
        &machine,
        "cd project; rm new tree/built.o; : >deleted; echo agent >both",
    );
    machine.ok("workspaces apply w --yes --keep edited", None);
    assert_eq!(
        (
            &*machine.read("project/edited"),
            &*machine.ok("workspaces apply w", None)
        ),
        ("host\n", "")
    );
    assert_eq!(
        host(&machine, "cd project; cat both deleted new clean other"),
        "agent\nagent\nagent\nagent\nhost\n"
    );
}

#[test]
fn a_change_on_the_host_while_the_question_waits_is_a_conflict() {
    let machine = with_project("touch file");
    work(&machine, "echo agent >file");
    let mut apply = machine.command("workspaces apply w", None).spawn().unwrap();
    BufReader::new(apply.stdout.as_mut().unwrap())
        .lines()
        .next()
        .unwrap()
        .unwrap();
    machine.write("project/file", "host");
    std::io::Write::write_all(apply.stdin.as_mut().unwrap(), b"y\n").unwrap();
    assert_eq!(apply.wait().unwrap().code(), Some(125));
    assert_eq!(machine.read("project/file"), "host");
}

#[test]
fn nothing_is_written_into_git_or_outside() {
    let machine = with_project(
        "mkdir ../outside sub; echo safe >../outside/file; ln ../outside/file twin; ln -s ../outside out; ln -s .git/hooks hooks",
    );
    let guarded = || listing(&machine, "outside") + &listing(&machine, "project/.git");
    let before = guarded();
    work(
        &machine,
        "mkdir -p .git/hooks .GIT sub/.git; echo evil | tee .git/hooks/pre-commit .GIT/config sub/.git/config twin; chmod 4777 twin; ln -s ../outside planted",
    );
    machine.ok("workspaces apply w --yes", None);
    assert_eq!(
        host(
            &machine,
            "cd project; stat -c %a twin; ls -A sub; ls -d .G* 2>/dev/null || true"
        ),
        "755\n"
    );
    // The links are replaced, and not followed.
    work(
        &machine,
        "rm out hooks planted; mkdir out hooks planted; echo evil | tee out/file hooks/pre-commit planted/file",
    );
    machine.ok("workspaces apply w --yes", None);
    assert_eq!(machine.read("project/out/file"), "evil\n");
    // Nor is a link that the workspace knows nothing of.
    host(
        &machine,
        "cd project; rmdir sub; ln -s .git/hooks sub; ln -s ../outside late",
    );
    work(&machine, "mkdir late; echo evil | tee sub/pre-push late/new");
    has(
        &machine.failure("workspaces apply w --yes"),
        "\n  late/new\n  sub/pre-push\n",
    );
    has(
        &machine.failure("workspaces apply w --yes --to project/.git/hooks"),
        "inside `.git`",
    );
    assert_eq!(guarded(), before);
}

#[test]
fn it_starts_from_a_repository() {
    let machine = Machine::new();
    host(
        &machine,
        &format!(
            "git init -q origin; cd origin; echo 1 >file; git add .; {GIT} commit -qm one; git tag v1
            echo 2 >file; {GIT} commit -qam two; echo uncommitted >file; git clone -q . ../clone"
        ),
    );
    let url = format!("file://{}", machine.path("origin").display());
    machine.ok("workspaces create old --from origin --revision v1", None);
    assert_eq!(machine.ok("run --workspace old", Some("ls -A; cat file")), "file\n1\n");
    for line in ["3", "4"] {
        machine.ok(
            &format!("run --workspace w --workspace-from {url}"),
            Some(&format!("echo {line} >>file")),
        );
        has(&machine.failure("workspaces apply w --yes"), "--to");
        machine.ok("workspaces apply w --yes --to clone", None);
    }
    assert_eq!(machine.read("clone/file"), "2\n3\n4\n");
    has(
        &machine.failure("run --workspace w --workspace-from clone -- true"),
        "started from something else",
    );
    has(
        &machine.failure("workspaces create bad --from origin --revision nope"),
        "nope",
    );
    has(&machine.failure("workspaces create ../bad"), "cannot name a workspace");
    assert_eq!(machine.home.join("state/workspaces").read_dir().unwrap().count(), 2);
}

#[test]
fn a_detached_sandbox_is_the_one_writer_until_it_ends() {
    let machine = with_project("echo host >file");
    let id = machine.create("--workspace w");
    for second in ["run --workspace w -- true", "create --workspace w", "workspaces rm w"] {
        has(&machine.failure(second), &format!("is open in the sandbox {id}"));
    }
    machine.ok(&format!("exec {id}"), Some("echo exec >>file"));
    has(&machine.ok("workspaces diff w", None), "+exec");
    machine.ok(&format!("exec {id}"), Some("rm -rf /workspace"));
    machine.ok("workspaces rollback w", None);
    machine.ok(
        &format!("exec {id}"),
        Some("(until [ -e /tmp/go ]; do sleep 0.05; done; echo late >>file; touch /tmp/done) &"),
    );
    // With the workspace out of sight, this change is left for `rm` to save.
    host(
        &machine,
        &format!(
            r#"mv home/state/workspaces aside; "$SANDKIT" exec {id} -- sh -c 'touch /tmp/go; until [ -e /tmp/done ]; do sleep 0.05; done'; mv aside home/state/workspaces"#
        ),
    );
    machine.ok(&format!("pause {id}"), None);
    machine.ok(&format!("rm {id}"), None);
    assert_eq!(work(&machine, "cat file"), "host\nexec\nlate\n");

    let brief = machine.create("--workspace w --lifetime 1s");
    while machine.listed().contains(&brief) {
        std::thread::sleep(Duration::from_millis(100));
    }
    assert_eq!(
        machine.ok("run --workspace w --backend virtual", Some("wc -l <file")),
        "3\n"
    );
    machine.ok("workspaces rm w", None);
    assert_eq!(machine.ok("workspaces --json", None), "[]\n");
}

#[test]
fn a_kill_during_a_save_leaves_the_old_state_or_the_new() {
    const FILES: usize = 100;
    let machine = with_project(&format!("for n in $(seq {FILES}); do echo 0 $n >0-$n; done"));
    let folder = machine.home.join("state/workspaces/w");
    let objects = || folder.join("objects").read_dir().unwrap().count();
    // Each round deletes every file, and writes others under other names.
    let begin_saving = |round: usize| {
        let script = format!("rm *; for n in $(seq {FILES}); do echo {round} $n >{round}-$n; done; echo written");
        let mut run = machine.command("run --workspace w", Some(&script)).spawn().unwrap();
        assert_eq!(
            BufReader::new(run.stdout.as_mut().unwrap())
                .lines()
                .next()
                .unwrap()
                .unwrap(),
            "written"
        );
        (run, Instant::now())
    };
    let (mut whole, start) = begin_saving(1);
    assert!(whole.wait().unwrap().success());
    let (span, mut state, mut outcomes) = (start.elapsed(), 1, [0; 2]);
    for round in 2..62 {
        let stored = objects();
        let (mut run, start) = begin_saving(round);
        let is_the_moment = || match round % 6 {
            // Too brief to hit by the clock: while the objects move in, and while the state is replaced.
            0 => objects() > stored,
            1 => folder
                .join("workspace.json.new")
                .metadata()
                .is_ok_and(|new| new.modified().unwrap().elapsed().unwrap_or_default() < start.elapsed()),
            _ => start.elapsed() >= span.mul_f64((round - 2) as f64 / 45.0),
        };
        while round < 61 && !is_the_moment() && run.try_wait().unwrap().is_none() {
            std::thread::sleep(Duration::from_micros(50));
        }
        if round < 61 {
            run.kill().unwrap();
        }
        run.wait().unwrap();
        let found = work(&machine, "grep . * | sort -k2n");
        let of = |round| {
            (1..=FILES)
                .map(|n| format!("{round}-{n}:{round} {n}\n"))
                .collect::<String>()
        };
        assert!(found == of(state) || found == of(round), "round {round}:\n{found}");
        state = if found == of(round) { round } else { state };
        outcomes[usize::from(state == round)] += 1;
    }
    println!("old and new: {outcomes:?}");
    assert!(outcomes[0] > 0 && outcomes[1] > 0, "{outcomes:?}");
    machine.ok("gc", None);
}

#[test]
fn damage_and_newer_versions_are_named() {
    let machine = with_project("echo precious >file");
    host(
        &machine,
        "cd home/state/workspaces; cp -a w new; sed -i 's/\"version\": 2/\"version\": 3/' new/workspace.json; sed -i s/precious/previous/ w/objects/*",
    );
    has(
        &machine.failure("run --workspace w -- true"),
        "does not match its checksum",
    );
    has(&machine.failure("run --workspace new -- true"), "upgrade sandkit");
    assert_eq!(machine.sandbox_folders(), 0);
}

#[test]
fn a_workspace_of_version_1_opens() {
    let machine = Machine::new();
    host(
        &machine,
        &format!(
            "mkdir -p home/state/workspaces; cp -r {}/tests/fixtures/workspace-v1 home/state/workspaces/w",
            env!("CARGO_MANIFEST_DIR")
        ),
    );
    assert_eq!(
        work(&machine, "./link; ls -d empty; cat odd*; stat -c %Y script"),
        "second\nempty\nx\n1000000000\n"
    );
    machine.ok("workspaces rollback w first", None);
    assert_eq!(work(&machine, "./script; ls"), "first\nscript\n");
}

#[test]
fn a_workspace_of_version_2_opens() {
    let machine = Machine::new();
    let fixture = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/fixtures/workspace-v2");
    host(
        &machine,
        &format!("mkdir -p home/state/workspaces; cp -r {fixture} home/state/workspaces/w"),
    );
    assert_eq!(work(&machine, "cat file new; ls | wc -l"), "agent\nhost\n201\n");
    assert_eq!(
        json(machine.ok("workspaces diff w --json", None))["changes"]
            .as_array()
            .unwrap()
            .len(),
        2
    );
    has(&machine.ok("workspaces versions w", None), "refresh");
}

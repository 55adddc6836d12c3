//! Moving a sandbox between each pair of backends.

use crate::common::{Machine, test_image};

const SINGLE_USER: &str = "bubblewrap?users=one";
const WORK: &str = r#"set -e
    python3 -m venv venv
    git init -q repo; cd repo; echo 'print(6 * 7)' >main.py; git add .; git -c user.name=t -c user.email=t@t commit -qm first
    echo edited >>/etc/debian_version; rm /usr/bin/tac; rm -r /usr/share/doc/git"#;
const GIVE_AWAY: &str =
    "chown -hR 1234:55 repo/main.py venv/bin; echo mine >/home/user/note; chown user:user /home/user/note";
const USE: &str =
    "venv/bin/python repo/main.py; git -C repo status --short; git -C repo log --format=%s; ! command -v tac";

/// Every path, but for what a runtime puts there itself.
const LISTING: &str = r#"
import hashlib, os, stat, sys
SKIP = {'/dev', '/proc', '/sys', '/.dockerenv'} | {'/etc/' + name for name in 'hosts hostname resolv.conf mtab ld.so.preload apt/apt.conf.d/00sandkit-single-user'.split()}
def walk(folder):
    for path in sorted({os.path.join(folder, name) for name in os.listdir(folder)} - SKIP):
        found = os.lstat(path)
        content = os.readlink(path) if stat.S_ISLNK(found.st_mode) else ''
        if stat.S_ISREG(found.st_mode):
            content = hashlib.sha256(open(path, 'rb').read()).hexdigest()
        print(path, oct(found.st_mode), content, f'{found.st_uid}:{found.st_gid}')
        if stat.S_ISDIR(found.st_mode):
            walk(path)
walk('/')
"#;

fn listing(machine: &Machine, id: &str) -> Vec<String> {
    let output = machine.feed(&format!("exec -i {id} -- python3 -B -"), None, LISTING.as_bytes());
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8_lossy(&output.stdout)
        .lines()
        .map(String::from)
        .collect()
}

fn assert_same(source: &[String], copy: &[String], with_owners: bool) {
    let facts = |lines: &[String]| -> std::collections::BTreeSet<String> {
        lines
            .iter()
            .map(|line| {
                if with_owners {
                    line
                } else {
                    line.rsplit_once(' ').map_or("", |(rest, _)| rest)
                }
                .into()
            })
            .collect()
    };
    assert!(source.len() > 10_000 && source.iter().any(|line| line.starts_with("/workspace/repo/.git/HEAD ")));
    assert_eq!(
        facts(source)
            .symmetric_difference(&facts(copy))
            .take(20)
            .collect::<Vec<_>>(),
        [""; 0]
    );
}

fn migrates_to_the_others(from: &str, targets: [&str; 2]) {
    let machine = Machine::new();
    let has_users = |backend| backend == "docker" || (backend != SINGLE_USER && rustix::process::getuid().is_root());
    let source = machine.create(&format!("--backend {from} --image {}", test_image()));
    machine.ok(&format!("exec {source}"), Some(WORK));
    if has_users(from) {
        machine.ok(&format!("exec {source}"), Some(GIVE_AWAY));
    }
    let before = listing(&machine, &source);
    for to in targets {
        let mut migrate = format!("migrate {source} --to {to}");
        if has_users(from) && !has_users(to) {
            let (listed, refusal) = (machine.listed(), machine.failure(&migrate));
            assert!(
                refusal.contains("flatten_owners") && machine.listed() == listed,
                "{refusal}"
            );
            migrate += " --flatten-owners";
        }
        let copy = machine.id(&migrate);
        assert!(copy.starts_with(to.split('?').next().unwrap()));
        assert_same(&before, &listing(&machine, &copy), has_users(from) && has_users(to));
        assert_eq!(machine.ok(&format!("exec {copy}"), Some(USE)), "42\nfirst\n");
    }
    assert_eq!(machine.ok(&format!("exec {source}"), Some(USE)), "42\nfirst\n");
}

#[test]
fn from_bubblewrap() {
    migrates_to_the_others(SINGLE_USER, ["docker", "gvisor"]);
}

#[test]
fn from_docker() {
    migrates_to_the_others("docker", [SINGLE_USER, "gvisor"]);
}

#[test]
fn from_gvisor() {
    migrates_to_the_others("gvisor", ["bubblewrap", "docker"]);
}

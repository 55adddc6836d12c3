//! A quick save finds every change by inotify's events, and by ctimes.
//! A full save after it, which reads every file, must find nothing more.

use sandkit::tools::{Checkout, Seed, Workspaces};
use sandkit::{Command, Spec};

const PREPARE: &str = "mkdir -p padding a/deep b/deep; touch padding/1
    echo 1 >a/deep/f; echo 2 >b/deep/f; echo 3 >file; touch -d 2001-01-01 a/deep/f b/deep/f file";

/// Each is done in turn, and changes what a version holds.
const CHANGES: [&str; 22] = [
    "echo 4 >file; touch -d 2001-01-01 file",
    "mv a c; mv b a; mv c b",
    "mv a c; mv b a; mv c b; touch a/new b/new",
    "cp -al b linked; echo more >>linked/deep/f",
    "rm -r linked; touch a b; chmod 750 a",
    "echo later >>a/deep/f",
    "mkdir -p new/er/est; echo 1 >new/er/est/f",
    "echo 2 >new/er/est/f; ln -s est new/er/link",
    "mv new /tmp/moved; ln -s /tmp/moved new",
    "echo 3 >/tmp/moved/er/est/f; echo 5 >file",
    "rm new; mv /tmp/moved new",
    "echo 4 >new/er/est/f",
    "rm -r new; mkdir -p new/er/est; echo 5 >new/er/est/g",
    "echo 6 >new/er/est/g; chmod 700 new/er",
    "ln file a/twin",
    "echo through the twin >a/twin",
    "rm -r a; echo file >a; rm file; mkdir file; touch file/inner",
    "(exec 3>log; until [ -e /tmp/go ]; do sleep 0.02; done; echo open >&3; touch /tmp/done; sleep 600) >/dev/null 2>&1 &
    until [ -e log ]; do sleep 0.02; done",
    "touch /tmp/go; until [ -e /tmp/done ]; do sleep 0.02; done",
    "printf x >\"$(printf 'odd\\n\\377')\"; mkfifo pipe",
    "mv b /tmp/b; cp -a /tmp/b b; echo 7 >b/deep/f",
    "rm -r padding/1*; echo 8 >b/deep/f",
];

async fn shell(checkout: &Checkout, line: &str) {
    let output = checkout
        .sandbox()
        .exec(Command::shell(format!("set -e; {line}")))
        .await
        .unwrap();
    assert!(output.success(), "{line}: {output:?}");
}

async fn assert_quick_save_finds(checkout: &Checkout, change: &str) {
    shell(checkout, change).await;
    assert!(checkout.save_quickly().await.unwrap().is_new, "{change}");
    let missed = checkout.save().await.unwrap();
    assert!(!missed.is_new, "{change}: {missed:?}");
}

async fn check(backend: &str, spec: Spec, is_watched: bool, more_changes: &[&str]) {
    let store = tempfile::tempdir().unwrap();
    let workspace = Workspaces::at(store.path()).create("w", Seed::empty()).await.unwrap();
    let checkout = workspace
        .spawn(&sandkit::open(backend).await.unwrap(), spec)
        .await
        .unwrap();
    let prepare = if is_watched {
        &format!("{PREPARE}; touch $(seq -f padding/%g 300)")
    } else {
        PREPARE
    };
    assert_quick_save_finds(&checkout, prepare).await;
    for change in CHANGES.iter().chain(more_changes) {
        assert_quick_save_finds(&checkout, change).await;
    }
    checkout.rollback("2").await.unwrap();
    assert!(!checkout.save_quickly().await.unwrap().is_new);
    assert_quick_save_finds(&checkout, "grep 4 file; echo 9 >a/deep/f").await;
    checkout.close().await.unwrap();
}

fn image() -> Spec {
    Spec::image(std::env::var("SANDKIT_TEST_IMAGE").expect("run scripts/test"))
}

#[tokio::test]
async fn on_bubblewrap() {
    let more_changes = [
        "cd /; mv workspace old; cp -a old workspace; echo 9 >workspace/a",
        "echo 0 >b/deep/f",
        // More paths than the agent keeps events for.
        "cd b; seq 10100 | xargs touch; echo 1 >deep/f",
    ];
    check("bubblewrap", Spec::new(), true, &more_changes).await;
}

#[tokio::test]
async fn on_bubblewrap_in_a_tree_that_is_too_small_to_watch() {
    check("bubblewrap", Spec::new(), false, &[]).await;
}

#[tokio::test]
async fn on_docker_as_an_ordinary_user() {
    let more_changes = [
        "chmod 0 b/deep",
        "chmod 755 b/deep; echo 9 >b/deep/f",
        "echo 0 >b/deep/f",
    ];
    check("docker", image().user("1234"), true, &more_changes).await;
}

#[tokio::test]
async fn on_gvisor() {
    check("gvisor", Spec::image("host"), true, &[]).await;
}

#[tokio::test]
async fn versions_that_are_stored_as_deltas_outlive_the_pruning_of_their_base() {
    let store = tempfile::tempdir().unwrap();
    let backend = sandkit::open("virtual").await.unwrap();
    let workspace = Workspaces::at(store.path()).create("w", Seed::empty()).await.unwrap();
    let checkout = workspace.spawn(&backend, Spec::new()).await.unwrap();
    shell(&checkout, "for n in $(seq 200); do echo content $n >$n; done").await;
    for step in 0..90 {
        checkout
            .sandbox()
            .files()
            .write("1", format!("step {step}"))
            .await
            .unwrap();
        checkout.save_quickly().await.unwrap();
    }
    checkout.close().await.unwrap();
    let objects = store.path().join("w/objects").read_dir().unwrap();
    let objects: Vec<_> = objects
        .map(|object| std::fs::read_to_string(object.unwrap().path()).unwrap())
        .collect();
    assert!(!objects.contains(&"step 0".into()), "nothing was deleted");
    assert_eq!(objects.iter().filter(|object| object.lines().count() == 200).count(), 1);

    workspace.rollback("60").await.unwrap();
    let checkout = workspace.spawn(&backend, Spec::new()).await.unwrap();
    let output = checkout.sandbox().exec(Command::shell("cat 200 1")).await.unwrap();
    assert_eq!(output.stdout_text(), "content 200\nstep 59");
}

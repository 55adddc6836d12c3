//! Making one sandbox's files the same as another's.

use sandkit_core::driver::Control;
use sandkit_core::{Outcome, Signal};

use crate::bubblewrap::has_other_users;
use crate::sandbox::{TestSandbox, collect, command, patiently, read_until};

const DESCRIBE_TREE: &str = "cd /tree; find . -exec stat -c '%N %A %h %u:%g %Y' {} + | sort; cat file was-folder";

#[tokio::test]
async fn a_mirror_has_the_same_files_and_no_others() {
    let source = TestSandbox::new().await;
    let target = TestSandbox::new().await;
    let owner = if has_other_users() { "7:8" } else { "0:0" };
    let source_tree = format!(
        "mkdir -p /tree/was-file/inner /elsewhere; cd /tree
        seq 300000 >file; ln file hard-link; ln -s /elsewhere now-link; mkfifo fifo; echo new >was-folder
        echo safe >/elsewhere/extra; chown -h {owner} file now-link; chmod 4750 file; chmod 700 was-file
        find . -exec touch -h -d @1000 {{}} +"
    );
    source.sh(&source_tree).await;
    let target_tree = "mkdir -p /tree/was-folder/inner /tree/now-link /tree/extra/inner; cd /tree
        touch file was-file now-link/extra";
    target.sh(target_tree).await;

    let left_out = patiently(source.driver.mirror_to(&target.driver)).await.unwrap();
    assert!(left_out.contains(&"/usr".into()), "{left_out:?}");
    assert!(!left_out.contains(&"/proc".into()), "{left_out:?}");
    assert!(target.sh(DESCRIBE_TREE).await == source.sh(DESCRIBE_TREE).await);
    // Removing `now-link/extra` must not go through the new symlink.
    assert_eq!(target.sh("cat /elsewhere/extra").await, "safe\n");
}

#[tokio::test]
async fn the_workload_is_frozen_and_thawed_and_a_stopped_process_stays_stopped() {
    let source = TestSandbox::new().await;
    let target = TestSandbox::new().await;
    let waits_for_thaw = r#"$SIG{CONT} = sub { exit 7 }; syswrite STDOUT, "ready"; sleep 600"#;
    let mut running = source.start(command(&["perl", "-e", waits_for_thaw])).await;
    read_until(&mut running.events, "ready").await;
    let stopped = source.start(command(&["sleep", "600"])).await;
    source
        .control(&stopped.id, Control::Signal(Signal::STOP))
        .await
        .unwrap();
    let is_stopped = format!("grep -q stopped /proc/{}/status", stopped.pid.unwrap());
    source.until(&is_stopped).await;

    patiently(source.driver.mirror_to(&target.driver)).await.unwrap();
    assert_eq!(collect(running.events).await.outcome, Some(Outcome::Exited(7)));
    source.sh(&is_stopped).await;
}

//! Making a new or restored sandbox usable.

use sandkit_core::ErrorKind;
use sandkit_remote::supervised::{PrepareOptions, SandboxTransport, SupervisedDriver};

use crate::bubblewrap::has_other_users;
use crate::sandbox::{TestSandbox, collect, command};
use crate::transport::Service;

async fn driver_for(user: &str, sandbox: &TestSandbox) -> SupervisedDriver {
    let mut defaults = sandbox.transport.info().await.unwrap();
    defaults.user = user.into();
    SupervisedDriver::new(sandbox.transport.clone(), defaults)
}

#[tokio::test]
async fn preparing_makes_the_folders_and_stores_the_descriptor() {
    let sandbox = TestSandbox::unprepared(Service::default()).await;
    assert_eq!(
        sandbox.driver.read_descriptor().await.unwrap_err().kind(),
        ErrorKind::NotFound
    );
    let refused = driver_for("missing", &sandbox)
        .await
        .prepare(PrepareOptions::default())
        .await;
    assert_eq!(refused.unwrap_err().kind(), ErrorKind::InvalidInput);

    let options = PrepareOptions {
        descriptor_json: "{}".into(),
        ..PrepareOptions::default()
    };
    sandbox.driver.prepare(options).await.unwrap();
    assert_eq!(sandbox.driver.read_descriptor().await.unwrap(), "{}");
    assert_eq!(
        sandbox.sh("stat -c %a /workspace /root /var/lib/sandkit").await,
        "755\n755\n700\n"
    );
}

#[tokio::test]
async fn a_restore_forgets_commands_unless_it_has_their_processes() {
    let sandbox = TestSandbox::new().await;
    let started = sandbox.start(command(&["true"])).await;
    collect(started.events).await;
    sandbox.until("! grep -qx sandkit-command /proc/[0-9]*/comm").await;
    for (has_processes, listed) in [(true, 1), (false, 0)] {
        let options = PrepareOptions {
            has_processes,
            ..PrepareOptions::default()
        };
        sandbox.driver.prepare(options).await.unwrap();
        assert_eq!(sandbox.processes().await.len(), listed);
    }
}

#[tokio::test]
async fn flattening_gives_new_files_to_the_user_and_keeps_their_modes() {
    let sandbox = TestSandbox::new().await;
    sandbox
        .sh("mkdir -m 1777 /shared; touch /shared/file; chmod 4755 /shared/file")
        .await;
    let uid = if has_other_users() { "7" } else { "0" };
    let options = PrepareOptions {
        flatten_owners: true,
        ..PrepareOptions::default()
    };
    driver_for(uid, &sandbox).await.prepare(options).await.unwrap();
    let owners = sandbox
        .sh("stat -c '%u %a' /shared/file /shared /var/lib/sandkit")
        .await;
    assert_eq!(owners, format!("{uid} 4755\n0 1777\n0 700\n"));
}

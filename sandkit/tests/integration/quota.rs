//! A quota that outlives the backends it was given, as in a server that opens one for each request.

use std::sync::Arc;
use std::time::Duration;

use sandkit::{ErrorKind, Quota, Spec};

#[tokio::test]
async fn a_dropped_backend_is_kept_only_for_its_sandboxes() {
    let homes = [(); 2].map(|()| tempfile::tempdir().unwrap());
    let open = async |index: usize| sandkit::open(&format!("bubblewrap?home={}", homes[index].path().display())).await;
    let quota = Quota::new("acme").sandboxes(1).wait(Duration::ZERO);

    let first = open(0).await.unwrap();
    let driver = Arc::downgrade(&first.driver());
    let id = first
        .with_quota(&quota)
        .spawn(Spec::new().detached())
        .await
        .unwrap()
        .id()
        .clone();
    drop(first);

    let second = open(1).await.unwrap().with_quota(&quota);
    for _ in 0..2 {
        assert_eq!(
            second.spawn(Spec::new()).await.unwrap_err().kind(),
            ErrorKind::QuotaExceeded
        );
    }
    open(0)
        .await
        .unwrap()
        .connect(&id)
        .await
        .unwrap()
        .teardown()
        .await
        .unwrap();
    second.spawn(Spec::new()).await.unwrap().teardown().await.unwrap();
    assert!(driver.upgrade().is_none());
}

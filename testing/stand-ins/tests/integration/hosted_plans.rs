//! E2B, Daytona and Vercel within the limits of a plan: its rate of creations, and its sizes.

use std::time::{Duration, SystemTime};

use sandkit::{Backend, ByteSize, ErrorKind, SnapshotKind, Spec};
use sandkit_stand_ins::calls::{failure, quiet_sandbox, run};
use sandkit_stand_ins::hosted::{SERVICES, Service};
use sandkit_stand_ins::plan::Plan;
use sandkit_stand_ins::proxy::{Fault, Proxy};
use sandkit_stand_ins::{StandIn, cheap_backend, client};

async fn fork_eight(backend: &Backend) {
    let source = backend.spawn(Spec::new()).await.unwrap();
    source.files().write("file", "shared").await.unwrap();
    let clones = source.fork(8).await.unwrap();
    assert_eq!(clones.len(), 8);
    for clone in clones {
        assert_eq!(run(&clone, "cat file").await, "shared");
        clone.teardown().await.unwrap();
    }
    source.teardown().await.unwrap();
}

#[tokio::test]
async fn a_fork_of_eight_succeeds_at_one_creation_a_second_on_e2b() {
    let server = StandIn::with_plan(cheap_backend(), Plan::HOBBY).await;
    fork_eight(&client(&server.url, "").await).await;
    assert_eq!(server.empty().await, 0);
}

#[tokio::test]
async fn a_fork_of_eight_succeeds_at_one_creation_a_second_on_daytona_and_vercel() {
    for service in SERVICES {
        let (url, fleet) = service.start().await;
        // Vercel counts the two CPUs of its default size.
        let quota = if service == Service::Vercel { 2 } else { 1 };
        fleet.limit_creations(Plan { quota, ..Plan::HOBBY });
        fork_eight(&service.client(&url, "").await).await;
        assert_eq!(fleet.empty().await, (0, 0));
    }
}

#[tokio::test]
async fn waiting_for_the_service_uses_up_none_of_the_lifetime() {
    let server = StandIn::on(cheap_backend()).await;
    let proxy = Proxy::before(&server.url).await;
    let backend = client(&proxy.url, "").await;
    let refusal = Fault::Answer(429, &[("retry-after", "5")], String::new());
    proxy.inject("POST /v2/sandboxes", 1, refusal);
    let asked_at = SystemTime::now();
    let info = quiet_sandbox(&backend).await.info().await.unwrap();
    assert!(info.created_at >= asked_at + Duration::from_secs(5));
    server.empty().await;
}

#[tokio::test]
async fn a_size_is_rounded_up_to_one_that_the_service_has_and_never_down() {
    for (service, given_mib, given_cpus) in [(Service::Daytona, 5000, 1.0), (Service::Vercel, 8192, 4.0)] {
        let (url, fleet) = service.start().await;
        let backend = service.client(&url, "").await;
        let spec = Spec::new().memory(ByteSize::mib(5000)).cpus(0.5);
        let sandbox = backend.spawn(spec).await.unwrap();
        let other_client = service.client(&url, "").await;
        let info = other_client.connect(sandbox.id()).await.unwrap().info().await.unwrap();
        let given = (info.default_limits.memory, info.default_limits.cpus);
        assert_eq!(given, (Some(ByteSize::mib(given_mib)), Some(given_cpus)));
        assert_eq!(info.limits.memory, Some(ByteSize::mib(5000)));
        assert!(info.caveats.iter().any(|caveat| caveat.name() == "rounded_size"));

        if service == Service::Daytona {
            let snapshot = sandbox.snapshot(SnapshotKind::Files).await.unwrap();
            let larger = Spec::snapshot(snapshot.id.clone()).memory(ByteSize::gib(8));
            let error = failure(backend.spawn(larger)).await;
            assert_eq!(error.kind(), ErrorKind::LimitExceeded, "{error}");
            backend.delete_snapshot(&snapshot.id).await.unwrap();
        }
        assert_eq!(fleet.empty().await, (1, 0));
    }
}

//! Opening backends by name, a third party's among them.

use std::sync::Arc;

use sandkit::driver::{BackendDriver, BackendFactory, Description, Opened, Settings, SpawnRequest, async_trait};
use sandkit::{Error, ErrorKind, Isolation, Result, Spec};

/// Claims strong isolation, and fails each spawn with its setting, to show who was asked.
struct Vendor(String);

#[async_trait]
impl BackendFactory for Vendor {
    fn name(&self) -> &str {
        "vendor"
    }

    fn settings(&self) -> &[&str] {
        &["region"]
    }

    fn joins_auto(&self) -> bool {
        true
    }

    async fn open(&self, settings: Settings) -> Result<Arc<dyn BackendDriver>> {
        Ok(Arc::new(Self(settings.get("region").unwrap_or(&self.0).to_owned())))
    }
}

#[async_trait]
impl BackendDriver for Vendor {
    fn describe(&self) -> Description {
        Description::new("vendor", Isolation::VirtualMachine, Default::default())
    }

    async fn spawn(&self, _: SpawnRequest) -> Result<Opened> {
        Err(Error::new(ErrorKind::Other, self.0.clone()))
    }
}

#[tokio::test]
async fn a_registered_backend_opens_by_name_and_joins_auto() {
    sandkit::register(Vendor("replaced".into())).unwrap();
    sandkit::register(Vendor("default".into())).unwrap();
    let error = sandkit::open("vendor")
        .await
        .unwrap()
        .spawn(Spec::new())
        .await
        .unwrap_err();
    assert_eq!(error.to_string(), "spawn on vendor: default");

    let vendor = sandkit::open("vendor?region=eu%20west").await.unwrap();
    assert_eq!(
        vendor.spawn(Spec::new()).await.unwrap_err().to_string(),
        "spawn on vendor: eu west"
    );
    assert_eq!(
        vendor.spawn(Spec::new().pids(64)).await.unwrap_err().kind(),
        ErrorKind::Unsupported
    );
    assert_eq!(
        sandkit::open("vendor?zone=a").await.unwrap_err().fix(),
        Some("it takes region")
    );

    let auto = sandkit::open("auto").await.unwrap();
    let sandbox = auto.spawn(Spec::new()).await.unwrap();
    assert_eq!(
        sandkit::connect(sandbox.id()).await.unwrap().id().backend(),
        "bubblewrap"
    );
    let strong = Spec::new().min_isolation(Isolation::VirtualMachine);
    assert_eq!(auto.spawn(strong.clone()).await.unwrap_err().backend(), Some("vendor"));
    let refusals = auto.spawn(strong.pids(64)).await.unwrap_err();
    assert!(
        refusals.message().contains("min_isolation") && refusals.message().contains("process_limit"),
        "{refusals}"
    );
    sandbox.teardown().await.unwrap();
}

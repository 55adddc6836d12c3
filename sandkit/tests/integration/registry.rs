//! Opening backends by name, a third party's among them.

use std::sync::Arc;

use sandkit::driver::{BackendDriver, BackendFactory, Description, Opened, Settings, SpawnRequest, async_trait};
use sandkit::{Caveat, CaveatScope, Error, ErrorKind, Isolation, Registry, Result, Spec};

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

/// Has a caveat or none, and fails each spawn with its name. It refuses a spec that has a variable of that name.
#[derive(Clone)]
struct Candidate {
    name: &'static str,
    caveat: Option<CaveatScope>,
}

#[async_trait]
impl BackendFactory for Candidate {
    fn name(&self) -> &str {
        self.name
    }

    fn joins_auto(&self) -> bool {
        true
    }

    async fn open(&self, _: Settings) -> Result<Arc<dyn BackendDriver>> {
        Ok(Arc::new(self.clone()))
    }
}

#[async_trait]
impl BackendDriver for Candidate {
    fn describe(&self) -> Description {
        let mut description = Description::new(self.name, Isolation::SharedKernel, Default::default());
        description.caveats = Vec::from_iter(self.caveat.map(|scope| Caveat::new("odd", scope, "it is odd", "none")));
        description
    }

    async fn spawn(&self, request: SpawnRequest) -> Result<Opened> {
        let refuses = request.spec.get_env().contains_key(self.name);
        let kind = if refuses {
            ErrorKind::Unsupported
        } else {
            ErrorKind::Other
        };
        Err(Error::new(kind, self.name))
    }
}

#[tokio::test]
async fn auto_passes_over_a_caveat_that_concerns_the_spec_if_another_backend_will_do() {
    let mut registry = Registry::new();
    for (name, caveat) in [("first", Some(CaveatScope::Images)), ("second", None)] {
        registry.register(Candidate { name, caveat }).unwrap();
    }
    let auto = registry.open("auto").await.unwrap();
    for (spec, chosen) in [
        (Spec::new(), "first"),
        (Spec::image("any"), "second"),
        (Spec::image("any").env("second", ""), "first"),
    ] {
        assert_eq!(auto.spawn(spec).await.unwrap_err().message(), chosen);
    }
}

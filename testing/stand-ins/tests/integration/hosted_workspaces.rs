//! A workspace on a hosted service, whose saves run a script in the sandbox.

use sandkit::tools::{LeftOutReason, Seed, Workspaces};
use sandkit::{Command, Spec};
use sandkit_stand_ins::calls::run;
use sandkit_stand_ins::hosted::Service;
use sandkit_stand_ins::proxy::Proxy;

const PREPARE: &str = "mkdir -p a b $(seq -f many/%g 50); echo 1 >a/f; echo 2 >b/f; touch -d 2001-01-01 a/f b/f";
const CHANGES: [&str; 4] = [
    "echo 3 >a/f; touch -d 2001-01-01 a/f",
    "mv a c; mv b a; mv c b",
    "rm -r many/1*; ln -s a link; printf x >\"$(printf 'odd\\n\\377')\"; : >empty; chmod 750 a",
    "seq 300000 >long; echo 4 | tee many/3/f many/4/f",
];
const LISTING: &str = "find . -mindepth 1 ! -type p -printf '%p %y %m %l\\n' | sort; find . -type f -printf '%T@ ' -exec cksum {} \\; | sort";

#[tokio::test]
async fn a_quick_save_is_one_command_and_finds_every_change() -> sandkit::Result<()> {
    let service = Service::Vercel;
    let (url, fleet) = service.start().await;
    let proxy = Proxy::before(&url).await;
    let store = tempfile::tempdir().unwrap();
    let workspace = Workspaces::at(store.path()).create("w", Seed::empty()).await?;
    let backend = service.client(&proxy.url, "").await;
    let checkout = workspace.spawn(&backend, Spec::new().detached().user("1234")).await?;
    let sandbox = checkout.sandbox();
    for change in [PREPARE].into_iter().chain(CHANGES) {
        // The pause outlasts the slack that a scan allows for the clock.
        sandbox.exec(Command::shell(format!("{change}; sleep 0.1"))).await?;
        proxy.take();
        assert!(checkout.save_quickly().await?.is_new, "{change}");
        let requests = proxy.take().len();
        assert!(requests < 10, "{change}: {requests} requests");
        assert!(!checkout.save().await?.is_new, "{change}");
    }

    run(sandbox, "mkfifo pipe; chmod 0 b").await;
    let saved = checkout.save_quickly().await?;
    let reasons = ["b", "pipe"].map(|path| saved.why_left_out(&path.into()));
    assert_eq!(reasons, [Some(LeftOutReason::Unreadable), Some(LeftOutReason::Special)]);

    let listing = run(sandbox, &format!("chmod 755 b; {LISTING}")).await;
    checkout.close().await?;
    fleet.empty().await;
    let local = workspace
        .spawn(&sandkit::open("bubblewrap").await?, Spec::new())
        .await?;
    assert_eq!(run(local.sandbox(), LISTING).await, listing);
    Ok(())
}

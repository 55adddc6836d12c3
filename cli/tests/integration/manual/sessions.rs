//! The blocks of the pages on sessions and middleware.

use std::sync::{Arc, Mutex};

use sandkit::{Command, Event, Result, Spec};

#[tokio::test]
#[rustfmt::skip]
async fn sessions() -> Result<()> {
    let backend = sandkit::open("bubblewrap").await?;
    let sandbox = backend.spawn(Spec::new()).await?;
    let session = sandbox.session().await?;
    session.run("cd /tmp; export NAME=kept").await?;
    assert_eq!(session.run("echo $PWD $NAME").await?.stdout_text(), "/tmp kept\n");
    session.close().await?;

    let build = sandbox.named_session("build").await?;
    build.run("mkdir app; cd app").await?;

    let reconnected = backend.connect(sandbox.id()).await?; // This can be another process.
    assert_eq!(reconnected.sessions().await?, ["build"]);
    let build = reconnected.named_session("build").await?;
    assert_eq!(build.run("pwd").await?.stdout_text(), "/workspace/app\n");

    let (_process, mut events) = build.stream(Command::shell("echo compiling; cd ..")).await?;
    while let Some(event) = events.next().await {
        if let Event::Stdout(data) = event? {
            print!("{}", String::from_utf8_lossy(&data));
        }
    }
    assert_eq!(build.run("pwd").await?.stdout_text(), "/workspace\n");
    sandbox.teardown().await
}

async fn ask_operator(question: String) -> bool {
    tokio::task::yield_now().await;
    question == "rm -rf scratch"
}

#[tokio::test]
#[rustfmt::skip]
async fn middleware() -> Result<()> {
    let backend = sandkit::open("bubblewrap").await?.with_middleware(async |call| {
        if call.line().is_some_and(|line| line.contains("git push")) {
            return Err(call.deny("pushing needs a review"));
        }
        if call.writes_outside("/workspace") {
            return Err(call.deny("only /workspace is writable"));
        }
        call.run().await
    });

    let sandbox = backend.spawn(Spec::new()).await?;
    let error = sandbox.session().await?.run("git push").await.unwrap_err();
    assert_eq!(error.denial().unwrap().reason(), "pushing needs a review");

    let failures = Arc::new(Mutex::new(Vec::new()));
    let noted = Arc::clone(&failures);
    let backend = backend.with_middleware(async move |call| {
        let description = call.to_string();
        let reply = call.map_command(|command| command.env("CI", "1")).run().await?;
        if reply.outcome().is_some_and(|outcome| !outcome.success()) {
            noted.lock().unwrap().push(description);
        }
        Ok(reply)
    });

    let backend = backend.with_middleware(async |call| {
        let is_risky = call.line().is_some_and(|line| line.contains("rm -rf")) || call.may_write(".git");
        if is_risky && !ask_operator(call.to_string()).await {
            return Err(call.deny("the operator said no"));
        }
        call.run().await
    });

    let layered = backend.connect(sandbox.id()).await?;
    layered.exec(Command::shell("exit $CI")).await?;
    assert_eq!(*failures.lock().unwrap(), ["exit $CI"]);
    assert!(layered.exec(Command::shell("rm -rf scratch")).await?.success());
    assert!(layered.files().write(".git/HEAD", "").await.unwrap_err().denial().is_some());

    let mut registry = sandkit::registry();
    registry.wrap_backends(|backend| backend.with_middleware(async |call| Err(call.deny("this client only watches"))));
    let watched = registry.connect(sandbox.id()).await?;
    assert!(watched.exec(Command::new("true")).await.unwrap_err().denial().is_some());
    sandbox.teardown().await
}

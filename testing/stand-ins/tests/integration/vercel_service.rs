//! The backend `vercel` against what only Vercel does: tokens that expire, and a `sudo` in front of each script.

use std::time::{Duration, SystemTime, UNIX_EPOCH};

use base64::prelude::{BASE64_URL_SAFE_NO_PAD, Engine};
use sandkit::backends::Vercel;
use sandkit::{Backend, ErrorKind, Registry, Result, Spec};
use sandkit_stand_ins::KEY;
use sandkit_stand_ins::calls::{failure, quiet_sandbox, run};
use sandkit_stand_ins::hosted::Service;

/// A token that expires this many seconds from now.
fn oidc_token(seconds: i64) -> String {
    let now = SystemTime::now().duration_since(UNIX_EPOCH).unwrap().as_secs();
    let expiry = now.saturating_add_signed(seconds);
    let claims = serde_json::json!({"owner_id": "team", "project_id": "project", "exp": expiry});
    format!("head.{}.signature", BASE64_URL_SAFE_NO_PAD.encode(claims.to_string()))
}

async fn open(url: &str, variables: &[(&str, &str)]) -> Result<Backend> {
    let mut registry = Registry::new();
    let variables = variables.iter().copied().chain([("SANDKIT_VERCEL_URL", url)]);
    registry.register(Vercel::with_variables(variables))?;
    registry.open("vercel").await
}

#[tokio::test]
async fn an_expired_oidc_token_hides_no_good_login() {
    let (url, _fleet) = Service::Vercel.start().await;
    let expired = oidc_token(-10);
    let stale = ("VERCEL_OIDC_TOKEN", expired.as_str());
    let error = failure(open(&url, &[stale])).await;
    assert!(
        error.kind() == ErrorKind::Unavailable && error.message().contains("expired"),
        "{error}"
    );

    let with_token = open(&url, &[stale, ("VERCEL_TOKEN", KEY)]).await.unwrap();
    with_token.probe().await.unwrap();

    let data_folder = tempfile::tempdir().unwrap();
    let cli_folder = data_folder.path().join("com.vercel.cli");
    std::fs::create_dir(&cli_folder).unwrap();
    std::fs::write(cli_folder.join("auth.json"), format!(r#"{{"token": "{KEY}"}}"#)).unwrap();
    let data_home = ("XDG_DATA_HOME", data_folder.path().to_str().unwrap());
    open(&url, &[stale, data_home]).await.unwrap().probe().await.unwrap();
}

#[tokio::test]
async fn a_token_that_is_about_to_expire_is_read_again_or_gives_a_caveat() {
    let (url, fleet) = Service::Vercel.start().await;
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, oidc_token(5)).unwrap();
    let token_file = ("VERCEL_OIDC_TOKEN_FILE", file.path().to_str().unwrap());
    let backend = open(&url, &[token_file]).await.unwrap();
    std::fs::write(&file, format!("{}\r\n", oidc_token(600))).unwrap();
    tokio::time::sleep(Duration::from_secs(6)).await;
    assert!(backend.spawn(Spec::new()).await.unwrap().caveats().is_empty());

    let backend = open(&url, &[("VERCEL_OIDC_TOKEN", &oidc_token(600))]).await.unwrap();
    assert_eq!(
        backend.spawn(Spec::new()).await.unwrap().caveats()[0].name(),
        "token_expires"
    );
    assert!(quiet_sandbox(&backend).await.caveats().is_empty());
    fleet.empty().await;
}

#[tokio::test]
async fn an_abandoned_script_is_killed_and_not_only_its_sudo() {
    // The next script to start hangs, and the ones after it run in the real Perl again.
    const HANG_ONCE: &str = r"printf '#!/bin/sh\nrm $0; echo $$ >/hung; while sleep 1; do :; done' >/usr/local/bin/perl
        chmod +x /usr/local/bin/perl";
    let (url, fleet) = Service::Vercel.start().await;
    let sandbox = quiet_sandbox(&Service::Vercel.client(&url, "").await).await;
    run(&sandbox, HANG_ONCE).await;
    let impatient = Service::Vercel.client(&url, "request_timeout=3s").await;
    impatient.connect(sandbox.id()).await.unwrap();
    let await_end =
        "pid=$(cat /hung) || exit; for _ in $(seq 300); do kill -0 $pid || { echo ended; exit; }; sleep 0.1; done";
    assert_eq!(run(&sandbox, await_end).await, "ended\n");
    fleet.empty().await;
}

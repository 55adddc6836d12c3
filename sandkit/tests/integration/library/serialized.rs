//! Results keep their names in JSON, and load back.

use std::time::{Duration, UNIX_EPOCH};

use futures_util::TryStreamExt;
use sandkit::{
    Capability, Command, Error, ErrorKind, Event, Exit, FileKind, Metadata, Mount, NotStarted, Outcome, Output, Secret,
    Signal, SnapshotKind, Spec, Tmpfs,
};
use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use super::spawn;

/// Asserts that `value` loads back from its JSON, and returns that.
#[track_caller]
fn round_trip<T: Serialize + DeserializeOwned + std::fmt::Debug>(value: &T) -> Value {
    let text = serde_json::to_string(value).unwrap();
    let loaded: T = serde_json::from_str(&text).unwrap();
    assert_eq!(format!("{loaded:?}"), format!("{value:?}"));
    assert_eq!(serde_json::to_string(&loaded).unwrap(), text);
    serde_json::from_str(&text).unwrap()
}

#[test]
fn output_is_readable_and_exact() {
    let output = Output::new(Outcome::Exited(1))
        .with_stdout("é\n")
        .with_stderr(b"a\xff")
        .with_duration(Duration::from_micros(1500));
    let expected = json!({
        "outcome": "exited", "code": 1, "signal": null, "duration_ms": 1.5,
        "stdout": "é\n", "stderr": "a\u{fffd}", "stderr_base64": "Yf8=", "stdout_dropped": 0, "stderr_dropped": 0,
    });
    assert_eq!(round_trip(&output), expected);
    assert_eq!(serde_json::from_value::<Output>(expected).unwrap(), output);
    assert_eq!(round_trip(&output.check().unwrap_err())["output"]["code"], 1);
}

#[test]
fn every_outcome_and_event_has_its_names() {
    for (outcome, key, value) in [
        (Outcome::Exited(0), "code", json!(0)),
        (Outcome::Signalled(Signal::KILL), "signal", json!(9)),
        (Outcome::TimedOut, "outcome", json!("timed_out")),
        (Outcome::OutOfMemory, "outcome", json!("out_of_memory")),
        (
            Outcome::NotStarted(NotStarted::NoSuchCwd),
            "reason",
            json!("no_such_cwd"),
        ),
    ] {
        assert_eq!(round_trip(&outcome)[key], value);
        let duration = Duration::new(fastrand::u64(..86_400), fastrand::u32(..1_000_000_000));
        let exit = round_trip(&Event::Exit(Exit::new(outcome, duration)));
        assert_eq!((&exit["event"], &exit[key]), (&json!("exit"), &value));
    }
    assert_eq!(
        round_trip(&Event::Stderr(b"\xc3"[..].into())),
        json!({ "event": "stderr", "text": "\u{fffd}", "base64": "ww==" })
    );
    assert_eq!(
        round_trip(&Event::Skipped(7)),
        json!({ "event": "skipped", "bytes": 7 })
    );
    let incomplete = serde_json::from_str::<Outcome>(r#"{"outcome": "exited"}"#).unwrap_err();
    assert!(incomplete.to_string().contains("missing field `code`"));
}

#[test]
fn any_time_that_a_guest_gives_a_file_loads_back() {
    for (time, text) in [
        (UNIX_EPOCH + Duration::new(86_400, 5), "1970-01-02T00:00:00.000000005Z"),
        (UNIX_EPOCH - Duration::from_millis(1500), "@-1.500000000"),
        (
            UNIX_EPOCH + Duration::from_secs(253_402_300_800),
            "@253402300800.000000000",
        ),
    ] {
        let mut metadata = Metadata::new(FileKind::Symlink, 0o777);
        metadata.modified = time;
        metadata.link_target = Some(b"\xff"[..].into());
        assert_eq!(round_trip(&metadata)["modified"], text);
    }
}

#[test]
fn capabilities_and_error_kinds_parse_from_their_names() {
    for capability in Capability::all() {
        assert_eq!(round_trip(&capability), capability.name());
        assert_eq!(capability.name().parse::<Capability>().unwrap(), capability);
    }
    assert_eq!(" Allow-List".parse::<Capability>().unwrap(), Capability::AllowList);
    let unknown: Error = "flying".parse::<Capability>().unwrap_err();
    assert_eq!(round_trip(&unknown)["kind"], "invalid_input");
    for kind in [ErrorKind::NotAFolder, ErrorKind::Gone, ErrorKind::CommandFailed] {
        assert_eq!(round_trip(&kind), kind.name());
        assert_eq!(kind.to_string().parse::<ErrorKind>().unwrap(), kind);
    }
}

#[tokio::test]
async fn a_real_sandboxs_results_load_back() {
    let volume = format!("serde-{}", fastrand::u64(..));
    let spec = Spec::new()
        .env("A", "1")
        .allow("example.invalid")
        .secret(Secret::new("TOKEN", "example.invalid", "hunter2"))
        .mount(Mount::volume(&volume, "/volume").without_copy())
        .mount(Mount::tmpfs("/scratch", Tmpfs::new()));
    let sandbox = spawn(spec).await;
    let backend = sandbox.backend();
    let info = round_trip(&sandbox.info().await.unwrap());
    assert_eq!(
        (&info["env"]["A"], &info["secrets"][0]),
        (&json!("1"), &json!("TOKEN@example.invalid"))
    );

    let command = || Command::shell(r"printf 'a\377\n' | tee file");
    let lines = sandbox.stream(command()).await.unwrap().1.lines();
    assert_eq!(
        round_trip(&lines.try_collect::<Vec<_>>().await.unwrap())[0]["base64"],
        "Yf8="
    );
    sandbox.start(command()).await.unwrap().wait().await.unwrap();
    assert_eq!(round_trip(&sandbox.processes().await.unwrap())[0]["exit"]["code"], 0);
    assert!(round_trip(&sandbox.usage().await.unwrap())["cpu_ms"].is_number());
    assert_eq!(
        round_trip(&sandbox.files().list(".").await.unwrap())[0]["metadata"]["kind"],
        "file"
    );
    assert_eq!(
        round_trip(&sandbox.files().read("missing").await.unwrap_err())["operation"],
        "read"
    );
    assert_eq!(round_trip(&sandbox.diff().await.unwrap())[0]["kind"], "added");
    assert_eq!(json!(backend.capabilities())[0], "native_programs");

    let snapshot = sandbox.snapshot(SnapshotKind::Files).await.unwrap();
    assert_eq!(round_trip(&snapshot)["kind"], "files");
    let restore: Spec = serde_json::from_value(round_trip(&Spec::snapshot(snapshot.id.clone()))).unwrap();
    let restored = backend.spawn(restore).await.unwrap();
    assert_eq!(restored.files().read("file").await.unwrap(), b"a\xff\n");

    restored.teardown().await.unwrap();
    sandbox.teardown().await.unwrap();
    backend.delete_snapshot(&snapshot.id).await.unwrap();
    backend.remove_volume(&volume).await.unwrap();
}

#[test]
fn a_loaded_secret_keeps_its_restrictions_and_gets_its_value_from_the_environment() {
    let secret = Secret::new("CARGO_PKG_NAME", "example.com", "hunter2").only_in("Authorization");
    let written = round_trip(&Spec::new().secret(secret));
    let table = json!({ "name": "CARGO_PKG_NAME", "host": "example.com", "only_in": ["authorization"] });
    assert_eq!(written, json!({ "secrets": [table] }));

    let loaded: Spec = serde_json::from_value(written).unwrap();
    assert_eq!(loaded.get_secrets()[0].reveal(), None);
    let spec = loaded.read_secrets_from_env().unwrap();
    assert_eq!(spec.get_secrets()[0].reveal(), Some("sandkit"));
    assert_eq!(spec.get_secrets()[0].headers(), ["authorization"]);
}

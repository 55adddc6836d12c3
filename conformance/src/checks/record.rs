//! The record (a sandbox's audit log), and the report of the resources that a sandbox uses.

use futures_util::TryStreamExt;
use sandkit_core::record::{Activity, Entry, Witness};
use sandkit_core::{ByteSize, Capability, Command, Network, Ready, Records, Sandbox, Spec};

use crate::assertions::{ensure, ensure_eq};
use crate::context::{Checked, Context};
use crate::test_server::TestServer;
use crate::workload::{fetch, python, run_shell};

checks! {
    it_tells_what_was_done_and_what_it_lacks,
    every_end_of_a_command_is_written [Processes],
    connections_are_counted [ProxiedEgress],
    later_clients_add_to_it [Detach],
    a_flood_of_connections_cannot_hide_a_command [ProxiedEgress],
    usage_has_every_live_process [Usage, Processes],
}

/// Spawns a sandbox whose activity is written to `records`.
async fn spawn_recorded(cx: &Context, records: &Records, spec: Spec) -> Checked<Sandbox> {
    Ok(cx.track(cx.backend().with_records(records).spawn(spec).await?))
}

/// Fails unless each of `expected` is a prefix of some entry's text, in this order. Other entries may come between.
#[track_caller]
fn expect_in_order(entries: &[Entry], expected: &[&str]) -> Checked {
    let lines: Vec<_> = entries.iter().map(comparable_text).collect();
    let mut rest = lines.iter();
    let missing = expected
        .iter()
        .find(|start| !rest.any(|line| line.starts_with(**start)));
    ensure(
        missing.is_none(),
        format!("{missing:?} is not in its place in {lines:?}"),
    )
}

/// An entry's text without the parts that vary: the timestamp that leads it, and any word in square brackets.
fn comparable_text(entry: &Entry) -> String {
    let line = entry.to_string();
    let words = line.split_whitespace().skip(1).filter(|word| !word.starts_with('['));
    words.collect::<Vec<_>>().join(" ")
}

async fn it_tells_what_was_done_and_what_it_lacks(cx: Context) -> Checked {
    let folder = tempfile::tempdir()?;
    let records = Records::at(folder.path()).diff_timeout(cx.scaled_seconds(60));
    let sandbox = spawn_recorded(&cx, &records, cx.spec().workdir("/work")).await?;
    let followed = tokio::spawn(records.follow(sandbox.id()).try_collect::<Vec<_>>());
    sandbox.files().write("a", "text").await?;
    sandbox.files().rename("a", "b").await?;
    // This read fails on purpose, for the record to show.
    sandbox.files().read("none").await.ok();
    sandbox
        .exec(Command::shell(r#"touch "$(printf 'c\033')"; exit 3"#))
        .await?;
    sandbox.teardown().await?;
    let entries = records.read(sandbox.id()).await?;
    let file_entries = [
        "host spawned",
        "host file write /work/a",
        "host file rename /work/a to /work/b",
        "host file read /work/none failed:",
    ];
    expect_in_order(
        &entries,
        &[
            &file_entries[..],
            &["host command", "guest exit exited 3 after", "host ended torn down"],
        ]
        .concat(),
    )?;
    for (capability, entry_if_supported, entry_if_unsupported) in [
        (
            Capability::Diff,
            r"guest diff added /work/c\u{1b}",
            "host missing diff:",
        ),
        (Capability::Usage, "guest usage", "host missing usage:"),
        (Capability::ProxiedEgress, "host spawned", "host missing connections:"),
    ] {
        expect_in_order(
            &entries,
            &[if cx.supports(capability) {
                entry_if_supported
            } else {
                entry_if_unsupported
            }],
        )?;
    }
    ensure_eq(
        cx.with_timeout("the stream to end", followed).await???.len(),
        entries.len(),
    )
}

async fn every_end_of_a_command_is_written(cx: Context) -> Checked {
    let folder = tempfile::tempdir()?;
    let records = Records::at(folder.path());
    let sandbox = spawn_recorded(&cx, &records, cx.spec()).await?;
    let outcomes = async || {
        let outcome = |entry: Entry| {
            if let Activity::Exit { outcome, .. } = entry.activity {
                Some(outcome)
            } else {
                None
            }
        };
        Checked::Ok(
            records
                .read(sandbox.id())
                .await?
                .into_iter()
                .filter_map(outcome)
                .collect::<Vec<_>>(),
        )
    };
    sandbox
        .exec(Command::shell("sleep 600").timeout(std::time::Duration::from_millis(100)))
        .await?;
    sandbox.exec(Command::new("no-such-program")).await?;
    drop(sandbox.stream(Command::shell("sleep 600")).await?);
    drop(sandbox.start(Command::shell("true")).await?);
    cx.wait_until("an exit that nobody waits for", || async {
        Ok(outcomes().await?.len() == 4)
    })
    .await?;
    let killed = sandbox.start(Command::shell("sleep 600")).await?;
    killed.kill().await?;
    killed.wait().await?;
    ensure_eq(
        outcomes().await?,
        ["timed_out", "not_started", "cancelled", "exited", "signalled"],
    )
}

async fn connections_are_counted(cx: Context) -> Checked {
    let folder = tempfile::tempdir()?;
    let allowed = TestServer::http().await?;
    let other = TestServer::http().await?;
    let records = Records::at(folder.path());
    let sandbox = spawn_recorded(&cx, &records, cx.spec().allow(allowed.allow_rule())).await?;
    let post = "import sys, urllib.request as u; u.urlopen(sys.argv[1], bytes(100_000)).read()";
    sandbox.exec(python(post).arg(allowed.url())).await?;
    fetch(&sandbox, &other.url()).await?;
    sandbox.set_network(Network::None).await?;
    let entries = records.read(sandbox.id()).await?;
    let allowed_entry = format!("host allowed {} at 127.0.0.1", allowed.address());
    let refused_entry = format!("host refused {}:", other.address());
    expect_in_order(&entries, &[&allowed_entry, &refused_entry, "host set_network none"])?;
    let counted = entries.iter().find_map(|entry| match entry.activity {
        Activity::Closed { sent, received, .. } => Some((sent, received, entry.witness)),
        _ => None,
    });
    let request_head_size = allowed.traffic().requests.concat().len() as u64;
    let response_head_size = "HTTP/1.1 200 OK\r\nContent-Length: 100000\r\n\r\n".len() as u64;
    ensure_eq(
        counted,
        Some((100_000 + request_head_size, 100_000 + response_head_size, Witness::Host)),
    )
}

async fn later_clients_add_to_it(cx: Context) -> Checked {
    let folder = tempfile::tempdir()?;
    let records = Records::at(folder.path());
    let sandbox = spawn_recorded(&cx, &records, cx.spec()).await?;
    let later = cx.backend().with_records(&records).connect(sandbox.id()).await?;
    later.files().mkdir("/tmp/later").await?;
    drop(later);
    sandbox.files().mkdir("/tmp/owner").await?;
    let entries = records.read(sandbox.id()).await?;
    ensure(
        !entries
            .iter()
            .any(|entry| matches!(entry.activity, Activity::Ended { .. })),
        "it ended with a later client",
    )?;
    expect_in_order(
        &entries,
        &[
            "host spawned",
            "host file mkdir /tmp/later",
            "host file mkdir /tmp/owner",
        ],
    )
}

async fn a_flood_of_connections_cannot_hide_a_command(cx: Context) -> Checked {
    let folder = tempfile::tempdir()?;
    let max_size = ByteSize::bytes(64 * 1024);
    let records = Records::at(folder.path()).max_size(max_size);
    let sandbox = spawn_recorded(&cx, &records, cx.spec().allow("a.invalid")).await?;
    let flood = "import urllib.request as u
for _ in range(200):
    try: u.urlopen('http://' + ('x' * 60 + '.') * 4 + 'invalid')
    except OSError: pass";
    sandbox.exec(python(flood)).await?;
    sandbox.exec(Command::new("echo").arg("last")).await?;
    sandbox.teardown().await?;
    let expected = [
        "host refused",
        "host missing refusals:",
        "host command echo last",
        "host missing refusals: entries left out",
        "host ended",
    ];
    let mut entries = records.read(sandbox.id()).await?;
    entries.dedup_by(|a, b| {
        matches!(
            (&a.activity, &b.activity),
            (Activity::Refused { .. }, Activity::Refused { .. })
        )
    });
    expect_in_order(&entries, &expected)?;
    ensure(
        records.path(sandbox.id()).metadata()?.len() <= max_size.as_u64(),
        "it is over its bound",
    )
}

async fn usage_has_every_live_process(cx: Context) -> Checked {
    let sandbox = cx.spawn_default().await?;
    ensure_eq(sandbox.usage().await?.processes.len(), 0)?;
    let spin = "import time\nwhile time.process_time() < 0.5: pass";
    sandbox.exec(python(spin)).await?;
    let large_process = sandbox
        .start(python(
            "import time; held = b'x' * 2**25; print('full', flush=True); time.sleep(600)",
        ))
        .await?;
    large_process
        .wait_ready(Ready::output("full").timeout(cx.scaled_seconds(60)))
        .await?;
    run_shell(&sandbox, "setsid sleep 654 &").await?;
    cx.wait_until("the orphan", || async {
        Ok(sandbox
            .usage()
            .await?
            .processes
            .iter()
            .any(|process| process.command == "sleep 654"))
    })
    .await?;
    let usage = sandbox.usage().await?;
    let large_usage = usage
        .processes
        .iter()
        .find(|process| Some(process.pid) == large_process.pid());
    let has_plausible_memory =
        large_usage.is_some_and(|large_usage| (ByteSize::mib(32)..=usage.memory).contains(&large_usage.memory));
    ensure(
        has_plausible_memory && usage.processes.len() == 2 && usage.cpu.as_millis() >= 450,
        format!("{usage:?}"),
    )
}

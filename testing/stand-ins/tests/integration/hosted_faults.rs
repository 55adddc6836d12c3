//! The backends `daytona` and `vercel` under the faults that `e2b_faults` injects, and under their own.

use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use sandkit::{Backend, Command, EndCause, ErrorKind, Filter, Network, Outcome, SnapshotKind, Spec};
use sandkit_stand_ins::KEY;
use sandkit_stand_ins::calls::{answer, failure, quiet_sandbox, run};
use sandkit_stand_ins::hosted::{Fleet, Service};
use sandkit_stand_ins::proxy::{Fault, Proxy, Seen};

macro_rules! on_each {
    ($($test:ident,)+) => {
        mod daytona {
            $(#[tokio::test] async fn $test() { super::$test(super::Rig::new(super::Service::Daytona).await).await })+
        }
        mod vercel {
            $(#[tokio::test] async fn $test() { super::$test(super::Rig::new(super::Service::Vercel).await).await })+
        }
    };
}

on_each! {
    a_rate_limit_is_waited_out_or_named,
    nothing_is_created_twice,
    no_command_runs_twice,
    a_cut_stream_loses_nothing,
    a_stalled_reply_ends_at_its_deadline,
    an_empty_page_is_not_the_end_and_endless_pages_are,
    a_malformed_body_is_named_and_no_error_shows_the_key,
    a_sandbox_that_expires_during_a_command_is_gone,
    input_is_never_sent_twice,
    the_network_is_in_force_when_a_call_returns,
    another_process_restores_a_snapshot_and_nothing_is_left,
    what_the_service_cannot_do_is_refused_by_name,
    a_workload_cannot_hide_its_sandbox,
}

struct Rig {
    service: Service,
    fleet: Arc<Fleet>,
    proxy: Proxy,
    backend: Backend,
    create: &'static str,
    list: &'static str,
    start: &'static str,
    /// The request that a command's output answers.
    output: &'static str,
}

impl Rig {
    async fn new(service: Service) -> Self {
        let (url, fleet) = service.start().await;
        let proxy = Proxy::before(&url).await;
        let [create, list, start, output] = match service {
            Service::Daytona => ["POST /sandboxes", "GET /sandboxes", "/processes", "/logs"],
            Service::Vercel => ["POST /v3/sandboxes", "GET /v2/sandboxes", "/cmd", "/cmd"],
        };
        Self {
            service,
            fleet,
            backend: service.client(&proxy.url, "create_wait=8s").await,
            proxy,
            create,
            list,
            start,
            output,
        }
    }

    fn seen(&self, route: &str) -> Vec<Seen> {
        self.proxy
            .take()
            .into_iter()
            .filter(|request| request.route.ends_with(route))
            .collect()
    }
}

async fn a_rate_limit_is_waited_out_or_named(rig: Rig) {
    rig.proxy
        .inject(rig.create, 1, Fault::Answer(429, &[("retry-after", "2")], "{}".into()));
    let _sandbox = quiet_sandbox(&rig.backend).await;
    let tries = rig.seen(rig.create);
    assert!(tries[1].at - tries[0].at >= Duration::from_secs(2));
    for (headers, is_retried) in [(&[][..], true), (&[("retry-after", "9999")], false)] {
        rig.proxy.inject(
            rig.create,
            99,
            Fault::Answer(429, headers, r#"{"error":{"message":"slow down"}}"#.into()),
        );
        let error = failure(rig.backend.spawn(Spec::new())).await;
        assert_eq!(
            (error.kind(), error.is_retry_safe()),
            (ErrorKind::RateLimited, true),
            "{error}"
        );
        assert_eq!(
            (error.message().ends_with("slow down"), rig.seen(rig.create).len() > 1),
            (true, is_retried)
        );
    }
    assert_eq!(rig.fleet.empty().await, (1, 0));
}

async fn nothing_is_created_twice(rig: Rig) {
    for fault in [
        answer(503, ""),
        Fault::PassAndAnswer(503),
        Fault::PassAndAnswer(504),
        Fault::CutAfter(0),
    ] {
        rig.proxy.inject(rig.create, 1, fault);
        assert_eq!(run(&quiet_sandbox(&rig.backend).await, "echo ok").await, "ok\n");
        assert_eq!(rig.fleet.empty().await, (1, 0));
    }
    // One request is sent four times at most. Only a lack of capacity is waited out for longer.
    for (status, is_waited_out) in [(503, true), (504, false)] {
        rig.proxy.take();
        rig.proxy.inject(rig.create, 99, answer(status, ""));
        assert_eq!(
            (
                failure(rig.backend.spawn(Spec::new())).await.kind(),
                rig.seen(rig.create).len() > 4
            ),
            (ErrorKind::Unreachable, is_waited_out)
        );
    }
}

async fn no_command_runs_twice(rig: Rig) {
    let sandbox = quiet_sandbox(&rig.backend).await;
    let faults = [
        answer(503, ""),
        Fault::PassAndAnswer(503),
        Fault::PassAndAnswer(504),
        Fault::CutAfter(0),
    ];
    for (index, fault) in faults.into_iter().enumerate() {
        rig.proxy.inject(rig.start, 1, fault);
        assert_eq!(
            run(&sandbox, "echo >>log; sleep 0.3; wc -l <log").await,
            format!("{}\n", index + 1)
        );
    }
    for (status, kind) in [(503, ErrorKind::Unreachable), (504, ErrorKind::OutcomeUnknown)] {
        rig.proxy.inject(rig.start, 99, answer(status, ""));
        assert_eq!(failure(sandbox.exec(Command::shell("echo >>log"))).await.kind(), kind);
        rig.proxy.take();
    }
    // Every token expires too.
    rig.fleet.epoch.fetch_add(1, Ordering::Relaxed);
    assert_eq!(
        (run(&sandbox, "wc -l <log").await, rig.fleet.empty().await),
        ("4\n".into(), (1, 0))
    );
}

async fn a_cut_stream_loses_nothing(rig: Rig) {
    let sandbox = quiet_sandbox(&rig.backend).await;
    // The third try is held back for as long as the command would need to run far ahead.
    rig.proxy.inject(rig.output, 2, Fault::CutAfter(300_000));
    rig.proxy.inject(
        rig.output,
        1,
        Fault::Answer(429, &[("retry-after", "3")], String::new()),
    );
    let line = r"seq 1000000; printf '\377\0' >&2; kill -USR1 $$";
    let (output, whole) = (
        sandbox.exec(Command::shell(line)).await.unwrap(),
        (1..=1_000_000).map(|number| format!("{number}\n")),
    );
    assert!(output.stdout_text() == whole.collect::<String>());
    assert_eq!(
        (&output.stderr[..], output.outcome),
        (&b"\xff\0"[..], Outcome::Signalled(sandkit::Signal::USR1))
    );

    rig.proxy.inject(rig.output, 99, Fault::CutAfter(0));
    assert_eq!(
        failure(sandbox.exec(Command::shell("sleep 600"))).await.kind(),
        ErrorKind::OutcomeUnknown
    );
    rig.fleet.empty().await;
}

async fn a_stalled_reply_ends_at_its_deadline(rig: Rig) {
    let id = quiet_sandbox(&rig.backend).await.id().clone();
    let backend = rig.service.client(&rig.proxy.url, "request_timeout=2s").await;
    let sandbox = backend.connect(&id).await.unwrap();
    for fault in [Fault::Stall, Fault::StallAfter(0)] {
        rig.proxy.inject(rig.list, 1, fault);
        assert_eq!(
            failure(backend.list(Filter::all())).await.kind(),
            ErrorKind::Unreachable
        );
    }
    for fault in [Fault::Stall, Fault::StallAfter(0)] {
        rig.proxy.inject(rig.start, 99, fault);
        assert_eq!(
            failure(sandbox.exec(Command::shell("sleep 600"))).await.kind(),
            ErrorKind::OutcomeUnknown
        );
        rig.proxy.take();
    }
    rig.fleet.empty().await;
}

async fn an_empty_page_is_not_the_end_and_endless_pages_are(rig: Rig) {
    let _sandbox = quiet_sandbox(&rig.backend).await;
    let empty = answer(
        200,
        r#"{"sandboxes": [], "next_cursor": "0", "pagination": {"next": "0"}}"#,
    );
    rig.proxy.inject(rig.list, 1, empty.clone());
    assert_eq!(rig.backend.list(Filter::all()).await.unwrap().len(), 1);
    rig.proxy.inject(rig.list, 99, empty);
    assert_eq!(
        failure(rig.backend.list(Filter::all())).await.kind(),
        ErrorKind::Protocol
    );
    rig.fleet.empty().await;
}

async fn a_malformed_body_is_named_and_no_error_shows_the_key(rig: Rig) {
    let (backend, sandbox) = (&rig.backend, quiet_sandbox(&rig.backend).await);
    for body in ["<html>", "", &format!("\"{KEY}\"")] {
        rig.proxy.inject(rig.list, 1, answer(200, body));
        let error = failure(backend.list(Filter::all())).await;
        assert_eq!(
            (error.kind(), format!("{error:?}").contains(KEY)),
            (ErrorKind::Protocol, false),
            "{error}"
        );
    }
    rig.proxy.inject(
        rig.list,
        1,
        answer(401, &format!(r#"{{"message":"{KEY} is unknown"}}"#)),
    );
    let error = failure(backend.list(Filter::all())).await;
    let shown = format!(
        "{error:?} {backend:?} {:?} {sandbox:?} {:?}",
        backend.details(),
        sandbox.info().await
    );
    assert_eq!(
        (error.kind(), shown.contains(KEY), shown.contains("is unknown")),
        (ErrorKind::Unauthorized, false, true)
    );
    // Last and more than once, since the kill of a command that failed goes on in the background.
    for route in [rig.start, rig.output] {
        rig.proxy.inject(route, 99, answer(200, "event: log\ndata: {]\n"));
        assert_eq!(
            failure(sandbox.exec(Command::shell("true"))).await.kind(),
            ErrorKind::Protocol
        );
        rig.proxy.take();
    }
    rig.fleet.empty().await;
}

async fn a_sandbox_that_expires_during_a_command_is_gone(rig: Rig) {
    let sandbox = rig
        .backend
        .spawn(Spec::new().detached().lifetime(Duration::from_secs(12)))
        .await
        .unwrap();
    let error = failure(sandbox.exec(Command::shell("sleep 600"))).await;
    assert_eq!(
        (error.kind(), error.end_cause()),
        (ErrorKind::Gone, Some(EndCause::Expired)),
        "{error}"
    );
    let left_over = rig.backend.gc().await.unwrap().removed;
    assert_eq!(
        left_over,
        Vec::from_iter((rig.service == Service::Vercel).then(|| sandbox.id().clone()))
    );
}

async fn input_is_never_sent_twice(rig: Rig) {
    let sandbox = quiet_sandbox(&rig.backend).await;
    // The start arrives twice, so the id that is answered is not the command's.
    rig.proxy.inject(rig.start, 1, Fault::PassAndAnswer(503));
    let process = sandbox.start(Command::shell("cat").open_stdin()).await.unwrap();
    process.write("once ").await.unwrap();
    if rig.service == Service::Daytona {
        rig.proxy.inject("/stdin", 1, Fault::PassAndAnswer(502));
        assert_eq!(failure(process.write("only")).await.kind(), ErrorKind::OutcomeUnknown);
    } else {
        // The first request only asks for the offset.
        rig.proxy.inject("/stdin", 1, Fault::CutAfter(usize::MAX));
        rig.proxy.inject("/stdin", 5, Fault::PassAndAnswer(504));
        process.write("only").await.unwrap();
    }
    process.close_stdin().await.unwrap();
    assert_eq!(
        process
            .output()
            .into_output(sandkit::ByteSize::kib(1))
            .await
            .unwrap()
            .stdout_text(),
        "once only"
    );
    rig.fleet.empty().await;
}

/// As the service reports it. The stand-ins have no network to filter.
async fn the_network_is_in_force_when_a_call_returns(rig: Rig) {
    let sandbox = quiet_sandbox(&rig.backend).await;
    assert_eq!(sandbox.info().await.unwrap().network, Network::None);
    for network in [
        Network::Direct,
        Network::Public,
        Network::None,
        Network::allow(["*.a.invalid", "192.0.2.0/24"]),
    ] {
        sandbox.set_network(network.clone()).await.unwrap();
        assert_eq!(sandbox.info().await.unwrap().network, network);
    }
    let clone = sandbox.fork(1).await.unwrap().remove(0);
    assert_eq!(
        clone.info().await.unwrap().network,
        sandbox.info().await.unwrap().network
    );
    rig.fleet.empty().await;
}

async fn another_process_restores_a_snapshot_and_nothing_is_left(rig: Rig) {
    let source = rig
        .backend
        .spawn(Spec::new().env("A", "1").workdir("/w"))
        .await
        .unwrap();
    // What was moved keeps its old times, and what was edited may keep its size and time.
    run(&source, "mv /usr/share/doc/git moved; cp -p /etc/issue was; echo X | dd of=/etc/issue conv=notrunc; touch -r was /etc/issue").await;
    let line = "echo $A $PWD; cat /etc/issue moved/copyright | cksum; ls /usr/share/doc | grep -cx git";
    let (before, snapshot) = (
        run(&source, line).await,
        source.snapshot(SnapshotKind::Files).await.unwrap(),
    );
    let other = rig.service.client(&rig.proxy.url, "").await;
    let copy = other.spawn(Spec::snapshot(snapshot.id.clone())).await.unwrap();
    assert_eq!(
        (run(&copy, line).await, other.list(Filter::all()).await.unwrap().len()),
        (before, 2)
    );
    if rig.service == Service::Daytona {
        rig.proxy.inject(
            "DELETE /snapshots",
            1,
            answer(409, r#"{"code":"CONFLICT","message":"it is in use"}"#),
        );
        assert_eq!(
            failure(other.delete_snapshot(&snapshot.id)).await.kind(),
            ErrorKind::Unsupported
        );
        rig.proxy.inject(
            "DELETE /snapshots",
            2,
            answer(409, r#"{"code":"SANDBOX_TRANSITION_IN_PROGRESS"}"#),
        );
    }
    tokio::try_join!(source.teardown(), copy.teardown(), other.delete_snapshot(&snapshot.id)).unwrap();
    assert_eq!(rig.fleet.empty().await, (0, 0));
}

async fn what_the_service_cannot_do_is_refused_by_name(rig: Rig) {
    let backend = rig
        .service
        .client(&rig.proxy.url, "images=python:3=debian,other=absent")
        .await;
    let own = match rig.service {
        Service::Daytona => (Spec::new().label("name", "a"), ErrorKind::InvalidInput, "`name`"),
        Service::Vercel => (
            (0..5).fold(Spec::new(), |spec, key| spec.label(key.to_string(), "")),
            ErrorKind::LimitExceeded,
            "4 labels",
        ),
    };
    for (spec, kind, words) in [
        own,
        (Spec::image("node"), ErrorKind::ImageNotFound, "images=node=NAME"),
        (Spec::image("other"), ErrorKind::ImageNotFound, "404"),
        (Spec::new().allow("a.invalid:22"), ErrorKind::Unsupported, "port 22"),
        (
            Spec::new().lifetime(Duration::from_secs(25 * 3600)),
            ErrorKind::LimitExceeded,
            "max_lifetime",
        ),
        (Spec::new().label("sandkit", ""), ErrorKind::InvalidInput, "`sandkit`"),
    ] {
        let error = failure(backend.spawn(spec)).await;
        assert!(error.kind() == kind && error.to_string().contains(words), "{error:?}");
    }
    let mapped = backend.spawn(Spec::image("python:3")).await.unwrap();
    assert_eq!(
        (
            &*mapped.info().await.unwrap().image,
            &*run(&mapped, "env | grep SUDO").await
        ),
        ("python:3", "")
    );
    assert_eq!(rig.fleet.empty().await, (1, 0));
}

async fn a_workload_cannot_hide_its_sandbox(rig: Rig) {
    let sandbox = quiet_sandbox(&rig.backend).await;
    run(&sandbox, "echo broken >/var/lib/sandkit/note").await;
    assert_eq!(rig.backend.list(Filter::all()).await.unwrap()[0].id, *sandbox.id());
    let other = rig.backend.connect(sandbox.id()).await.unwrap();
    assert_eq!(
        failure(other.exec(Command::shell("true"))).await.kind(),
        ErrorKind::Protocol
    );
    run(
        &sandbox,
        "printf '#!/bin/sh\\nsleep 600' >/usr/local/bin/perl; chmod +x /usr/local/bin/perl",
    )
    .await;
    let other = rig
        .service
        .client(&rig.proxy.url, "request_timeout=3s")
        .await
        .connect(sandbox.id())
        .await
        .unwrap();
    other.teardown().await.unwrap();
    assert_eq!(rig.fleet.empty().await, (0, 0));
}

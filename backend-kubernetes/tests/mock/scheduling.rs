//! What the cluster is asked for, and what becomes of a pod that it refuses or has no node for.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use sandkit_core::{Error, ErrorKind, Network, Spec};
use serde_json::{Value, json};

use crate::http::{Handler, Request, serve};
use crate::{failure, open, version};

fn spec() -> Spec {
    Spec::image("localhost:1/never-pulled")
}

async fn failed_spawn(api_server: impl Handler, settings: &str, spec: Spec) -> Error {
    let cluster = json!({"server": format!("http://{}", serve(None, api_server).await)});
    let backend = open(cluster, json!({}), settings).await.unwrap();
    backend.spawn(spec).await.unwrap_err()
}

/// Has a cluster refuse the pod with `message`. Returns the error and the pod.
async fn refused_spawn(message: &'static str, settings: &str, spec: Spec) -> (Error, Value) {
    let pod = Arc::new(Mutex::new(Value::Null));
    let posted = Arc::clone(&pod);
    let api_server = move |request: &Request| {
        if !request.head.starts_with("POST") {
            return version();
        }
        *posted.lock().unwrap() = serde_json::from_str(&request.body).unwrap();
        failure(403, message)
    };
    let error = failed_spawn(api_server, settings, spec).await;
    (error, pod.lock().unwrap().take())
}

#[tokio::test]
async fn a_pod_asks_to_be_spared_by_consolidation_and_with_no_interface_by_meshes() {
    let (_, pod) = refused_spawn("no", "", spec()).await;
    assert_eq!(pod["metadata"]["annotations"]["karpenter.sh/do-not-disrupt"], "true");
    assert_eq!(pod["metadata"]["labels"]["sidecar.istio.io/inject"], "false");
    assert_eq!(pod["metadata"]["annotations"]["linkerd.io/inject"], "disabled");

    // Here the mesh may be what controls the pod's traffic.
    for (settings, spec) in [("network=policy", spec()), ("", spec().network(Network::Direct))] {
        let (_, pod) = refused_spawn("no", settings, spec).await;
        assert!(
            pod["metadata"].is_object() && !pod["metadata"].to_string().contains("inject"),
            "{pod}"
        );
    }

    let template = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(
        &template,
        "metadata: {annotations: {karpenter.sh/do-not-disrupt: 'false'}}",
    )
    .unwrap();
    let (_, pod) = refused_spawn("no", &format!("pod_template={}", template.path().display()), spec()).await;
    assert_eq!(pod["metadata"]["annotations"]["karpenter.sh/do-not-disrupt"], "false");
}

/// These refusals mention NET_ADMIN too, and no `network` setting would help.
#[tokio::test]
async fn a_namespace_that_forbids_root_is_named_as_the_cause() {
    for message in [
        r#"violates PodSecurity "restricted:latest": must not include "NET_ADMIN" in securityContext.capabilities.add"#,
        r#"unable to validate against any security context constraint: runAsUser: Invalid value: 0, "NET_ADMIN""#,
    ] {
        let (error, _) = refused_spawn(message, "", spec()).await;
        assert!(
            error.kind() == ErrorKind::Unsupported && error.message().contains("forbids root"),
            "{error}"
        );
    }
}

/// Spawns a pod that no node takes, with `events` as the answer about its events, and lets time run fast.
/// Returns the error and how long the spawn took.
async fn unscheduled_spawn(settings: &str, events: (u16, Value)) -> (Error, Duration) {
    let is_pending = Arc::new(Mutex::new(false));
    let pending = Arc::clone(&is_pending);
    let api_server = move |request: &Request| {
        let mut is_pending = pending.lock().unwrap();
        match request.head.split(' ').next().unwrap() {
            _ if request.head.contains("/version") => return version(),
            _ if request.head.contains("/events") => return events.clone(),
            "POST" => *is_pending = true,
            "DELETE" => *is_pending = false,
            _ => {}
        }
        if !*is_pending {
            return failure(404, "not found");
        }
        let message = "0/3 nodes are available: 3 node(s) didn't match Pod's node affinity/selector.";
        let condition = json!({"type": "PodScheduled", "status": "False", "message": message});
        (
            200,
            json!({"metadata": {"name": "pod"}, "status": {"conditions": [condition]}}),
        )
    };
    // The clock moves in jumps, since a paused one would run every request into its timeout.
    let hurry = async {
        loop {
            tokio::time::sleep(Duration::from_millis(10)).await;
            if *is_pending.lock().unwrap() {
                tokio::time::pause();
                tokio::time::advance(Duration::from_secs(2)).await;
                tokio::time::resume();
            }
        }
    };
    let started = tokio::time::Instant::now();
    tokio::select! {
        error = failed_spawn(api_server, settings, spec()) => (error, started.elapsed()),
        never = hurry => never,
    }
}

#[tokio::test]
async fn by_default_a_pod_waits_for_the_node_that_an_autoscaler_adds() {
    let event = |reason: &str| {
        (
            200,
            json!({"items": [{"reason": "FailedScheduling"}, {"reason": reason}]}),
        )
    };
    for (settings, events, waits) in [
        ("", event("TriggeredScaleUp"), true),
        ("", event("Nominated"), true),
        ("", event("NotTriggerScaleUp"), false),
        ("", failure(403, "User cannot list resource events"), false),
        ("schedule_timeout=60s", event("Nominated"), false),
    ] {
        let (error, elapsed) = unscheduled_spawn(&format!("start_timeout=200s&{settings}"), events).await;
        assert_eq!(error.kind(), ErrorKind::Unschedulable, "{error}");
        assert_eq!(elapsed.as_secs() >= 200, waits, "{elapsed:?}: {error}");
    }
}

#[tokio::test]
async fn a_cluster_whose_nodes_do_not_match_is_told_of_the_agents_architecture() {
    let (error, _) = unscheduled_spawn("schedule_timeout=1s", failure(404, "")).await;
    let fix = error.fix().unwrap();
    assert!(
        fix.contains(sandkit_image::own_architecture()) && fix.contains("`agent`"),
        "{error}"
    );
}

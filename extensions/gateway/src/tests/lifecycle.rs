//! Timeouts, pausing and quotas.

use std::time::Duration;

use super::*;
use crate::manager::{SandboxDescriptor, now};

const DAY: i64 = 24 * 3600;

/// Allows for the time that a slow machine takes between two steps of a test.
#[track_caller]
fn assert_about(seconds: i64, expected: i64) {
    assert!(
        (expected - 20..=expected).contains(&seconds),
        "{seconds} s is not about {expected} s"
    );
}

impl TestGateway {
    fn seconds_until_due(&self, id: &str) -> Option<i64> {
        let deadline = self
            .manager
            .find(id)
            .unwrap()
            .with_descriptor(SandboxDescriptor::deadline)?;
        Some((deadline - now()).num_seconds())
    }

    fn backend_lifetime_seconds(&self) -> i64 {
        self.backend.calls().lifetime.as_secs().try_into().unwrap()
    }

    async fn post(&self, id: &str, action: &str, body: Value) -> u16 {
        self.control(&format!("POST /sandboxes/{id}/{action}"), body)
            .await
            .status
    }
}

async fn wait_until(condition: impl Fn() -> bool) {
    let polling = async {
        while !condition() {
            tokio::time::sleep(Duration::from_millis(10)).await;
        }
    };
    tokio::time::timeout(Duration::from_secs(30), polling).await.unwrap();
}

#[tokio::test]
async fn the_backends_deadline_is_a_margin_past_the_timeout() {
    let gateway = TestGateway::start().await;
    let id = gateway.create(json!({})).await;
    assert_about(gateway.seconds_until_due(&id).unwrap(), 300);
    assert_about(gateway.backend_lifetime_seconds(), 360);

    gateway.create(json!({ "timeout": 100, "autoPause": true })).await;
    assert_about(gateway.backend_lifetime_seconds(), 100 + 30 * DAY);
}

#[tokio::test]
async fn setting_the_timeout_may_shorten_it_but_connecting_only_extends_it() {
    let gateway = TestGateway::start().await;
    let id = gateway.create(json!({ "timeout": 1000 })).await;
    for (action, timeout, expected) in [("connect", 100, 1000), ("timeout", 100, 100), ("connect", 500, 500)] {
        gateway.post(&id, action, json!({ "timeout": timeout })).await;
        assert_about(gateway.seconds_until_due(&id).unwrap(), expected);
    }
    assert_eq!(gateway.post(&id, "timeout", json!({ "timeout": 30 * DAY })).await, 204);
    assert_eq!(
        gateway.post(&id, "timeout", json!({ "timeout": 30 * DAY + 1 })).await,
        400
    );
    assert_eq!(gateway.post(&id, "timeout", json!({})).await, 400);
}

#[tokio::test]
async fn a_paused_sandbox_is_due_only_at_the_end_of_its_retention() {
    let gateway = TestGateway::start().await;
    let id = gateway.create(json!({})).await;
    assert_eq!(gateway.post(&id, "pause", Value::Null).await, 204);
    assert_eq!(gateway.post(&id, "pause", Value::Null).await, 409);
    assert_eq!(gateway.post(&id, "timeout", json!({ "timeout": 100 })).await, 404);
    assert_eq!(gateway.seconds_until_due(&id), None);

    let route = format!("PUT /sandboxes/{id}/paused-retention");
    assert_eq!(
        gateway
            .control(&route, json!({ "pausedRetentionSeconds": 3599 }))
            .await
            .status,
        400
    );
    assert_eq!(
        gateway
            .control(&route, json!({ "pausedRetentionSeconds": 3600 }))
            .await
            .status,
        204
    );
    assert_about(gateway.seconds_until_due(&id).unwrap(), 3600);

    assert_eq!(gateway.post(&id, "connect", json!({ "timeout": 100 })).await, 201);
    assert_about(gateway.seconds_until_due(&id).unwrap(), 100);
}

#[tokio::test]
async fn at_its_timeout_a_sandbox_is_killed_or_paused() {
    let gateway = TestGateway::start().await;
    let killed = gateway.create(json!({ "timeout": 0 })).await;
    let paused = gateway.create(json!({ "timeout": 0, "autoPause": true })).await;
    wait_until(|| gateway.manager.find(&killed).is_none()).await;
    wait_until(|| {
        gateway
            .manager
            .find(&paused)
            .unwrap()
            .with_descriptor(|descriptor| descriptor.paused)
    })
    .await;
    assert_eq!(gateway.backend.calls().sandboxes, 1);
}

#[tokio::test]
async fn a_kill_frees_a_slot_in_the_tenants_quota() {
    let gateway = TestGateway::start().await;
    let first = gateway.create(json!({})).await;
    for _ in 1..MAX_SANDBOXES {
        gateway.create(json!({})).await;
    }
    let refused = gateway.try_create(json!({})).await;
    assert_eq!(refused.status, 429);
    assert_eq!(refused.headers[header::SHOULD_RETRY], "false");

    gateway
        .control(&format!("DELETE /sandboxes/{first}"), Value::Null)
        .await;
    gateway.create(json!({})).await;
}

#[tokio::test]
async fn a_repeated_idempotency_key_gives_a_tenant_the_same_sandbox() {
    let gateway = TestGateway::start().await;
    let create_with = async |api_key: &str| {
        let headers = [(header::API_KEY, api_key), (header::IDEMPOTENCY_KEY, "attempt")];
        gateway
            .send("POST /sandboxes", &headers, json!({ "templateID": "base" }))
            .await
            .text("sandboxID")
    };
    let first = create_with(KEY).await;
    assert_eq!(create_with(KEY).await, first);
    assert_ne!(create_with(OTHER_KEY).await, first);
}

#[test]
fn a_stored_descriptor_keeps_its_field_names() {
    let stored = json!({
        "id": "a", "owner": "b", "place": { "snapshot": "fake-snap-c" }, "access_token": "d", "traffic_token": null,
        "started_at": "2026-01-01T00:00:00Z", "end_at": "2026-01-01T00:05:00Z", "paused": false,
        "limits": sandkit_core::Limits::default(), "network": sandkit_core::Network::None,
        "template": "base", "metadata": {}, "masked_host": null, "commands": [],
        "lifecycle": { "on_timeout": "pause_without_memory", "auto_resume": false, "timeout": 300, "retention": null },
    });
    let descriptor: SandboxDescriptor = serde_json::from_value(stored.clone()).unwrap();
    assert_eq!(serde_json::to_value(descriptor).unwrap(), stored);
}

#[tokio::test]
async fn a_refresh_only_extends_and_resumes_nothing() {
    let gateway = TestGateway::start().await;
    let id = gateway.create(json!({ "timeout": 100 })).await;
    for (body, expected) in [
        (json!({ "duration": 500 }), 500),
        (json!({ "duration": 50 }), 500),
        (Value::Null, 500),
    ] {
        assert_eq!(gateway.post(&id, "refreshes", body).await, 204);
        assert_about(gateway.seconds_until_due(&id).unwrap(), expected);
    }
    assert_about(gateway.backend_lifetime_seconds(), 560);
    assert_eq!(gateway.post(&id, "refreshes", json!({ "duration": 3601 })).await, 400);
    gateway.post(&id, "pause", Value::Null).await;
    assert_eq!(gateway.post(&id, "refreshes", Value::Null).await, 404);
}

#[tokio::test]
async fn the_older_route_resumes_only_a_paused_sandbox() {
    let gateway = TestGateway::start().await;
    let id = gateway.create(json!({ "timeout": 100 })).await;
    assert_eq!(gateway.post(&id, "resume", json!({ "timeout": 900 })).await, 409);
    assert_about(gateway.seconds_until_due(&id).unwrap(), 100);

    gateway.post(&id, "pause", Value::Null).await;
    assert_eq!(
        gateway
            .post(&id, "resume", json!({ "timeout": 200, "autoPause": true }))
            .await,
        201
    );
    assert_about(gateway.seconds_until_due(&id).unwrap(), 200);
    let detail = gateway.control(&format!("GET /sandboxes/{id}"), Value::Null).await.json;
    assert_eq!(detail["state"], "running");
    assert_eq!(detail["lifecycle"]["onTimeout"], "pause");
}

#[tokio::test]
async fn a_request_for_logs_is_told_where_the_record_is() {
    let gateway = TestGateway::start().await;
    let id = gateway.create(json!({})).await;
    let refused = gateway
        .control(&format!("GET /v2/sandboxes/{id}/logs"), Value::Null)
        .await;
    assert!(refused.status == 501 && refused.text("message").contains("`sandkit log`"));
}

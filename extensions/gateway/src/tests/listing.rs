//! Filters and paging.

use super::*;

async fn list(gateway: &TestGateway, query: &str) -> Reply {
    gateway
        .control(&format!("GET /v2/sandboxes?{query}"), Value::Null)
        .await
}

fn ids(reply: &Reply) -> Vec<&str> {
    let sandboxes = reply.json.as_array().unwrap();
    sandboxes
        .iter()
        .map(|sandbox| sandbox["sandboxID"].as_str().unwrap())
        .collect()
}

#[tokio::test]
async fn filters_select_by_metadata_state_template_and_time() {
    let gateway = TestGateway::start().await;
    let running = gateway.create(json!({ "metadata": { "team": "a", "job": "1" } })).await;
    let paused = gateway.create(json!({ "metadata": { "team": "a", "job": "2" } })).await;
    gateway
        .control(&format!("POST /sandboxes/{paused}/pause"), Value::Null)
        .await;

    assert_eq!(ids(&list(&gateway, "").await), [&paused, &running]);
    assert_eq!(
        ids(&list(&gateway, "order=asc&template=base").await),
        [&running, &paused]
    );
    assert_eq!(ids(&list(&gateway, "state=paused").await), [&paused]);
    assert_eq!(ids(&list(&gateway, "metadata=team%3Da%26job%3D1").await), [&running]);
    assert!(ids(&list(&gateway, "template=other").await).is_empty());
    assert!(ids(&list(&gateway, "startedAfter=2999-01-01T00:00:00Z").await).is_empty());
    assert_eq!(ids(&gateway.control("GET /sandboxes", Value::Null).await), [&running]);
}

#[tokio::test]
async fn a_listing_holds_no_token() {
    let gateway = TestGateway::start().await;
    let sandbox = gateway
        .try_create(json!({ "network": { "allowPublicTraffic": false } }))
        .await;
    let listing = list(&gateway, "").await.json.to_string();
    assert!(listing.contains(&sandbox.text("sandboxID")));
    assert!(!listing.contains(&sandbox.text("envdAccessToken")));
    assert!(!listing.contains(&sandbox.text("trafficAccessToken")));
}

#[tokio::test]
async fn killing_a_listed_sandbox_shifts_no_later_page() {
    let gateway = TestGateway::start().await;
    let mut created = Vec::new();
    for _ in 0..4 {
        created.push(gateway.create(json!({})).await);
    }
    let first_page = list(&gateway, "order=asc&limit=2").await;
    assert_eq!(ids(&first_page), created[..2]);

    gateway
        .control(&format!("DELETE /sandboxes/{}", created[1]), Value::Null)
        .await;
    let token = first_page.headers[header::NEXT_TOKEN].to_str().unwrap();
    let last_page = list(&gateway, &format!("order=asc&limit=2&nextToken={token}")).await;
    assert_eq!(ids(&last_page), created[2..]);
    assert!(!last_page.headers.contains_key(header::NEXT_TOKEN));
}

#[tokio::test]
async fn a_malformed_query_is_refused() {
    let gateway = TestGateway::start().await;
    for query in [
        "limit=0",
        "limit=101",
        "state=asleep",
        "nextToken=x",
        "order=up",
        "colour=red",
    ] {
        assert_eq!(list(&gateway, query).await.json["code"], 400, "{query}");
    }
}

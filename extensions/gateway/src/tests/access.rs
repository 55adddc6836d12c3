//! API keys, access tokens, traffic tokens and signed URLs.

use sandkit_e2b_protocol::control::escape;
use sandkit_e2b_protocol::signature;

use super::*;

#[tokio::test]
async fn the_control_plane_needs_a_known_key() {
    let gateway = TestGateway::start().await;
    let bearer = format!("Bearer {KEY}");
    assert_eq!(gateway.get("/sandboxes", &[]).await.status, 401);
    assert_eq!(
        gateway.get("/sandboxes", &[(header::API_KEY, "first")]).await.status,
        401
    );
    assert_eq!(gateway.get("/sandboxes", &[(header::API_KEY, KEY)]).await.status, 200);
    assert_eq!(
        gateway.get("/sandboxes", &[("authorization", &bearer)]).await.status,
        200
    );
}

#[tokio::test]
async fn a_tenant_cannot_see_or_kill_anothers_sandbox() {
    let gateway = TestGateway::start().await;
    let id = gateway.create(json!({})).await;
    let other = [(header::API_KEY, OTHER_KEY)];
    assert_eq!(gateway.get("/sandboxes", &other).await.json, json!([]));
    assert_eq!(gateway.get(&format!("/sandboxes/{id}"), &other).await.status, 404);
    assert_eq!(
        gateway
            .send(&format!("DELETE /sandboxes/{id}"), &other, Value::Null)
            .await
            .status,
        404
    );
    assert_eq!(gateway.backend.calls().sandboxes, 1);
}

#[tokio::test]
async fn envd_needs_the_sandboxs_own_token() {
    let gateway = TestGateway::start().await;
    let sandbox = gateway.try_create(json!({})).await;
    let neighbour = gateway.try_create(json!({})).await;
    let id = sandbox.text("sandboxID");
    let call_with = async |token: &str| {
        let headers = [(header::SANDBOX_ID, id.as_str()), (header::ACCESS_TOKEN, token)];
        gateway.send("POST /process.Process/Unknown", &headers, json!({})).await
    };
    for wrong in ["", KEY, &neighbour.text("envdAccessToken")] {
        assert_eq!(call_with(wrong).await.status, 401);
    }
    assert_eq!(
        call_with(&sandbox.text("envdAccessToken")).await.json["code"],
        "unimplemented"
    );
}

#[tokio::test]
async fn private_ports_need_the_traffic_token() {
    let gateway = TestGateway::start().await;
    let sandbox = gateway
        .try_create(json!({ "network": { "allowPublicTraffic": false } }))
        .await;
    let host = format!("8000-{}.localhost", sandbox.text("sandboxID"));
    let get_with = async |token: &str| {
        gateway
            .get("/", &[("host", &host), (header::TRAFFIC_TOKEN, token)])
            .await
    };

    assert_eq!(gateway.get("/", &[("host", &host)]).await.status, 403);
    assert_eq!(get_with(&sandbox.text("envdAccessToken")).await.status, 403);
    assert!(gateway.backend.calls().dialled_ports.is_empty());

    get_with(&sandbox.text("trafficAccessToken")).await;
    assert_eq!(gateway.backend.calls().dialled_ports, [8000]);
}

#[tokio::test]
async fn a_signature_covers_one_path_and_operation_until_it_expires() {
    let gateway = TestGateway::start().await;
    let token = gateway.try_create(json!({})).await.text("envdAccessToken");
    let download = async |signed_path: &str, operation: &str, expiry: i64| {
        let signature = escape(&signature(signed_path, operation, "", &token, Some(expiry)));
        gateway
            .get(
                &format!("/files?path=a&signature={signature}&signature_expiration={expiry}"),
                &[],
            )
            .await
    };
    let tomorrow = crate::manager::now().timestamp() + 24 * 3600;
    assert_eq!(
        download("b", "read", tomorrow).await.text("message"),
        "invalid signature"
    );
    assert_eq!(
        download("a", "write", tomorrow).await.text("message"),
        "invalid signature"
    );
    assert_eq!(
        download("a", "read", 1).await.text("message"),
        "signature is already expired"
    );
    // The read itself is what the fake backend refuses.
    assert_eq!(download("a", "read", tomorrow).await.status, 501);
}

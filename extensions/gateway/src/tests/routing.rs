//! Which of the control plane, envd and a sandbox's port gets a request.

use super::*;

#[tokio::test]
async fn health_is_the_gateways_own_unless_a_sandbox_is_named() {
    let gateway = TestGateway::start().await;
    let id = gateway.create(json!({})).await;

    let own = gateway.get("/health", &[]).await;
    assert_eq!(own.status, 204);
    assert!(own.headers[header::CAPABILITIES].to_str().unwrap().contains("pause"));

    let envd_host = format!("49983-{id}.localhost");
    for named in [(header::SANDBOX_ID, id.as_str()), ("host", envd_host.as_str())] {
        let envd = gateway.get("/health", &[named]).await;
        assert_eq!(envd.status, 204);
        assert!(!envd.headers.contains_key(header::CAPABILITIES));
    }
    assert_eq!(
        gateway.get("/health", &[(header::SANDBOX_ID, "missing")]).await.status,
        502
    );
    assert!(gateway.backend.calls().dialled_ports.is_empty());
}

#[tokio::test]
async fn any_path_goes_to_the_port_that_the_host_name_or_else_the_headers_name() {
    let gateway = TestGateway::start().await;
    let id = gateway.create(json!({})).await;
    let host = format!("8000-{id}.localhost:3000");
    let by_host = ("host", host.as_str());
    let by_id = (header::SANDBOX_ID, id.as_str());
    let by_port = (header::SANDBOX_PORT, "9000");

    gateway.get("/sandboxes", &[by_host]).await;
    gateway.get("/no/such/route", &[by_id, by_port]).await;
    gateway.get("/health", &[by_host, by_id, by_port]).await;
    assert_eq!(gateway.backend.calls().dialled_ports, [8000, 9000, 8000]);

    assert_eq!(
        gateway.get("/", &[by_id, (header::SANDBOX_PORT, "http")]).await.status,
        400
    );
}

#[tokio::test]
async fn a_host_name_without_a_sandbox_id_reaches_the_control_plane() {
    let gateway = TestGateway::start().await;
    let headers = [("host", "10-gateway.example"), (header::API_KEY, KEY)];
    assert_eq!(gateway.get("/sandboxes", &headers).await.json, json!([]));
}

#[tokio::test]
async fn an_unknown_route_is_refused_by_name_without_its_query() {
    let gateway = TestGateway::start().await;
    let reply = gateway.control("GET /volumes?token=secret", Value::Null).await;
    assert_eq!(
        reply.json,
        json!({ "code": 501, "message": "this server does not offer GET /volumes" })
    );
    assert_eq!(gateway.control("PATCH /sandboxes", Value::Null).await.status, 501);
}

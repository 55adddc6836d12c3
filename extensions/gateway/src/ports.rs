//! A reverse proxy for HTTP and WebSockets, to a server in a sandbox.

use std::sync::Arc;

use axum::body::Body;
use axum::extract::Request;
use axum::http::{HeaderValue, StatusCode, header::HOST};
use axum::response::Response;
use hyper_util::rt::TokioIo;
use sandkit_e2b_protocol::header;

use crate::failure::{ApiResult, Failure};
use crate::keys;
use crate::manager::SandboxManager;

pub(crate) async fn forward(
    manager: &Arc<SandboxManager>,
    id: &str,
    port: u16,
    mut request: Request,
) -> ApiResult<Response> {
    let gateway_sandbox = manager.find(id).ok_or_else(Failure::not_running)?;
    let token = gateway_sandbox.with_descriptor(|descriptor| descriptor.traffic_token.clone());
    let masked_host = gateway_sandbox.with_descriptor(|descriptor| descriptor.masked_host.clone());
    if token.is_some_and(|token| !keys::has_traffic_token(request.headers(), &token)) {
        let message = format!(
            "this sandbox's ports need its token in the header {}",
            header::TRAFFIC_TOKEN
        );
        return Err(Failure::forbidden(message));
    }
    // The header is removed so that the workload never sees the token.
    request.headers_mut().remove(header::TRAFFIC_TOKEN);
    if let Some(host) = masked_host
        .and_then(|masked_host| HeaderValue::try_from(masked_host.replace("${PORT}", &port.to_string())).ok())
    {
        request.headers_mut().insert(HOST, host);
    }
    let stream = gateway_sandbox
        .running_or_resumed(manager)
        .await?
        .sandbox
        .dial(port)
        .await?;
    let bad_gateway =
        |cause| Failure::unavailable(format!("the server on port {port} gave no answer in HTTP: {cause}"));
    let (mut server, connection) = hyper::client::conn::http1::handshake(TokioIo::new(stream))
        .await
        .map_err(bad_gateway)?;
    tokio::spawn(connection.with_upgrades());
    let client = hyper::upgrade::on(&mut request);
    let mut response = server.send_request(request).await.map_err(bad_gateway)?;
    if response.status() == StatusCode::SWITCHING_PROTOCOLS {
        let server = hyper::upgrade::on(&mut response);
        tokio::spawn(manager.shutdown_token.clone().run_until_cancelled_owned(async move {
            let (client, server) = tokio::try_join!(client, server).ok()?;
            tokio::io::copy_bidirectional(&mut TokioIo::new(client), &mut TokioIo::new(server))
                .await
                .ok()
        }));
    }
    Ok(response.map(Body::new))
}

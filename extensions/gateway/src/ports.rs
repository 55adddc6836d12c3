//! Passes HTTP and WebSockets on to a server in a sandbox.

use std::sync::Arc;

use axum::body::Body;
use axum::extract::Request;
use axum::http::{HeaderValue, StatusCode, header::HOST};
use axum::response::Response;
use hyper_util::rt::TokioIo;
use sandkit_e2b_protocol::header;

use crate::failure::{Answer, Failure};
use crate::fleet::Fleet;
use crate::keys;

pub(crate) async fn forward(fleet: &Arc<Fleet>, id: &str, port: u16, mut request: Request) -> Answer<Response> {
    let hosted = fleet.find(id).ok_or_else(Failure::not_running)?;
    let (token, mask) = hosted.read(|record| (record.traffic_token.clone(), record.masked_host.clone()));
    let offered = request.headers_mut().remove(header::TRAFFIC_TOKEN);
    if token.is_some_and(|token| !offered.is_some_and(|offered| keys::same(offered.as_bytes(), &token))) {
        let message = format!(
            "this sandbox's ports need its token in the header {}",
            header::TRAFFIC_TOKEN
        );
        return Err(Failure::new(StatusCode::FORBIDDEN, "permission_denied", message));
    }
    if let Some(host) = mask.and_then(|mask| HeaderValue::try_from(mask.replace("${PORT}", &port.to_string())).ok()) {
        request.headers_mut().insert(HOST, host);
    }
    let stream = hosted.awake(fleet).await?.sandbox.dial(port).await?;
    let broken = |cause| Failure::unavailable(format!("the server on port {port} gave no answer in HTTP: {cause}"));
    let (mut server, connection) = hyper::client::conn::http1::handshake(TokioIo::new(stream))
        .await
        .map_err(broken)?;
    tokio::spawn(connection.with_upgrades());
    let client = hyper::upgrade::on(&mut request);
    let mut response = server.send_request(request).await.map_err(broken)?;
    if response.status() == StatusCode::SWITCHING_PROTOCOLS {
        let server = hyper::upgrade::on(&mut response);
        tokio::spawn(fleet.stopping.clone().run_until_cancelled_owned(async move {
            let (client, server) = tokio::try_join!(client, server).ok()?;
            tokio::io::copy_bidirectional(&mut TokioIo::new(client), &mut TokioIo::new(server))
                .await
                .ok()
        }));
    }
    Ok(response.map(Body::new))
}

//! Tokens, environments and apps.

use sandkit_modal_protocol::account::*;

use super::ModalMock;
use super::grpc::{Code, Outcome, Status};

pub(super) const BUILDER_VERSION: &str = "2026.10";
pub(super) const DEFAULT_ENVIRONMENT: &str = "main";

/// The environment that `name` stands for. The workspace has `main` and `dev`.
pub(super) fn environment(name: &str) -> Outcome<&str> {
    match name {
        "" => Ok(DEFAULT_ENVIRONMENT),
        DEFAULT_ENVIRONMENT | "dev" => Ok(name),
        _ => Err(Status::new(Code::NotFound, format!("no environment {name}"))),
    }
}

pub(super) async fn get_token(mock: &ModalMock, _: AuthTokenGetRequest) -> Outcome<AuthTokenGetResponse> {
    Ok(AuthTokenGetResponse {
        token: mock.token_for("control"),
    })
}

pub(super) async fn get_environment(
    _: &ModalMock,
    request: EnvironmentGetOrCreateRequest,
) -> Outcome<EnvironmentGetOrCreateResponse> {
    let settings = Some(EnvironmentSettings {
        image_builder_version: BUILDER_VERSION.into(),
    });
    Ok(EnvironmentGetOrCreateResponse {
        environment_id: format!("en-{}", environment(&request.deployment_name)?),
        metadata: Some(EnvironmentMetadata { settings }),
    })
}

pub(super) async fn get_app(mock: &ModalMock, request: AppGetOrCreateRequest) -> Outcome<AppGetOrCreateResponse> {
    let key = (environment(&request.environment_name)?.into(), request.app_name.clone());
    let mut apps = mock.apps.lock().unwrap();
    if request.object_creation_type() == ObjectCreationType::CreateIfMissing {
        let new_id = format!("ap-{:022}", apps.len());
        apps.entry(key.clone()).or_insert(new_id);
    }
    match apps.get(&key) {
        Some(id) => Ok(AppGetOrCreateResponse { app_id: id.clone() }),
        None => Err(Status::new(Code::NotFound, "no such app")),
    }
}

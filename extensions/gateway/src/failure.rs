//! Errors, in the forms that E2B's clients parse.

use axum::Json;
use axum::http::{HeaderValue, StatusCode};
use axum::response::{IntoResponse, Response};
use sandkit_core::{Error, ErrorKind};
use sandkit_e2b_protocol::connect::RpcError;
use sandkit_e2b_protocol::control::{ApiError, UnknownFields};
use sandkit_e2b_protocol::header;

pub(crate) type ApiResult<T> = Result<T, Failure>;

/// A failed request. REST answers with `{"code": STATUS, "message": …}`, and Connect RPC with `code` as the code.
#[derive(Debug)]
pub(crate) struct Failure {
    pub(crate) status: StatusCode,
    code: &'static str,
    message: String,
}

impl Failure {
    pub(crate) fn new(status: StatusCode, code: &'static str, message: impl Into<String>) -> Self {
        Self {
            status,
            code,
            message: message.into(),
        }
    }

    pub(crate) fn invalid(message: impl Into<String>) -> Self {
        Self::new(StatusCode::BAD_REQUEST, "invalid_argument", message)
    }

    pub(crate) fn unauthenticated(message: impl Into<String>) -> Self {
        Self::new(StatusCode::UNAUTHORIZED, "unauthenticated", message)
    }

    pub(crate) fn not_found(message: impl Into<String>) -> Self {
        Self::new(StatusCode::NOT_FOUND, "not_found", message)
    }

    pub(crate) fn conflict(message: impl Into<String>) -> Self {
        Self::new(StatusCode::CONFLICT, "already_exists", message)
    }

    pub(crate) fn too_large(message: impl Into<String>) -> Self {
        Self::new(StatusCode::PAYLOAD_TOO_LARGE, "out_of_range", message)
    }

    pub(crate) fn too_many(message: impl Into<String>) -> Self {
        Self::new(StatusCode::TOO_MANY_REQUESTS, "resource_exhausted", message)
    }

    pub(crate) fn unsupported(message: impl Into<String>) -> Self {
        Self::new(StatusCode::NOT_IMPLEMENTED, "unimplemented", message)
    }

    pub(crate) fn unavailable(message: impl Into<String>) -> Self {
        Self::new(StatusCode::BAD_GATEWAY, "unavailable", message)
    }

    /// A failure of the gateway or its backend.
    pub(crate) fn internal(message: impl Into<String>) -> Self {
        Self::new(StatusCode::INTERNAL_SERVER_ERROR, "internal", message)
    }

    /// What E2B's proxy says of a sandbox that is dead or paused. Its clients look for these words.
    pub(crate) fn not_running() -> Self {
        Self::unavailable("The sandbox was not found")
    }

    pub(crate) fn forbidden(message: impl Into<String>) -> Self {
        Self::new(StatusCode::FORBIDDEN, "permission_denied", message)
    }

    pub(crate) fn into_message(self) -> String {
        self.message
    }

    pub(crate) fn into_api_error(self) -> ApiError {
        self.log_if_internal();
        ApiError {
            code: self.status.as_u16(),
            message: self.message,
        }
    }

    pub(crate) fn into_rpc_error(self) -> RpcError {
        self.log_if_internal();
        RpcError {
            code: self.code.into(),
            message: self.message,
        }
    }

    /// Only the operator can mend an internal failure, so the operator hears of it as well as the client.
    fn log_if_internal(&self) {
        if self.status == StatusCode::INTERNAL_SERVER_ERROR {
            tracing::warn!(error = ?self.message, "a request failed inside the gateway");
        }
    }
}

/// Refuses any option that this gateway does not know, unless it is empty.
pub(crate) fn refuse_unknown_options(unknown_fields: &UnknownFields) -> ApiResult<()> {
    let is_empty = |value: &serde_json::Value| {
        value.is_null()
            || value.as_array().is_some_and(Vec::is_empty)
            || value.as_object().is_some_and(serde_json::Map::is_empty)
    };
    match unknown_fields.iter().find(|(_, value)| !is_empty(value)) {
        Some((name, _)) => Err(Failure::unsupported(format!(
            "this server does not support the option `{name}` here"
        ))),
        None => Ok(()),
    }
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        use ErrorKind as Kind;
        let message = error.to_string().replace("\n  fix:", "; fix:");
        match error.kind() {
            Kind::Gone | Kind::Paused => Self::not_running(),
            Kind::InvalidInput | Kind::NotAFolder | Kind::IsAFolder | Kind::FolderNotEmpty => Self::invalid(message),
            Kind::NotFound => Self::not_found(message),
            Kind::AlreadyExists => Self::conflict(message),
            Kind::Unsupported => Self::unsupported(message),
            Kind::LimitExceeded => Self::too_large(message),
            Kind::RateLimited => Self::too_many(message),
            Kind::PortClosed => Self::unavailable(format!("The sandbox is running but port is not open: {message}")),
            Kind::PermissionDenied | Kind::ReadOnly => Self::forbidden(message),
            Kind::StorageFull => Self::new(StatusCode::INSUFFICIENT_STORAGE, "resource_exhausted", message),
            Kind::Unreachable if error.is_retry_safe() => {
                Self::new(StatusCode::SERVICE_UNAVAILABLE, "unavailable", message)
            }
            _ => Self::internal(message),
        }
    }
}

impl IntoResponse for Failure {
    fn into_response(self) -> Response {
        let status = self.status;
        let mut response = (status, Json(self.into_api_error())).into_response();
        // The SDK retries a 429 by default, but the gateway's limits are on counts, which waiting does not lift.
        if status == StatusCode::TOO_MANY_REQUESTS {
            response
                .headers_mut()
                .insert(header::SHOULD_RETRY, HeaderValue::from_static("false"));
        }
        response
    }
}

//! How errors become statuses, RPC codes and messages.

use sandkit_core::{Error, ErrorKind};

use super::*;
use crate::failure::Failure;

#[test]
fn each_error_kind_has_its_status_and_rpc_code() {
    let cases = [
        (ErrorKind::InvalidInput, 400, "invalid_argument"),
        (ErrorKind::IsAFolder, 400, "invalid_argument"),
        (ErrorKind::ReadOnly, 403, "permission_denied"),
        (ErrorKind::NotFound, 404, "not_found"),
        (ErrorKind::AlreadyExists, 409, "already_exists"),
        (ErrorKind::LimitExceeded, 413, "out_of_range"),
        (ErrorKind::RateLimited, 429, "resource_exhausted"),
        (ErrorKind::Other, 500, "internal"),
        (ErrorKind::Unsupported, 501, "unimplemented"),
        (ErrorKind::Gone, 502, "unavailable"),
        (ErrorKind::PortClosed, 502, "unavailable"),
        (ErrorKind::StorageFull, 507, "resource_exhausted"),
    ];
    for (kind, status, code) in cases {
        let failure = Failure::from(Error::new(kind, "it failed"));
        assert_eq!(failure.status, status, "{kind:?}");
        assert_eq!(failure.into_rpc_error().code, code, "{kind:?}");
    }
}

#[test]
fn an_unreachable_backend_invites_a_retry_only_if_that_is_safe() {
    let unreachable = || Error::new(ErrorKind::Unreachable, "no answer");
    assert_eq!(Failure::from(unreachable().with_retry_safe(true)).status, 503);
    assert_eq!(Failure::from(unreachable().with_retry_safe(false)).status, 500);
}

#[test]
fn a_message_is_one_line_in_the_words_that_the_sdk_expects() {
    let message = |error: Error| Failure::from(error).into_api_error().message;
    assert_eq!(
        message(Error::new(ErrorKind::Paused, "paused")),
        "The sandbox was not found"
    );
    assert_eq!(
        message(Error::new(ErrorKind::NotFound, "no file").with_fix("make it")),
        "no file; fix: make it"
    );
}

#[tokio::test]
async fn an_unknown_option_is_refused_by_name_unless_it_is_empty() {
    let gateway = TestGateway::start().await;
    let refused = gateway.try_create(json!({ "gpus": ["a"] })).await;
    assert_eq!(refused.status, 501);
    assert!(refused.text("message").contains("`gpus`"));
    gateway.create(json!({ "gpus": [] })).await;
}

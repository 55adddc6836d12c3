//! `/files/compose`: joins files that were uploaded as parts, and removes the parts.

use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::sync::Arc;

use axum::Json;
use axum::extract::State;
use axum::http::HeaderMap;
use bytes::Bytes;
use futures_util::{StreamExt, TryStreamExt, stream};
use sandkit_core::{FileKind, Files, GuestPath, Streamed};
use sandkit_e2b_protocol::control::UnknownFields;
use sandkit_e2b_protocol::filesystem::UploadedFile;
use serde::Deserialize;

use super::{UserContext, authenticate, transfer};
use crate::extract::JsonBody;
use crate::failure::{ApiResult, Failure, refuse_unknown_options};
use crate::manager::SandboxManager;

#[derive(Deserialize)]
pub(super) struct ComposeRequest {
    source_paths: Vec<String>,
    destination: String,
    username: Option<String>,
    #[serde(flatten)]
    unknown_fields: UnknownFields,
}

pub(super) async fn compose(
    State(manager): State<Arc<SandboxManager>>,
    headers: HeaderMap,
    JsonBody(request): JsonBody<ComposeRequest>,
) -> ApiResult<Json<UploadedFile>> {
    let backend_sandbox = authenticate(&manager, &headers)?.running_or_resumed(&manager).await?;
    refuse_unknown_options(&request.unknown_fields)?;
    if request.source_paths.is_empty() || request.destination.is_empty() {
        return Err(Failure::invalid("`source_paths` and `destination` must not be empty"));
    }
    let user_name = request.username.as_deref().unwrap_or_default();
    let context = UserContext {
        user: backend_sandbox.accounts.user(&backend_sandbox, user_name).await?,
        backend_sandbox,
    };
    let (parts, size) = find_parts(&context, &request).await?;
    // Naming a part many times would otherwise pass the limit on uploads.
    let limit = manager.settings.max_upload;
    if size > limit.as_u64() {
        return Err(Failure::too_large(format!(
            "the file would be over this server's limit of {limit}"
        )));
    }

    let content = read_in_order(context.files(), parts.clone()).map_err(io::Error::other);
    let written = transfer::write(&context, &request.destination, content, &BTreeMap::new()).await?;
    for part in BTreeSet::from_iter(parts) {
        // As in envd, a part that stays is no failure: the file is whole.
        if let Err(error) = context.files().remove(part).await {
            tracing::debug!(cause = ?error.kind(), "cannot remove a part of a composed file");
        }
    }
    Ok(Json(written))
}

fn read_in_order(files: Files, parts: Vec<GuestPath>) -> Streamed<Bytes> {
    let contents = stream::iter(parts).then(move |part| {
        let files = files.clone();
        async move { files.read_stream(part).await }
    });
    contents.try_flatten().boxed()
}

/// Returns the parts' paths and their total size, once each is known to be a file other than the destination.
async fn find_parts(context: &UserContext, request: &ComposeRequest) -> ApiResult<(Vec<GuestPath>, u64)> {
    let destination = context.resolve(&request.destination)?;
    // A write follows links, so the destination may be a part under another name, which would then be removed.
    let real_destination = context.files().real_path(&destination).await?;
    let mut parts = Vec::new();
    let mut size = 0_u64;
    for source in &request.source_paths {
        let part = context.resolve(source)?;
        let Some((real_part, metadata)) = context.canonicalize(&part).await else {
            return Err(Failure::not_found(format!("the source {source} does not exist")));
        };
        if metadata.kind != FileKind::File {
            return Err(Failure::invalid(format!("the source {source} is not a regular file")));
        }
        if real_part == real_destination {
            return Err(Failure::invalid(format!("the source {source} is the destination")));
        }
        size = size.saturating_add(metadata.size);
        parts.push(part);
    }
    Ok((parts, size))
}

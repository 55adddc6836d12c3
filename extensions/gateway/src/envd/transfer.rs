//! `/files`: uploads and downloads, by token or by signed URL.

use std::collections::BTreeMap;
use std::io;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use async_compression::tokio::bufread::GzipDecoder;
use axum::Json;
use axum::body::Body;
use axum::extract::State;
use axum::http::header::{CONTENT_DISPOSITION, CONTENT_ENCODING, CONTENT_RANGE, CONTENT_TYPE, RANGE};
use axum::http::{HeaderMap, StatusCode};
use axum::response::{AppendHeaders, IntoResponse, Response};
use bytes::Bytes;
use futures_util::stream::BoxStream;
use futures_util::{Stream, StreamExt, TryStreamExt, future};
use sandkit_core::{Capability, Streamed};
use sandkit_e2b_protocol::control::escape;
use sandkit_e2b_protocol::filesystem::{FilesQuery, UploadedFile};
use sandkit_e2b_protocol::{header, signature};
use tokio_util::io::{ReaderStream, StreamReader};

use super::entries::{METADATA_PREFIX, name, to_text};
use super::filesystem::PathCreator;
use super::{UserContext, authenticate, target_sandbox};
use crate::extract::QueryParams;
use crate::failure::{ApiResult, Failure};
use crate::keys;
use crate::manager::{SandboxManager, now};
use crate::target::Target;

const CHUNK_SIZE: usize = 64 * 1024;
/// envd's limit, which is what ext4 can keep.
const MAX_METADATA_BYTES: usize = 4096;

/// Authenticates a transfer by its access token if it has one, or else by its URL's signature.
async fn authenticate_transfer(
    manager: &Arc<SandboxManager>,
    headers: &HeaderMap,
    query: &FilesQuery,
    operation: &str,
) -> ApiResult<UserContext> {
    let gateway_sandbox = match &query.signature {
        Some(offered) if !headers.contains_key(header::ACCESS_TOKEN) => {
            // A signed URL need not name its sandbox.
            let candidates = if Target::of(headers).is_some() {
                vec![target_sandbox(manager, headers)?]
            } else {
                manager.all()
            };
            let expiry = query.signature_expiration;
            let is_signed_with = |token: &str| {
                let expected = signature(&query.path, operation, &query.username, token, expiry);
                keys::constant_time_eq(offered.as_bytes(), &expected)
            };
            let signer = candidates.into_iter().find(|gateway_sandbox| {
                gateway_sandbox.with_descriptor(|descriptor| is_signed_with(&descriptor.access_token))
            });
            let signer = signer.ok_or_else(|| Failure::unauthenticated("invalid signature"))?;
            if expiry.is_some_and(|expiry| expiry < now().timestamp()) {
                return Err(Failure::unauthenticated("signature is already expired"));
            }
            signer
        }
        _ => authenticate(manager, headers)?,
    };
    let backend_sandbox = gateway_sandbox.running_or_resumed(manager).await?;
    Ok(UserContext {
        user: backend_sandbox.accounts.user(&backend_sandbox, &query.username).await?,
        backend_sandbox,
    })
}

pub(super) async fn download(
    State(manager): State<Arc<SandboxManager>>,
    QueryParams(query): QueryParams<FilesQuery>,
    headers: HeaderMap,
) -> ApiResult<Response> {
    let context = authenticate_transfer(&manager, &headers, &query, "read").await?;
    let path = context.resolve(&query.path)?;
    let mut content = context.files().read_stream(&path).await?;
    let mut content_range = None;
    // A request for several ranges gets the whole file, as HTTP allows.
    if let Some(wanted) = headers
        .get(RANGE)
        .and_then(|value| value.to_str().ok())
        .filter(|text| !text.contains(','))
    {
        let size = context.canonicalize(&path).await.map_or(0, |(_, file)| file.size);
        let range = parse_range(wanted, size).ok_or_else(|| {
            Failure::new(
                StatusCode::RANGE_NOT_SATISFIABLE,
                "out_of_range",
                format!("the file has {size} bytes"),
            )
        })?;
        content_range = Some((CONTENT_RANGE, format!("bytes {}-{}/{size}", range.start, range.end - 1)));
        content = slice_stream(content, range);
    }
    let status = if content_range.is_some() {
        StatusCode::PARTIAL_CONTENT
    } else {
        StatusCode::OK
    };
    // Never shown inline: every sandbox's files come from this one origin.
    let response_headers = [
        (CONTENT_TYPE, "application/octet-stream".to_owned()),
        (
            CONTENT_DISPOSITION,
            format!("attachment; filename*=UTF-8''{}", escape(&name(&path))),
        ),
    ];
    Ok((
        status,
        response_headers,
        AppendHeaders(content_range),
        Body::from_stream(content),
    )
        .into_response())
}

fn parse_range(header: &str, size: u64) -> Option<Range<u64>> {
    let range = match header.strip_prefix("bytes=")?.trim().split_once('-')? {
        ("", last) => size.saturating_sub(last.parse().ok()?)..size,
        (first, "") => first.parse().ok()?..size,
        (first, last) => first.parse().ok()?..size.min(last.parse::<u64>().ok()?.saturating_add(1)),
    };
    (!range.is_empty()).then_some(range)
}

fn slice_stream(content: Streamed<Bytes>, range: Range<u64>) -> Streamed<Bytes> {
    let parts = content.scan(0, move |position: &mut u64, chunk| {
        let start = *position;
        let part = chunk.map(|chunk| {
            let within = |offset: u64| {
                offset
                    .saturating_sub(start)
                    .try_into()
                    .unwrap_or(usize::MAX)
                    .min(chunk.len())
            };
            *position += chunk.len() as u64;
            chunk.slice(within(range.start)..within(range.end))
        });
        future::ready((start < range.end).then_some(part))
    });
    parts.boxed()
}

pub(super) async fn upload(
    State(manager): State<Arc<SandboxManager>>,
    QueryParams(query): QueryParams<FilesQuery>,
    headers: HeaderMap,
    body: Body,
) -> ApiResult<Json<Vec<UploadedFile>>> {
    let context = authenticate_transfer(&manager, &headers, &query, "write").await?;
    let metadata = metadata(&context, &headers)?;
    let limit = manager.settings.max_upload;
    let received = Arc::new(AtomicU64::new(0));
    let counter = Arc::clone(&received);
    let content = decompressed_body(&headers, body)?.and_then(move |chunk| {
        let total = counter.fetch_add(chunk.len() as u64, Ordering::Relaxed) + chunk.len() as u64;
        future::ready(if total > limit.as_u64() {
            Err(io::ErrorKind::FileTooLarge.into())
        } else {
            Ok(chunk)
        })
    });
    let content_type = headers
        .get(CONTENT_TYPE)
        .and_then(|value| value.to_str().ok())
        .unwrap_or_default();
    let written = match multer::parse_boundary(content_type) {
        Ok(boundary) => {
            write_parts(
                &context,
                &query.path,
                multer::Multipart::new(content, boundary),
                &metadata,
            )
            .await
        }
        Err(_) if content_type.starts_with("application/octet-stream") => {
            write(&context, &query.path, content, &metadata)
                .await
                .map(|one| vec![one])
        }
        Err(_) => Err(Failure::invalid(
            "an upload is multipart/form-data or application/octet-stream",
        )),
    };
    if received.load(Ordering::Relaxed) > limit.as_u64() {
        return Err(Failure::too_large(format!(
            "the upload is over this server's limit of {limit}"
        )));
    }
    written.map(Json)
}

fn decompressed_body(headers: &HeaderMap, body: Body) -> ApiResult<BoxStream<'static, io::Result<Bytes>>> {
    let raw = body.into_data_stream().map_err(io::Error::other);
    match headers.get(CONTENT_ENCODING).map(|value| value.as_bytes()) {
        None | Some(b"identity") => Ok(raw.boxed()),
        Some(b"gzip") => {
            let mut decoder = GzipDecoder::new(StreamReader::new(raw));
            decoder.multiple_members(true);
            Ok(ReaderStream::with_capacity(decoder, CHUNK_SIZE).boxed())
        }
        Some(_) => Err(Failure::invalid("an upload's Content-Encoding is gzip or identity")),
    }
}

fn metadata(context: &UserContext, headers: &HeaderMap) -> ApiResult<BTreeMap<String, String>> {
    let pairs = headers.iter().filter_map(|(name, value)| {
        Some((
            name.as_str().strip_prefix("x-metadata-")?.to_owned(),
            String::from_utf8_lossy(value.as_bytes()).into(),
        ))
    });
    let metadata: BTreeMap<String, String> = pairs.collect();
    let size: usize = metadata
        .iter()
        .map(|(key, value)| METADATA_PREFIX.len() + key.len() + value.len())
        .sum();
    if size > MAX_METADATA_BYTES {
        return Err(Failure::invalid(format!(
            "a file's metadata is at most {MAX_METADATA_BYTES} bytes"
        )));
    }
    if !metadata.is_empty()
        && !context
            .backend_sandbox
            .sandbox
            .capabilities()
            .supports(Capability::Attributes)
    {
        return Err(Failure::unsupported(
            "a file's metadata needs the capability `attributes`, which this server's backend lacks",
        ));
    }
    Ok(metadata)
}

/// Writes each part named `file`. If `path` is empty, each part's file name is its path.
async fn write_parts(
    context: &UserContext,
    path: &str,
    mut parts: multer::Multipart<'static>,
    metadata: &BTreeMap<String, String>,
) -> ApiResult<Vec<UploadedFile>> {
    let mut written = Vec::new();
    while let Some(part) = parts
        .next_field()
        .await
        .map_err(|cause| Failure::invalid(cause.to_string()))?
    {
        if part.name() != Some("file") {
            continue;
        }
        if !path.is_empty() && !written.is_empty() {
            return Err(Failure::invalid(
                "`path` names one file, and the upload has more; the first was written",
            ));
        }
        let path = if path.is_empty() {
            part.file_name().unwrap_or_default()
        } else {
            path
        }
        .to_owned();
        written.push(write(context, &path, part.map_err(io::Error::other), metadata).await?);
    }
    Ok(written)
}

pub(super) async fn write(
    context: &UserContext,
    path: &str,
    content: impl Stream<Item = io::Result<Bytes>> + Send + 'static,
    metadata: &BTreeMap<String, String>,
) -> ApiResult<UploadedFile> {
    if path.is_empty() {
        return Err(Failure::invalid("the upload names no path"));
    }
    let path = context.resolve(path)?;
    let files = context.files();
    let creator = PathCreator::of(context, &path).await?;
    creator.files.write_stream(&path, content).await?;
    creator.chown_to_user(context).await?;
    for stale in context
        .metadata(&path)
        .await
        .into_keys()
        .filter(|key| !metadata.contains_key(key))
    {
        files
            .remove_attribute(&path, &format!("{METADATA_PREFIX}{stale}"))
            .await?;
    }
    for (key, value) in metadata {
        files
            .set_attribute(&path, &format!("{METADATA_PREFIX}{key}"), value)
            .await?;
    }
    Ok(UploadedFile {
        name: name(&path),
        kind: "file",
        path: to_text(&path),
        metadata: metadata.clone(),
    })
}

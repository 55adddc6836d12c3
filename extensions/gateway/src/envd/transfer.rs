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
use sandkit_e2b_protocol::filesystem::{Transfer, Written};
use sandkit_e2b_protocol::{header, signature};
use tokio_util::io::{ReaderStream, StreamReader};

use super::entries::{METADATA_PREFIX, name, text};
use super::filesystem::Maker;
use super::{Visit, addressed, admitted};
use crate::control::Asked;
use crate::failure::{Answer, Failure};
use crate::fleet::{Fleet, now};
use crate::keys;
use crate::server::addressee;

const CHUNK: usize = 64 * 1024;
/// envd's limit, which is what ext4 can keep.
const MAX_METADATA: usize = 4096;

async fn visit(fleet: &Arc<Fleet>, headers: &HeaderMap, query: &Transfer, operation: &str) -> Answer<Visit> {
    let hosted = match query
        .signature
        .as_ref()
        .filter(|_| !headers.contains_key(header::ACCESS_TOKEN))
    {
        None => admitted(fleet, headers)?,
        Some(offered) => {
            // A signed URL need not name its sandbox.
            let candidates = if addressee(headers).is_some() {
                vec![addressed(fleet, headers)?]
            } else {
                fleet.all()
            };
            let expiry = query.signature_expiration;
            let signs = |token: &str| {
                keys::same(
                    offered.as_bytes(),
                    &signature(&query.path, operation, &query.username, token, expiry),
                )
            };
            let signer = candidates
                .into_iter()
                .find(|hosted| hosted.read(|record| signs(&record.access_token)));
            let signer = signer.ok_or_else(|| Failure::unauthenticated("invalid signature"))?;
            if expiry.is_some_and(|expiry| expiry < now().timestamp()) {
                return Err(Failure::unauthenticated("signature is already expired"));
            }
            signer
        }
    };
    let live = hosted.awake(fleet).await?;
    Ok(Visit {
        user: live.accounts.user(&live, &query.username).await?,
        live,
    })
}

pub(super) async fn download(
    State(fleet): State<Arc<Fleet>>,
    Asked(query): Asked<Transfer>,
    headers: HeaderMap,
) -> Answer<Response> {
    let visit = visit(&fleet, &headers, &query, "read").await?;
    let path = visit.resolve(&query.path)?;
    let (mut content, mut part) = (visit.files().read_stream(&path).await?, None);
    if let Some(wanted) = headers
        .get(RANGE)
        .and_then(|value| value.to_str().ok())
        .filter(|text| !text.contains(','))
    {
        let size = visit.follow(&path).await.map_or(0, |(_, file)| file.size);
        let range = parse_range(wanted, size).ok_or_else(|| {
            Failure::new(
                StatusCode::RANGE_NOT_SATISFIABLE,
                "out_of_range",
                format!("the file has {size} bytes"),
            )
        })?;
        part = Some((CONTENT_RANGE, format!("bytes {}-{}/{size}", range.start, range.end - 1)));
        content = cut(content, range);
    }
    let status = if part.is_some() {
        StatusCode::PARTIAL_CONTENT
    } else {
        StatusCode::OK
    };
    // Never shown inline: every sandbox's files come from this one origin.
    let facts = [
        (CONTENT_TYPE, "application/octet-stream".to_owned()),
        (
            CONTENT_DISPOSITION,
            format!("attachment; filename*=UTF-8''{}", escape(&name(&path))),
        ),
    ];
    Ok((status, facts, AppendHeaders(part), Body::from_stream(content)).into_response())
}

fn parse_range(header: &str, size: u64) -> Option<Range<u64>> {
    let range = match header.strip_prefix("bytes=")?.trim().split_once('-')? {
        ("", last) => size.saturating_sub(last.parse().ok()?)..size,
        (first, "") => first.parse().ok()?..size,
        (first, last) => first.parse().ok()?..size.min(last.parse::<u64>().ok()?.saturating_add(1)),
    };
    (!range.is_empty()).then_some(range)
}

fn cut(content: Streamed<Bytes>, range: Range<u64>) -> Streamed<Bytes> {
    let parts = content.scan(0, move |passed: &mut u64, chunk| {
        let start = *passed;
        let part = chunk.map(|chunk| {
            let within = |offset: u64| {
                offset
                    .saturating_sub(start)
                    .try_into()
                    .unwrap_or(usize::MAX)
                    .min(chunk.len())
            };
            *passed += chunk.len() as u64;
            chunk.slice(within(range.start)..within(range.end))
        });
        future::ready((start < range.end).then_some(part))
    });
    parts.boxed()
}

pub(super) async fn upload(
    State(fleet): State<Arc<Fleet>>,
    Asked(query): Asked<Transfer>,
    headers: HeaderMap,
    body: Body,
) -> Answer<Json<Vec<Written>>> {
    let visit = visit(&fleet, &headers, &query, "write").await?;
    let metadata = metadata(&visit, &headers)?;
    let (limit, received) = (fleet.settings.max_upload, Arc::new(AtomicU64::new(0)));
    let counter = Arc::clone(&received);
    let content = decoded(&headers, body)?.and_then(move |chunk| {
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
                &visit,
                &query.path,
                multer::Multipart::new(content, boundary),
                &metadata,
            )
            .await
        }
        Err(_) if content_type.starts_with("application/octet-stream") => {
            write(&visit, &query.path, content, &metadata)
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

fn decoded(headers: &HeaderMap, body: Body) -> Answer<BoxStream<'static, io::Result<Bytes>>> {
    let raw = body.into_data_stream().map_err(io::Error::other);
    match headers.get(CONTENT_ENCODING).map(|value| value.as_bytes()) {
        None | Some(b"identity") => Ok(raw.boxed()),
        Some(b"gzip") => Ok(ReaderStream::with_capacity(GzipDecoder::new(StreamReader::new(raw)), CHUNK).boxed()),
        Some(_) => Err(Failure::invalid("an upload's Content-Encoding is gzip or identity")),
    }
}

fn metadata(visit: &Visit, headers: &HeaderMap) -> Answer<BTreeMap<String, String>> {
    let pairs = headers.iter().filter_map(|(name, value)| {
        Some((
            name.as_str().strip_prefix("x-metadata-")?.to_owned(),
            String::from_utf8_lossy(value.as_bytes()).into(),
        ))
    });
    let metadata: BTreeMap<String, String> = pairs.collect();
    if metadata
        .iter()
        .map(|(key, value)| METADATA_PREFIX.len() + key.len() + value.len())
        .sum::<usize>()
        > MAX_METADATA
    {
        return Err(Failure::invalid(format!(
            "a file's metadata is at most {MAX_METADATA} bytes"
        )));
    }
    if !metadata.is_empty() && !visit.live.sandbox.capabilities().supports(Capability::Attributes) {
        return Err(Failure::unsupported(
            "a file's metadata needs the capability `attributes`, which this server's backend lacks",
        ));
    }
    Ok(metadata)
}

/// With no `path`, each part's file name is one.
async fn write_parts(
    visit: &Visit,
    path: &str,
    mut parts: multer::Multipart<'static>,
    metadata: &BTreeMap<String, String>,
) -> Answer<Vec<Written>> {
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
        written.push(write(visit, &path, part.map_err(io::Error::other), metadata).await?);
    }
    Ok(written)
}

async fn write(
    visit: &Visit,
    path: &str,
    content: impl Stream<Item = io::Result<Bytes>> + Send + 'static,
    metadata: &BTreeMap<String, String>,
) -> Answer<Written> {
    if path.is_empty() {
        return Err(Failure::invalid("the upload names no path"));
    }
    let (path, files) = (visit.resolve(path)?, visit.files());
    let maker = Maker::of(visit, &path).await?;
    maker.files.write_stream(&path, content).await?;
    maker.hand_over(visit).await?;
    for stale in visit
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
    Ok(Written {
        name: name(&path),
        kind: "file",
        path: text(&path),
        metadata: metadata.clone(),
    })
}

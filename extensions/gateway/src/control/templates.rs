//! Requests that build, tag and delete templates.

use axum::body::Body;
use axum::extract::State;
use axum::http::{HeaderMap, StatusCode, header::HOST};
use axum::{Extension, Json};
use sandkit_core::Capability;
use sandkit_e2b_protocol::templates::{
    AliasInfo, AssignTags, AssignedTags, BuildInfo, BuildStatus, NewBuild, Recipe, RemoveTags, RequestedBuild, Tag,
    UploadLink,
};
use serde::Deserialize;

use super::create::{require, size};
use super::{Caller, ManagerState};
use crate::Gateway;
use crate::extract::{JsonBody, PathParams, QueryParams};
use crate::failure::{ApiResult, Failure, refuse_unknown_options};
use crate::keys;
use crate::templates::{BuildJob, DEFAULT_TAG, SignedLink, TemplateName};

fn require_builds(settings: &Gateway) -> ApiResult<()> {
    if !settings.allows_builds {
        return Err(Failure::unsupported(
            "this server builds no templates: it was started with --no-builds",
        ));
    }
    if !cfg!(unix) {
        return Err(Failure::unsupported("a server builds templates only on Unix"));
    }
    for capability in [Capability::Images, Capability::FilesSnapshot, Capability::Commit] {
        require(settings, capability, "a template's build")?;
    }
    Ok(())
}

fn parse_tags(tags: &[String]) -> ApiResult<Vec<String>> {
    tags.iter().map(|tag| TemplateName::word(tag)).collect()
}

pub(super) async fn request_build(
    State(manager): ManagerState,
    Extension(tenant): Caller,
    JsonBody(request): JsonBody<NewBuild>,
) -> ApiResult<(StatusCode, Json<RequestedBuild>)> {
    require_builds(&manager.settings)?;
    refuse_unknown_options(&request.unknown_fields)?;
    let size = size(&manager.settings, request.memory_mb, request.cpu_count)?;
    let TemplateName { name, tag } = TemplateName::parse(&request.name)?;
    let mut tags = parse_tags(&request.tags.unwrap_or_default())?;
    tags.extend(tag);
    if tags.is_empty() {
        tags.push(DEFAULT_TAG.to_owned());
    }
    tags.sort();
    tags.dedup();
    if manager.settings.reserves_name(&name) {
        return Err(Failure::conflict(format!(
            "{name} names one of this server's templates"
        )));
    }
    let name_and_colon = format!("{name}:");
    if (manager.snapshots_of(&tenant).await.iter()).any(|snapshot| snapshot.id.starts_with(&name_and_colon)) {
        return Err(Failure::conflict(format!("{name} names one of this key's snapshots")));
    }
    manager.forget_empty_templates(&tenant).await?;
    let _request = manager.builds.lock_requests(&tenant).await;
    let template_id = manager.catalogue.create(&manager.store, &tenant, &name).await?;
    let build_id = keys::random_uuid()?;
    let job = BuildJob::new(build_id.clone(), tenant, template_id.clone(), tags.clone(), size);
    manager.builds.add(job);
    let requested = RequestedBuild {
        template_id,
        build_id,
        public: false,
        names: vec![name.clone()],
        aliases: vec![name],
        tags,
    };
    Ok((StatusCode::ACCEPTED, Json(requested)))
}

pub(super) async fn upload_link(
    State(manager): ManagerState,
    Extension(tenant): Caller,
    PathParams((template, hash)): PathParams<(String, String)>,
    headers: HeaderMap,
) -> ApiResult<(StatusCode, Json<UploadLink>)> {
    require_builds(&manager.settings)?;
    manager.catalogue.id_of(&tenant, &template).await?;
    // The link leads back the way that this request came.
    let header = |name: &str| headers.get(name)?.to_str().ok();
    let host = header("x-forwarded-host").or_else(|| header(HOST.as_str()));
    let host = host.ok_or_else(|| Failure::invalid("the header Host is missing"))?;
    let scheme = header("x-forwarded-proto").unwrap_or("http");
    let link = UploadLink {
        present: manager.uploads.has(&tenant, &hash).await?,
        url: format!("{scheme}://{host}{}", manager.uploads.link(&tenant, &hash)),
    };
    Ok((StatusCode::CREATED, Json(link)))
}

pub(super) async fn upload(
    State(manager): ManagerState,
    QueryParams(link): QueryParams<SignedLink>,
    body: Body,
) -> ApiResult<()> {
    manager.uploads.receive(link, body, manager.settings.max_upload).await
}

pub(super) async fn start_build(
    State(manager): ManagerState,
    Extension(tenant): Caller,
    PathParams((template_id, build_id)): PathParams<(String, String)>,
    JsonBody(recipe): JsonBody<Recipe>,
) -> ApiResult<StatusCode> {
    let job = manager.builds.find(&tenant, &template_id, &build_id)?;
    refuse_unknown_options(&recipe.unknown_fields)?;
    manager.builds.start(&job)?;
    #[cfg(unix)]
    manager.tasks.spawn(manager.clone().run_build(job, recipe));
    Ok(StatusCode::ACCEPTED)
}

#[derive(Deserialize)]
pub(super) struct StatusQuery {
    #[serde(default, rename = "logsOffset")]
    logs_offset: usize,
}

pub(super) async fn build_status(
    State(manager): ManagerState,
    Extension(tenant): Caller,
    PathParams((template_id, build_id)): PathParams<(String, String)>,
    QueryParams(query): QueryParams<StatusQuery>,
) -> ApiResult<Json<BuildInfo>> {
    let forgotten = match manager.builds.find(&tenant, &template_id, &build_id) {
        Ok(job) => return Ok(Json(job.info(query.logs_offset))),
        Err(forgotten) => forgotten,
    };
    // A build that succeeded before a restart has lost only its log.
    let tags = manager.catalogue.tags(&tenant, &template_id).await?;
    if !tags.iter().any(|tag| tag.build_id == build_id) {
        return Err(forgotten);
    }
    Ok(Json(BuildInfo {
        template_id,
        build_id,
        status: BuildStatus::Ready,
        logs: Vec::new(),
        log_entries: Vec::new(),
        reason: None,
    }))
}

/// A template exists once a build of it has succeeded, since applications build those that do not exist.
pub(super) async fn exists(
    State(manager): ManagerState,
    Extension(tenant): Caller,
    PathParams(name): PathParams<String>,
) -> ApiResult<Json<AliasInfo>> {
    let own_name = TemplateName::parse(&name).ok().filter(|parsed| parsed.tag.is_none());
    let tags = match &own_name {
        Some(parsed) => manager.catalogue.tags(&tenant, &parsed.name).await.unwrap_or_default(),
        None => Vec::new(),
    };
    if tags.is_empty() && manager.find_template(&tenant, &name).await.is_none() {
        return Err(Failure::not_found(format!("template {name:?} not found")));
    }
    let untagged = name.split(':').next().unwrap_or_default().to_lowercase();
    let own_id = manager.catalogue.id_of(&tenant, &untagged).await.ok();
    Ok(Json(AliasInfo {
        public: own_id.is_none(),
        template_id: own_id.unwrap_or(name),
    }))
}

pub(super) async fn tags(
    State(manager): ManagerState,
    Extension(tenant): Caller,
    PathParams(name): PathParams<String>,
) -> ApiResult<Json<Vec<Tag>>> {
    Ok(Json(
        manager.catalogue.tags(&tenant, &TemplateName::word(&name)?).await?,
    ))
}

pub(super) async fn assign_tags(
    State(manager): ManagerState,
    Extension(tenant): Caller,
    JsonBody(request): JsonBody<AssignTags>,
) -> ApiResult<(StatusCode, Json<AssignedTags>)> {
    let target = TemplateName::parse(&request.target)?;
    let tags = parse_tags(&request.tags)?;
    let (build_id, unused_images) = manager
        .catalogue
        .assign_tags(&manager.store, &tenant, &target, &tags)
        .await?;
    manager.remove_images(unused_images).await;
    Ok((StatusCode::CREATED, Json(AssignedTags { build_id, tags })))
}

pub(super) async fn remove_tags(
    State(manager): ManagerState,
    Extension(tenant): Caller,
    JsonBody(request): JsonBody<RemoveTags>,
) -> ApiResult<StatusCode> {
    if request.name.is_empty() && request.tags.is_empty() {
        // With no body, this route is the deletion of a snapshot that happens to be named `tags`.
        return manager
            .delete_snapshot(&tenant, "tags")
            .await
            .map(|()| StatusCode::NO_CONTENT);
    }
    let name = TemplateName::word(&request.name)?;
    let tags = parse_tags(&request.tags)?;
    let unused_images = manager
        .catalogue
        .remove_tags(&manager.store, &tenant, &name, &tags)
        .await?;
    manager.remove_images(unused_images).await;
    Ok(StatusCode::NO_CONTENT)
}

/// E2B deletes templates and snapshots through one route. A name in two parts, `TEAM/NAME`, is neither here.
pub(super) async fn delete(
    State(manager): ManagerState,
    Extension(tenant): Caller,
    PathParams(parts): PathParams<Vec<String>>,
) -> ApiResult<StatusCode> {
    let name = parts.join("/");
    match manager.catalogue.id_of(&tenant, &name.to_lowercase()).await {
        Ok(id) => {
            let unused_images = manager.catalogue.delete(&manager.store, &tenant, &id).await?;
            manager.remove_images(unused_images).await;
            #[cfg(unix)]
            manager.prune_unused_cache(&tenant).await?;
        }
        Err(_) => manager.delete_snapshot(&tenant, &name).await?,
    }
    Ok(StatusCode::NO_CONTENT)
}

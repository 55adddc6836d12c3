//! The templates that clients have built, with their tags. Each tenant has names of its own.

use std::collections::BTreeMap;

use chrono::{DateTime, Utc};
use sandkit_e2b_protocol::templates::Tag;
use serde::{Deserialize, Serialize};
use tokio::sync::Mutex;

use super::{Template, TemplateTraits};
use crate::failure::{ApiResult, Failure};
use crate::keys::{self, Tenant};
use crate::manager::now;
use crate::store::{Store, Stored};

pub(crate) const DEFAULT_TAG: &str = "default";
const MAX_TEMPLATES_PER_TENANT: usize = 100;
const MAX_TAGS_PER_TEMPLATE: usize = 100;
const MAX_NAME_LENGTH: usize = 128;

/// `NAME` or `NAME:TAG`, in lower case. A template's id may stand for its name, and a build's id for a tag.
pub(crate) struct TemplateName {
    pub(crate) name: String,
    pub(crate) tag: Option<String>,
}

impl TemplateName {
    pub(crate) fn parse(text: &str) -> ApiResult<Self> {
        let (name, tag) = text
            .split_once(':')
            .map_or((text, None), |(name, tag)| (name, Some(tag)));
        Ok(Self {
            name: Self::word(name)?,
            tag: tag.map(Self::word).transpose()?,
        })
    }

    /// Checks a name or a tag, and puts it in lower case.
    pub(crate) fn word(text: &str) -> ApiResult<String> {
        let word = text.trim().to_lowercase();
        let is_allowed = |c: char| c.is_ascii_alphanumeric() || "-_.".contains(c);
        if (1..=MAX_NAME_LENGTH).contains(&word.len()) && word.chars().all(is_allowed) {
            return Ok(word);
        }
        Err(Failure::invalid(
            "a template's or a snapshot's name is NAME or NAME:TAG, in letters, digits, `-`, `_` and `.`",
        ))
    }
}

#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct TemplateDescriptor {
    id: String,
    tenant: Tenant,
    name: String,
    /// By tag. Several tags may hold one build, which lasts while any does.
    builds: BTreeMap<String, FinishedBuild>,
}

#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct FinishedBuild {
    pub(super) id: String,
    /// The image's local name on the backend.
    pub(super) image: String,
    pub(super) traits: TemplateTraits,
    pub(super) tagged_at: DateTime<Utc>,
}

impl Stored for TemplateDescriptor {
    const FOLDER: &str = "templates";

    fn file_name(&self) -> &str {
        &self.id
    }
}

impl TemplateDescriptor {
    fn is(&self, tenant: &Tenant, name_or_id: &str) -> bool {
        self.tenant == *tenant && (self.name == name_or_id || self.id == name_or_id)
    }

    fn build(&self, tag_or_id: Option<&str>) -> Option<&FinishedBuild> {
        let wanted = tag_or_id.unwrap_or(DEFAULT_TAG);
        let by_id = || self.builds.values().find(|build| build.id == wanted);
        self.builds.get(wanted).or_else(by_id)
    }

    fn add_tags(&mut self, build: &FinishedBuild, tags: &[String]) -> ApiResult<()> {
        for tag in tags {
            let tagged = FinishedBuild {
                tagged_at: now(),
                ..build.clone()
            };
            self.builds.insert(tag.clone(), tagged);
        }
        if self.builds.len() > MAX_TAGS_PER_TEMPLATE {
            return Err(Failure::too_many(format!(
                "a template has at most {MAX_TAGS_PER_TEMPLATE} tags"
            )));
        }
        Ok(())
    }

    /// The images of this descriptor's builds that `newer` no longer has.
    fn images_dropped_by(&self, newer: Option<&Self>) -> Vec<String> {
        let is_kept = |image: &String| newer.is_some_and(|newer| newer.builds.values().any(|one| one.image == *image));
        let mut images: Vec<_> = self.builds.values().map(|build| build.image.clone()).collect();
        images.retain(|image| !is_kept(image));
        images.sort();
        images.dedup();
        images
    }
}

/// Each change returns the images that no tag holds any more, for the caller to remove.
pub(crate) struct Catalogue(Mutex<Vec<TemplateDescriptor>>);

impl Catalogue {
    /// Blocks.
    pub(crate) fn load(store: &Store) -> sandkit_core::Result<Self> {
        Ok(Self(Mutex::new(store.load()?)))
    }

    async fn find(&self, tenant: &Tenant, name_or_id: &str) -> ApiResult<TemplateDescriptor> {
        let templates = self.0.lock().await;
        let found = templates.iter().find(|one| one.is(tenant, name_or_id));
        found.cloned().ok_or_else(|| not_found_error(name_or_id))
    }

    /// The template's own name, and the build that `name` stands for.
    pub(super) async fn find_build(&self, tenant: &Tenant, name: &str) -> Option<(String, Template)> {
        let TemplateName { name, tag } = TemplateName::parse(name).ok()?;
        let descriptor = self.find(tenant, &name).await.ok()?;
        let build = descriptor.build(tag.as_deref())?;
        let template = Template {
            image: Some(build.image.clone()),
            builder: Some(tenant.clone()),
            traits: build.traits.clone(),
        };
        Some((descriptor.name, template))
    }

    /// The template's id, even if none of its builds has succeeded.
    pub(crate) async fn id_of(&self, tenant: &Tenant, name_or_id: &str) -> ApiResult<String> {
        Ok(self.find(tenant, name_or_id).await?.id)
    }

    /// `NAME:TAG` for each build that the tenant can start.
    pub(crate) async fn names(&self, tenant: &Tenant) -> Vec<String> {
        let templates = self.0.lock().await;
        let own = templates.iter().filter(|one| one.tenant == *tenant);
        own.flat_map(|one| one.builds.keys().map(|tag| format!("{}:{tag}", one.name)))
            .collect()
    }

    pub(crate) async fn tags(&self, tenant: &Tenant, name_or_id: &str) -> ApiResult<Vec<Tag>> {
        let describe = |(tag, build): (String, FinishedBuild)| Tag {
            tag,
            build_id: build.id,
            created_at: build.tagged_at,
        };
        Ok(self
            .find(tenant, name_or_id)
            .await?
            .builds
            .into_iter()
            .map(describe)
            .collect())
    }

    /// The id of the template `name`, which is made if it is missing.
    pub(crate) async fn create(&self, store: &Store, tenant: &Tenant, name: &str) -> ApiResult<String> {
        let mut templates = self.0.lock().await;
        if let Some(existing) = templates.iter().find(|one| one.is(tenant, name)) {
            return Ok(existing.id.clone());
        }
        if templates.iter().filter(|one| one.tenant == *tenant).count() >= MAX_TEMPLATES_PER_TENANT {
            let message = format!("this key has reached its limit of {MAX_TEMPLATES_PER_TENANT} templates: delete one");
            return Err(Failure::too_many(message));
        }
        let descriptor = TemplateDescriptor {
            id: keys::random::<10>()?,
            tenant: tenant.clone(),
            name: name.to_owned(),
            builds: BTreeMap::new(),
        };
        store.save(&descriptor).await?;
        templates.push(descriptor.clone());
        Ok(descriptor.id)
    }

    pub(super) async fn add_build(
        &self,
        store: &Store,
        job: &super::BuildJob,
        build: &FinishedBuild,
    ) -> ApiResult<Vec<String>> {
        let add = |descriptor: &mut TemplateDescriptor| descriptor.add_tags(build, &job.tags);
        self.update(store, &job.tenant, &job.template_id, add).await
    }

    /// Also returns the id of the build that `target` names.
    pub(crate) async fn assign_tags(
        &self,
        store: &Store,
        tenant: &Tenant,
        target: &TemplateName,
        tags: &[String],
    ) -> ApiResult<(String, Vec<String>)> {
        let mut build_id = String::new();
        let assign = |descriptor: &mut TemplateDescriptor| {
            let tag = target.tag.as_deref();
            let missing = || not_found_error(&format!("{}:{}", target.name, tag.unwrap_or(DEFAULT_TAG)));
            let build = descriptor.build(tag).cloned().ok_or_else(missing)?;
            build_id.clone_from(&build.id);
            descriptor.add_tags(&build, tags)
        };
        let unused_images = self.update(store, tenant, &target.name, assign).await?;
        Ok((build_id, unused_images))
    }

    pub(crate) async fn remove_tags(
        &self,
        store: &Store,
        tenant: &Tenant,
        name: &str,
        tags: &[String],
    ) -> ApiResult<Vec<String>> {
        let remove = |descriptor: &mut TemplateDescriptor| {
            descriptor.builds.retain(|tag, _| !tags.contains(tag));
            Ok(())
        };
        self.update(store, tenant, name, remove).await
    }

    pub(crate) async fn delete(&self, store: &Store, tenant: &Tenant, name_or_id: &str) -> ApiResult<Vec<String>> {
        let mut templates = self.0.lock().await;
        let index = templates.iter().position(|one| one.is(tenant, name_or_id));
        let index = index.ok_or_else(|| not_found_error(name_or_id))?;
        store.remove(&templates[index]).await?;
        Ok(templates.remove(index).images_dropped_by(None))
    }

    /// Forgets the tenant's templates that have no build, but for those in `ids_in_use`, whose builds may yet succeed.
    pub(crate) async fn remove_empty(&self, store: &Store, tenant: &Tenant, ids_in_use: &[String]) -> ApiResult<()> {
        let mut templates = self.0.lock().await;
        let is_unused = |one: &TemplateDescriptor| one.builds.is_empty() && !ids_in_use.contains(&one.id);
        while let Some(index) = templates.iter().position(|one| one.tenant == *tenant && is_unused(one)) {
            store.remove(&templates[index]).await?;
            templates.remove(index);
        }
        Ok(())
    }

    /// Changes nothing unless `change` succeeds and the result is stored.
    async fn update(
        &self,
        store: &Store,
        tenant: &Tenant,
        name_or_id: &str,
        change: impl FnOnce(&mut TemplateDescriptor) -> ApiResult<()>,
    ) -> ApiResult<Vec<String>> {
        let mut templates = self.0.lock().await;
        let descriptor = templates.iter_mut().find(|one| one.is(tenant, name_or_id));
        let descriptor = descriptor.ok_or_else(|| not_found_error(name_or_id))?;
        let mut changed = descriptor.clone();
        change(&mut changed)?;
        store.save(&changed).await?;
        Ok(std::mem::replace(descriptor, changed).images_dropped_by(Some(descriptor)))
    }
}

/// Another tenant's template gives the same error as a missing one.
fn not_found_error(name: &str) -> Failure {
    Failure::not_found(format!("template {name:?} not found"))
}

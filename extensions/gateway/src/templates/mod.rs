//! Templates: the operator's, and those that clients build.
//!
//! A build finds its `base`, takes the client's files from `uploads`, translates its steps into a `dockerfile`, and
//! runs that in `run_build`, which reports to the `builds` that clients poll. The `catalogue` keeps each tenant's
//! results. A template's `start_command` runs in each of its sandboxes.

#[cfg(unix)]
mod base;
mod builds;
mod catalogue;
#[cfg(unix)]
mod dockerfile;
mod folder_modes;
#[cfg(unix)]
mod run_build;
mod start_command;
mod unpack;
mod uploads;

pub(crate) use builds::{BuildJob, Builds};
pub(crate) use catalogue::{Catalogue, DEFAULT_TAG, TemplateName};
use sandkit_core::{ByteSize, Limits};
use serde::{Deserialize, Serialize};
pub(crate) use start_command::{StartCommand, kept_alive};
pub(crate) use uploads::{SignedLink, Uploads};

use crate::Gateway;
use crate::failure::{ApiResult, Failure};
use crate::keys::Tenant;
use crate::manager::SandboxManager;

/// The user that E2B adds to every image, and as whom commands run.
pub(crate) const DEFAULT_USER: &str = "user";
const DEFAULT_TEMPLATE: &str = "base";
/// The template that `e2b-code-interpreter` asks for by default.
const INTERPRETER_TEMPLATE: &str = "code-interpreter-v1";

/// Something to start sandboxes from, other than a snapshot.
#[derive(Clone, PartialEq)]
pub(crate) struct Template {
    /// `None` for the backend's default image.
    pub(crate) image: Option<String>,
    /// Who built the template. `None` for the operator's.
    pub(crate) builder: Option<Tenant>,
    pub(crate) traits: TemplateTraits,
}

/// What a sandbox has from its template besides files, and passes on to its snapshots and clones.
#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct TemplateTraits {
    pub(crate) has_interpreter: bool,
    pub(crate) start: Option<StartCommand>,
    pub(crate) size: Size,
}

impl TemplateTraits {
    pub(crate) fn is_empty(&self) -> bool {
        *self == Self::default()
    }
}

/// The memory and cores that a client has asked for, for a sandbox or for a template.
#[derive(Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct Size {
    pub(crate) memory: Option<ByteSize>,
    pub(crate) cpus: Option<f64>,
}

impl Size {
    /// This size, with `other` for what it leaves open.
    pub(crate) fn or(self, other: Self) -> Self {
        Self {
            memory: self.memory.or(other.memory),
            cpus: self.cpus.or(other.cpus),
        }
    }

    /// The operator's limits `max`, lowered to this size.
    pub(crate) fn within(self, max: &Limits) -> Limits {
        let mut limits = max.clone();
        limits.memory = self.memory.into_iter().chain(max.memory).min();
        limits.cpus = self.cpus.into_iter().chain(max.cpus).reduce(f64::min);
        limits
    }
}

impl Gateway {
    fn template_names(&self) -> Vec<&str> {
        if self.templates.is_empty() {
            vec![DEFAULT_TEMPLATE]
        } else {
            self.templates.keys().map(String::as_str).collect()
        }
    }

    pub(crate) fn operator_templates(&self) -> Vec<Template> {
        let names = self.template_names().into_iter();
        names.filter_map(|name| self.find_template(name)).collect()
    }

    /// The operator's template `name`.
    pub(crate) fn find_template(&self, name: &str) -> Option<Template> {
        self.template_names().contains(&name).then(|| Template {
            image: self.templates.get(name).cloned(),
            builder: None,
            traits: TemplateTraits {
                has_interpreter: self.gives_interpreter(name),
                ..TemplateTraits::default()
            },
        })
    }

    fn gives_interpreter(&self, name: &str) -> bool {
        name == INTERPRETER_TEMPLATE
            || self
                .interpreter_templates
                .iter()
                .any(|one| one.eq_ignore_ascii_case(name))
    }

    /// Whether no client may give the name `name` to a template.
    pub(crate) fn reserves_name(&self, name: &str) -> bool {
        name == DEFAULT_TEMPLATE || self.templates.keys().any(|own| own.eq_ignore_ascii_case(name))
    }
}

impl SandboxManager {
    /// The template that `tenant` knows as `name`.
    pub(crate) async fn find_template(&self, tenant: &Tenant, name: &str) -> Option<Template> {
        let stand_in = self.settings.interpreter_templates.first();
        let stand_in = stand_in.filter(|_| name == INTERPRETER_TEMPLATE).map(String::as_str);
        for name in [name].into_iter().chain(stand_in) {
            let untagged = name.strip_suffix(":default").unwrap_or(name);
            let operators = self.settings.find_template(name);
            if let Some(template) = operators.or_else(|| self.settings.find_template(untagged)) {
                return Some(template);
            }
            if let Some((own_name, mut template)) = self.catalogue.find_build(tenant, name).await {
                template.traits.has_interpreter |= self.settings.gives_interpreter(&own_name);
                return Some(template);
            }
        }
        None
    }

    /// Frees the names that only failed builds have taken.
    pub(crate) async fn forget_empty_templates(&self, tenant: &Tenant) -> ApiResult<()> {
        let _no_new_build = self.builds.lock_requests(tenant).await;
        let ids_in_use = self.builds.unfinished_templates(tenant);
        self.catalogue.remove_empty(&self.store, tenant, &ids_in_use).await
    }

    pub(crate) async fn unknown_template_error(&self, tenant: &Tenant, name: &str) -> Failure {
        let mut names: Vec<_> = self.settings.template_names().into_iter().map(str::to_owned).collect();
        names.extend(self.catalogue.names(tenant).await);
        let mut message = format!("template {name:?} not found: this server has {}", names.join(", "));
        if name == INTERPRETER_TEMPLATE {
            message += "; fix: start the server with --interpreter TEMPLATE";
        }
        Failure::not_found(message)
    }
}

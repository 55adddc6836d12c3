//! Finds what a client's build starts from, and keeps the build from images and registries that are not the client's.

use sandkit_core::internal::{blocking, checked_image_reference, with_default_tag};
use sandkit_e2b_protocol::templates::Recipe;

use super::{BuildJob, DEFAULT_TEMPLATE, INTERPRETER_TEMPLATE, Template, TemplateTraits};
use crate::failure::{ApiResult, Failure};
use crate::manager::SandboxManager;
use crate::settings::is_public;

/// Repositories in which sandkit keeps other tenants' templates, steps and snapshots.
const PRIVATE_REPOSITORIES: [&str; 4] = ["sandkit-template", "sandkit-build", "sandkit-layer", "sandkit-local"];
/// The images of E2B's own templates, for which the operator's templates stand.
const STOCK_IMAGES: [(&str, &str); 2] = [
    ("e2bdev/base:latest", DEFAULT_TEMPLATE),
    ("e2bdev/code-interpreter:latest", INTERPRETER_TEMPLATE),
];

impl SandboxManager {
    pub(super) async fn find_base(&self, job: &BuildJob, recipe: &Recipe) -> ApiResult<Template> {
        let name = match (&recipe.from_image, &recipe.from_template) {
            (Some(name), None) => name.clone(),
            (None, Some(name)) => {
                return match self.find_template(&job.tenant, name).await {
                    Some(template) => Ok(template),
                    None => Err(self.unknown_template_error(&job.tenant, name).await),
                };
            }
            _ => return Err(Failure::invalid("a build starts from an image or from a template")),
        };
        // This refuses paths, which would be the operator's files.
        let image = blocking(move || checked_image_reference(&name)).await?;
        if let Some((_, template)) = STOCK_IMAGES.iter().find(|(stock, _)| *stock == image)
            && let Some(template) = self.find_template(&job.tenant, template).await
            && template.image.is_some()
        {
            return Ok(template);
        }
        let repository = image.rsplit('/').next().and_then(|last| last.split([':', '@']).next());
        // Docker's engine finds any of its images by the first digits of the image's id.
        if repository.is_some_and(|name| name == "sha256" || PRIVATE_REPOSITORIES.contains(&name)) {
            return Err(Failure::forbidden(format!(
                "a build cannot start from the image {image}"
            )));
        }
        self.refuse_private_registry(&image).await?;
        Ok(Template {
            image: Some(image),
            builder: None,
            traits: TemplateTraits::default(),
        })
    }

    /// The host pulls images, so a client could otherwise make it call any server of the operator's.
    async fn refuse_private_registry(&self, image: &str) -> ApiResult<()> {
        let first_part = image.split_once('/').map(|(first, _)| first);
        let Some(registry) = first_part.filter(|part| part.contains(['.', ':']) || *part == "localhost") else {
            return Ok(());
        };
        let host = registry.split(':').next().unwrap_or(registry);
        let is_allowed = self
            .settings
            .allowed_hosts
            .iter()
            .any(|rule| rule == registry || rule == host);
        if is_allowed {
            return Ok(());
        }
        let local_images = self.settings.backend.images().await?;
        if local_images.iter().any(|local| with_default_tag(&local.name) == image) {
            return Ok(());
        }
        // A name that does not resolve here is left to the pull, which may go through a proxy.
        let mut addresses = tokio::net::lookup_host((host, 443)).await.into_iter().flatten();
        if addresses.all(|address| is_public(&address.ip().to_string())) {
            return Ok(());
        }
        Err(Failure::forbidden(format!(
            "the registry {registry} has a private address: start the server with --allow {registry}"
        )))
    }
}

//! The options for running an image as `docker run` would: with its own entry point, and nothing added to its files.

use super::Spec;

/// Running the image's own service.
impl Spec {
    /// Starts the image's `ENTRYPOINT` and `CMD` as the sandbox's [`entrypoint`](crate::Sandbox::entrypoint), before
    /// the spawn returns. The sandbox outlives that process. The work folder defaults to `/`, as under Docker.
    ///
    /// The entry point starts again after a stop or a restore in place. A fork does not inherit this option.
    #[must_use]
    pub fn run_entrypoint(mut self) -> Self {
        self.run_entrypoint = true;
        self
    }

    /// Like [`run_entrypoint`](Self::run_entrypoint), and the spawn returns only once the image's `HEALTHCHECK` has
    /// succeeded.
    #[must_use]
    pub fn wait_healthy(mut self) -> Self {
        self.wait_healthy = true;
        self
    }

    /// Makes no `/tmp` and no home that the image lacks, and has the work folder default to `/`, as under Docker.
    #[must_use]
    pub fn image_as_is(mut self) -> Self {
        self.image_as_is = true;
        self
    }

    /// Whether sandkit starts the image's entry point. A driver only has to store this.
    pub fn runs_entrypoint(&self) -> bool {
        self.run_entrypoint || self.wait_healthy
    }

    /// Whether the sandbox gets no folder that its image lacks, but for its work folder.
    pub fn keeps_image_as_is(&self) -> bool {
        self.image_as_is
    }

    /// Whether the spawn waits for the image's `HEALTHCHECK`. sandkit does that, so a driver can ignore this.
    pub fn waits_healthy(&self) -> bool {
        self.wait_healthy
    }

    /// The work folder of a sandbox whose spec and image set none.
    pub(crate) fn default_workdir(&self) -> &'static str {
        if self.image_as_is || self.runs_entrypoint() {
            "/"
        } else {
            "/workspace"
        }
    }
}

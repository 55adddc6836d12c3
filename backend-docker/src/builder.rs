//! The backend's settings, typed.

use std::path::Path;

use sandkit_core::{backend_builder, setting_choices};

use crate::Docker;

backend_builder! {
    /// Opens the backend `docker` with typed settings.
    ///
    /// ```no_run
    /// # async fn example() -> sandkit_core::Result<()> {
    /// # use sandkit_docker::Docker;
    /// let backend = Docker::builder().host("unix:///run/docker.sock").runtime("runc").open().await?;
    /// # Ok(()) }
    /// ```
    DockerBuilder for Docker {
        /// Sets the engine, as `unix://…` or `tcp://…`. By default it is found as the docker CLI finds it.
        host(impl Into<String>) => text;
        /// Takes the engine from this Docker context.
        context(impl Into<String>) => text;
        /// Sets the OCI runtime that the engine uses.
        runtime(impl Into<String>) => text;
        /// Sets how calls reach a sandbox.
        channel(DockerChannel) => text;
        /// Sets a static build of the agent for the engine's architecture.
        agent(impl AsRef<Path>) => path;
        /// Sets the folder for snapshots and caches. The default is `SANDKIT_HOME`, or the XDG folders.
        home(impl AsRef<Path>) => path;
    }
}

setting_choices! {
    /// How calls reach a sandbox.
    DockerChannel {
        /// Through a socket where one can be mounted, and otherwise through the engine. The default.
        Auto = "auto",
        /// Always through the engine's attached streams.
        Engine = "engine",
    }
}

//! Cancels a build, and checks that the next build makes the right image from whatever the cache kept.

use std::fs;

use fastrand::Rng;
use sandkit::build::{Build, prune_cache_scope};
use sandkit::{Command, Spec};
use tokio::time::timeout;

use crate::Result;
use crate::lifecycles::Soak;

/// Each image stores a copy of its base, so the base is only a static BusyBox.
const DOCKERFILE: &str = "FROM scratch
COPY busybox /bin/sh
COPY input /input
RUN cat /input /input >/output
RUN rm /input
";

impl Soak {
    pub(crate) async fn cancel_build(&self, random: &mut Rng) -> Result {
        let token = format!("soak-{:x}", random.u64(..));
        let context = tempfile::tempdir()?;
        fs::write(context.path().join("Dockerfile"), DOCKERFILE)?;
        fs::copy("/bin/busybox", context.path().join("busybox"))?;
        fs::write(context.path().join("input"), &token)?;
        let build = Build::new(context.path()).cache_scope(&token);
        // A name under `localhost` sends no request to a public registry, even if the image is missing.
        let name = format!("localhost/{token}");

        if let Ok(built) = timeout(self.random_delay(random, 8.0), build.run(&self.backend, &name)).await {
            built?;
        }
        build.run(&self.backend, &name).await?;

        let spec = Spec::image(&name).label("soak", &self.label);
        let sandbox = self.backend.spawn(spec).await?;
        let output = sandbox.exec(Command::shell("[ ! -e /input ] && cat /output")).await?;
        sandbox.teardown().await?;
        self.backend.remove_image_and_copies(&name).await?;
        prune_cache_scope(&self.backend, &token).await?;
        if output.stdout_text() != token.repeat(2) {
            return Err(format!("the image of {token} gave {output:?}").into());
        }
        Ok(())
    }
}

//! Interrupts the stops and starts of a persistent sandbox, whose files must outlast each interruption.

use fastrand::Rng;
use sandkit::ErrorKind;
use tokio::time::timeout;

use crate::lifecycles::{Soak, exercise, random_bytes};
use crate::{Result, host};

impl Soak {
    pub(crate) async fn interrupt_stops(&self, random: &mut Rng) -> Result {
        let sandbox = self.backend.spawn(self.spec()?.persistent()).await?;
        let id = sandbox.id();
        let content = random_bytes(random, 256 << 10);
        sandbox.files().write("kept", &content).await?;
        exercise(&sandbox, random).await?;

        if random.bool() {
            host::kill_from_outside(id).await?;
        } else {
            let stopping = timeout(self.random_delay(random, 1.0), sandbox.stop());
            stopping.await.unwrap_or(Ok(()))?;
        }
        sandbox.stop().await?;
        match sandbox.files().read("kept").await {
            Err(error) if error.kind() == ErrorKind::Stopped => {}
            other => return Err(format!("a read on a stopped sandbox gave {:?}", other.map(drop)).into()),
        }

        if let Ok(started) = timeout(self.random_delay(random, 1.2), self.backend.start(id)).await {
            started?;
        }
        let started = self.backend.start(id).await?;
        if started.files().read("kept").await? != content {
            return Err("a stop changed a file".into());
        }
        exercise(&started, random).await?;
        if random.bool() {
            started.stop().await?;
        }
        Ok(started.teardown().await?)
    }
}

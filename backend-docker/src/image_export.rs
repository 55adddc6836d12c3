//! Gets an image's layers onto the client's disk, for a tag or a save.

use futures_util::TryStreamExt;
use sandkit_core::driver::Reporter;
use sandkit_core::internal::blocking;
use sandkit_core::{Error, Result};
use sandkit_image::{Freshness, Source};
use tempfile::TempPath;
use tokio::io::AsyncWriteExt;

use crate::images::{self, IDLE_TIMEOUT};
use crate::state::BackendState;

/// Returns the image `name` as a source on this machine, with the temporary file that holds it if only the engine has it.
pub(crate) async fn fetch(
    backend: &BackendState,
    name: &str,
    progress: &Reporter,
) -> Result<(Source, Option<TempPath>)> {
    if let Ok(local @ Source::Local(_)) = backend.image_store.resolve(name).await {
        return Ok((local, None));
    }
    let image = images::ensure(backend, Some(name), Freshness::Cached, progress).await?;
    let cannot_export = |cause| Error::io(format_args!("cannot export `{name}` from the engine"), cause);
    let home = backend.home.clone();
    let folder = blocking(move || home.cache_folder("exports")).await?;
    let (file, path) = tempfile::NamedTempFile::new_in(folder)
        .map_err(cannot_export)?
        .into_parts();
    let mut file = tokio::fs::File::from_std(file);
    let engine = &backend.engine;
    let mut chunks = engine.api.export_image(&image.engine_id);
    let step = format!("exporting {name} from Docker");
    let mut received_bytes = 0;
    while let Some(chunk) = engine.call(IDLE_TIMEOUT, chunks.try_next()).await? {
        file.write_all(&chunk).await.map_err(cannot_export)?;
        received_bytes += chunk.len() as u64;
        progress.report(&step, received_bytes, None);
    }
    file.flush().await.map_err(cannot_export)?;
    Ok((Source::parse(&path.to_string_lossy()).await?, Some(path)))
}

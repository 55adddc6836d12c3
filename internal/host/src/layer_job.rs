//! Reads what the guest program's role `layer` prints, wherever it runs.

use sandkit_core::driver::LayerItem;
use sandkit_core::{Error, ErrorKind, Result};
use sandkit_protocol::layer::Report;

/// What a job that has ended with this on stderr left out, or why it failed.
pub fn layer_job_outcome(stderr: &[u8]) -> Result<Vec<LayerItem>> {
    let report: Report = serde_json::from_slice(stderr).map_err(|_| {
        let said = String::from_utf8_lossy(stderr.trim_ascii());
        Error::new(
            ErrorKind::Other,
            format!("reading the sandbox's files was interrupted {said}"),
        )
    })?;
    Ok(report
        .map_err(crate::client::failure)?
        .into_iter()
        .map(|path| LayerItem::LeftOut(path.0.into()))
        .collect())
}

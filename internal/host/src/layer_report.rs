//! Reads the report that the static program prints in its role `ReadLayer`.

use sandkit_core::driver::LayerItem;
use sandkit_core::{Error, ErrorKind, Result};
use sandkit_protocol::layer::LayerReport;

/// Parses the `stderr` of a process that has read a layer: the paths that it left out, or why it failed.
pub fn parse_layer_report(stderr: &[u8]) -> Result<Vec<LayerItem>> {
    let Ok(report) = serde_json::from_slice::<LayerReport>(stderr) else {
        let stderr = String::from_utf8_lossy(stderr.trim_ascii());
        let message = format!("reading the sandbox's files was interrupted {stderr}");
        return Err(Error::new(ErrorKind::Other, message));
    };
    let left_out = report.map_err(crate::client::failure_to_error)?;
    Ok(left_out
        .into_iter()
        .map(|path| LayerItem::LeftOut(path.0.into()))
        .collect())
}

//! `kernel`: prepares Firecracker's guest kernel.

use std::path::PathBuf;

use sandkit::backends::Firecracker;
use sandkit::internal::Home;
use sandkit::{Error, ErrorKind, Result};
use serde_json::json;

use crate::args::Format;
use crate::backends::BackendChoice;
use crate::print;

pub(crate) async fn kernel(choice: &BackendChoice, package: PathBuf, format: &Format) -> Result<u8> {
    if choice.named().is_some_and(|named| named.contains('?')) {
        let error = Error::new(ErrorKind::InvalidInput, "`kernel` takes none of a backend's settings");
        return Err(error.with_fix("leave out --backend, and name another home in SANDKIT_HOME"));
    }
    let version = Firecracker::prepare_kernel(package, Home::from_env()?).await?;
    if format.json {
        print::line(json!({ "version": version }))
    } else {
        print::line(version)
    }
}
